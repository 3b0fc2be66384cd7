"""Matmuls and lookups with a weight of shape (out, in), in whichever format it is held."""

import functools
import operator
from collections.abc import Iterator
from typing import cast

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.formats import Matrix, QuantizedMatrix, as_blocks, dequantize, row_tiles
from zeropoint.kernels.replay import recordable

# A matrix in BF16 or integers is dequantized this many numbers at a time, to stay in the cache.
_TILE = 1 << 21
LEAST_PEAK = 1e-30  # of a block of inputs, so that 127 / peak is finite


@recordable(lambda x, weight, *_: (*x.shape[:-1], len(weight)))
@dispatched
def linear(
    x: np.ndarray, weight: Matrix, bias: np.ndarray | None, residual: np.ndarray | None
) -> np.ndarray:
    """x @ weight.T + bias + residual, for x of shape (..., in).

    With a quantized weight, x is rounded too, so that compiled code can multiply integers.
    """
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(weight, QuantizedMatrix):
        rows = round_to_int8(rows)
    if weight.dtype.kind == "f":
        result = rows @ cast(np.ndarray, weight).T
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
    """gradient @ weight, for a gradient of shape (rows, out).

    This sum runs across a quantized weight's rows, so integers can't have a scale for each block.
    Each row is taken as int8 with one scale, which moves over to the gradient before that is
    rounded. For the dtype int8, those are the weight's own codes.
    """
    if weight.dtype.kind == "f":
        return gradient @ cast(np.ndarray, weight)
    tiles = _dequantized_tiles(weight, gradient.dtype)
    if isinstance(weight, QuantizedMatrix):
        gradient, inverses = round_to_int8(gradient * weight.row_scales), 1 / weight.row_scales
        tiles = ((rows, np.rint(tile * inverses[rows, None])) for rows, tile in tiles)
    return functools.reduce(operator.iadd, (gradient[:, rows] @ tile for rows, tile in tiles))


def round_to_int8(rows: np.ndarray) -> np.ndarray:
    """The nearest values in blocks of 32, in each of which the largest magnitude is 127 steps."""
    blocks = as_blocks(rows)
    peaks = np.maximum(np.abs(blocks).max(axis=2, keepdims=True), LEAST_PEAK)
    rounded = np.rint(blocks * (127 / peaks)) * (peaks / 127)
    return rounded.reshape(len(rows), blocks.shape[1] * blocks.shape[2])[:, : rows.shape[1]]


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
    if isinstance(weight, QuantizedMatrix):
        return weight.values(ids).reshape(*ids.shape, weight.shape[1])
    return dequantize(weight[ids])


@dispatched
def dequantize_into(out: np.ndarray, weight: Matrix) -> None:
    """Write the values of a matrix into the float array `out`."""
    out[...] = dequantize(weight)


def _dequantized_tiles(weight: Matrix, dtype: np.dtype) -> Iterator[tuple[slice, np.ndarray]]:
    """Tiles of rows as floats. Each overwrites the one before."""
    buffer = None
    for rows in row_tiles(weight, _TILE):
        tile = weight[rows]
        buffer = np.empty(tile.shape, dtype) if buffer is None else buffer[: len(tile)]
        dequantize_into(buffer, tile)
        yield rows, buffer
