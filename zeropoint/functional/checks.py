"""Checks of the arguments of operations. The compiled kernels rely on them for their bounds."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.base.errors import ZeroPointError
from zeropoint.kernels.arrays import to_host


def as_indices(values: ArrayLike, size: int, what: str, ignored: int | None = None) -> np.ndarray:
    """`values` as integers on the host, each in [0, size) or equal to `ignored`."""
    indices = np.asarray(to_host(values))
    if indices.dtype.kind not in "iu":
        raise ZeroPointError(f"{what} must be integers, not {indices.dtype}.")
    wrong = (indices < 0) | (indices >= size)
    if ignored is not None:
        wrong &= indices != ignored
    if wrong.any():
        raise ZeroPointError(f"{what} must be from 0 to {size - 1}; one is {indices[wrong][0]}.")
    return indices


def shape_error(operation: str, **arguments: Any) -> ZeroPointError:
    """An error that shows the shape of every argument that was given."""
    shapes = [f"{name} {np.shape(x)}" for name, x in arguments.items() if x is not None]
    return ZeroPointError(f"The shapes given to {operation} don't fit: {', '.join(shapes)}.")
