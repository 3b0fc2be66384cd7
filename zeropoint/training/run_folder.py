"""A run's output folder: its history, its periodic checkpoints, and who may write there."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.hub.folders import check_config_is_a_models, finish_save, home_expanded, staged
from zeropoint.hub.layout import (
    ADAPTER_CONFIG,
    STATE,
    LaterFormat,
    checkpoint_files,
    is_resume_file,
)
from zeropoint.hub.source import Source, open_source
from zeropoint.hub.tensors import TensorFiles
from zeropoint.training.loop import Row
from zeropoint.training.saving import read_state

KEPT_CHECKPOINTS = 2

# Writes a checkpoint into the first folder, which is then published as the second.
Writer = Callable[[Path, Path], None]


class RunFolder:
    """The folder `path`, which `claimed` reserves for one run."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = home_expanded(path)
        self.history = self.path / "history.jsonl"
        self.plot = self.path / "loss.png"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder and lock it. If the run leaves it empty, remove it again."""
        is_new = not self.path.exists()
        with self.writing():
            self.path.mkdir(parents=True, exist_ok=True)
            lock = _lock(self.path)
        try:
            finish_save(self.path)
            check_config_is_a_models(self.path)
            yield
        finally:
            if lock is not None:
                os.close(lock)
            if is_new:
                with suppress(OSError):
                    self.path.rmdir()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Explain a failure to write."""
        try:
            yield
        except OSError as error:
            raise ZeroPointError(
                f"Can't write in {self.path}: {error.strerror}. No checkpoint was lost. Make room "
                "or allow writing there, or use another folder."
            ) from error

    def is_used(self, or_begun: bool) -> bool:
        """Whether the folder holds a model or a checkpoint, or with `or_begun` even a history."""
        begun = or_begun and self.history.exists()
        return bool(begun or self.periodic() or checkpoint_files(self.path))

    def began_afresh(self) -> bool:
        """Whether the history is there, and starts at the first step."""
        with suppress(OSError, ValueError, LookupError, TypeError), self.history.open("rb") as file:
            return json.loads(file.readline())["step"] == 1
        return False

    def checkpoint(self, step: int) -> Path:
        """Where the periodic checkpoint of a step goes."""
        return self.path / "checkpoints" / f"step-{step}"

    def periodic(self) -> list[Path]:
        """The periodic checkpoints, newest first."""
        paths = (self.path / "checkpoints").glob("step-*")
        numbered = [path for path in paths if re.fullmatch(r"step-[0-9]+", path.name)]
        return sorted(numbered, key=_step, reverse=True)

    def newest(self) -> Source | None:
        """The whole checkpoint that is furthest on, or None if there is none at all."""
        paths = self.periodic() + [self.path] * (self.path / STATE).exists()
        whole, faults = [], []
        for path in paths:
            try:
                source = open_source(path)
                step = read_state(source).section("run").section("position").integer("step")
                TensorFiles(source, "optimizer")
                TensorFiles(source, "adapter_model" if source.has(ADAPTER_CONFIG) else "model")
                whole.append((step, source))
            except LaterFormat:
                raise
            except ZeroPointError as error:
                faults.append(error)
        if faults and not whole:
            raise ZeroPointError(f"No checkpoint in {self.path} can be resumed. {faults[0]}")
        for fault in faults:
            notice(f"Passing over a checkpoint that is not whole. {fault}")
        return max(whole, key=lambda pair: pair[0])[1] if whole else None

    def clear(self) -> None:
        """Forget an earlier run. The model at the top stays until a new one replaces it."""
        with self.writing():
            for name in reversed(list(filter(is_resume_file, checkpoint_files(self.path)))):
                (self.path / name).unlink()
            for path in reversed(self.periodic()):
                _remove(path)
            self.history.unlink(missing_ok=True)
            self.plot.unlink(missing_ok=True)

    def save(self, step: int, write: Writer) -> Path:
        """Add a periodic checkpoint, and only then remove the oldest."""
        path = self.checkpoint(step)
        with staged(path) as staging:
            write(staging, path)
        with self.writing():
            # One with a higher number was passed over as damaged, and must not count as newer.
            for old in [p for p in self.periodic() if _step(p) <= step][KEPT_CHECKPOINTS:]:
                _remove(old)
        return path

    def rewind_history(self, step: int) -> list[Row]:
        """Cut history.jsonl back to `step`, where a run resumes, and return its rows."""
        rows: list[Row] = []
        with self.writing(), self.history.open("a+b") as file:
            file.seek(0)
            size = 0
            with suppress(ValueError, LookupError, TypeError):  # A kill can leave half a line.
                for line in file:
                    if not line.endswith(b"\n") or (row := json.loads(line))["step"] > step:
                        break
                    rows.append(row)
                    size += len(line)
            file.truncate(size)
        return rows


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _remove(checkpoint: Path) -> None:
    """Rename first, so that a kill can't leave part of a checkpoint under its own name."""
    doomed = checkpoint.with_name(".removing")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(checkpoint.rename(doomed), ignore_errors=True)


def _lock(folder: Path) -> int | None:
    """An open descriptor that holds a lock until the process ends, where the system has locks."""
    if os.name != "posix":
        return None
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise ZeroPointError(f"Another run is writing to {folder}. Use another folder.") from None
    except OSError:
        notice(f"{folder} can't be locked, so take care to start only one run there.")
    return descriptor
