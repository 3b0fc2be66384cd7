"""How each command chooses and decodes its files."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from tests.models.bert.samples import REFERENCES, load
from tests.tiny import PAIRS, write_rows
from zeropoint import ZeroPoint
from zeropoint.cli.commands import zeropoint

RUSSIAN = "Паром уходит из гавани в семь часов и возвращается до темноты.\n"


@pytest.fixture(autouse=True)
def in_a_new_folder(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def invoke(line):
    words = [str(REFERENCES / "plain") if word == "BERT" else word for word in line.split()]
    return CliRunner().invoke(zeropoint, words)


def write_splits():
    splits = {"train": PAIRS[:4], "valid": PAIRS[4:6], "test": PAIRS[6:]}
    return [write_rows(Path(f"data/{name}.jsonl"), rows) for name, rows in splits.items()]


def test_a_folder_with_splits_is_trained_validated_and_scored_by_them(base, caplog):
    train, valid, test = write_splits()
    runs = [
        ZeroPoint.from_pretrained(base).finetune(data, val_data=val_data, steps=2)
        for data, val_data in [("data", None), (train, valid)]
    ]
    losses = [(run[0]["loss"], run[-1]["loss"], run[-1]["val_loss"]) for run in runs]
    assert losses[0] == losses[1]
    assert f"Not read (the test split): {test}" in caplog.text
    scores = [invoke(f"eval base --json --data {data}").stdout for data in ("data", test)]
    assert json.loads(scores[0]) == json.loads(scores[1])


def test_a_new_tokenizer_sees_only_the_training_split():
    for name, text in {"train": "ab " * 20, "valid": "ab x", "test": "ab y"}.items():
        Path(f"data/{name}.txt").write_text(text)
    assert invoke("train --data data --out out --steps 1 --seq-len 8").exit_code == 0
    tokenizer = ZeroPoint.from_pretrained("out").tokenizer
    assert tokenizer.decode(tokenizer.encode("abxy")) == "ab\ufffd\ufffd"


def test_embed_keeps_a_vector_for_an_empty_row():
    Path("a.csv").write_text('text\nfirst\n""\nthird\n')
    assert invoke("embed BERT --data a.csv --out a.npy").exit_code == 0
    np.testing.assert_array_equal(np.load("a.npy"), load("plain").embed(["first", "", "third"]))


@pytest.mark.parametrize(
    "command",
    [
        "finetune base --out out --steps 1 --seq-len 8 --val-data data",
        "train --out out --steps 1 --seq-len 8",
        "eval base",
        "embed BERT --out out.npy",
        "convert base --out out --slots 8 --block 2 --sequences 1 --seq-len 32",
    ],
    ids=lambda command: command.split()[0],
)
def test_commands_take_an_encoding(command, caplog):
    Path("data/a.txt").write_bytes(RUSSIAN.encode("cp1251") * 4)
    assert "--encoding cp1251" in invoke(f"{command} --data data").stderr
    done = invoke(f"{command} --data data --encoding cp1251")
    assert done.exit_code == 0 and "a.txt: cp1251" in caplog.text, done.stderr


def test_compare_takes_an_encoding():
    Path("data/a.txt").write_bytes(RUSSIAN.encode("cp1251"))
    command = "compare --quick --out out --data data"
    assert "--encoding cp1251" in invoke(command).stderr
    assert "Give more long texts" in invoke(f"{command} --encoding cp1251").stderr


def test_a_run_stores_an_encoding_only_if_it_was_given(base):
    """The first release refuses to resume a run with a setting that it doesn't know."""
    Path("data/a.txt").write_bytes(RUSSIAN.encode("cp1251"))
    ZeroPoint.from_pretrained(base).finetune(PAIRS, out="plain", steps=1)
    assert "encoding" not in Path("plain/trainer_state.json").read_text()
    ZeroPoint.from_pretrained(base).finetune("data", out="out", steps=1, encoding="cp1251")
    history = ZeroPoint.from_pretrained(base).finetune("data", out="out", steps=2, resume=True)
    assert history[-1]["step"] == 2


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("finetune --data data base --out run", "Put MODEL first"),
        ("chat base --tools a.json", "JSON text"),
    ],
)
def test_a_misplaced_path_gets_advice(line, advice):
    result = invoke(line)
    assert result.exit_code and advice in result.stderr
