"""Callbacks that any run can use."""

import json
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from zeropoint.base.notices import notice
from zeropoint.distributed.group import ALONE, ProcessGroup
from zeropoint.optim.updater import NotFinite
from zeropoint.training.loop import Callback, Loop, Row
from zeropoint.training.run_folder import RunFolder, Writer


class Validation(Callback):
    """Adds the results of `measure` to the row, as `val_loss` and so on, every `every` steps."""

    def __init__(self, measure: Callable[[], Row], every: int) -> None:
        self.measure, self.every = measure, every

    def on_step(self, loop: Loop, row: Row) -> None:
        if loop.position.step % self.every == 0 or loop.finished:
            row.update({f"val_{name}": value for name, value in self.measure().items()})


class HistoryFile(Callback):
    """Keeps every step's row in `rows`, and in the history.jsonl of `folder` if there is one."""

    def __init__(self, folder: RunFolder | None, step: int, ranks: ProcessGroup = ALONE) -> None:
        self.folder = folder if ranks.rank == 0 else None
        self.rows: list[Row] = ranks.on_rank_0(
            "reading the history", lambda: [] if folder is None else folder.rewind_history(step)
        )

    def on_step(self, loop: Loop, row: Row) -> None:
        self.rows.append(row)
        if self.folder is not None:
            with self.folder.writing(), self.folder.history.open("ab") as file:
                file.write(json.dumps(row).encode() + b"\n")


class Saver:
    """Writes the periodic checkpoints of a run that is now at `step`."""

    def __init__(self, folder: RunFolder, write: Writer, step: int) -> None:
        self.folder, self._write, self._saved_step = folder, write, step

    def save(self, loop: Loop) -> Path:
        """Save the current step, unless that has been done, and say where it is."""
        step = loop.position.step
        path = self.folder.checkpoint(step)
        if step != self._saved_step or not loop.ranks.on_rank_0(
            "looking for a checkpoint", path.exists
        ):
            loop.check_weights()
            loop.save(lambda: self.folder.save(step, self._write))
            self._saved_step = step
        return path


class SaveEvery(Callback):
    """Saves every `every` steps, and when a run is stopped early."""

    def __init__(self, saver: Saver, every: int) -> None:
        self.saver, self.every = saver, every

    @contextmanager
    def during(self, loop: Loop) -> Iterator[None]:
        try:
            yield
        except NotFinite as error:
            good = self.saver.folder.periodic()
            kept = f"The last good checkpoint is {good[0]}." if good else "No checkpoint was saved."
            raise NotFinite(f"{error} {kept}") from None
        if loop.stopped and loop.position.step:
            notice(f"Saved in {self.saver.save(loop)}. Add --resume to the same command to go on.")

    def on_step(self, loop: Loop, row: Row) -> None:
        if loop.position.step % self.every == 0:
            self.saver.save(loop)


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
        now, count = time.perf_counter(), sum(outcome.count for outcome in loop.outcomes)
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
