"""The one place that chooses between a NumPy kernel and its compiled twin."""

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

# Every dispatched kernel by name. The parity test fails for one that it has no inputs for.
DISPATCHED: dict[str, Callable[..., Any]] = {}

_FLOAT32 = np.dtype(np.float32)
_chosen: str | None = None


def backend() -> str:
    """ "numba" or "numpy", as ZEROPOINT_BACKEND and the installed packages decide."""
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
    """Run the compiled twin when there is Numba and the first argument is float32."""
    twin: Callable[..., Any] | None = None

    @functools.wraps(reference)
    def kernel(*arguments: Any) -> Any:
        nonlocal twin
        if arguments[0].dtype != _FLOAT32 or (_chosen or backend()) != "numba":
            return reference(*arguments)
        if twin is None:
            module = reference.__module__.replace(".kernels.numpy.", ".kernels.numba.")
            twin = getattr(importlib.import_module(module), reference.__name__)
        return twin(*arguments)

    DISPATCHED[reference.__name__] = kernel
    return cast(Kernel, kernel)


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
