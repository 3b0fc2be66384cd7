"""How kernels are compiled, and kept on disk between runs."""

import functools
import hashlib
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from zeropoint.base.notices import notice
from zeropoint.kernels.replay import NotRecordable

Result = TypeVar("Result")

# Sums may be reordered, but NaN and infinity keep their meaning, so a diverged run shows.
OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}

# The CPU that kernels are compiled for: this one, unless NUMBA_CPU_FEATURES describes another.
# Its features read "+avx2,-avx512f,...".
TRIPLE, _, FEATURES = cpu_target.target_context.codegen().magic_tuple()

# Stands for an absent bias or residual, so that one compiled version serves with and without.
NOTHING = np.empty(0, np.float32)

# The program that launches are being added to, if any (pool.py).
capturing: ContextVar[Any] = ContextVar("capturing", default=None)

# Numba notices a change only in the file of the function that it keeps. Kernels inline helpers and
# constants from other files, so this hash of them all goes into the names of the cache's files.
_SOURCES = sorted(Path(__file__).parents[1].rglob("*.py"))
_VERSION = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]


def helper(function: Callable[..., Any], **options: Any) -> Any:
    """A function that only compiled code calls. It is cached as a part of its callers."""
    plain = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(function, **(OPTIONS | plain | options))


class compiled:
    """A function that is compiled when Python first calls it, and runs without the GIL."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, f"{function.__module__}.{function.__name__}"
        self._dispatchers = functools.cache(
            lambda cache: kept(numba.njit(function, nogil=True, **OPTIONS), function, cache)
        )
        self._latest: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> Any:
        if capturing.get() is not None:
            raise NotRecordable(
                f"{self.name} is called and not launched, so a replay would skip it."
            )
        if self._latest is not None:
            try:
                return self._latest(*arguments)
            except _CACHE_FAULTS:  # Arguments of new types went to the cache, and it failed.
                pass

        def first_call(cache: bool) -> Any:
            self._latest = self._dispatchers(cache)
            return self._latest(*arguments)

        return with_disk_cache(self.function, self.function.__name__, first_call)


class _Cache(FunctionCache):
    """Numba's own first imports all that compiling needs, which takes longer than loading a model.

    Compiled kernels need only its runtime.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def kept(compiler: Any, function: Callable[..., Any], cache: bool) -> Any:
    """A dispatcher or a C function of `function`, which with `cache` keeps its code on disk."""
    if cache:
        compiler._cache = _Cache(function)
    return compiler


_CACHE_FAULTS = (OSError, EOFError, pickle.UnpicklingError)


def with_disk_cache(function: Any, name: str, compile_it: Callable[[bool], Result]) -> Result:
    """`compile_it(cache=True)`, or without the cache if that is damaged, full or read-only."""
    function.__qualname__ = f"{name}-{_VERSION}"
    try:
        folder = Path(_Cache(function).cache_path)
    except RuntimeError:
        _say_uncached("the package's folder or the user's cache")
        return compile_it(False)
    try:
        for _ in range(2):
            try:
                return compile_it(True)
            except _CACHE_FAULTS as error:
                for path in folder.glob(f"*.{function.__qualname__}-*"):
                    path.unlink(missing_ok=True)
                if isinstance(error, OSError):
                    raise
    except OSError as error:
        _say_uncached(f"{folder} ({error.strerror})")
    return compile_it(False)


def as_rows(x: np.ndarray) -> np.ndarray:
    """`x` as a contiguous matrix with its last axis kept, copied only if it must be."""
    return x.ravel().reshape(-1, x.shape[-1])


@functools.cache
def _say_once(message: str) -> None:
    notice(message)


def _say_uncached(place: str) -> None:
    _say_once(
        f"Compiled kernels can't be kept in {place}, so every start compiles them again. Set "
        "NUMBA_CACHE_DIR to a folder that can be written."
    )


class _FirstCompile(event.Listener):
    """Explains the wait. Numba sends this event only when its cache has no answer."""

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__module__.startswith(__package__):
            _say_once("Compiling kernels for this CPU. It takes some seconds.")

    def on_end(self, ended: Any) -> None:
        """Numba requires this method."""


event.register("numba:compile", _FirstCompile())
