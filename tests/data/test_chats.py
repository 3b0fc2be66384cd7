"""What is learned of a chat is what its row says, or the report says otherwise."""

import json
from datetime import datetime

import numpy as np
import pytest

from tests.text.small_tokenizers import (
    CHATML,
    NATIVE_TOOLS,
    THINKING,
    byte_level,
    chatty,
    metaspace,
    word_piece,
)
from zeropoint import ZeroPointError, train_tokenizer
from zeropoint.data import load_examples, read_texts
from zeropoint.data.examples import format_example
from zeropoint.text.chat_template import fixed_date
from zeropoint.text.tokenizer import Tokenizer

TOOLS = [{"name": "dim", "parameters": {"type": "object"}}]
CALL = {"type": "function", "function": {"name": "dim", "arguments": '{"level": 3}'}}
TAGGED = '<tool_call>{"name": "dim", "arguments": {"level": 3}}</tool_call>'


def user(content="Hi", **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content="Yes", **fields):
    return {"role": "assistant", "content": content, **fields}


def taught(row, template=CHATML):
    """The text of a row's examples, and their learned text."""
    tokenizer = chatty(template=template)
    row = {"messages": row} if isinstance(row, list) else row
    examples = load_examples([row], tokenizer, seq_len=999)
    parts = zip(*((ids, ids[labels != -100]) for ids, labels in examples), strict=True)
    return [tokenizer.decode(np.concatenate(ids), skip_special_tokens=False) for ids in parts]


def test_calls_are_learned_where_the_template_ignores_tools(caplog):
    row = {"tools": TOOLS, "messages": [user(), assistant(None, tool_calls=[CALL])]}
    text, learned = taught(row)
    assert learned == f"{TAGGED}<|end|>"
    assert json.dumps(TOOLS[0]) in text and "plain convention" in caplog.text


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"weight": "0.0"},
        {"train": False},
        {"loss": False},
        {"mask": True},
        {"label": False},
    ],
)
def test_a_turn_marked_as_context_is_not_learned(mark):
    text, learned = taught([user(), assistant("Nine", **mark), user(), assistant("Ten", weight=1)])
    assert learned == "Ten<|end|>" and "Nine" in text


def test_answers_in_a_pair_s_prompt_are_context():
    row = {"prompt": [user(), assistant("Nine"), user()], "completion": [assistant("Ten")]}
    assert taught(row)[1] == taught(row | {"completion": "Ten"})[1] == "Ten<|end|>"


@pytest.mark.parametrize(
    "turns",
    [
        [
            {"from": "function_call", "value": '{"name": "dim", "arguments": {"level": 3}}'},
            {"from": "observation", "value": '{"ok": 1}'},
        ],
        [
            assistant(None, function_call=CALL["function"]),
            {"role": "function", "name": "dim", "content": {"ok": 1}},
        ],
    ],
)
def test_other_names_for_calls_and_results(turns):
    text, learned = taught([user(), *turns, assistant()], NATIVE_TOOLS)
    assert learned == ' call dim({"level": 3})<|end|>Yes<|end|>'
    assert '<|start|>tool\n{"ok": 1}' in text


@pytest.mark.parametrize("result", [[], {}, 0, False, [{"text": "a", "page": 1}]])
def test_any_result_is_kept_as_json(result):
    turns = [assistant(None, tool_calls=[CALL]), {"role": "tool", "content": result}]
    assert f"tool\n{json.dumps(result)}<|end|>" in taught([user(), *turns, assistant()])[0]


def test_arguments_in_json_text_are_encoded_once():
    template = NATIVE_TOOLS.replace("c.function.arguments", "c.function.arguments | tojson")
    learned = taught([user(), assistant(None, tool_calls=[CALL])], template)[1]
    assert learned == ' call dim({"level": 3})<|end|>'


@pytest.mark.parametrize("path", ["name", "function.name"])
@pytest.mark.parametrize("tool", [TOOLS[0], {"type": "function", "function": TOOLS[0]}])
def test_tools_get_the_shape_that_the_template_reads(path, tool):
    template = NATIVE_TOOLS.replace("tools | tojson", f"tools[0].{path}")
    text = taught({"tools": [tool], "messages": [user(), assistant()]}, template)[0]
    assert text.startswith("<|start|>tools\ndim<|end|><|start|>user\nHi<|end|>")


def test_a_special_token_before_a_call_does_not_end_the_turn():
    template = NATIVE_TOOLS.replace("' call '", "'<|start|>'")
    learned = taught([user(), assistant("So", tool_calls=[CALL])], template)[1]
    assert learned == 'So<|start|>dim({"level": 3})<|end|>'


@pytest.mark.parametrize(
    ("answer", "learned"),
    [
        (assistant("<think>3 x 5</think>15"), "3 x 5</think>15"),
        (assistant("<think>\n3 x 5\n</think>\n15"), "3 x 5\n</think>\n15"),
        (assistant("15</think>15"), "15</think>15"),
        (assistant("15", thinking="3 x 5"), "3 x 5\n</think>\n\n15"),
        (assistant("15"), "\n</think>\n\n15"),
        (assistant("end"), "\n</think>\n\nend"),
    ],
)
def test_reasoning_is_learned_in_a_closed_block(answer, learned):
    text = taught([user(), answer], THINKING)[0]
    assert text.endswith(f"assistant\n<think>\n{learned}<|end|>")


def test_reasoning_that_the_prompt_turns_off_is_counted(caplog):
    template = THINKING.replace("<think>", "<think></think>")
    assert taught([user(), assistant(thinking="Hm")], template)[1] == "Yes<|end|>"
    assert "1 row learned without the reasoning" in caplog.text


def test_a_field_that_the_template_writes_is_not_counted(caplog):
    assert "Ann" in taught([user(name="Ann"), assistant()], "{{ messages[0].name }}" + CHATML)[0]
    assert "without" not in caplog.text


@pytest.mark.parametrize("key", ["reasoning", "thinking", "reasoning_content"])
def test_reasoning_fields_are_learned_under_any_name(key):
    row = [user(), assistant(**{key: "Hm"})]
    assert taught(row)[1] == "<think>\nHm\n</think>\n\nYes<|end|>"
    template = CHATML.replace("{{ m.content", "{{ '(%s)' % m.thinking if m.thinking }}{{ m.content")
    assert taught(row, template)[1] == "(Hm)Yes<|end|>"


@pytest.mark.parametrize(
    ("messages", "report"),
    [
        ([user(), {"role": "narrator", "content": "Hi"}, assistant()], "of the role 'narrator'"),
        ([user(name="Ann"), assistant()], "without the field 'name'"),
        ([user(), assistant(role="assistent"), user(), assistant()], "unknown role 'assistent'"),
        ([user(), assistant([{"text": "Yes", "train": False}])], "field 'train' in a part"),
        ([user(), assistant([{"text": "Yes", "weight": 0}])], "field 'weight' in a part"),
        ([user(), assistant(learn=False)], "field 'learn' in a message"),
        ([user([{"type": "tool_result", "is_error": True}]), assistant()], "field 'is_error'"),
        ([user(), user(role="tool", status="error"), assistant()], "field 'status'"),
        ([user(), assistant(), user()], "messages after the last answer"),
        ([assistant(), user(), assistant()], "opening with an answer"),
        ([user(weight=1), assistant()], "a message that is no answer"),
        ([user(), assistant(weight=0.5)], "weight other than 0 or 1"),
        ([user(), assistant("Yes<|end|> and no")], "end token written inside"),
        ([user("Hi<|end|>"), assistant()], "end token written inside"),
    ],
)
def test_what_is_not_followed_is_counted(messages, report, caplog):
    taught(messages, NATIVE_TOOLS)
    assert report in caplog.text and "(first at item 1)" in caplog.text


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (assistant("<think>3 x"), "never closes"),
        (assistant([{"type": "image_url", "image_url": "a.png"}]), "not text"),
        (assistant(tool_calls=[{"name": "dim", "arguments": "{level"}]), "valid JSON"),
        (assistant(tool_calls=[{"arguments": {}}]), 'must have a "name"'),
        (assistant(thinking=True), "reasoning of message 2 must be a string"),
        (assistant(weight=[0, 1]), "must be 0 or 1"),
    ],
)
def test_what_cannot_be_learned_is_refused(answer, error):
    with pytest.raises(ZeroPointError, match=f"item 1: .*{error}"):
        taught([user(), answer], THINKING)


def test_a_row_has_its_own_template_variables():
    row = {"messages": [user(), assistant()], "chat_template_kwargs": {"mood": "Glad. "}}
    assert taught(row, "{{ mood }}" + CHATML)[0].startswith("Glad. <|start|>")


@pytest.mark.parametrize("false", [False, "False", np.False_])
def test_rejected_answers_are_left_out_and_counted(false, caplog):
    tokenizer = byte_level()
    rows = [{"prompt": "Hi", "completion": "no", "label": label} for label in (True, false)]
    assert len(load_examples(rows, tokenizer, seq_len=99)) == 1
    assert "1 row left out, as the label is false (first at item 2)" in caplog.text
    # A text's label is its class.
    assert len(load_examples([{"text": "the cat", "label": false}], tokenizer, seq_len=99)) == 1


def test_a_pair_s_tools_may_be_no_schemas(caplog):
    assert taught({"prompt": "Hi", "completion": "Yes", "tools": "a saw"})[1] == "Yes<|end|>"
    assert "1 row with the column 'tools', which is not used" in caplog.text


@pytest.mark.parametrize(
    ("make", "marked", "clean"),
    [
        (metaspace, {"text": "<s>The cat"}, {"text": "The cat"}),
        (word_piece, {"text": "[CLS] the cat [SEP]"}, {"text": "the cat"}),
        (metaspace, {"prompt": "<s>Hi", "completion": "no"}, {"prompt": "Hi", "completion": "no"}),
        (
            lambda: chatty(metaspace, "{{ bos_token }}" + CHATML),
            {"messages": [user("<s>Hi"), assistant("Yes<|end|>"), user(), assistant("Yes</s>")]},
            {"messages": [user(), assistant(), user(), assistant()]},
        ),
    ],
    ids=["text", "both ends", "pair", "chat"],
)
def test_markers_appear_once(make, marked, clean):
    tokenizer = make()
    first, second = (load_examples([row], tokenizer, seq_len=99)[0] for row in (marked, clean))
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("template", "fingerprint"),
    [(CHATML, "e846307bca7923e6"), (NATIVE_TOOLS, "af295ad48c3e2d1a")],
    ids=["plain", "tools"],
)
def test_fingerprints_of_the_first_release_hold(template, fingerprint):
    """Runs that it stopped resume only on the same fingerprint."""
    backend = train_tokenizer(["".join(map(chr, range(10, 127)))], "char").backend
    settings = {"eos_token": "<|endoftext|>", "extra_special_tokens": ["<|start|>", "<|end|>"]}
    rows = [
        {"text": "A text row. " * 30},
        {"prompt": "A pair ", "completion": " and its answer\n", "system": "Be brief."},
        {"messages": [user(), assistant("<think>Hm</think>No"), user(), assistant(weight=1)]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "a" * 300}]},
    ]
    if template == NATIVE_TOOLS:
        rows.append({"tools": TOOLS, "messages": [user(), assistant(None, tool_calls=[CALL])]})
    examples = load_examples(rows, Tokenizer(backend, settings, template), seq_len=200)
    assert examples.fingerprint[:16] == fingerprint


def test_an_example_is_shown_with_its_learned_tokens_marked():
    tokenizer = chatty(metaspace)
    rows = [{"messages": [user("a" * 99), assistant(" no\x1b"), user(), assistant("é")]}]
    shown = format_example(*load_examples(rows, tokenizer, seq_len=999)[0], tokenizer, most=60)
    assert "[[ no\\x1b<|end|>]]\n<|start|>user\nHi" in shown and shown.endswith("[[é<|end|>]]")
    assert "more characters" in shown and "a" * 60 not in shown


@pytest.mark.parametrize("dated", [False, True])
def test_the_date_can_be_fixed(dated):
    with fixed_date(datetime(2001, 2, 3)) as clock:
        text = taught([user(), assistant()], "{{ strftime_now('%F') }}" * dated + CHATML)[0]
    assert clock.was_read == text.startswith("2001-02-03") == dated


def test_a_new_tokenizer_sees_reasoning_and_calls():
    rows = [{"messages": [user(), assistant(None, thinking="Hm", tool_calls=[CALL])]}]
    assert list(read_texts(rows)) == ["Hi", "Hm", '{"name": "dim", "arguments": {"level": 3}}']


def test_each_unused_column_is_counted_on_a_line_of_its_own(caplog):
    others = [{}, {"weight": 0, "split": "test"}, {"split": "train", "history": [["a", "b"]]}]
    others += [{"kto_tag": False, "history": []}, {"weight": 0}]
    rows = [{"id": n, "prompt": "Hi", "completion": "Yes", **x} for n, x in enumerate(others)]
    assert len(load_examples(rows, chatty(), seq_len=99)) == 5
    assert caplog.messages[0].splitlines()[1:] == [
        "  2 rows with 0 in the column 'weight', which is not used (first at item 2)",
        "  1 row with test in the column 'split', which is not used (first at item 2)",
        "  1 row with the column 'split', which is not used (first at item 3)",
        "  1 row with false in the column 'kto_tag', which is not used (first at item 4)",
    ]


def test_unused_columns_cannot_flood_the_report(caplog):
    rows = [{"text": "the cat", f"c{n}": 1} for n in range(200)]
    load_examples([*rows, {"text": ""}], chatty(), seq_len=99)
    assert len(caplog.text.splitlines()) < 60
    assert "than can be listed" in caplog.text and "1 row skipped" in caplog.text


def test_harmless_fields_are_not_counted(caplog):
    result = {"type": "tool_result", "tool_use_id": "a", "content": "1", "is_error": False}
    part = {"type": "text", "text": "Yes", "cache_control": {"type": "x"}, "citations": None}
    taught([user([result]), assistant([part], refusal=None, label=True)])
    assert "first at" not in caplog.text


def test_a_chat_names_an_unknown_role(caplog):
    chatty().chat_prompts([[user(role="usr")]], None, None, None)
    assert "unknown role 'usr'" in caplog.text


@pytest.mark.parametrize("writes_ids", [False, True])
def test_results_stay_paired_with_their_calls(writes_ids):
    ids = "{{ m.tool_call_id }}{{ m.tool_calls | map(attribute='id') | join }}{{ m.content"
    template = NATIVE_TOOLS.replace("{{ m.content", ids) if writes_ids else CHATML
    calls = assistant(None, tool_calls=[CALL | {"id": "a"}, CALL | {"id": "b"}])
    results = [user(f"Of {x}", role="tool", tool_call_id=x) for x in "ba"]
    text = taught([user(), calls, *results, assistant()], template)[0]
    assert (text.index("Of b") < text.index("Of a")) == writes_ids


def test_texts_around_a_call_stay_apart(caplog):
    parts = ["So", {"type": "tool_use", "name": "dim", "input": {"level": 3}}, "Do", "ne"]
    assert taught([user(), assistant(parts)])[1] == f"So\n\nDone\n{TAGGED}<|end|>"
    assert "1 row with text on both sides of a tool call" in caplog.text


@pytest.mark.parametrize(("inline", "block"), [("So", "Hm\n\nSo"), ("Hm", "Hm"), ("", "Hm")])
def test_reasoning_in_two_places_makes_one_block(inline, block):
    answer = assistant(f"<think>{inline}</think>Yes", reasoning_content="Hm")
    assert taught([user(), answer])[1] == f"<think>\n{block}\n</think>\n\nYes<|end|>"


@pytest.mark.parametrize(
    "answer", [assistant(None, refusal="No"), assistant([{"type": "refusal", "refusal": "No"}])]
)
def test_a_refusal_is_an_answer(answer):
    assert taught([user(), answer])[1] == "No<|end|>"


def test_a_system_column_may_hold_parts():
    row = {"messages": [user(), assistant()], "system": "Be brief"}
    assert taught(row | {"system": [{"type": "text", "text": "Be brief"}]}) == taught(row)


def test_numbers_in_arguments_are_written_as_a_template_gets_them_in_generation():
    call = {"name": "dim", "arguments": '{"a": 3.10, "b": "3.10"}'}
    assert '{"a": 3.1, "b": "3.10"}' in taught([user(), assistant(tool_calls=[call])])[1]


def test_a_pair_s_messages_may_be_json_text(caplog):
    prompt, answer = json.dumps([user()]), json.dumps([assistant()])
    assert taught({"prompt": prompt, "completion": answer}) == taught([user(), assistant()])
    assert "first at" not in caplog.text
    assert taught({"prompt": "Write a chat", "completion": answer})[1] == f"{answer}<|end|>"
    assert "1 row with messages written out in only one half" in caplog.text


def test_a_row_of_context_only_is_reported_as_that():
    with pytest.raises(ZeroPointError, match="1 row skipped, as every answer is marked as context"):
        taught([user(), assistant(weight=0)])
