"""Callbacks for `fit`. One of your own subclasses Callback, and finds the model at `loop.model`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from typing import TYPE_CHECKING, cast

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.distributed import world
from zeropoint.distributed.data_parallel import broadcast_checkpoint
from zeropoint.hub.folders import staged
from zeropoint.hub.source import Source
from zeropoint.keras import saving
from zeropoint.keras.history import Progress
from zeropoint.training.callbacks import Saver
from zeropoint.training.loop import Callback, Loop, Row
from zeropoint.training.run_folder import RunFolder

if TYPE_CHECKING:
    from zeropoint.keras.model import Model


class EarlyStopping(Callback):
    """Stops once `monitor` has not improved by more than `min_delta` for `patience` epochs.

    By default an accuracy or a similarity should rise, and anything else should fall.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 0,
        min_delta: float = 0.0,
        mode: str = "auto",
        restore_best_weights: bool = False,
    ) -> None:
        self.monitor, self.patience = monitor, checks.integer("patience", patience, least=0)
        self.min_delta = checks.number("min_delta", min_delta)
        self.restore_best_weights = restore_best_weights
        should_rise = "accuracy" in monitor or "similarity" in monitor
        self._sign = checks.choice(
            "mode", mode, {"auto": -1 if should_rise else 1, "min": 1, "max": -1}
        )

    def _check(self, keys: list[str]) -> None:
        """Raise unless `monitor` is among the `keys` that an epoch will give."""
        if self.monitor not in keys:
            raise ZeroPointError(
                f"EarlyStopping watches {self.monitor}, and this fit gives {listing(keys, 20)}. "
                "Set monitor= to one of those, or pass validation_data."
            )

    @contextmanager
    def during(self, loop: Loop) -> Iterator[None]:
        progress = _progress(loop)
        loop.stop |= self._has_stalled(progress)  # A resumed run may have stopped already.
        yield
        if has_stalled := self._has_stalled(progress) and not loop.finished:
            best = loop.position.epoch - self._since_best(progress)
            notice(f"Stopped early: {self.monitor} was best in epoch {best}.")
        if (has_stalled or loop.finished) and self.restore_best_weights and progress.best_weights:
            loop.model.load_state_dict(progress.best_weights)

    def on_epoch(self, loop: Loop) -> None:
        progress = _progress(loop)
        if self.restore_best_weights and self._since_best(progress) == 0:
            progress.best_weights = loop.model.state_dict()
        loop.stop |= self._has_stalled(progress)

    def _has_stalled(self, progress: Progress) -> bool:
        return self._since_best(progress) >= max(self.patience, 1)

    def _since_best(self, progress: Progress) -> int:
        """Read from the history, so that a resumed run needs no state of this callback's."""
        best, waited = math.inf, 0
        for row in progress.epochs[progress.first_epoch :]:
            value = self._sign * row.get(self.monitor, math.nan)
            best, waited = (value, 0) if value < best - self.min_delta else (best, waited + 1)
        return waited


class Checkpoint(Callback):
    """Saves after each epoch, on Ctrl+C, and if `every` is given, every that many steps.

    The latest two are kept in `folder`/checkpoints, where `fit(resume=True)` finds them. The
    final model goes in `folder` itself. Another run's folder is used only with `overwrite`.
    """

    def __init__(
        self, folder: str | PathLike[str], every: int | None = None, overwrite: bool = False
    ) -> None:
        self.folder, self.overwrite = RunFolder(folder), overwrite
        self.every = None if every is None else checks.integer("every", every)
        self._owner: Model | None = None

    @contextmanager
    def _claimed(self, model: Model, resume: bool) -> Iterator[None]:
        """Hold the folder for a whole fit. With `resume`, load its newest checkpoint first."""
        saving.describe_model(model)  # What can't be saved shows now, not after an epoch.
        model.updater.get_config()
        ranks = world()
        with ExitStack() as stack:
            ranks.on_rank_0("claiming a folder", lambda: stack.enter_context(self.folder.claimed()))
            with broadcast_checkpoint(
                ranks, lambda: self._find(model, resume), with_optimizer=True
            ) as newest:
                if newest:
                    saving.restore(model, newest)
                    notice(f"Resuming from step {model._progress.position.step}, in {newest.name}.")
            yield
            ranks.on_rank_0("saving", lambda: self._write_result(model))

    def _find(self, model: Model, resume: bool) -> Source | None:
        """The checkpoint to resume. If there is none, the folder is made ready for a new run."""
        if resume and (newest := self.folder.newest()):
            return newest
        if self._owner is not model and self.folder.is_used(or_begun=False):
            if not self.overwrite:
                raise ZeroPointError(
                    f"{self.folder.path} already holds a model or a run. Choose another "
                    "folder, or use fit(resume=True) or Checkpoint(overwrite=True)."
                )
            self.folder.clear()
        return None

    def _write_result(self, model: Model) -> None:
        with staged(self.folder.path) as staging:
            saving.write(model, staging, self.folder.path)

    @contextmanager
    def during(self, loop: Loop) -> Iterator[None]:
        self._owner, first_step = cast("Model", loop.model), loop.position.step
        write = functools.partial(saving.write, self._owner, with_best=True)
        self._saver = Saver(self.folder, write, first_step)
        yield
        if loop.position.step != first_step:
            self._saver.save(loop)

    def on_step(self, loop: Loop, row: Row) -> None:
        # At the end of an epoch, the other callbacks are yet to have their say.
        if self.every and loop.position.step % self.every == 0 and loop.position.batch:
            self._saver.save(loop)

    def on_epoch(self, loop: Loop) -> None:
        self._saver.save(loop)


def _progress(loop: Loop) -> Progress:
    return cast("Model", loop.model)._progress
