"""The arithmetic of an optimizer's step."""

import numpy as np

from zeropoint.kernels.dispatch import dispatched


@dispatched
def adam_update(
    values: np.ndarray,
    gradient: np.ndarray,
    m: np.ndarray,
    v: np.ndarray,
    first: float,
    second: float,
    eps: float,
    rate: float,
    keep: float,
) -> None:
    """Update the means m and v, then values = keep * values - rate * m / (sqrt(v) + eps)."""
    m += (1 - first) * (gradient - m)
    v += (1 - second) * (gradient * gradient - v)
    values *= keep
    values -= rate * m / (np.sqrt(v) + eps)


@dispatched
def sum_of_squares(x: np.ndarray) -> float:
    """In float64, so that it neither overflows nor drops small terms."""
    flat = x.ravel()
    return float(np.einsum("i,i->", flat, flat, dtype=np.float64))
