"""A run's output folder: its history, its periodic checkpoints, and who may write there."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.launcher import launch
from zeropoint.base.notices import notice
from zeropoint.hub.folders import (
    check_config_is_a_models,
    checked_path,
    finish_save,
    folder_lock,
    staged,
)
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


class RunFolder:
    """The folder `path`, which `claimed` reserves for one run."""

    def __init__(self, path: str | PathLike[str]) -> None:
        checks.instance("The folder", path, str | PathLike, "a path")
        self.path = checked_path(path) if launch().rank == 0 else Path(path)  # Only it goes there.
        self.history = self.path / "history.jsonl"
        self.plot = self.path / "loss.png"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder and lock it. If the run leaves it empty, remove it again."""
        with ExitStack() as stack:
            with self.writing():
                is_new = not self.path.exists()
                if not (is_new or self.path.is_dir()):
                    raise ZeroPointError(f"Can't write in {self.path}: it is a file, not a folder.")
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(self.path))
            try:
                finish_save(self.path)
                check_config_is_a_models(self.path)
                yield
            finally:
                stack.close()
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

    def check_room_for_model(self, overwrite: bool) -> None:
        """Find out now, and not after long work, if a model can't go here."""
        if not overwrite and (checkpoint_files(self.path) or any(self.path.glob("*.safetensors"))):
            raise ZeroPointError(
                f"{self.path} holds a model. Give another folder, or "
                f"{checks.option('overwrite', True)}."
            )
        with staged(self.path):
            pass

    def holds_model(self) -> bool:
        """Whether there is a model at the top, or a periodic checkpoint."""
        return bool(self.periodic() or checkpoint_files(self.path))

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

    def prune(self, step: int) -> None:
        """Remove the oldest periodic checkpoints, now that `step` is saved."""
        with self.writing():
            # One with a higher number was passed over as damaged, and must not count as newer.
            for old in [p for p in self.periodic() if _step(p) <= step][KEPT_CHECKPOINTS:]:
                _remove(old)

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


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a lock on `folder` that ends with the process. Raise if another run holds it."""
    with ExitStack() as stack:
        try:
            _lock(folder, stack)
        except (BlockingIOError, TimeoutError):
            raise ZeroPointError(
                f"Another run is writing to {folder}. Use another folder."
            ) from None
        except OSError:
            notice(f"{folder} can't be locked, so take care to start only one run there.")
        yield


def _lock(folder: Path, stack: ExitStack) -> None:
    try:
        stack.enter_context(folder_lock(folder, wait=False))
    except ImportError:  # Windows can't lock a folder, so a file in it is locked.
        from filelock import FileLock

        stack.enter_context(FileLock(folder / ".zeropoint-lock", timeout=0))
