"""Faults of the machine that a command runs on. Those of the Hub are in tests/hub."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import zeropoint
from tests.tiny import command_line, run_command, write_rows
from zeropoint import ZeroPoint

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}


def test_spaces_and_accents_on_a_terminal_that_is_not_utf8(base, tmp_path):
    home = tmp_path / "mes modèles [1]"
    shutil.copytree(base, home / "bâse")
    flags = ["--data", write_rows(home / "les données.jsonl"), "--out", home / "résultat 1"]
    environment = os.environ | ASCII | {"ZEROPOINT_BACKEND": "numpy"}
    run_command("finetune", home / "bâse", *flags, "--lora", 2, "--steps", 2, env=environment)
    assert "sultat 1" in run_command("info", home / "résultat 1", env=environment).stdout
    command = command_line("generate", home / "résultat 1", "café")
    done = subprocess.run(command, env=environment, capture_output=True)
    assert done.stderr.count(b"\n") == 1 and b"encoding of the terminal" in done.stderr


def test_a_read_only_cache_serves_a_branch_that_has_moved(hub, base, monkeypatch, caplog):
    cached = hub.add_repo("me/tiny", base)
    ZeroPoint.from_pretrained("me/tiny")
    newer = hub.add_repo("me/tiny", {"notes.txt": b"New"})
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # Root may write anywhere.
        assert ZeroPoint.from_pretrained("me/tiny")._provenance.loaded.commit == cached
    assert "has a newer commit" in caplog.text
    assert ZeroPoint.from_pretrained("me/tiny")._provenance.loaded.commit == newer


def add_one(x):
    return x + 1


@pytest.fixture
def jit(tmp_path, monkeypatch):
    numba = pytest.importorskip("numba")
    from zeropoint.kernels.numba import jit

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return jit


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
def test_a_damaged_kernel_cache_is_made_anew(jit, tmp_path, ending):
    assert jit.compiled(add_one)(1) == 2
    [path] = tmp_path.rglob(f"*.{ending}")
    path.write_bytes(path.read_bytes()[:40])
    assert jit.compiled(add_one)(1) == 2
    kernel = jit.compiled(add_one)
    assert kernel(1) == 2 and kernel._latest.stats.cache_hits


def allocate(part, parts, size, out):
    out[part] = np.ones(size)[-1]


@pytest.mark.parametrize("parts", [1, 2])
def test_a_kernel_that_gets_no_memory_says_so(jit, monkeypatch, parts):
    from zeropoint.kernels.numba.pool import launch_parts

    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # Numba prints the error too.
    kernel, out = jit.compiled(allocate), np.zeros(parts)
    with pytest.raises(MemoryError):
        launch_parts(kernel, parts, 1 << 55, out)
    launch_parts(kernel, parts, 5, out)
    assert out.all()


def test_kept_kernels_stay_apart_on_a_disk_that_ignores_case(jit, tmp_path):
    from zeropoint.kernels.numba.pool import launch_parts

    kernel = jit.compiled(allocate)
    for dtype in np.int8, np.uint8:
        launch_parts(kernel, 1, 5, np.zeros(1, dtype))
    assert len({path.name.lower() for path in tmp_path.rglob("*.nbc")}) == 2


CHANGED_HELPER = """
import numpy as np
from zeropoint import functional as F
print(F.swiglu(np.ones(2, np.float32)).item())
"""


def test_a_change_to_a_helpers_file_is_compiled(tmp_path):
    pytest.importorskip("numba")
    package = shutil.copytree(
        Path(zeropoint.__file__).parent, tmp_path / "zeropoint", ignore=lambda *_: ["__pycache__"]
    )

    def result():
        environment = os.environ | {"PYTHONPATH": str(tmp_path), "ZEROPOINT_BACKEND": "numba"}
        command = [sys.executable, "-c", CHANGED_HELPER]
        return float(subprocess.check_output(command, cwd=tmp_path, env=environment))

    assert result() == pytest.approx(0.7311, abs=1e-4)
    old, new = "return float32(1) / (float32(1) + exp", "return float32(10) / (float32(1) + exp"
    [path] = [x for x in package.glob("kernels/*/*.py") if old in x.read_text()]
    path.write_text(path.read_text().replace(old, new))
    assert result() == pytest.approx(7.311, abs=1e-3)


@pytest.mark.parametrize(
    ("step", "number"),
    [
        ("IndexDataCacheFile._save_data", errno.ENOSPC),
        ("_CacheLocator.ensure_cache_path", errno.EROFS),
    ],
)
def test_kernels_run_when_they_cannot_be_kept(jit, monkeypatch, caplog, step, number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(f"numba.core.caching.{step}", fail)
    assert jit.compiled(add_one)(1) == 2 and "Set NUMBA_CACHE_DIR" in caplog.text
