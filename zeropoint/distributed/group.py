"""The processes that train one model together. Without an MPI launcher there is one."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.launcher import launch
from zeropoint.base.optional import is_installed
from zeropoint.base.version import __version__

if TYPE_CHECKING:
    import numpy as np

Value = TypeVar("Value")


class ProcessGroup:
    """A job of one process. base/mpi.py has the subclass for several.

    Every rank must make the same calls in the same order. `what` names a call, as in "saving", so
    that ranks which have come to different ones raise an error and don't wait for ever.
    """

    rank = 0
    size = 1
    on_host = 1  # the ranks on this machine
    is_acting = False  # whether this rank is inside an action of `lead`

    @property
    def is_lead(self) -> bool:
        """Whether this is the rank that writes, logs and pushes."""
        return self.rank == 0

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error that leaves this block on one rank is raised on all, or ends the job."""
        yield

    def gather(self, what: str, value: Value) -> list[Value]:
        """Each rank's `value`, which should be small."""
        return [value]

    def lead(self, what: str, action: Callable[[], Value]) -> Value:
        """Do `action` on the lead, as if it were the only rank, and give all ranks the result."""
        return action()

    def check_same(self, describe: Callable[[], Mapping[str, Any]]) -> None:
        """Raise unless all ranks give the same facts. One alone is spared finding them."""
        if self.size == 1:
            return
        first, *others = self.gather("starting", {"ZeroPoint's version": __version__, **describe()})
        for rank, facts in enumerate(others, start=1):
            if differing := [key for key in {**first, **facts} if first.get(key) != facts.get(key)]:
                raise ZeroPointError(
                    f"Ranks 0 and {rank} differ in {listing(differing)}. Give every rank the same "
                    "command, data and model, and seed whatever is random."
                )

    # The rest move contiguous arrays in place. They don't notice an error on another rank, so a
    # run of them must follow a `gather`.

    def broadcast(self, array: np.ndarray, source: int = 0) -> None:
        """Give every rank's `array` the values that it has on `source`."""

    def move(self, array: np.ndarray, source: int, target: int) -> None:
        """Give `array` on `target` the values that it has on `source`. Only those two call."""

    def swap(self, sent: np.ndarray, sizes: Sequence[int], received: np.ndarray, size: int) -> None:
        """Send each other rank r the first sizes[r] of sent[r], and get `size` in received[r]."""

    def pool(self, rows: np.ndarray, sizes: Sequence[int]) -> None:
        """Give all ranks the first sizes[r] of rows[r], as rank r has them."""


ALONE = ProcessGroup()


def world() -> ProcessGroup:
    """The ranks of this job. Under a launcher, the first call waits for all of them."""
    if launch().size == 1:
        return ALONE
    ranks = _joined()
    return ALONE if ranks.is_acting else ranks


@functools.cache
def _joined() -> ProcessGroup:
    if launch() == (0, None) and not is_installed("mpi4py"):
        return ALONE  # This may be a job of one. If it is not, the others say what is missing.
    from zeropoint.distributed.mpi import join

    return join()


@atexit.register
def _end_job_after_early_error() -> None:
    """MPICH has the others wait for a rank that never joins them, unless a signal ends it."""
    attempts = _joined.cache_info()
    has_failed = attempts.misses or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))
    if has_failed and not attempts.currsize and launch().size != 1 and "PMI_FD" in os.environ:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        time.sleep(0.2)  # for the launcher to pass on the error's message
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
