"""The manual's examples run, with tiny models under the real names on the loopback Hub."""

import dataclasses
import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.models.bert import samples
from tests.tiny import PAIRS, tiny_model, write_rows
from zeropoint import ZeroPoint
from zeropoint.api import presets
from zeropoint.cli.commands import zeropoint

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The other pages' examples are run beside the tests of their subjects.
PAGES = ["../README", "generation", "training", "hub", "slots", "bert", "diffusion"]
# Flags that keep a command brief.
BRIEF = {
    "convert": "--slots 8 --block 4 --seq-len 64 --sequences 2",
    "finetune": "--steps 4 --save-every 2",
    "train": "--steps 1 --batch-size 1 --seq-len 32",
}


def run(line):
    words = shlex.split(line.replace("MODEL", MODEL).replace("step-200", "step-2"), comments=True)
    words = words[words.index("zeropoint") + 1 :]
    words += BRIEF.get(words[0], "").split()
    result = CliRunner().invoke(zeropoint, words, input="Hello\n", catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.stderr}"


def write_files():
    Path("scripts").mkdir()
    for name in "rows.jsonl", "test.jsonl", "scripts/demo.jsonl":
        write_rows(Path(name))
    for name in "plays.txt", "articles.txt":
        Path(name).write_text(" ".join(pair["prompt"] for pair in PAIRS) * 9)
    table = "".join(f"{row['text']},{row['topic']}\n" for row in samples.ROWS)
    for name in "tickets.csv", "held-out.csv":
        Path(name).write_text(f"text,topic\n{table}")
    for name in "banking77-train.csv", "banking77-test.csv":
        Path(name).write_text(f"text,category\n{table}")


@pytest.fixture
def models(hub, tmp_path, monkeypatch):
    model = tiny_model()
    model.generation_config = {"max_new_tokens": 5}
    model.save_pretrained(tmp_path / "tiny")
    hub.add_repo(MODEL, tmp_path / "tiny")
    hub.add_repo("google-bert/bert-base-uncased", samples.REFERENCES / "words")
    hub.add_repo("sentence-transformers/all-MiniLM-L6-v2", samples.REFERENCES / "plain")
    hub.log_in("me")
    monkeypatch.setattr(presets, "python_manual", lambda: [json.dumps(PAIRS)] * 3)
    small = presets.PRESETS["small"]
    narrow = dataclasses.replace(small, config={**small.config, "num_hidden_layers": 1})
    monkeypatch.setitem(presets.PRESETS, "small", narrow)


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, models, tmp_path, monkeypatch):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8").replace("\\\n", " ")
    blocks = re.findall(r"^```(python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert blocks
    (folder := tmp_path / "reader").mkdir()  # A reader runs a whole page in one folder.
    monkeypatch.chdir(folder)
    write_files()
    for language, code in blocks:
        if language == "sh":
            for line in re.findall(r"(?m)^(?:\w+=\S+ )*zeropoint .*", code):
                run(line)
        elif "PeftModel" not in code:  # The peers' tests load adapters in PEFT.
            exec(code, {"ZeroPoint": ZeroPoint, "model": ZeroPoint.from_pretrained(MODEL)})


def pages():
    return [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("model_cards/*/*.md")]


def test_every_link_leads_somewhere():
    for page in pages():
        text = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        for link in re.findall(r"\]\((?!https:)([^)]*)\)", text):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {link}"
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8").lower())
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name}: {link}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in readme] == []
