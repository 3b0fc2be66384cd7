"""The layouts of preferences, and Alpaca's history."""

import csv
import json

import pytest

from tests.tiny import tiny_model
from zeropoint import ZeroPointError
from zeropoint.data import Columns, load_examples
from zeropoint.data.examples import format_example
from zeropoint.data.files import select_data
from zeropoint.data.preferences import holds_preferences, sequences

TOKENIZER = tiny_model().tokenizer


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


def text(ids, labels):
    return format_example(ids, labels, TOKENIZER).replace("<|endoftext|>", "|")


def shown(data, seq_len=99):
    examples = load_examples(data, TOKENIZER, seq_len=seq_len, columns=Columns(preferences=True))
    return [text(*sequence) for example in examples for _, *sequence in sequences(*example)]


def learned(data, **columns):
    return [
        text(*x) for x in load_examples(data, TOKENIZER, seq_len=99, columns=Columns(**columns))
    ]


PLAIN = {"prompt": "Q", "chosen": "Yes", "rejected": "No"}
WHOLE = {"chosen": chat("Q", "Yes"), "rejected": chat("Q", "No")}
LAST = {side: messages[1:] for side, messages in WHOLE.items()}
BOTH = ["user: Q|assistant: [[Yes|]]", "user: Q|assistant: [[No|]]"]
LAYOUTS = {
    "strings": PLAIN,
    "other names": {"system": "", "Question": "Q", "Chosen": "Yes", "Rejected": "No"},
    "messages": {"prompt": chat("Q"), **LAST},
    "messages and strings": PLAIN | {"prompt": chat("Q")},
    "whole conversations": WHOLE,
    "those and their prompt": {"prompt": "Q", "messages": WHOLE["chosen"], **WHOLE},
    "those and the chosen one again": {"messages": WHOLE["chosen"], **WHOLE},
    "single messages": {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": {"from": "gpt", "value": "Yes"},
        "rejected": {"from": "gpt", "value": "No"},
    },
}


@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_example(row, tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        cells = (x if isinstance(x, str) else json.dumps(x) for x in row.values())
        csv.writer(file).writerows([row, cells])
    for data in [row], tmp_path / "rows.csv":
        assert holds_preferences(select_data(data), Columns()) and shown(data) == BOTH


@pytest.mark.parametrize(
    "row",
    [
        {side: chat("A", "B") + messages for side, messages in WHOLE.items()},
        PLAIN | {"prompt": chat("A", "B", "Q")},
        PLAIN | {"history": [["A", "B"]]},
    ],
)
def test_the_turns_that_both_answers_follow_are_context(row):
    before = "system: S|user: A|assistant: B|"
    assert shown([row | {"system": "S"}]) == [before + side for side in BOTH]


def test_an_answer_may_be_several_turns():
    row = {"chosen": chat("Q", "Yes", "Sure?", "Quite"), "rejected": WHOLE["rejected"]}
    assert shown([row]) == [f"{BOTH[0]}user: Sure?|assistant: [[Quite|]]", BOTH[1]]


def test_two_transcripts_part_at_a_word_and_take_no_template():
    row = {"chosen": "Human: Q\n\nBot: Nearly", "rejected": "Human: Q\n\nBot: Never"}
    assert shown([row]) == [f"Human: Q\n\nBot:[[ {word}|]]" for word in ("Nearly", "Never")]


@pytest.mark.parametrize(
    ("row", "count"),
    [
        (PLAIN | {"rejected": "Yes"}, "skipped, as the answers don't differ ("),
        (PLAIN | {"rejected": " "}, "skipped for an empty"),
        (PLAIN | {"rejected": None}, "skipped for an empty"),
        (PLAIN | {"chosen": "x" * 30, "rejected": "x" * 31}, "skipped, as the answers don't diff"),
        (PLAIN | {"prompt": "Q" * 40}, "skipped, as the prompt alone fills"),
        (WHOLE | {"rejected": chat("R", "No")}, "skipped, as the two answers follow different"),
        ({"chosen": "Yes", "rejected": "No"}, "skipped, as there is no prompt"),
        ({"prompt": "Q", "completion": "Yes"}, "skipped for lack of the columns"),
        (PLAIN | {"chosen": "x" * 30, "rejected": "y" * 30}, "cut to the sequence length"),
        (PLAIN | {"score": 3}, "with the column 'score', which is not used"),
    ],
)
def test_what_a_row_loses_is_counted_once(row, count, caplog):
    assert len(shown([PLAIN, row], 40)) == (2 if count.startswith("skipped") else 4)
    assert f"  1 row {count}" in caplog.text


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": "Q", "completion": "Yes", "chosen": True, "rejected": "false"}, {}),
        ({"prompt": "Q", "completion": "Yes", "chosen": None, "rejected": None}, {}),
        (PLAIN, {"completion": "chosen"}),
        ({"prompt": "Q", **WHOLE}, {"completion": "chosen"}),
    ],
)
def test_these_are_pairs(row, columns):
    assert not holds_preferences(select_data([row]), Columns(**columns))
    assert learned([row], **columns) == BOTH[:1]


def test_running_text_has_no_preferences(tmp_path):
    (tmp_path / "notes.txt").write_text("Some notes.")
    with pytest.raises(ZeroPointError, match=r"notes\.txt is running text"):
        shown(tmp_path)


ALPACA = {"instruction": "Q", "input": "", "output": "Yes"}


@pytest.mark.parametrize("history", [[["A", "B"]], '[["A", "B"]]', chat("A", "B")])
def test_a_history_comes_first_and_is_learned(history):
    expected = f"system: S|user: A|assistant: [[B|]]{BOTH[0]}"
    assert learned([ALPACA | {"history": history, "system": "S"}]) == [expected]


@pytest.mark.parametrize(
    "history", [[], "", None, "Had measles.", ["A", "B"], [["A"]], 3, {"a": 1}]
)
def test_any_other_history_is_not_used(history, caplog):
    assert learned([ALPACA | {"history": history}]) == BOTH[:1]
    assert ("the column 'history', which is not used" in caplog.text) == bool(history)


def test_without_a_template_a_history_is_part_of_the_prompt(monkeypatch):
    monkeypatch.setattr(TOKENIZER, "chat_template", None)
    assert learned([ALPACA | {"history": [["A", "B"]]}]) == ["A\n\nB\n\nQ[[Yes|]]"]
