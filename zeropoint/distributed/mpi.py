"""Several ranks, on mpi4py.

Ranks agree on everything at sync points: an all-gather of the name of the call that each is in,
and a value. A rank that fails sends its error at the next one, so that all raise it and unwind in
order. If the others don't get there soon, it prints the error and has the launcher end the job.
"""

import atexit
import faulthandler
import math
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.launcher import SWITCH, launch
from zeropoint.base.machine import core_ids
from zeropoint.base.optional import require
from zeropoint.base.threads import share_cores
from zeropoint.distributed.group import ALONE, ProcessGroup, Value

GRACE_SECONDS = 10  # that a failed rank waits for the others
_TIMEOUT = "ZEROPOINT_MPI_TIMEOUT"
_FAILED, _ENDED = "failing", "at the end of its program"
_MOST_BYTES = 1 << 30  # in one message: older libraries count in 32 bits


def join() -> ProcessGroup:
    """Start MPI, and check that it sees the job that the launcher started."""
    place, timeout = launch(), _timeout()
    opt_out = f"To run separate copies, each with a folder of its own, set {SWITCH}=0."
    # Starting waits for every rank with Python's lock held, so only this timer can end it.
    faulthandler.dump_traceback_later(timeout, exit=True, file=2)
    try:
        mpi = require("mpi4py.MPI", "Running under an MPI launcher")
    except ZeroPointError as error:
        raise ZeroPointError(f"{error} {opt_out}") from None
    except (RuntimeError, OSError) as error:
        raise ZeroPointError(
            f"mpi4py could not load an MPI library ({error}). Install the launcher's own, or "
            "`pip install mpich` for both."
        ) from None
    finally:
        faulthandler.cancel_dump_traceback_later()
    rank, size = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
    if rank != place.rank or place.size not in (size, None):
        raise ZeroPointError(
            f"The launcher made this process rank {place.rank} of {place.size or 'several'}, but "
            f"MPI has it as {rank} of {size}. Use the launcher that belongs to mpi4py's library, "
            f"{mpi.get_vendor()[0]}, or with srun, the right --mpi option. {opt_out}"
        )
    return ALONE if size == 1 else MpiGroup(mpi, timeout)


class MpiGroup(ProcessGroup):
    """All the processes of the job."""

    def __init__(self, mpi: ModuleType, timeout: float) -> None:
        self._mpi, self._timeout = mpi, timeout
        # Two communicators, so that a failed rank's error is never matched with the others' arrays.
        self._control, self._arrays = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._control.rank, self._control.size
        self._is_waiting = False  # stays true if a wait is broken off, after which MPI is unusable
        self._all_know = False  # whether the latest sync ended in an error on every rank
        host = socket.gethostname()
        self._name = f"Rank {self.rank} on {host}"
        atexit.register(self.leave)
        places = self.gather("joining", (host, core_ids()))
        neighbours = [cores for name, cores in places if name == host]
        self.on_host = len(neighbours)
        share_cores(neighbours)

    @contextmanager
    def together(self) -> Iterator[None]:
        self._all_know = False
        try:
            yield
        except BaseException as error:
            self._fail(error)
            raise

    def gather(self, what: str, value: Value) -> list[Value]:
        return self._agreed(self._sync(what, value, self._timeout), {what})

    def on_rank_0(self, what: str, action: Callable[[], Value]) -> Value:
        with self.together():
            self.is_alone = True
            try:
                result: Any = action() if self.rank == 0 else None
            finally:
                self.is_alone = False
            # A push may take any time. A script may end with a save on rank 0 alone.
            calls = self._sync(what, result, self._timeout if self.rank == 0 else math.inf)
            results = self._agreed(calls, {what, _ENDED} if calls[0][0] == what else {what})
        return result if self.rank == 0 else results[0]

    def leave(self) -> None:
        """At exit: join the others' sync points until they end too, so that none hangs."""
        if self._mpi.Is_finalized():
            return
        if self._is_waiting or hasattr(sys, "last_value"):
            self._fail(getattr(sys, "last_value", SystemExit(1)))
        while any(what != _ENDED for what, _ in self._sync(_ENDED, None, math.inf)):
            pass

    def broadcast(self, array: np.ndarray, source: int = 0) -> None:
        for part in _messages(array):
            self._transfer(self._arrays.Ibcast(part, source))

    def send(self, array: np.ndarray, source: int, target: int) -> None:
        for part in _messages(array) if source != target else ():
            if source == self.rank:
                self._transfer(self._arrays.Isend(part, target))
            else:
                self._transfer(self._arrays.Irecv(part, source))

    def all_to_all(
        self, sent: np.ndarray, sizes: Sequence[int], received: np.ndarray, size: int
    ) -> None:
        out, back = list(sizes), [size] * self.size
        out[self.rank] = back[self.rank] = 0
        request = self._arrays.Ialltoallv(_rows(sent, out), _rows(received, back))
        self._transfer(request)

    def all_gather(self, rows: np.ndarray, sizes: Sequence[int]) -> None:
        request = self._arrays.Iallgatherv(self._mpi.IN_PLACE, _rows(rows, sizes))
        self._transfer(request)

    def _sync(self, what: str, value: Any, seconds: float) -> list[tuple[str, Any]]:
        self._wait(self._control.Ibarrier(), seconds, f"while {what}", may_sleep=True)
        self._is_waiting = True
        calls = self._control.allgather((what, value))
        self._is_waiting = False
        return calls

    def _agreed(self, calls: list[tuple[str, Any]], allowed: set[str]) -> list[Any]:
        """The values, if no rank has failed or is somewhere else."""
        self._all_know = any(what not in allowed for what, _ in calls)
        if not self._all_know:
            return [value for _, value in calls]
        for what, message in calls:
            if what == _FAILED:
                raise ZeroPointError(message)
        first = calls[0][0]
        rank, other = next((rank, what) for rank, (what, _) in enumerate(calls) if what != first)
        raise ZeroPointError(
            f"Rank 0 is {first}, and rank {rank} is {other}. Every rank must make the same calls "
            "to train, save and push, on the same data."
        )

    def _fail(self, error: BaseException) -> None:
        """Tell the other ranks, unless they know, or else end the job."""
        if self._all_know and not self._is_waiting:
            return
        is_plain = isinstance(error, ZeroPointError)
        text = str(error) if is_plain else traceback.format_exception_only(error)[-1].strip()
        message = f"{self._name} failed: {text}"
        if not self._is_waiting:
            with suppress(ZeroPointError, KeyboardInterrupt):
                self._sync(_FAILED, message, GRACE_SECONDS)
                self._all_know = True
                return
        if isinstance(error, Exception) and not is_plain:
            traceback.print_exception(error)
        self._abort(message, 130 if isinstance(error, KeyboardInterrupt) else 1)

    def _abort(self, message: str, status: int) -> NoReturn:
        with suppress(OSError):
            sys.stdout.flush()
            print(message, file=sys.stderr, flush=True)
        time.sleep(0.2)  # A launcher drops the output that it has not passed on yet.
        self._mpi.COMM_WORLD.Abort(status)
        os._exit(status)

    def _transfer(self, request: Any) -> None:
        self._wait(request, self._timeout, "while exchanging arrays", may_sleep=False)

    def _wait(self, request: Any, seconds: float, when: str, may_sleep: bool) -> None:
        """MPI's own wait would take a whole core, hold back signals and never give up."""
        self._is_waiting, started = True, time.monotonic()
        while not request.Test():
            if (waited := time.monotonic() - started) > seconds:
                raise ZeroPointError(
                    f"The other ranks did not answer for {seconds:g} s {when}. One may be stuck "
                    f"or cut off. If it is only slow, set {_TIMEOUT} to more seconds."
                )
            if may_sleep and waited > 0.001:
                time.sleep(min(waited / 100, 0.01))
            elif hasattr(os, "sched_yield"):
                os.sched_yield()
        self._is_waiting = False


def _timeout() -> int:
    text = os.environ.get(_TIMEOUT, "").strip() or "1800"
    if not (text.isdecimal() and 0 < int(text) < 10**9):
        raise ZeroPointError(f"{_TIMEOUT} is {text!r}. Set it to a whole number of seconds.")
    return int(text)


def _messages(array: np.ndarray) -> list[np.ndarray]:
    assert array.flags.c_contiguous
    data = array.reshape(-1).view(np.uint8)
    return [data[start : start + _MOST_BYTES] for start in range(0, len(data), _MOST_BYTES)]


def _rows(matrix: np.ndarray, sizes: Sequence[int]) -> list[Any]:
    """For MPI, the first sizes[r] items of each row r."""
    return [matrix, (list(sizes), [row * matrix.shape[1] for row in range(len(matrix))])]
