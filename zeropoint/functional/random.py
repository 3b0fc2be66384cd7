"""Dropout, and the scope that gives layers their random generator."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from zeropoint.autograd import Tensor, TensorLike, as_tensor, record
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.kernels.arrays import beside

_scoped: "ContextVar[np.random.Generator | None]" = ContextVar("generator", default=None)


@contextmanager
def seeded(seed: "int | Sequence[int] | np.random.Generator | None") -> Iterator[None]:
    """Draw initial weights and dropout masks from one generator in this block and thread."""
    try:
        token = _scoped.set(np.random.default_rng(seed))
    except (TypeError, ValueError):
        raise ZeroPointError(f"A seed must be a whole number, 0 or more, not {seed!r}.") from None
    try:
        yield
    finally:
        _scoped.reset(token)


def scope() -> "np.random.Generator | None":
    """The generator of the enclosing `seeded` block, if there is one."""
    return _scoped.get()


def generator(rng: "np.random.Generator | None" = None) -> "np.random.Generator":
    """`rng` if it is given, else that of the enclosing `seeded` block, else an unseeded one."""
    return rng or _scoped.get() or np.random.default_rng()


def check_rate(p: float) -> float:
    """`p`, if it is a dropout rate. False counts as 0."""
    return checks.number("A dropout rate", 0 if p is False else p, below=1)


def dropout(
    x: TensorLike, p: float, training: bool = True, rng: "np.random.Generator | None" = None
) -> Tensor:
    """Zero each element with probability `p`, and scale the rest so that the mean stays."""
    x = as_tensor(x)
    if not check_rate(p) or not training:
        return x
    draws, scale = generator(rng).random(x.shape, np.float32), float(1 / (1 - p))
    mask = beside(draws >= p, x.data)

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (gradient * mask * scale,)

    return record(x.data * mask * scale, (x,), backward)
