import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from tests.tiny import PAIRS, tiny_model
from zeropoint.base import machine
from zeropoint.base.threads import thread_count, using_threads

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's own files")


def run_python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@linux
@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({}, 8),
    ],
)
def test_a_container_limits_the_cores(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8))
    assert machine.core_count() == cores


@linux
def test_a_container_limits_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    assert machine.free_memory() > 1000
    (tmp_path / "memory.max").write_text("1000")
    assert machine.free_memory() == 0


@linux
def test_affinity_limits_the_threads():
    run_python("""
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from zeropoint.base.threads import thread_count
assert thread_count() == 1
""")


def blas_threads():
    """Of NumPy's BLAS. SciPy brings its own, which Numba may load at any time."""
    pools = [pool for pool in threadpool_info() if "scipy.libs" not in pool["filepath"]]
    return [pool["num_threads"] for pool in pools if pool["user_api"] == "blas"]


def test_thread_limits_end_with_their_scope(monkeypatch):
    before = blas_threads()
    monkeypatch.setenv("ZEROPOINT_THREADS", "1")
    with using_threads():
        assert thread_count() == 1 and set(blas_threads()) <= {1}
    monkeypatch.delenv("ZEROPOINT_THREADS")
    tiny_model().finetune(PAIRS, steps=1)
    assert blas_threads() == before


def test_the_cap_holds_from_any_thread_and_the_setting_comes_back(monkeypatch):
    def capped():
        with using_threads():
            return blas_threads()

    def overlap(entered, left):
        with using_threads():
            entered.set()
            left.wait()

    with threadpool_limits(2, "blas"):
        if blas_threads() != [2]:
            pytest.skip("This BLAS can't be given two threads.")
        monkeypatch.setenv("ZEROPOINT_THREADS", "1")
        with ThreadPoolExecutor(1) as other:
            assert capped() == other.submit(capped).result() == [1]
            entered, left = threading.Event(), threading.Event()
            with using_threads():
                last = other.submit(overlap, entered, left)
                entered.wait()
            left.set()
            last.result()
        assert blas_threads() == [2]


def test_importing_changes_no_setting_of_the_process():
    run_python("""
import gc, logging, os, signal, sys, threading
import numpy as np
from threadpoolctl import threadpool_info

def settings():
    return (
        dict(os.environ), np.geterr(), np.get_printoptions(), np.random.get_state()[1].tolist(),
        threadpool_info(), gc.get_threshold(), sys.getrecursionlimit(), sys.getswitchinterval(),
        signal.getsignal(signal.SIGINT), list(logging.root.handlers), threading.active_count(),
    )

before = settings()
from zeropoint import *
assert settings() == before
""")


def test_threads_may_be_the_first_to_generate(base):
    run_python(f"""
from concurrent.futures import ThreadPoolExecutor
from zeropoint import ZeroPoint
model = ZeroPoint.from_pretrained({str(base)!r})
texts = list(ThreadPoolExecutor(3).map(lambda p: model.generate(p, max_new_tokens=5), "abc"))
assert texts == [model.generate(prompt, max_new_tokens=5) for prompt in "abc"]
""")


@linux
def test_a_forked_child_can_generate(base):
    run_python(f"""
import os
from zeropoint import ZeroPoint
model = ZeroPoint.from_pretrained({str(base)!r})
text = model.generate("Hi", max_new_tokens=5)
if os.fork() == 0:
    os._exit(model.generate("Hi", max_new_tokens=5) != text)
assert os.wait()[1] == 0
""")
