"""The forms that a weight matrix is held in: float32, BF16 or int8."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = {"float32": np.dtype(np.float32), "bfloat16": BFLOAT16, "int8": np.dtype(np.int8)}


class Int8Matrix:
    """A matrix held as `values * scales[:, None]`. It indexes by row, like an array."""

    dtype = np.dtype(np.int8)

    def __init__(self, values: np.ndarray, scales: np.ndarray) -> None:
        self.values, self.scales, self.shape = values, scales, values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "Int8Matrix":
        return Int8Matrix(self.values[rows], self.scales[rows])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.values * self.scales[..., None], dtype)


Matrix: TypeAlias = np.ndarray | Int8Matrix


def dequantize(matrix: Matrix) -> np.ndarray:
    """The values as ordinary floats, row by row. It is a copy only if it has to be."""
    return np.asarray(matrix, None if matrix.dtype.kind == "f" else np.float32, order="C")


def by_columns(matrix: np.ndarray) -> np.ndarray:
    """`matrix` as float32, column by column. If its rows are short, BLAS reads it faster so."""
    result = np.empty(matrix.shape, np.float32, order="F")
    for rows in row_tiles(matrix, 1 << 16):  # A tile is turned while it is in the cache.
        result[rows] = np.asarray(matrix[rows], np.float32)
    return result


def quantize(matrix: Matrix, dtype: np.dtype) -> Matrix:
    """`matrix` in one of the three forms. Int8 maps each row's largest magnitude to 127."""
    if dtype != np.int8:
        return np.asarray(matrix, dtype, order="C")
    result = Int8Matrix(np.empty(matrix.shape, np.int8), np.empty(len(matrix), np.float32))
    for rows in row_tiles(matrix, 1 << 16):
        tile = np.asarray(matrix[rows], np.float32)
        scales = result.scales[rows] = np.abs(tile).max(axis=1) / 127
        result.values[rows] = np.rint(tile / np.where(scales > 0, scales, 1)[:, None])
    return result


def stack_rows(matrices: Sequence[Any]) -> Matrix:
    """Matrices of one form, each below the last."""
    if len(matrices) == 1:
        return matrices[0]
    if isinstance(matrices[0], Int8Matrix):
        values = np.concatenate([matrix.values for matrix in matrices])
        return Int8Matrix(values, np.concatenate([matrix.scales for matrix in matrices]))
    return np.concatenate(matrices)


def row_tiles(matrix: Matrix, elements: int) -> Iterator[slice]:
    """Slices of whole rows with about `elements` numbers each."""
    step = max(elements // matrix.shape[1], 1)
    return (slice(start, start + step) for start in range(0, len(matrix), step))
