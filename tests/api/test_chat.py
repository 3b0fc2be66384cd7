"""`chat`, and what a fine-tune leaves behind for it."""

import json

import pytest

from tests.text.small_tokenizers import CHATML, NATIVE_TOOLS, chatty, metaspace
from tests.tiny import run_command, tiny_model
from zeropoint import ZeroPoint, ZeroPointError

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "dim"}}]
SHOWN = "{{ raise_exception(text) }}"


def chat_model(template=CHATML, tokenizer=None):
    config = {**tiny_model().config, "initializer_range": 0.02, "max_position_embeddings": 256}
    tokenizer = tokenizer or chatty(template=template)
    config |= {"vocab_size": tokenizer.vocab_size, "hidden_size": 32}
    return ZeroPoint.from_config(config, tokenizer=tokenizer)


def tuned(folder, rows, steps):
    chat_model().finetune(rows, out=folder, steps=steps, lr=1e-2, batch_size=1)
    return ZeroPoint.from_pretrained(folder)


def prompt_of(template, *arguments, **keywords):
    """The prompt that `chat` makes, read from the error of a template that raises it."""
    model = chat_model(f"{{% set text %}}{template}{{% endset %}}{SHOWN}")
    with pytest.raises(ZeroPointError, match="refuses these messages") as raised:
        model.chat(*arguments, **keywords)
    return str(raised.value).partition("messages: ")[2]


@pytest.mark.slow
def test_a_reply_ends_at_the_end_of_turn_that_was_taught(tmp_path):
    model = tuned(tmp_path, [{"prompt": "Hi", "completion": "yes"}], 40)
    reply = model.chat(HI, stream=True, max_new_tokens=20)
    assert ("".join(reply), reply.ended_by) == ("yes", ["end token"])
    saved = json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"]
    assert saved == model.tokenizer.encode("<|endoftext|><|end|>")
    model.generation_config = {}  # as the first release saved it
    assert model.chat(HI, max_new_tokens=20) == "yes"
    assert model.chat([HI, HI], max_new_tokens=20) == ["yes", "yes"]


def test_the_tool_convention_is_saved_and_changes_no_other_chat(tmp_path, caplog):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "dim"}]}
    model = tuned(tmp_path, [{"tools": TOOLS, "messages": [*HI, call]}], 120)
    caplog.clear()
    assert model.chat(HI, tools=TOOLS) == '<tool_call>{"name": "dim", "arguments": {}}</tool_call>'
    assert not caplog.text
    saved = (tmp_path / "chat_template.jinja").read_text()
    assert saved.endswith(CHATML) and "<tool_call>" in saved
    assert model.tokenizer.render_chat(HI) == chatty().render_chat(HI)


def test_chat_takes_what_training_takes():
    messages = [
        {"from": "human", "value": [{"type": "text", "text": "Hi"}], "tool_calls": None},
        {"role": "assistant", "content": 4, "reasoning": "Hm", "tool_calls": None},
    ]
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.reasoning_content }} {{ m.content }} "
        "{{ 'tool_calls' in m }};{% endfor %}"
    )
    assert prompt_of(template, messages) == "user  Hi False;assistant Hm 4 False;"


def test_template_variables():
    assert prompt_of("{{ mood }}", HI, chat_template_kwargs={"mood": "glad"}) == "glad"


@pytest.mark.parametrize(
    ("template", "messages", "keywords", "said"),
    [
        (CHATML, HI, {"tools": TOOLS}, "plain convention"),
        (CHATML, HI, {"chat_template_kwargs": {"mood": 1}}, "leaves out the variable 'mood'"),
        (NATIVE_TOOLS, [{"role": "narrator", "content": "Hi"}], {}, "of the role 'narrator'"),
    ],
)
def test_nothing_is_dropped_silently(template, messages, keywords, said, caplog):
    model = chat_model(template)
    for _ in range(2):
        model.chat(messages, max_new_tokens=1, **keywords)
    assert caplog.text.count(said) == 1


@pytest.mark.parametrize(
    ("messages", "keywords", "error"),
    [
        (HI, {"tools": [print]}, "Tool 1 must be a JSON schema"),
        (HI, {"tools": "dim"}, "valid JSON"),
        (HI, {"chat_template_kwargs": "a"}, "must be a dict"),
        (HI, {"chat_template_kwargs": {"tools": TOOLS}}, "can't set 'tools'"),
        ([HI, HI], {"stream": True}, "for one conversation"),
    ],
)
def test_bad_arguments(messages, keywords, error):
    with pytest.raises(ZeroPointError, match=error):
        chat_model().chat(messages, **keywords)


def test_a_prompt_that_starts_with_bos_has_one():
    model = chat_model(tokenizer=metaspace())
    assert model.stream("<s>Hi").prompt_tokens == model.stream("Hi").prompt_tokens


def test_the_command_takes_tools_and_variables(tmp_path):
    chat_model("{{ raise_exception(mood ~ tools[0].function.name) }}").save_pretrained(tmp_path)
    flags = ["--tools", json.dumps(TOOLS), "--chat-template-kwargs", '{"mood": "glad "}']
    assert "glad dim" in run_command("chat", tmp_path, *flags, input="", succeeds=False).stderr
