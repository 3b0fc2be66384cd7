"""A GEMM for many rows on one thread, as training and a pipelined prefill need it.

BLAS would have a BF16 matrix widened in memory, and then pack it into the order that its
inner loop reads. Here it is widened straight into that order: panels as wide as two registers,
against which six rows at a time keep twelve registers of sums. AVX-512 has room for twice as many.
"""

from typing import Any

import numpy as np

from zeropoint.kernels.formats import aligned
from zeropoint.kernels.numba.jit import FEATURES, compiled, helper
from zeropoint.kernels.numba.simd import (
    LANES,
    accumulate,
    load,
    load_like,
    prefetch,
    store,
    transposed,
    zeros,
)

SUITS_THIS_CPU = "+avx2" in FEATURES  # It is untried on others.

# Both sides of the matrix must be multiples of WIDTH.
WIDTH, _DEPTH = (64, 1024) if "+avx512f" in FEATURES else (16, 576)
_COLUMNS = 128  # The panels in use at once fill about half of a core's cache.


@compiled
def gemm(
    out: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    transpose: bool,
    bias: np.ndarray,
    residual: np.ndarray,
) -> None:
    """out = x @ weight, or x @ weight.T if `transpose`, plus bias and residual unless empty."""
    flat = out.ravel()
    depth, columns = x.shape[1], out.shape[1]
    spare = np.empty(_DEPTH * _COLUMNS + WIDTH, np.float32)
    panels = spare[-np.int64(spare.ctypes.data) // 4 % WIDTH :]  # on a cache line's boundary
    step = -(-depth // (WIDTH * -(-depth // _DEPTH))) * WIDTH  # equal steps of at most _DEPTH
    for left in range(0, columns, _COLUMNS):
        wide = min(_COLUMNS, columns - left)
        for top in range(0, depth, step):
            deep = min(step, depth - top)
            if transpose:
                _pack_transposed(panels, weight, left, wide, top, deep)
            else:
                _pack(panels, weight, left, wide, top, deep)
            before = flat if top else residual
            for row in range(0, len(x), 6):
                for column in range(0, wide, WIDTH):
                    _tile(out, before, row, left + column, x, top, deep, panels, column * deep)
    for row in range(len(out) if len(bias) else 0):
        for column in range(0, columns, LANES):
            store(out, row * columns + column, _at(out, row, column) + load(bias, column))


def packed(weight: np.ndarray) -> np.ndarray:
    """The (count, depth, WIDTH) panels of a small matrix of any shape, for many products."""
    padded = np.pad(weight, ((0, 0), (0, -weight.shape[1] % WIDTH)))
    panels = aligned((padded.shape[1] // WIDTH, len(weight), WIDTH), np.dtype(np.float32))
    panels[...] = padded.reshape(len(weight), -1, WIDTH).swapaxes(0, 1)
    return panels


@helper
def multiply_packed(out: np.ndarray, x: np.ndarray, panels: np.ndarray) -> None:
    """The first rows of `out` = x @ weight, with the padding's columns."""
    depth, nothing = x.shape[1], out.ravel()[:0]
    for column in range(0, out.shape[1], WIDTH):
        for row in range(0, len(x), 6):
            _tile(out, nothing, row, column, x, np.int64(0), depth, panels.ravel(), column * depth)


@helper
def _at(weight: np.ndarray, row: int, column: int) -> object:
    return load(weight, row * weight.shape[1] + column)


@helper
def _pack(
    panels: np.ndarray,
    weight: np.ndarray,
    left: int,
    wide: int,
    top: int,
    deep: int,
) -> None:
    for k in range(deep):
        for column in range(0, wide, WIDTH):
            prefetch(weight, (top + k + 8) * weight.shape[1] + left + column)
            line = load_like(weight, (top + k) * weight.shape[1] + left + column, zeros(WIDTH))
            store(panels, column * deep + k * WIDTH, line)


@helper
def _pack_transposed(
    panels: np.ndarray,
    weight: np.ndarray,
    left: int,
    wide: int,
    top: int,
    deep: int,
) -> None:
    for column in range(0, wide, LANES):
        first, inside = left + column, column % WIDTH
        for k in range(0, deep, LANES):
            at = top + k
            prefetch(weight, (first + LANES + k // LANES % 4) * weight.shape[1] + at)
            prefetch(weight, (first + LANES + k // LANES % 4 + 4) * weight.shape[1] + at)
            square = (
                _at(weight, first, at),
                _at(weight, first + 1, at),
                _at(weight, first + 2, at),
                _at(weight, first + 3, at),
                _at(weight, first + 4, at),
                _at(weight, first + 5, at),
                _at(weight, first + 6, at),
                _at(weight, first + 7, at),
            )
            for index, line in enumerate(transposed(square)):
                store(panels, (column - inside) * deep + (k + index) * WIDTH + inside, line)


@helper
def _tile(
    out: np.ndarray,
    before: np.ndarray,
    row: int,
    column: int,
    x: np.ndarray,
    top: int,
    deep: int,
    panels: np.ndarray,
    panel: int,
) -> None:
    last, depth = len(x) - 1, x.shape[1]
    at_a, at_b = row * depth + top, min(row + 1, last) * depth + top
    at_c, at_d = min(row + 2, last) * depth + top, min(row + 3, last) * depth + top
    at_e, at_f = min(row + 4, last) * depth + top, min(row + 5, last) * depth + top
    a = b = c = d = e = f = zeros(WIDTH)
    for k in range(deep):
        line = load_like(panels, panel + k * WIDTH, a)
        a, b = accumulate(a, x, at_a + k, line), accumulate(b, x, at_b + k, line)
        c, d = accumulate(c, x, at_c + k, line), accumulate(d, x, at_d + k, line)
        e, f = accumulate(e, x, at_e + k, line), accumulate(f, x, at_f + k, line)
    for index, sums in enumerate((a, b, c, d, e, f)):
        if row + index <= last:
            put(out, (row + index) * out.shape[1] + column, sums, before, len(before) > 0)


@helper
def put(out: np.ndarray, at: int, sums: Any, before: np.ndarray, adds: bool) -> None:
    """Write one row of a tile, on top of what `before` has there if it `adds`."""
    store(out, at, load_like(before, at, sums) + sums if adds else sums)
