"""For any conversation and template: exactly the wanted answers are learned, or it is reported."""

import json
import re
from importlib.metadata import distribution

import numpy as np
import pytest

from tests.data.conversations import conversation
from tests.text.small_tokenizers import CHATML, NATIVE_TOOLS, STRICT, THINKING, byte_level
from zeropoint import ZeroPointError
from zeropoint.data import load_examples
from zeropoint.text.messages import normalize_messages
from zeropoint.text.tokenizer import Tokenizer
from zeropoint.text.tools import parse_reply

TAGGED = '<tool_call>{"name": "%s", "arguments": %s}</tool_call>'
BARE = '{"name": "%s", "parameters": %s}'

# The template, the token that ends its turns, and how a call is written.
OWN = {
    "no tools": (CHATML, "<|end|>", TAGGED),
    "own tools": (NATIVE_TOOLS, "<|end|>", "call %s(%s)"),
    "strict roles": (STRICT, "</s>", TAGGED),
    "strips reasoning": (THINKING, "<|end|>", TAGGED),
}
REAL = {
    "qwen2_5": ("<|im_end|>", TAGGED),
    "qwen3": ("<|im_end|>", TAGGED),
    "llama3_2": ("<|eot_id|>", BARE),
    "gemma3": ("<end_of_turn>", TAGGED),
    "mistral": ("</s>", TAGGED),
    "mistral_v2": ("</s>", TAGGED),
    "deepseek_r1_distill": ("<｜end▁of▁sentence｜>", TAGGED),
    "deepseek_r1_distill_v2": ("<｜end▁of▁sentence｜>", TAGGED),
}


def real_template(name):
    """From the files of TRL, which .ci/run installs without its dependencies."""
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text("utf-8")


def tokenizer_for(template):
    markers = sorted(set(re.findall(r"<[|｜][^<>]+[|｜]>|<\w+_of_turn>", template)))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": markers}
    return Tokenizer(byte_level().backend, settings, template)


def spans(examples):
    """For each run of learned tokens, the ids before it and its own."""
    for ids, labels in examples:
        edges = np.flatnonzero(np.diff(labels != -100, prepend=False, append=False))
        for start, end in edges.reshape(-1, 2):
            yield ids[:start].tolist(), ids[start:end].tolist()


def compact(text):
    """Without what a template is free to choose: spaces, and an empty block of reasoning."""
    return "".join(text.split()).replace("<think></think>", "")


def is_exact(tokenizer, seed, end, call_form, caplog):
    """Check one conversation. False if it was reported instead."""
    turns, messages, tools = conversation(seed)
    caplog.clear()
    try:
        examples = load_examples([{"messages": messages, "tools": tools}], tokenizer, seq_len=4000)
    except ZeroPointError as error:
        assert "item 1" in str(error)
        return False
    if "first at item 1" in caplog.text:
        return False
    learned = [index for index, turn in enumerate(turns) if turn.is_learned]
    for index, (prompt_ids, ids) in zip(learned, spans(examples), strict=True):
        turn = turns[index]
        prompt, text = (tokenizer.decode(x, skip_special_tokens=False) for x in (prompt_ids, ids))
        calls = [call_form % (name, json.dumps(x, ensure_ascii=False)) for name, x in turn.calls]
        wanted = f"<think>{turn.reasoning}</think>{turn.words}{''.join(calls)}{end}"
        opened = "<think>" if prompt.rstrip().endswith("<think>") else ""
        assert compact(opened + text) == compact(wanted), seed
        assert turn.words in text and prompt.count("<s>") <= 1

        # Generation gets the same prompt, with all that was said, and stops at the same token.
        given = tokenizer.chat_prompts([messages[:index]], tools, None, None)
        assert given == ([prompt_ids], ids[-1:]), seed
        said = [earlier.words for earlier in turns[:index]]
        said += [f"{x['s'].split('x')[0]}x" for earlier in turns[:index] for _, x in earlier.calls]
        assert all(words in prompt for words in said), seed
        assert ("Does it" in prompt) == (tools not in ([], "[]")), seed

        if call_form in (TAGGED, BARE):
            offered = [{"name": name} for name, _ in turn.calls]
            reply = parse_reply(text.removesuffix(end), prompt, offered)
            assert (reply.text.strip(), reply.reasoning or "") == (turn.words, turn.reasoning), seed
            assert [(call["name"], call["arguments"]) for call in reply.tool_calls] == turn.calls
    return True


def is_crowded(seed):
    """Llama 3.2's template takes one call a turn, with no text or reasoning beside it."""
    calling = [turn for turn in conversation(seed)[0] if turn.calls]
    return any(t.calls[1:] or t.words or (t.reasoning and t.is_learned) for t in calling)


@pytest.mark.parametrize("name", OWN)
def test_small_templates(name, caplog):
    template, *forms = OWN[name]
    tokenizer = tokenizer_for(template)
    assert [seed for seed in range(40) if not is_exact(tokenizer, seed, *forms, caplog)] == []


@pytest.mark.peers
@pytest.mark.parametrize("name", REAL)
def test_real_templates(name, caplog):
    tokenizer = tokenizer_for(real_template(name))
    reported = [seed for seed in range(120) if not is_exact(tokenizer, seed, *REAL[name], caplog)]
    assert reported == [seed for seed in range(120) if name == "llama3_2" and is_crowded(seed)]
    assert len(reported) < 40


@pytest.mark.peers
@pytest.mark.parametrize("name", ["smollm2", "gemma3", "mistral", "deepseek_r1_distill", "qwen3"])
def test_transformers_renders_the_saved_convention_alike(name, tmp_path):
    from transformers import AutoTokenizer

    ours = tokenizer_for(real_template(name))
    chats = [conversation(seed)[1:] for seed in range(40)]
    before = [ours.render_chat(messages, tools=tools) for messages, tools in chats]
    rows = [{"messages": messages, "tools": tools} for messages, tools in chats]
    ours.set_templates(load_examples(rows, ours, seq_len=4000).taught.templates)
    ours.save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for (messages, tools), text in zip(chats, before, strict=True):
        schemas = (json.loads(tools) if isinstance(tools, str) else tools) or None
        options = {"tools": schemas, "tokenize": False, "add_generation_prompt": True}
        assert theirs.apply_chat_template(normalize_messages(messages), **options) == text
