"""The forms that a weight matrix is held in: float32, BF16, or integers of 8 or 4 bits."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from zeropoint.base.errors import ZeroPointError
from zeropoint.kernels.arrays import asarray

BFLOAT16, INT8, INT4 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.int8), np.dtype(ml_dtypes.int4)
DTYPES = {"float32": np.dtype(np.float32), "bfloat16": BFLOAT16, "int8": INT8, "int4": INT4}

PANEL = 16  # rows that are interleaved
BLOCK = 32  # inputs that share a scale


class QuantizedMatrix:
    """A matrix of `scale * code + offset`, with a scale and perhaps an offset for each block.

    A block is 16 or 32 inputs of a row, or all of them. The arrays are in the order that the
    kernels read: panels of 16 rows, in which a line of 64 bytes has four inputs of each row.

        codes            (panels, lines, 16, 4)  int8; or uint8 with two 4-bit codes, plus 8 each,
                                                 of which the high one is four inputs further on
        scales, offsets  (panels, blocks, 16)    float16 or float32

    Zeros fill the last panel and the last 32 inputs. A matrix is never changed in place.
    """

    def __init__(
        self, shape: Sequence[int], codes: np.ndarray, scales: np.ndarray, offsets: Any = None
    ) -> None:
        self.shape, self.codes, self.scales = tuple(shape), codes, scales
        self.offsets: np.ndarray | None = offsets
        self.bits = 8 if codes.dtype == np.int8 else 4
        self.dtype: np.dtype = INT8 if self.bits == 8 else INT4
        self.padded_width = _round_up(shape[1], BLOCK)
        self.block = self.padded_width // scales.shape[1]

    @classmethod
    def pack(
        cls, codes: np.ndarray, scales: np.ndarray, offsets: Any = None, bits: int = 8
    ) -> "QuantizedMatrix":
        """From signed codes (out, in), and scales and offsets (out, blocks)."""
        shape, width = codes.shape, _round_up(codes.shape[1], BLOCK)
        codes = _padded(codes.astype(np.int8, copy=False), width)
        words: np.ndarray = codes.view(np.uint32)  # of four inputs each
        if bits == 4:
            nibbles = (words & 0x0F0F0F0F) ^ 0x08080808
            words = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
        lines = _interleaved(words)[..., None].view(np.int8 if bits == 8 else np.uint8)
        blocks = scales.shape[1] if scales.shape[1] <= width // BLOCK else width // 16
        terms = [
            _interleaved(_padded(term.astype(scales.dtype, copy=False), blocks))
            for term in (scales, offsets)
            if term is not None
        ]
        return cls(shape, lines, *terms)

    def unpack(self, rows: Any = slice(None)) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """What `pack` was given, for a slice of the rows or an array of their numbers."""
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.ravel(rows)
        at = rows // PANEL, slice(None), rows % PANEL
        words = self.codes.view(np.uint32)[..., 0][at]
        if self.bits == 4:
            words = np.stack([words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F], axis=-1)
        codes = np.ascontiguousarray(words).view(np.int8).reshape(len(rows), self.padded_width)
        codes = codes - np.int8(8) if self.bits == 4 else codes
        offsets = None if self.offsets is None else self.offsets[at]
        return codes[:, : self.shape[1]], self.scales[at], offsets

    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays as they are held."""
        arrays = {"codes": self.codes, "scales": self.scales}
        return arrays if self.offsets is None else arrays | {"offsets": self.offsets}

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, np.ndarray], shape: Sequence[int]
    ) -> "QuantizedMatrix":
        """The inverse of `arrays`, with no copy. Kernels don't check bounds, so this does."""
        panels, width = math.ceil(shape[0] / PANEL), _round_up(shape[1], BLOCK)
        found = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
        codes = ("int8", (panels, width // 4, PANEL, 4)), ("uint8", (panels, width // 8, PANEL, 4))
        scales = [
            (dtype, (panels, blocks, PANEL))
            for dtype in ("float16", "float32")
            for blocks in (1, width // BLOCK, width // 16)
        ]
        if not (
            found.get("codes") in codes
            and found.get("scales") in scales
            and found.get("offsets", found["scales"]) == found["scales"]
            and found.keys() <= {"codes", "scales", "offsets"}
        ):
            raise ZeroPointError(f"{found} is not a quantized matrix of shape {tuple(shape)}.")
        return cls(shape, **{name: np.ascontiguousarray(array) for name, array in arrays.items()})

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays().values())

    @functools.cached_property
    def row_scales(self) -> np.ndarray:
        """One scale for each row, with which all its values fit in int8."""
        bounds = np.abs(self.scales, dtype=np.float32)
        if self.bits == 4 or self.scales.shape[1] > 1 or self.offsets is not None:
            largest = 8 if self.bits == 4 else max(int(self.codes.max()), -int(self.codes.min()))
            bounds = (bounds * largest + (0 if self.offsets is None else abs(self.offsets))) / 127
        return np.maximum(bounds.max(axis=1).ravel()[: len(self)], np.float32(1e-30))

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The codes of the first row, and the first byte of every row."""
        return self.unpack(0)[0][0], self.codes[:, 0, :, 0].ravel()[: len(self)]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "QuantizedMatrix":
        """Some rows. A slice that starts a panel is a view."""
        if isinstance(rows, slice):
            start, stop, step = rows.indices(len(self))
            if step == 1 and start % PANEL == 0:
                panels = slice(start // PANEL, math.ceil(stop / PANEL))
                views = (array[panels] for array in self.arrays().values())
                return QuantizedMatrix((stop - start, self.shape[1]), *views)
        return QuantizedMatrix.pack(*self.unpack(rows), self.bits)

    def values(self, rows: Any = slice(None)) -> np.ndarray:
        """Some rows as float32."""
        codes, scales, offsets = self.unpack(rows)
        blocks = _padded(codes, self.padded_width).reshape(*scales.shape, self.block)
        values = blocks * scales[..., None].astype(np.float32)
        if offsets is not None:
            values += offsets[..., None].astype(np.float32)
        return values.reshape(len(codes), self.padded_width)[:, : self.shape[1]]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        result = np.empty(self.shape, dtype or np.float32)
        for rows in row_tiles(self, 1 << 17):
            result[rows] = self.values(rows)
        return result


Matrix: TypeAlias = np.ndarray | QuantizedMatrix


def format_of(matrix: Matrix) -> Hashable:
    """What matrices must have in common to be stacked."""
    if isinstance(matrix, QuantizedMatrix):
        return matrix.dtype, matrix.block, matrix.scales.dtype, matrix.offsets is None
    return matrix.dtype


def dequantize(matrix: Matrix) -> np.ndarray:
    """The values as ordinary floats, row by row. It is a copy only if it has to be."""
    return asarray(matrix, None if matrix.dtype.kind == "f" else np.float32, order="C")


def by_columns(matrix: np.ndarray) -> np.ndarray:
    """`matrix` as float32, column by column. If its rows are short, BLAS reads it faster so."""
    result = np.empty(matrix.shape, np.float32, order="F")
    for rows in row_tiles(matrix, 1 << 16):  # A tile is turned while it is in the cache.
        result[rows] = np.asarray(matrix[rows], np.float32)
    return result


def quantize(matrix: Matrix, dtype: np.dtype, sensitive: bool = False) -> Matrix:
    """`matrix` in one of the `DTYPES`. In int4, a `sensitive` one gets blocks of 8 bits."""
    if dtype not in (INT8, INT4):
        return np.asarray(matrix, dtype, order="C")
    rounding: Callable[[np.ndarray], QuantizedMatrix] = (
        _int8_rows if dtype == INT8 else _int8_blocks if sensitive else _int4_blocks
    )
    tiles = row_tiles(matrix, 1 << 16)
    return _joined((rounding(np.asarray(matrix[rows], np.float32)) for rows in tiles), len(matrix))


def bytes_per_weight(dtype: np.dtype, sensitive: bool = False) -> float:
    """About what `quantize` takes."""
    return ((1 if sensitive else 0.5) + 2 / BLOCK) if dtype == INT4 else dtype.itemsize


def _int8_rows(tile: np.ndarray) -> QuantizedMatrix:
    """Each row's largest magnitude becomes 127."""
    scales = np.abs(tile).max(axis=1, keepdims=True) / 127
    return QuantizedMatrix.pack(np.rint(tile / np.where(scales > 0, scales, 1)), scales)


def _int8_blocks(tile: np.ndarray) -> QuantizedMatrix:
    """GGUF's Q8_0: each block's largest magnitude becomes 127."""
    blocks = as_blocks(tile)
    return _rounded(blocks, np.abs(blocks).max(axis=2) / 127, 8, tile.shape[1])


def _int4_blocks(tile: np.ndarray) -> QuantizedMatrix:
    """GGUF's Q4_0: each block's extreme becomes -8, with a scale of whichever sign that takes.

    The scale is then corrected so that rounding neither shrinks nor stretches the block.
    """
    blocks = as_blocks(tile)
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=2)[..., None], 2)
    codes = np.rint(-8 * blocks / np.where(extremes == 0, 1, extremes)).clip(-8, 7)
    overlaps = np.vecdot(blocks, codes)
    scales = np.vecdot(blocks, blocks) / np.where(overlaps == 0, 1, overlaps)
    return _rounded(blocks, scales, 4, tile.shape[1])


def _rounded(blocks: np.ndarray, scales: np.ndarray, bits: int, width: int) -> QuantizedMatrix:
    stored, top = scales.astype(np.float16), 2 ** (bits - 1)
    divisors = np.where(stored == 0, 1, stored.astype(np.float32))
    codes = np.rint(blocks / divisors[..., None]).clip(-top, top - 1)
    return QuantizedMatrix.pack(codes.reshape(len(codes), -1)[:, :width], stored, None, bits)


def as_blocks(rows: np.ndarray) -> np.ndarray:
    """(rows, width) as (rows, blocks, 32), with zeros to fill the last block."""
    width = _round_up(rows.shape[1], BLOCK)
    return _padded(rows, width).reshape(len(rows), width // BLOCK, BLOCK)


def stack_rows(matrices: Sequence[Any]) -> Matrix:
    """Matrices of one format, each below the last."""
    if len(matrices) == 1:
        return matrices[0]
    if not isinstance(matrices[0], QuantizedMatrix):
        return np.concatenate(matrices)
    if not any(len(matrix) % PANEL for matrix in matrices[:-1]):
        rows = sum(map(len, matrices))
        views = list(map(_as_one, zip(*(x.arrays().values() for x in matrices), strict=True)))
        if any(view is None for view in views):
            return _joined(iter(matrices), rows)
        return QuantizedMatrix((rows, matrices[0].shape[1]), *views)
    codes, scales, offsets = zip(*(matrix.unpack() for matrix in matrices), strict=True)
    joined = None if offsets[0] is None else np.concatenate(offsets)
    return QuantizedMatrix.pack(np.vstack(codes), np.vstack(scales), joined, matrices[0].bits)


def row_tiles(matrix: Matrix, elements: int) -> Iterator[slice]:
    """Slices of whole panels of rows, with about `elements` numbers each."""
    step = _round_up(max(elements // matrix.shape[1], 1), PANEL)
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def _joined(tiles: Iterator[QuantizedMatrix], rows: int) -> QuantizedMatrix:
    """Tiles of whole panels, copied as they come into a matrix with that many rows."""
    wholes: list[np.ndarray] = []
    start, panels = 0, math.ceil(rows / PANEL)
    for tile in tiles:
        parts = tile.arrays().values()
        wholes = wholes or [aligned((panels, *part.shape[1:]), part.dtype) for part in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[start : start + len(part)] = part
        start += len(tile.codes)
    return QuantizedMatrix((rows, tile.shape[1]), *wholes)


def _as_one(arrays: Sequence[np.ndarray]) -> Any:
    """One view of arrays that lie end to end in one buffer, as in a mapped checkpoint, or None."""
    first, end = arrays[0], arrays[0].ctypes.data
    for array in arrays:
        if array.base is None or array.base is not first.base or array.ctypes.data != end:
            return None
        end += array.nbytes
    shape = sum(map(len, arrays)), *first.shape[1:]
    return np.lib.stride_tricks.as_strided(first, shape, first.strides)


def _interleaved(rows: np.ndarray) -> np.ndarray:
    """(rows, columns) as (panels, columns, 16)."""
    if len(rows) % PANEL:
        rows = np.pad(rows, ((0, -len(rows) % PANEL), (0, 0)))
    result = aligned((len(rows) // PANEL, rows.shape[1], PANEL), rows.dtype)
    result[...] = rows.reshape(len(result), PANEL, rows.shape[1]).transpose(0, 2, 1)
    return result


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that starts a cache line, so that no line of codes lies across two."""
    size = math.prod(shape) * dtype.itemsize
    spare = np.empty(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _padded(rows: np.ndarray, width: int) -> np.ndarray:
    missing = width - rows.shape[1]
    return np.ascontiguousarray(np.pad(rows, ((0, 0), (0, missing))) if missing else rows)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
