"""The one place that chooses between a NumPy kernel and its compiled version."""

import functools
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.base.optional import is_installed, require

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Every kernel with a compiled version. The parity test fails for one that it has no inputs for.
KERNELS: dict[str, Callable[..., Any]] = {}

_FLOAT32 = np.dtype(np.float32)
_chosen: str | None = None


def backend() -> str:
    """Either "numba" or "numpy", as ZEROPOINT_BACKEND and the installed packages decide."""
    global _chosen
    _chosen = _chosen or _choose(os.environ.get("ZEROPOINT_BACKEND", "").strip() or "auto")
    return _chosen


@contextmanager
def using_backend(name: str) -> Iterator[None]:
    """Force a backend for the whole process inside this block. For tests and benchmarks."""
    global _chosen
    before, _chosen = _chosen, _choose(name)
    try:
        yield
    finally:
        _chosen = before


def dispatched(reference: Kernel) -> Kernel:
    """Run the compiled version if there is Numba and the first argument is float32 on the host."""

    @functools.wraps(reference)
    def kernel(*arguments: Any) -> Any:
        first = arguments[0]
        suits = isinstance(first, np.ndarray) and first.dtype == _FLOAT32
        if not suits or (_chosen or backend()) != "numba":
            return reference(*arguments)
        return compiled_version(reference)(*arguments)

    KERNELS[reference.__name__] = kernel
    return cast(Kernel, kernel)


@functools.cache
def compiled_version(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The function of the same name, in the file of the same name under numba/."""
    file = kernel.__module__.rpartition(".")[2]
    return getattr(importlib.import_module(f"{__package__}.numba.{file}"), kernel.__name__)


def _choose(name: str) -> str:
    if name not in ("auto", "numpy", "numba"):
        raise ZeroPointError(f"ZEROPOINT_BACKEND is {name!r}. Set it to auto, numpy or numba.")
    if name == "numpy" or (name == "auto" and not is_installed("numba")):
        return "numpy"
    try:
        require("numba", "The numba backend")
    except ZeroPointError as error:
        if name == "numba":
            raise
        notice(f"{error} Going on with NumPy alone.")
        return "numpy"
    return "numba"
