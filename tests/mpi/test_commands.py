"""The commands under mpiexec. Every rank has a folder of its own, as on separate machines."""

import json
import os
import re
import shutil
import signal
import sys

import numpy as np
import pytest

from tests.mpi.launch import run, start
from tests.tiny import PAIRS, PREFERENCES, command_line, tiny_model, write_rows
from tests.training.test_resume import pausing, result, steps_in, wait_for_pause
from zeropoint import ZeroPoint
from zeropoint.training.run_folder import RunFolder

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The arguments of a run with dropout, the folder that two ranks gave, and their words."""
    home = tmp_path_factory.mktemp("unbroken")
    tiny_model("gpt2").save_pretrained(home / "base")
    rows = write_rows(home / "rows.jsonl")
    arguments = ["finetune", home / "base", "--data", rows, "--val-data", rows, "--out", "run"]
    arguments += ["--steps", 60, "--batch-size", 3, "--save-every", 5]
    return arguments, home / "0/run", run(home, [command_line(*arguments)] * 2)


def after(code, *arguments):
    """The command, in a process that first runs `code`."""
    main = "from zeropoint.cli import main; main()"
    return [sys.executable, "-c", f"{code}\n{main}", *map(str, arguments)]


def losses(folder):
    return [json.loads(row)["loss"] for row in (folder / "history.jsonl").read_text().splitlines()]


def test_one_rank_writes_and_speaks(unbroken):
    _, folder, said = unbroken
    assert steps_in(folder) == 60 and not any((folder.parents[1] / "1").iterdir())
    assert said.count("on 2 threads of 2 ranks") == said.count("Saved in") == 1
    assert said.count("step 0/60") == 1


@pytest.mark.parametrize(
    ("whom", "number"), [("1", signal.SIGKILL), ("1", signal.SIGTERM), ("job", signal.SIGINT)]
)
def test_a_run_that_is_ended_resumes_bit_for_bit(unbroken, tmp_path, whom, number):
    (arguments, expected, _), out = unbroken, tmp_path / "0/run"
    plain, paused = command_line(*arguments, "--resume"), pausing([*arguments, "--resume"], 7)
    job = start(tmp_path, [paused if whom == "job" else plain, paused])
    waiting = [wait_for_pause(job) for _ in range(2 if whom == "job" else 1)]
    os.kill(job.pid if whom == "job" else waiting[0], number)
    said = job.communicate(timeout=180)[0]
    assert steps_in(out) in (6, 7)  # After a kill, rank 0 may not have written its last row.
    if number != signal.SIGKILL:
        assert RunFolder(out).periodic()[0].name == "step-7" and steps_in(out) == 7
        assert said.count("Add --resume") == 1
    assert "Resuming from step" in run(tmp_path, [plain] * 2)
    assert result(out) == result(expected) and losses(out) == losses(expected)


def test_every_rank_gets_the_reference_of_a_resumed_run_on_preferences(base, tmp_path):
    rows, out = write_rows(tmp_path / "rows.jsonl", PREFERENCES), tmp_path / "0/run"
    settings = {"steps": 4, "save_every": 2, "lr": 1e-3}
    history = ZeroPoint.from_pretrained(base).finetune(rows, out=tmp_path / "whole", **settings)
    shutil.copytree(tmp_path / "whole/checkpoints/step-2", out / "checkpoints/step-2")
    arguments = ["finetune", base, "--data", rows, "--out", "run", "--resume"]
    assert "Computing the reference" not in run(tmp_path, [command_line(*arguments)] * 2)
    np.testing.assert_allclose(losses(out), [row["loss"] for row in history[2:]], rtol=1e-4)


def test_a_new_model_resumes_on_other_numbers_of_ranks(tmp_path):
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over a lazy dog. " * 30)
    (config := tmp_path / "config.json").write_text('{"num_hidden_layers": 1}')
    common = ["train", "--data", text, "--out", "run"]
    design = ["--config", config, "--tokenizer", "bpe", "--vocab-size", 270]
    quick = ["--steps", 6, "--batch-size", 5, "--seq-len", 40, "--save-every", 3]
    run(tmp_path, [command_line(*common, *design, *quick)] * 2)
    for size in (1, 3):
        home = tmp_path / f"on-{size}"
        shutil.copytree(tmp_path / "0/run/checkpoints/step-3", home / "0/run/checkpoints/step-3")
        assert "rounding will differ" in run(home, [command_line(*common, "--resume")] * size)
        np.testing.assert_allclose(losses(home / "0/run"), losses(tmp_path / "0/run")[3:], 1e-5)


def test_an_adapter_is_pushed_once_and_resumes_from_the_hub(hub, tmp_path):
    hub.log_in()
    tiny_model().push_to_hub("me/base")
    common = ["--data", write_rows(tmp_path / "rows.jsonl"), "--out", "run", "--steps", 4]
    first = ["finetune", "me/base", *common, "--lora", 2, "--save-every", 2, "--push", "me/tuned"]
    assert run(tmp_path, [command_line(*first)] * 2).count("Pushed") == 1
    assert "adapter_model.safetensors" in hub.files("me/tuned")
    push = command_line("push", "run/checkpoints/step-2", "me/half", "--with-optimizer")
    assert run(tmp_path, [push] * 2).count("Only rank 0 runs `push`") == 1
    run(tmp_path / "rest", [command_line("finetune", "me/half", *common, "--resume")] * 2)
    assert result(tmp_path / "rest/0/run") == result(tmp_path / "0/run")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data", "Ranks 0 and 1 differ in the training data"),
        ("weights", "Ranks 0 and 1 differ in the weights"),
        ("rate", "Ranks 0 and 1 differ in lr"),
        ("file", "Rank 1 on .* failed: .*absent.jsonl"),
    ],
)
def test_a_fault_on_one_rank_is_told_once_and_loses_nothing(unbroken, tmp_path, change, message):
    arguments, expected, _ = unbroken
    shutil.copytree(expected, tmp_path / "0/run")
    other = [*arguments, *["--lr", 0.5] * (change == "rate")]
    if change == "weights":
        tiny_model("gpt2", seed=1).save_pretrained(tmp_path / "other")
        other[1] = tmp_path / "other"
    elif change != "rate":
        rows = write_rows(tmp_path / "rows.jsonl", PAIRS[1:])
        other[3] = rows if change == "data" else "absent.jsonl"
    said = run(tmp_path, [command_line(*x, "--overwrite") for x in (arguments, other)], False)
    assert len(re.findall(message, said)) == 1 and "Traceback" not in said
    assert result(tmp_path / "0/run") == result(expected)


def test_a_bad_loss_stops_all_ranks(unbroken, tmp_path):
    command = command_line(*unbroken[0], "--lr", 1e30, "--optimizer", "sgd")
    said = run(tmp_path, [command] * 2, succeeds=False)
    assert said.count("Try a lower learning rate") == 1 and "Traceback" not in said


def test_a_rank_without_mpi4py_says_so_and_ends_the_job(unbroken, tmp_path):
    lacking = after("import sys; sys.modules['mpi4py'] = None", *unbroken[0])
    said = run(tmp_path, [command_line(*unbroken[0]), lacking], succeeds=False)
    assert "Install the `mpi` extra" in said and not any(tmp_path.glob("*/run"))


def test_a_launcher_that_mpi_does_not_see_is_refused(unbroken, tmp_path):
    slurm = ["env", "-u", "PMI_SIZE", "-u", "PMI_RANK", "-u", "PMI_FD"]
    slurm += ["SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS=4", *command_line(*unbroken[0])]
    assert "rank 0 of 4, but MPI has it as 0 of 1" in run(tmp_path, [slurm], succeeds=False)
