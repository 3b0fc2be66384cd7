"""The processes that train one model together. Without an MPI launcher there is one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.version import __version__

if TYPE_CHECKING:
    import numpy as np

Value = TypeVar("Value")


class ProcessGroup:
    """A job of one process. mpi.py has the subclass for several.

    Every rank must make the same calls in the same order. `what` names a call, as in "saving", so
    that ranks which have come to different ones raise an error and don't wait for ever.
    """

    rank = 0
    size = 1
    on_host = 1  # the ranks on this machine
    is_alone = False  # whether this rank is inside an action of `on_rank_0`

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error that leaves this block on one rank is raised on all, or ends the job."""
        yield

    def gather(self, what: str, value: Value) -> list[Value]:
        """Each rank's `value`, which should be small."""
        return [value]

    def on_rank_0(self, what: str, action: Callable[[], Value]) -> Value:
        """Do `action` on rank 0, as if it were the only rank, and give all ranks the result."""
        return action()

    def check_same(self, describe: Callable[[], Mapping[str, Any]]) -> None:
        """Raise unless all ranks give the same facts. A single rank never calls `describe`."""
        if self.size == 1:
            return
        first, *others = self.gather("starting", {"ZeroPoint's version": __version__, **describe()})
        for rank, facts in enumerate(others, start=1):
            if differing := [key for key in {**first, **facts} if first.get(key) != facts.get(key)]:
                raise ZeroPointError(
                    f"Ranks 0 and {rank} differ in {listing(differing)}. Give every rank the same "
                    "command, data and model, and seed whatever is random."
                )

    # These collectives work on contiguous arrays, in place. They don't notice an error on another
    # rank, so a series of them must follow a `gather`.

    def broadcast(self, array: np.ndarray, source: int = 0) -> None:
        """Give every rank's `array` the values that it has on `source`."""

    def send(self, array: np.ndarray, source: int, target: int) -> None:
        """Give `array` on `target` the values that it has on `source`. Only those two call."""

    def all_to_all(
        self, sent: np.ndarray, sizes: Sequence[int], received: np.ndarray, size: int
    ) -> None:
        """Send each other rank r the first sizes[r] of sent[r], and get `size` in received[r]."""

    def all_gather(self, rows: np.ndarray, sizes: Sequence[int]) -> None:
        """Give all ranks the first sizes[r] of rows[r], as rank r has them."""


ALONE = ProcessGroup()
