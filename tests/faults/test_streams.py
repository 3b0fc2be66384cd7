"""Standard streams that are closed, full or in another encoding."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.tiny import command_line, run_command, write_rows
from zeropoint.base.notices import notice

TOKEN = "hf_" + "x" * 34


def test_a_run_outlives_the_reader_of_its_progress(base, tmp_path):
    flags = ["--data", write_rows(tmp_path / "rows.jsonl"), "--out", tmp_path / "out"]
    command = command_line("finetune", base, *flags, "--steps", 2)
    reader, writer = os.pipe()
    os.close(reader)  # before the start, so that every write fails
    done = subprocess.run(command, stderr=writer)
    os.close(writer)
    assert done.returncode == 0 and (tmp_path / "out/model.safetensors").exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(("unbuffered", "encoding"), [("1", "utf-8"), ("", "ascii")])
def test_output_to_a_full_disk_is_one_message(unbuffered, encoding):
    variables = {"PYTHONUNBUFFERED": unbuffered, "PYTHONIOENCODING": encoding}
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            command_line("--version"),
            stdout=full,
            stderr=subprocess.PIPE,
            env=os.environ | variables,
        )
    assert done.returncode == 1
    assert done.stderr == b"Error: Can't write to standard output: No space left on device.\n"


def test_typed_bytes_that_the_terminal_does_not_explain(base):
    environment = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    done = run_command(
        "chat", base, input="café\n", encoding="latin-1", env=environment, succeeds=False
    )
    assert "encoding of the terminal" in done.stderr


def test_a_stray_token_is_not_echoed(caplog):
    assert "argument ((token))" in run_command("info", "a", TOKEN, succeeds=False).stderr
    notice(f"Reading {TOKEN}.txt")
    assert caplog.messages == ["Reading (token).txt"]
