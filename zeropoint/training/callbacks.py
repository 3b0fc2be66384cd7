"""The callbacks that `finetune`, `train` and `fit` share."""

import json
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.base.optional import is_installed
from zeropoint.nn import Module
from zeropoint.plots import plot_curves
from zeropoint.training.batches import Batches
from zeropoint.training.loop import Callback, Loop, Row, evaluate
from zeropoint.training.run_folder import RunFolder
from zeropoint.training.workers import Objective


class Validation(Callback):
    """Adds `val_loss` and the metrics to the row, and passes them to `on_results`.

    It runs every `every` steps and after the last one, or if that is None, after each epoch.
    """

    def __init__(
        self,
        objective: Objective,
        batches: Batches,
        every: int | None,
        on_results: Callable[[Row], None],
    ) -> None:
        self.objective, self.batches = objective, batches
        self.every, self.on_results = every, on_results

    def measure(self, loop: Loop) -> Row:
        """The mean loss and metrics of the model as it is now."""
        results = evaluate(loop.model, self.objective, self.batches, ranks=loop.ranks)
        self.on_results(results)
        return results

    def on_step(self, loop: Loop, row: Row) -> None:
        position = loop.position
        if loop.finished or (position.step % self.every if self.every else position.batch) == 0:
            row.update({f"val_{name}": value for name, value in self.measure(loop).items()})


class Checkpoint(Callback):
    """Saves after each epoch, on Ctrl+C, and if `every` is given, every that many steps.

    The latest two are kept in `folder`/checkpoints, where `fit(resume=True)` finds them. The
    final model goes in `folder` itself. Another run's folder is used only with `overwrite`.
    """

    _each_epoch = True
    _keeps_history = False  # whether a history.jsonl in the folder is the run's

    def __init__(
        self, folder: str | PathLike[str], every: int | None = None, overwrite: bool = False
    ) -> None:
        self.folder, self.overwrite = RunFolder(folder), overwrite
        self.every = None if every is None else checks.integer("every", every)
        self._owner: Module | None = None  # the model that it last saved

    @contextmanager
    def during(self, loop: Loop) -> Iterator[None]:
        self._owner, self._saved_step = loop.model, loop.position.step
        yield
        if loop.position.step != self._saved_step and (loop.stopped or self._each_epoch):
            self._save(loop)

    def on_step(self, loop: Loop, row: Row) -> None:
        # At the end of an epoch, wait until the other callbacks' `on_epoch` has run.
        if self._is_due(loop) and loop.position.batch:
            self._save(loop)

    def on_epoch(self, loop: Loop) -> None:
        if self._is_due(loop) or self._each_epoch:
            self._save(loop)

    def _is_due(self, loop: Loop) -> bool:
        return self.every is not None and loop.position.step % self.every == 0

    def _save(self, loop: Loop) -> None:
        """Save the current step, unless that has been done. Then remove the oldest checkpoint."""
        assert loop.snapshot is not None
        step, on_rank_0 = loop.position.step, loop.ranks.on_rank_0
        path = self.folder.checkpoint(step)
        if step != self._saved_step or not on_rank_0("looking for a checkpoint", path.exists):
            loop.check_weights()
            loop.snapshot(loop).save(path)
            on_rank_0("removing a checkpoint", lambda: self.folder.prune(step))
            self._saved_step = step

    def _overwrite_option(self) -> str:
        return "Checkpoint(overwrite=True)"


class StepCheckpoint(Checkpoint):
    """That of `finetune` and `train`, which count in steps: the end of an epoch saves nothing."""

    _each_epoch, _keeps_history = False, True

    def _overwrite_option(self) -> str:
        return checks.option("overwrite", True)


class HistoryFile(Callback):
    """Keeps every step's row in `rows`, and in the history.jsonl of `folder` if there is one."""

    def __init__(self, folder: RunFolder | None) -> None:
        self.folder = folder
        self.rows: list[Row] = []

    @contextmanager
    def during(self, loop: Loop) -> Iterator[None]:
        folder = self.folder = self.folder if loop.ranks.rank == 0 else None
        self.rows = loop.ranks.on_rank_0(
            "reading the history",
            lambda: folder.rewind_history(loop.position.step) if folder else [],
        )
        yield

    def on_step(self, loop: Loop, row: Row) -> None:
        self.rows.append(row)
        if self.folder is not None:
            with self.folder.writing(), self.folder.history.open("ab") as file:
                file.write(json.dumps(row).encode() + b"\n")

    def plot(self) -> None:
        """Draw the losses into the folder, if the `plot` extra is installed."""
        if not (self.folder and self.rows and is_installed("matplotlib")):
            return
        curves = {
            name: [(row["step"], row[key]) for row in self.rows if key in row]
            for name, key in (("training", "loss"), ("validation", "val_loss"))
        }
        try:
            plot_curves(self.folder.plot, curves, "step", "loss")
        except ZeroPointError as error:  # The model is saved, and may yet have to be pushed.
            notice(str(error))


class ProgressBar(Callback):
    """Shows the recent loss, the speed in `unit`s a second and the time left, on standard error."""

    def __init__(self, steps: int | None, unit: str) -> None:
        self.steps, self.unit = steps, unit

    @contextmanager
    def during(self, loop: Loop) -> Iterator[None]:
        from tqdm import tqdm

        self._recent: deque[tuple[float, int, float]] = deque(maxlen=20)  # seconds, count, loss
        self._validation = ""
        self._clock = time.perf_counter()
        with tqdm(
            total=self.steps,
            initial=loop.position.step,
            bar_format="step {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}",
            mininterval=0.2 if sys.stderr.isatty() else 20,  # A log needs only a few lines.
            maxinterval=60,
            miniters=1,
            smoothing=0.05,
            disable=loop.ranks.rank != 0,
        ) as self._bar:
            yield

    def on_step(self, loop: Loop, row: Row) -> None:
        now, count = time.perf_counter(), sum(output.count for output in loop.outputs)
        self._recent.append((now - self._clock, count, row["loss"]))
        self._clock = now
        if "val_loss" in row:
            self._validation = f", validation {row['val_loss']:.3f}"
        seconds, counts, losses = map(sum, zip(*self._recent, strict=True))
        loss = f"loss {losses / len(self._recent):.3f}{self._validation}"
        self._bar.set_postfix_str(f"{loss}, {counts / seconds:,.0f} {self.unit}/s", refresh=False)
        self._bar.update()


class Interruption(Callback):
    """On Ctrl+C or SIGTERM, lets the step end and the later callbacks save it, and then exits.

    A second signal acts at once. A signal to one rank stops all.
    """

    @contextmanager
    def during(self, loop: Loop) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()  # Only it gets signals.
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = {number: signal.getsignal(number) for number in numbers}
        received: list[int] = []

        def restore() -> None:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

        def stop(number: int, frame: object) -> None:
            # A scheduler and a launcher may each pass the same SIGTERM on to a rank.
            if loop.ranks.size == 1 or number == signal.SIGINT:
                restore()
            received.append(number)
            loop.stop = True
            notice("\nStopping after this step. Press Ctrl+C again to stop at once.")

        for number in numbers:
            signal.signal(number, stop)
        try:
            yield
            anywhere = [n for each in loop.ranks.gather("ending the run", received) for n in each]
        finally:
            restore()
        if first := next(iter(anywhere or received), None):
            raise KeyboardInterrupt if first == signal.SIGINT else SystemExit(128 + first)
