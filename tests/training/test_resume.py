"""Runs that are stopped, killed or moved end exactly as an unbroken one does."""

import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from subprocess import PIPE

import numpy as np
import pytest

from tests.tiny import PAIRS, run_command, tiny_model, write_rows
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.models.architectures import model_types
from zeropoint.training.run_folder import RunFolder


def result(folder):
    names = [*folder.glob("*.safetensors"), folder / "trainer_state.json"]
    assert len(names) == 3
    return {path.name: path.read_bytes() for path in names}


def steps_in(out):
    history = out / "history.jsonl"
    return history.read_text().count("\n") if history.exists() else 0


PAUSING = """
import itertools, os, signal, sys
from zeropoint.cli import main
from zeropoint.optim import Updater

step, moment = map(int, (sys.argv.pop(1), sys.argv.pop(1)))
signals, wakeup = os.pipe()
os.set_blocking(wakeup, False)
signal.set_wakeup_fd(wakeup)
operations, update = itertools.count(1), Updater.update

def pause():
    os.write(1, f"paused {os.getpid()}\\n".encode())
    os.read(signals, 1)

def on_file(event, arguments):
    if event.startswith(("open", "os.")) and "staging" in str(arguments):
        if next(operations) == moment:
            pause()

def updated(self, *arguments):
    update(self, *arguments)
    if self.optimizer.t == step:
        sys.addaudithook(on_file) if moment else pause()

Updater.update = updated
main()
"""


def pausing(arguments, step, moment=0):
    """The command, which waits for a signal after `step`, so that none races with the run.

    With a `moment`, it waits before that file operation of the saves from then on.
    """
    return [sys.executable, "-c", PAUSING, *map(str, (step, moment, *arguments))]


def wait_for_pause(process):
    """The id of the next process that pauses."""
    for line in process.stdout:
        if found := re.search(r"paused (\d+)", line):
            return int(found[1])
    pytest.fail(f"It ended without a pause. {process.stderr and process.stderr.read()}")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The arguments of a run with dropout, shuffling and warm-up, and the folder that it gave."""
    home = tmp_path_factory.mktemp("unbroken")
    tiny_model("gpt2").save_pretrained(home / "base")
    arguments = ["finetune", home / "base", "--data", write_rows(home / "rows.jsonl")]
    arguments += ["--steps", 90, "--batch-size", 2, "--accumulate", 2, "--save-every", 3]
    run_command(*arguments, "--out", home / "run")
    return arguments, home / "run"


def interrupt(arguments, out, number, step, moment=0):
    """Resume the run, and send it a signal there. Return its exit status and its messages."""
    command = pausing([*arguments, "--out", out, "--resume"], step, moment)
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True) as process:
        os.kill(wait_for_pause(process), number)
        said = process.stderr.read()
    return process.returncode, said


@pytest.mark.slow
def test_kills_between_steps_and_during_saves(unbroken, tmp_path):
    (arguments, expected), torn = unbroken, 0
    for step, moment in (2, 0), (8, 5), (12, 0), (17, 12), (22, 0), (26, 24):
        saved = RunFolder(tmp_path).periodic()
        status, said = interrupt(arguments, tmp_path, signal.SIGKILL, step, moment)
        torn += any(tmp_path.glob("checkpoints/.*staging*/model*"))
        assert status == -signal.SIGKILL
        assert not saved or f"Resuming from step {saved[0].name[5:]}," in said
    run_command(*arguments, "--out", tmp_path, "--resume")
    assert torn and result(tmp_path) == result(expected)
    assert (tmp_path / "history.jsonl").read_text() == (expected / "history.jsonl").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_current_step(unbroken, tmp_path, number):
    arguments, expected = unbroken
    status, said = interrupt([*arguments, "--save-every", 1000], tmp_path, number, step=2)
    assert "--resume" in said and status == 128 + number
    assert RunFolder(tmp_path).periodic()[0].name == "step-2" and steps_in(tmp_path) == 2
    run_command(*arguments, "--out", tmp_path, "--resume")
    assert result(tmp_path) == result(expected)


def test_a_failed_save_and_a_damaged_checkpoint_lose_nothing(unbroken, tmp_path):
    arguments, expected = unbroken
    shutil.copytree(expected / "checkpoints", tmp_path / "checkpoints")
    os.truncate(tmp_path / "checkpoints/step-90/optimizer.safetensors", 100)
    room = (expected / "model.safetensors").stat().st_size + 1000  # Too little for the optimizer.
    failed = run_command(
        *(*arguments, "--out", tmp_path, "--resume"),
        succeeds=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert "Could not save" in failed.stderr
    done = run_command(*arguments, "--out", tmp_path, "--resume")
    assert "not whole" in done.stderr and "Resuming from step 87" in done.stderr
    assert result(tmp_path) == result(expected)


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("model_type", model_types())
def test_a_run_resumes_from_the_hub_in_an_empty_cache(hub, tmp_path, model_type, lora):
    from zeropoint.hub.push import push_folder

    hub.log_in()
    tiny_model(model_type).push_to_hub("me/base")
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    settings = {"steps": 7, "batch_size": 2, "save_every": 5, "lora": lora}
    ZeroPoint.from_pretrained("me/base").finetune(PAIRS, out=whole, **settings)
    push_folder(whole / "checkpoints/step-5", "me/half", with_optimizer=True)
    hub.empty_cache()
    history = ZeroPoint.from_pretrained("me/half").finetune(PAIRS, out=resumed, resume=True)
    assert [row["step"] for row in history] == [6, 7]
    assert result(resumed) == result(whole)


def test_a_run_checks_its_token_before_it_trains(hub, tmp_path):
    hub.log_in(role="read")
    with pytest.raises(ZeroPointError, match="write"):
        tiny_model().finetune(PAIRS, out=tmp_path / "run", push="me/tuned")
    assert not (tmp_path / "run").exists()


def test_a_failed_push_prints_a_command_that_works(hub, base, tmp_path):
    hub.log_in()
    hub.add_repo(
        "me/base",
        {p.name: p.read_bytes() for p in base.iterdir()}
        | {"README.md": b"---\nlicense: mit\n---\n"},
    )
    out = tmp_path / "my run é"
    out.mkdir()
    hub.fail("/commit/", 500, times=99)
    flags = ["--data", write_rows(out / "rows.jsonl"), "--out", out, "--steps", 2, "--lora", 2]
    failed = run_command(
        "finetune",
        "me/base",
        *flags,
        "--push",
        "me/tuned",
        "--private",
        succeeds=False,
        env=hub.env,
    )
    hub.recover()
    retry = shlex.split(failed.stderr.splitlines()[-1])
    assert retry == ["zeropoint", "push", str(out), "me/tuned", "--private"]
    run_command(*retry[1:], env=hub.env)
    files = hub.files("me/tuned")
    assert not {"rows.jsonl", "history.jsonl", "optimizer.safetensors"} & set(files)
    assert not any(str(tmp_path).encode() in data or b"granite" in data for data in files.values())
    for line in ("library_name: zeropoint", "base_model: me/base", "license: mit", r"\| lora \| 2"):
        assert re.search(line, files["README.md"].decode())
    pushed, local = (
        ZeroPoint.from_pretrained(source).score("Say a") for source in ("me/tuned", out)
    )
    np.testing.assert_array_equal(pushed, local)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_lora_on_a_quantized_base_resumes_exactly(dtype, backend, base, tmp_path):
    def run(out, **options):
        settings = {"lora": 2, "steps": 4, "save_every": 2, "batch_size": 2}
        ZeroPoint.from_pretrained(base, dtype=dtype).finetune(PAIRS, out=out, **settings, **options)
        return result(out)

    expected, early = run(tmp_path / "whole"), "checkpoints/step-2"
    shutil.copytree(tmp_path / "whole" / early, tmp_path / "rest" / early)
    assert run(tmp_path / "rest", resume=True) == expected
