"""How many threads the kernels and NumPy's matmuls use."""

import functools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.machine import core_count

_scoped: ContextVar[int] = ContextVar("threads", default=0)
_neighbours: list[set[int]] = []


@functools.cache
def _cores() -> int:
    return core_count(_neighbours)


def share_cores(neighbours: Sequence[set[int]]) -> None:
    """From now on, use a share of the cores, given the `core_ids` of each rank on this host."""
    _neighbours[:] = neighbours
    _cores.cache_clear()


def thread_count() -> int:
    """The threads to use here: the enclosing scope's, or all cores up to ZEROPOINT_THREADS."""
    if count := _scoped.get():
        return count
    cap = os.environ.get("ZEROPOINT_THREADS", "").strip()
    if cap and not (cap.isdecimal() and int(cap) > 0):
        raise ZeroPointError(f"ZEROPOINT_THREADS is {cap!r}. Set it to a whole number above 0.")
    return min(int(cap), _cores()) if cap else _cores()


@contextmanager
def using_threads(count: int | None = None) -> Iterator[None]:
    """Hold the kernels and BLAS to `count` threads (by default `thread_count()`) in this block."""
    count = count or thread_count()
    if count == _scoped.get():  # An enclosing block has seen to it.
        yield
        return
    token = _scoped.set(count)
    _blas.add_limit(count)
    try:
        yield
    finally:
        _blas.remove_limit(count)
        _scoped.reset(token)


class _Blas:
    """BLAS has one thread count for the process, so of overlapping scopes the lowest holds."""

    def __init__(self) -> None:
        self._libraries: list[Any] | None = None  # found on first use
        self._limits: list[int] = []
        self._original: list[int] = []
        self._lock = threading.Lock()

    def add_limit(self, count: int) -> None:
        with self._lock:
            if self._libraries is None:
                from threadpoolctl import ThreadpoolController

                self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
            if not self._limits:
                self._original = [library.num_threads for library in self._libraries]
            self._limits.append(count)
            self._apply()

    def remove_limit(self, count: int) -> None:
        with self._lock:
            self._limits.remove(count)
            self._apply()

    def _apply(self) -> None:
        for library, original in zip(self._libraries or [], self._original, strict=True):
            wanted = min([original, *self._limits])
            if library.num_threads != wanted:
                # threadpoolctl lets only the first thread that limits OpenBLAS change it again.
                release = getattr(library, "clear_controlling_thread", lambda force: None)
                release(force=True)
                library.set_num_threads(wanted)
                release(force=True)


_blas = _Blas()
