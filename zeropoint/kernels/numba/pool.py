"""Running compiled kernels on several threads, with no return to Python between them.

A program is a list of calls in stages. Each thread claims the next call, waits until the earlier
stages are done, and makes it. The caller is one of those threads and can finish a program alone, so
a worker that is asleep, busy or lost in a fork costs only time. No result depends on who runs what.
"""

import ctypes
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from zeropoint.base.threads import thread_count
from zeropoint.kernels.numba.calls import call, pack
from zeropoint.kernels.numba.jit import capturing, compiled, helper
from zeropoint.kernels.replay import NotRecordable


def launch(kernel: compiled, *arguments: Any) -> None:
    """Call `kernel(*arguments)`, or add that call to the program that is being captured.

    Both go through one C function, so the kernel is compiled once.
    """
    if (program := capturing.get()) is not None:
        return program.add(kernel, arguments)
    try:
        function, words = pack(kernel, arguments)
    except NotRecordable:
        return kernel(*arguments)
    _check(function.ctypes((ctypes.c_int64 * len(words))(*words)))


def launch_parts(kernel: compiled, parts: int, *arguments: Any) -> None:
    """The same for `kernel(part, parts, *arguments)` with every part, side by side."""
    if (captured := capturing.get()) is None and parts == 1:
        return launch(kernel, 0, 1, *arguments)
    program = captured or Program()
    program.add(kernel, (0, parts, *arguments), parts)
    if captured is None:
        program.run()


def barrier() -> None:
    """Have later launches wait for the earlier ones, as they always do outside a program."""
    if (program := capturing.get()) is not None:
        program.barrier()


def in_numpy(kernel: Callable[..., Any], *arguments: Any) -> Any:
    """Fall back on the NumPy version of a kernel, which a program can't call."""
    if capturing.get() is not None:
        raise NotRecordable(f"{kernel.__name__} has no compiled version for these arguments.")
    return inspect.unwrap(kernel)(*arguments)


class Program:
    """Calls that run again and again on the same arrays."""

    def __init__(self) -> None:
        self._calls: list[tuple[int, int, int]] = []  # function, first word, calls to wait for
        self._words: list[int] = []
        self._stage = 0
        self._kept: list[Any] = []  # the arrays that the words point to
        self._table: np.ndarray | None = None

    @contextmanager
    def capture(self) -> Iterator[None]:
        """In this block, launches are added to the program and don't run."""
        token = capturing.set(self)
        try:
            yield
        finally:
            capturing.reset(token)

    def add(self, kernel: compiled, arguments: tuple[Any, ...], parts: int = 1) -> None:
        """Add a call to the stage, or several that count up in their first argument."""
        function, words = pack(kernel, arguments)
        self._kept.append(arguments)
        for part in range(parts):
            self._calls.append((function.address, len(self._words), self._stage))
            self._words += [words[0] + part, *words[1:]]

    def barrier(self) -> None:
        """Start a stage, whose calls wait for all that came before."""
        self._stage = len(self._calls)

    def run(self) -> None:
        if self._table is None:
            self._kept.append(words := np.array(self._words, np.int64))
            self._table = np.array(self._calls, np.int64)
            self._table[:, 1] = words.ctypes.data + 8 * self._table[:, 1]
        _check(_pool.run(self._table, min(thread_count(), len(self._table))))


def _check(has_run: bool) -> None:
    """A kernel checks nothing, so it can fail only to allocate."""
    if not has_run:
        raise MemoryError("A kernel could not get its working space.")


# The places of the pool's shared counters, on separate cache lines. Calls are numbered from the
# pool's start and not the program's, so a late worker can never claim one of a finished program.
_CLAIMED, _DONE, _END, _FIRST, _TABLE, _WORKERS, _YIELD, _FAILED = 0, 16, *range(32, 38)
_SPINS = 2000  # before a waiting thread offers its core to others
_IDLE_YIELDS = 1000  # before a worker sleeps: about a millisecond, which bridges two decoding steps


class _Pool:
    """Threads that help one program at a time. Another caller meanwhile runs its own alone."""

    def __init__(self) -> None:
        self._board, self._lock = _new_board(), threading.Lock()
        self._alarms: list[threading.Event] = []

    def run(self, table: np.ndarray, threads: int) -> bool:
        """Return whether every call succeeded."""
        if threads == 1 or not self._lock.acquire(blocking=False):
            return _lead(_new_board(), table, 0)
        try:
            while len(self._alarms) < threads - 1:
                _follow(self._board, threads)  # Compile it here, where Ctrl+C and exit can wait.
                self._alarms.append(alarm := threading.Event())
                worker = len(self._alarms), alarm
                threading.Thread(None, self._serve, "zeropoint", worker, daemon=True).start()
            for alarm in self._alarms[: threads - 1]:
                alarm.set()
            return _lead(self._board, table, threads - 1)
        finally:
            self._lock.release()

    def _serve(self, number: int, alarm: threading.Event) -> None:
        while alarm.wait():
            alarm.clear()
            _follow(self._board, number)


def _new_board() -> np.ndarray:
    board = np.zeros(48, np.int64)
    board[_YIELD] = _YIELD_FUNCTION
    return board


@compiled
def _lead(board: np.ndarray, table: np.ndarray, workers: int) -> bool:
    first, board[_FAILED] = board[_END], 0
    board[_FIRST], board[_TABLE], board[_WORKERS] = first, table.ctypes.data, workers
    _increase(board, _END, len(table))  # This publishes the program.
    while _run_one(board):
        pass
    _wait_for(board, first + len(table))
    return board[_FAILED] == 0


@compiled
def _follow(board: np.ndarray, number: int) -> None:
    idle = 0
    while idle < _IDLE_YIELDS:
        if number <= _read(board.ctypes.data, _WORKERS) and _run_one(board):
            idle = 0
        else:
            idle += 1
            call(board[_YIELD], 0)


@helper
def _run_one(board: np.ndarray) -> bool:
    """Claim a call and make it. Return False if none is left."""
    while True:
        number = _read(board.ctypes.data, _CLAIMED)
        if number >= _read(board.ctypes.data, _END):
            return False
        if _claim(board, number):
            break
    first, table = board[_FIRST], board[_TABLE]
    row = 3 * (number - first)
    _wait_for(board, first + _read(table, row + 2))
    if not board[_FAILED] and not call(_read(table, row), _read(table, row + 1)):
        board[_FAILED] = 1
    _increase(board, _DONE, 1)
    return True


@helper
def _wait_for(board: np.ndarray, done: int) -> None:
    spins = 0
    while _read(board.ctypes.data, _DONE) < done:
        spins += 1
        if spins > _SPINS:
            call(board[_YIELD], 0)


@intrinsic
def _read(typing: Any, address: Any, index: Any) -> Any:
    """A word that another thread may have written."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = builder.inttoptr(arguments[0], arguments[1].type.as_pointer())
        return builder.load_atomic(builder.gep(words, [arguments[1]]), "acquire", 8)

    return types.int64(types.int64, types.int64), generate


@intrinsic
def _increase(typing: Any, board: Any, index: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        words = context.make_array(board)(context, builder, arguments[0]).data
        builder.atomic_rmw("add", builder.gep(words, [arguments[1]]), arguments[2], "acq_rel")

    return types.void(board, types.int64, types.int64), generate


@intrinsic
def _claim(typing: Any, board: Any, number: Any) -> Any:
    """Count the call `number` as claimed, unless another thread was first."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = context.make_array(board)(context, builder, arguments[0]).data
        old, word = arguments[1], arguments[1].type
        counter, new = builder.gep(words, [word(_CLAIMED)]), builder.add(old, word(1))
        return builder.extract_value(builder.cmpxchg(counter, old, new, "acq_rel", "acquire"), 1)

    return types.boolean(board, types.int64), generate


def _start_afresh() -> None:
    """A forked child has none of its parent's threads."""
    global _pool
    _pool = _Pool()


if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
    os.register_at_fork(after_in_child=_start_afresh)
_YIELD_FUNCTION = ctypes.cast(_yield, ctypes.c_void_p).value or 0
_pool = _Pool()
