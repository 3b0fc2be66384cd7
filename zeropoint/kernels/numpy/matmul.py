"""Products with a weight matrix of shape (out, in), in whichever form it is held."""

import functools
import operator
from collections.abc import Iterator

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.formats import Matrix, dequantize, row_tiles

# A narrow matrix is widened this many numbers at a time, so the copy stays in the CPU's cache.
_TILE = 1 << 21


@dispatched
def linear(
    x: np.ndarray, weight: Matrix, bias: np.ndarray | None, residual: np.ndarray | None
) -> np.ndarray:
    """x @ weight.T + bias + residual, for x of shape (..., in)."""
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(weight, np.ndarray) and weight.dtype.kind == "f":
        result = rows @ weight.T
    else:
        result = np.empty((len(rows), len(weight)), x.dtype)
        for columns, tile in _widened(weight, x.dtype):
            np.matmul(rows, tile.T, out=result[:, columns])
    result = result.reshape(*x.shape[:-1], len(weight))
    if bias is not None:
        result += bias
    if residual is not None:
        result += residual
    return result


@dispatched
def linear_input_gradient(gradient: np.ndarray, weight: Matrix) -> np.ndarray:
    """gradient @ weight, for a gradient of shape (rows, out)."""
    if isinstance(weight, np.ndarray) and weight.dtype.kind == "f":
        return gradient @ weight
    terms = (gradient[:, columns] @ tile for columns, tile in _widened(weight, gradient.dtype))
    return functools.reduce(operator.iadd, terms)


@dispatched
def add_product(out: np.ndarray, start: int, left: np.ndarray, right: np.ndarray) -> None:
    """Add left @ right, whose shared side is short, to the columns of `out` from `start` on."""
    out[:, start : start + right.shape[1]] += left @ right


@dispatched
def dequantize_into(out: np.ndarray, weight: Matrix) -> None:
    """Write the values of a narrow matrix into the float array `out`."""
    out[...] = dequantize(weight)


def _widened(weight: Matrix, dtype: np.dtype) -> Iterator[tuple[slice, np.ndarray]]:
    """Tiles of rows as floats. Each overwrites the one before."""
    buffer = None
    for rows in row_tiles(weight, _TILE):
        narrow = weight[rows]
        buffer = np.empty(narrow.shape, dtype) if buffer is None else buffer[: len(narrow)]
        dequantize_into(buffer, narrow)
        yield rows, buffer
