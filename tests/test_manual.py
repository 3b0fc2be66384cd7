"""The manual's examples run, with tiny models under the real names on the loopback Hub.

Every block and every shell line is run, or has a reason in `NOT_RUN` or `PYTHON_ELSEWHERE`.
"""

import dataclasses
import json
import os
import re
import shlex
import subprocess
import tomllib
from itertools import takewhile
from pathlib import Path

import click
import numpy as np
import pyarrow.json
import pyarrow.parquet
import pytest
from click.testing import CliRunner

from tests.gguf.samples import exportable
from tests.models.bert import samples
from tests.tiny import PAIRS, tiny_model, write_rows
from zeropoint import Checkpoint, Sequential, ZeroPoint, nn
from zeropoint.api import presets
from zeropoint.cli.commands import zeropoint

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("model_cards/*/*.md")]
# The Python of these pages is run beside the tests of its subject.
PYTHON_ELSEWHERE = {
    "architecture.md": "tests/test_extending.py",
    "comparison.md": "tests/audit/test_comparison.py",
    "framework.md": "tests/keras/test_docs.py",
    "tutorial.md": "tests/keras/test_docs.py",
}
# Flags that keep a command brief.
BRIEF = {
    "convert": "--slots 8 --block 4 --seq-len 64 --sequences 2",
    "finetune": "--steps 4 --save-every 2",
    "quantize": "--sequences 2 --seq-len 32",
    "train": "--steps 1 --batch-size 1 --seq-len 32",
}


def blocks(page):
    """The language and the code of each fenced block that names a language."""
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)
    return [(language, code) for language, code in found if language]


def parses(words):
    """Check the command and its flags, without running it."""
    assert words[0] == "zeropoint"
    command = zeropoint.get_command(click.Context(zeropoint), words[1])
    assert command, f"There is no command {words[1]}."
    command.make_context(words[1], words[2:])


def is_a_valid_script(words):
    assert os.access(ROOT / words[0], os.X_OK)
    subprocess.run(["bash", "-n", ROOT / words[0]], check=True)


def is_made_by_the_scripts(words):
    assert shlex.join(words) in (ROOT / "scripts/install.sh").read_text(encoding="utf-8")


def names_our_extras(words):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    assert set(re.fullmatch(r"\.\[(.*)\]", words[2])[1].split(",")) <= set(extras)
    assert set(words[3:]) <= {x.split(";")[0] for packages in extras.values() for x in packages}


def has_those_arguments(words):
    source = (ROOT / words[1]).read_text(encoding="utf-8")
    assert all(f'"{word}"' in source for word in words if word.startswith("--"))


def launches_a_valid_command(words):
    start = next(index for index, word in enumerate(words) if word in ("zeropoint", "python"))
    if words[start] == "zeropoint":
        parses(words[start:])
    elif words[start + 1] != "script.py":  # the reader's own, whose lines are run as Python
        has_those_arguments(words[start:])


# For lines that start so: why they aren't run, and what is checked instead.
NOT_RUN = {
    r"scripts/\w+\.sh": ("it installs packages", is_a_valid_script),
    r"\. \.venv/": ("it needs that installation", is_made_by_the_scripts),
    r"pip install ": ("it installs packages", names_our_extras),
    r"python scripts/": ("it measures time, or needs real data", has_those_arguments),
    r"(mpiexec|srun) ": ("it needs a cluster; tests/mpi starts ranks", launches_a_valid_command),
    r"zeropoint compare ": ("it takes minutes; tests/audit runs a tiny plan", parses),
    r"zeropoint serve ": ("it never ends; tests/server starts it", parses),
}


def run(line):
    """Run a shell line or, if it is one of `NOT_RUN`, check it."""
    words = shlex.split(line.replace("MODEL", MODEL).replace("step-200", "step-2"), comments=True)
    variables = [word.split("=", 1) for word in takewhile(re.compile(r"\w+=").match, words)]
    if not (words := words[len(variables) :]):
        return  # a comment
    for start, (reason, check) in NOT_RUN.items():
        if re.match(start, " ".join(words)):
            print(f"Not run, as {reason}: {line}")
            return check(words)
    if words[0] == "zeropoint":
        words = words[1:] + BRIEF.get(words[1], "").split()
        runner = CliRunner(env=dict(variables))
        result = runner.invoke(zeropoint, words, input="Hello\n", catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.stderr}"
    else:
        assert words[0] in ("csplit", "mkdir", "printf"), f"Run this, or say why not: {line}"
        subprocess.run(["sh", "-c", line], check=True)


def run_python(page, code):
    if test := PYTHON_ELSEWHERE.get(page.name):
        assert page.name in (ROOT / test).read_text(encoding="utf-8")
    elif "PeftModel" in code:  # It needs PyTorch. The peers' tests load an adapter in PEFT.
        compile(code, page.name, "exec")
        assert "PeftModel" in (ROOT / "tests/models/bert/test_peers.py").read_text(encoding="utf-8")
    elif "OpenAI(" in code:  # It needs a server, which that client drives in tests/server.
        compile(code, page.name, "exec")
    elif page.name == "mpi.md":  # Its lines are from a script, which here has one rank.
        (model := Sequential([nn.Dense(1)])).compile("mse")
        exec(code, {"Checkpoint": Checkpoint, "model": model, "x": np.eye(4), "y": np.ones(4)})
    else:
        exec(code, {"ZeroPoint": ZeroPoint, "model": ZeroPoint.from_pretrained(MODEL)})


def write_files():
    Path("scripts").mkdir()
    for name in "rows.jsonl", "test.jsonl", "scripts/demo.jsonl":
        write_rows(Path(name))
    pyarrow.parquet.write_table(pyarrow.json.read_json("rows.jsonl"), "rows.parquet")
    votes = [{"prompt": x["prompt"], "chosen": x["completion"], "rejected": "?"} for x in PAIRS]
    for name, rows in (
        ("votes", votes),
        ("pairs", samples.PAIRS),
        ("judged", samples.LABELLED_PAIRS),
    ):
        write_rows(Path(f"{name}.jsonl"), rows)
    for name in "plays.txt", "articles.txt", "wikitext2-valid.txt":
        Path(name).write_text(" ".join(pair["prompt"] for pair in PAIRS) * 9)
    Path("notes.txt").write_text("On Friday.")
    Path("wikitext2-test.txt").write_text(" = One = \n A text. \n = Two = \n Another. \n")
    table = "".join(f"{row['text']},{row['topic']}\n" for row in samples.ROWS)
    for name in "tickets.csv", "held-out.csv":
        Path(name).write_text(f"text,topic\n{table}")
    for name in "banking77-train.csv", "banking77-test.csv", "intents.csv":
        Path(name).write_text(f"text,category\n{table}")


@pytest.fixture
def models(hub, tmp_path, monkeypatch):
    for model, repo in (exportable(), MODEL), (tiny_model("zeropoint"), "Holmes2011/ZeroPoint"):
        model.generation_config = {"max_new_tokens": 5}
        model.save_pretrained(tmp_path / repo)
        hub.add_repo(repo, tmp_path / repo)
    hub.add_repo("google-bert/bert-base-uncased", samples.REFERENCES / "words")
    hub.add_repo("sentence-transformers/all-MiniLM-L6-v2", samples.REFERENCES / "plain")
    hub.add_repo("cross-encoder/ms-marco-MiniLM-L6-v2", samples.REFERENCES / "reranker")
    hub.add_repo("dslim/bert-base-NER", samples.REFERENCES / "tagger")
    hub.add_repo("datasets/me/my-rows", {"train.jsonl": write_rows(tmp_path / "rows").read_bytes()})
    hub.log_in("me")
    monkeypatch.setattr(presets, "python_manual", lambda: [json.dumps(PAIRS)] * 3)
    small = presets.PRESETS["small"]
    narrow = dataclasses.replace(small, config={**small.config, "num_hidden_layers": 1})
    monkeypatch.setitem(presets.PRESETS, "small", narrow)


@pytest.mark.parametrize(
    "page", sorted(filter(blocks, PAGES)), ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_examples_run(page, models, tmp_path, monkeypatch):
    (folder := tmp_path / "reader").mkdir()  # A reader runs a whole page in one folder.
    monkeypatch.chdir(folder)
    write_files()
    for language, code in blocks(page):
        if language == "sh":
            for line in code.splitlines():
                run(line)
        elif language == "python":
            run_python(page, code)
        elif language == "json":
            json.loads(code)
        else:
            assert language == "text", f"No test reads {language} blocks."


@pytest.mark.parametrize(
    "line",
    [
        "cat rows.jsonl",
        "zeropoint compare --quik",
        "mpiexec -n 2 zeropoint fine-tune MODEL",
        "mpiexec -n 2 python scripts/benchmark_mpi.py speed --turns 3",
        'pip install ".[quick]"',
        "scripts/absent.sh",
    ],
)
def test_a_wrong_or_unknown_line_fails(line):
    with pytest.raises((AssertionError, click.UsageError)):
        run(line)


def test_every_link_leads_somewhere():
    for page in PAGES:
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
