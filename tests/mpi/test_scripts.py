"""Users' scripts under mpiexec: saving, resuming, and the ways in which one rank can go wrong."""

import re

import pytest

from tests.mpi.launch import run, script
from zeropoint import Model


def test_only_the_lead_saves_and_pushes(hub, tmp_path):
    hub.log_in()
    code = """
model, language = dense(), tiny_model()
model.fit(X, Y, callbacks=[At(8, lambda loop: model.save("during"))], **QUIET)
model.save("after")
language.save_pretrained("base")
language.finetune(PAIRS, out="run", lora=2, steps=2)
urls = [model.push_to_hub("me/dense").commit_url, language.push_to_hub("me/lora").commit_url]
assert world().gather("comparing", urls) == [urls, urls]
if RANK == 0:
    model.evaluate(X, Y)
    model.save("alone")
"""
    run(tmp_path, [script(code)] * 2)
    assert not any((tmp_path / "1").iterdir())
    saved = [tmp_path / "0" / name for name in ("during", "after", "alone")]
    assert len({(folder / "optimizer.safetensors").read_bytes() for folder in saved}) == 1
    assert Model.load("me/dense").updater.optimizer.t == 8
    assert "adapter_model.safetensors" in hub.files("me/lora")


def test_fit_resumes_from_the_leads_folder_bit_for_bit(tmp_path):
    code = """
import signal
from zeropoint import Checkpoint, EarlyStopping

def fit(folder, *more):
    model = compiled(optimizer=optim.Updater(optim.Adam(), averager=optim.ModelAverager(decay=0.9)))
    callbacks = [Checkpoint(folder), EarlyStopping(restore_best_weights=True), *more]
    model.fit(X, Y, 3, validation_data=(X, Y), callbacks=callbacks, resume=True, **QUIET)
    return everything(model)

try:
    fit("broken", At(11, lambda loop: signal.raise_signal(signal.SIGINT), [1]))
except KeyboardInterrupt:
    np.testing.assert_equal(fit("broken"), fit("whole"))
"""
    assert run(tmp_path, [script(code)] * 2).count("Resuming from step 11") == 1
    assert not any((tmp_path / "1").iterdir())


def test_an_error_is_raised_on_every_rank_and_the_script_can_go_on(tmp_path):
    code = """
def fit(*callbacks, x=X):
    return caught(lambda: dense().fit(x, Y, callbacks=callbacks, **QUIET))

assert "invalid literal" in fit(At(2, lambda loop: int("x"), [1]))
assert "differ in the data" in fit(x=X + RANK)
assert "differ in the weights" in caught(lambda: tiny_model(seed=RANK).finetune(PAIRS))
assert "is divided among" in fit(At(2, lambda loop: loop.updater.state_dict(), [0]))
assert "make the same calls" in fit(At(2, lambda loop: loop.model.save("m"), [0]))
Path("file").touch()
assert "it is a file" in caught(lambda: tiny_model().save_pretrained("file"))
rows = list(zip(X, Y))[: 50 - 20 * RANK]
assert "at step 5" in caught(lambda: dense().fit(rows, shuffle=False, **QUIET))
dense().fit(X, Y, **QUIET)
"""
    run(tmp_path, [script(code)] * 2)


def test_ranks_on_one_host_take_a_share_of_its_cores(tmp_path):
    code = """
from zeropoint.base.threads import thread_count

cores = thread_count()
world()
assert thread_count() == max(cores // 2, 1)
"""
    run(tmp_path, [script(code)] * 2, ZEROPOINT_THREADS="")


FIT = "dense().fit(X, Y, callbacks=[At(2, lambda loop: {}, [{}])], **QUIET)"
FAULTS = {
    "before joining": ("assert RANK == 0, 'no file'\ndense().fit(X, Y)", "no file"),
    "between fits": ("world()\nassert RANK == 0, 'no file'\ndense().fit(X, Y)", "Rank 1 .*no file"),
    "an early exit": ("world()\nRANK and exit()\ndense().fit(X, Y)", "rank 1 is at the end"),
    "while the other is busy": (
        "import time, zeropoint.distributed.mpi as mpi\nmpi.GRACE_SECONDS = 0.2\n"
        + FIT.format("1 / 0 if RANK else time.sleep(1000)", "0, 1"),
        "Rank 1 .*ZeroDivisionError",
    ),
    "stuck": (
        "import time\n"  # Only now is the limit short, so that a slow start can't reach it.
        + FIT.format("time.sleep(1000) if RANK else setattr(world(), '_timeout', 1)", "0, 1"),
        "did not answer for 1 s",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_the_job_with_its_message(tmp_path, fault):
    code, message = FAULTS[fault]
    assert re.search(message, run(tmp_path, [script(code)] * 2, succeeds=False))
