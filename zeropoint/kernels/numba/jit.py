"""How the twins are compiled, cached on disk and spread over the cores."""

import functools
import os
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from zeropoint.base.notices import notice
from zeropoint.base.threads import thread_count

# Sums may be reordered, but NaN and infinity keep their meaning, so a diverged run shows.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}

# Stands for an absent bias or residual, so that one compiled version serves with and without.
NOTHING = np.empty(0, np.float32)

_CACHE_FAULTS = (OSError, EOFError, pickle.UnpicklingError)

_pool = threading.Lock()
_pool_size: int = numba.config.NUMBA_NUM_THREADS


class _Cache(FunctionCache):
    """Numba's cache on disk, which may be full or damaged: then the kernel is only compiled."""

    # Loading quickly leans on Numba's insides, so it serves only the releases it was tested with.
    LOADS_QUICKLY = numba.version_info.short == (0, 68)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            if not self.LOADS_QUICKLY:
                return super().load_overload(signature, context)
            # Spare the import of all of Numba's compiler, a fifth of a second. Memory management
            # is all that loaded code links against.
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except _CACHE_FAULTS:
            return self._forget()

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except _CACHE_FAULTS as error:
            self._forget()  # The index is written first, and may now point to older code.
            _say_uncached(f"{self.cache_path} ({getattr(error, 'strerror', None) or error})")

    def _forget(self) -> None:
        with suppress(OSError):
            self.flush()


@functools.cache
def _say_once(message: str) -> None:
    notice(message)


def _say_uncached(place: str) -> None:
    _say_once(
        f"Compiled kernels can't be kept in {place}, so every start compiles them again. Set "
        "NUMBA_CACHE_DIR to a folder that can be written."
    )


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` when it is first called."""
    kernel = numba.njit(function, **(_OPTIONS | options))
    try:
        kernel._cache = _Cache(function)
    except RuntimeError:
        _say_uncached("the package's folder or the user's cache")
    return kernel


def helper(function: Callable[..., Any], **options: Any) -> Any:
    """A function that only compiled code calls. It is cached as a part of its callers."""
    plain = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, **(_OPTIONS | plain | options))


def on_all_cores(function: Callable[..., Any]) -> Callable[..., None]:
    """Compile `function(parts, ...)`, which loops over `prange(parts)`. Callers omit `parts`.

    With one part the function must not enter that loop, so that threads which each own a core
    can run it side by side.
    """
    kernel = compiled(function, parallel=True)

    def launch(*arguments: Any) -> None:
        parts = thread_count()
        if parts == 1 or _pool_size == 1:
            return kernel(1, *arguments)
        with _pool:  # Some of Numba's thread pools abort the process if entered twice.
            if parts >= _pool_size:
                return kernel(_pool_size, *arguments)
            before = numba.get_num_threads()
            numba.set_num_threads(parts)
            try:
                return kernel(parts, *arguments)
            finally:
                numba.set_num_threads(before)

    return launch


def as_rows(x: np.ndarray) -> np.ndarray:
    """`x` as a contiguous matrix with its last axis kept, copied only if it must be."""
    return x.ravel().reshape(-1, x.shape[-1])


class _FirstCompile(event.Listener):
    """Explains the wait. Numba sends this event only when its cache has no answer."""

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__module__.startswith(__package__):
            _say_once("Compiling kernels for this CPU. It takes some seconds.")

    def on_end(self, ended: Any) -> None:
        """Numba requires this method."""


def _forget_pool() -> None:
    """GNU OpenMP's threads don't survive a fork, so a forked child runs on one core."""
    global _pool_size
    _pool_size = 1


event.register("numba:compile", _FirstCompile())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pool)
