"""Matmuls and lookups with a weight of shape (out, in), in whichever format it is held."""

import functools
import operator
from collections.abc import Iterator

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.formats import Matrix, dequantize, row_tiles
from zeropoint.kernels.replay import recordable

# A quantized matrix is dequantized this many numbers at a time, to stay in the CPU's cache.
_TILE = 1 << 21


@recordable(lambda x, weight, *_: (*x.shape[:-1], len(weight)))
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
        for columns, tile in _dequantized_tiles(weight, x.dtype):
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
    terms = (
        gradient[:, columns] @ tile for columns, tile in _dequantized_tiles(weight, gradient.dtype)
    )
    return functools.reduce(operator.iadd, terms)


@recordable()
@dispatched
def add_linear(
    out: np.ndarray, start: int, x: np.ndarray, weight: np.ndarray, scale: float
) -> np.ndarray:
    """Add scale * x @ weight.T, for a narrow x, to the channels of `out` from `start` on."""
    out[..., start : start + len(weight)] += (scale * x) @ weight.T
    return out


@recordable(lambda ids, weight: (*ids.shape, weight.shape[1]))
def embedding(ids: np.ndarray, weight: Matrix) -> np.ndarray:
    """The rows of `weight` that `ids` name. They must be in range."""
    return dequantize(weight[ids])


@dispatched
def dequantize_into(out: np.ndarray, weight: Matrix) -> None:
    """Write the values of a quantized matrix into the float array `out`."""
    out[...] = dequantize(weight)


def _dequantized_tiles(weight: Matrix, dtype: np.dtype) -> Iterator[tuple[slice, np.ndarray]]:
    """Tiles of rows as floats. Each overwrites the one before."""
    buffer = None
    for rows in row_tiles(weight, _TILE):
        tile = weight[rows]
        buffer = np.empty(tile.shape, dtype) if buffer is None else buffer[: len(tile)]
        dequantize_into(buffer, tile)
        yield rows, buffer
