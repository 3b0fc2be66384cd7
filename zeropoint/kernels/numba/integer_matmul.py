"""Matmuls with a quantized weight, in integers: each row of the input is rounded to int8 first.

A tile is a few input rows against a few panels of the weight. Its panels lie far apart, which
keeps more requests to memory in flight than one stream does.
"""

from functools import partial

import numpy as np

from zeropoint.base.threads import thread_count
from zeropoint.kernels.formats import BLOCK, INT8, PANEL, QuantizedMatrix, aligned
from zeropoint.kernels.numba.dot_products import DotProducts
from zeropoint.kernels.numba.integer_simd import (
    LINE,
    WORDS,
    multiply_tile,
    round_row,
    spaced,
    transpose_block,
)
from zeropoint.kernels.numba.jit import compiled, helper
from zeropoint.kernels.numba.pool import launch, launch_parts
from zeropoint.kernels.numba.simd import LANES, load, prefetch, splat, store

_ROWS, _PANELS = DotProducts.tile
_STREAMS = max(DotProducts.lanes // 4, 1)  # the panels of a tile with one row
_AHEAD = max(512 * _STREAMS, 1024)  # bytes between what such a tile reads and what it asks for
_CHUNK = 256  # rows that are rounded at a time, and stay in the cache while the weight passes
_LEAST_PART = 1 << 15  # Fewer products than this aren't worth another thread.


def linear(
    x: np.ndarray, weight: QuantizedMatrix, bias: np.ndarray, residual: np.ndarray, out: np.ndarray
) -> None:
    """out = x @ weight.T + bias + residual, of which the last two are flat, and may be empty."""
    kernel = _one_row if len(x) == 1 else _many_rows
    launch_parts(kernel, _parts(x, out), x, *_stored(weight), bias, residual, out)


def input_gradient(gradient: np.ndarray, weight: QuantizedMatrix, out: np.ndarray) -> None:
    """out = gradient @ weight."""
    factors = np.ones(len(weight.codes) * PANEL, np.float32)
    factors[: len(weight)] = weight.row_scales
    parts, lines = _parts(gradient, out), -(-len(weight) // BLOCK) * BLOCK // 4
    scratch, ones = aligned((parts, 2, lines, LINE), INT8), np.ones((2, PANEL), np.float32)
    operands = gradient, *_stored(weight), factors, 1 / factors, scratch, ones, out
    launch_parts(_transposed, parts, *operands)


def look_up(ids: np.ndarray, weight: QuantizedMatrix, out: np.ndarray) -> None:
    """out = the rows of `weight` that `ids` name."""
    launch(_look_up, ids, *_stored(weight), out)


def _parts(x: np.ndarray, out: np.ndarray) -> int:
    return min(x.size * out.shape[1] // _LEAST_PART or 1, thread_count())


def _stored(weight: QuantizedMatrix) -> tuple[np.ndarray, ...]:
    """Codes, scales and offsets, with the types by which the inner loops know their format."""
    panels, blocks, _ = weight.scales.shape
    is_per_row = blocks == 1 and weight.bits == 8 and weight.offsets is None
    count = weight.padded_width // BLOCK
    shape = () if is_per_row else (count, 2) if blocks > count else (count,)

    def shaped(terms: np.ndarray) -> np.ndarray:
        terms = terms.view(np.int16) if terms.dtype == np.float16 else terms
        if not is_per_row and blocks < count:
            terms = terms.repeat(count, axis=1)
        return terms.reshape(panels, *shape, PANEL)

    scales = shaped(weight.scales)
    offsets = scales[:0] if weight.offsets is None else shaped(weight.offsets)
    return weight.codes.reshape(panels, -1, LINE), scales, offsets


@compiled
def _one_row(
    part: int,
    parts: int,
    x: np.ndarray,
    codes: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    bias: np.ndarray,
    residual: np.ndarray,
    out: np.ndarray,
) -> None:
    """Each part rounds the input for itself, which is quicker than waiting for another."""
    inputs, weights = _room(1, x), (codes, scales, offsets)
    round_row(inputs, 0, x, 0, bias[:0], codes)
    first, last = len(codes) * part // parts, len(codes) * (part + 1) // parts
    apart = -(-(last - first) // _STREAMS)
    for start in range(first, first + apart):
        panels = spaced(start, apart, last, _STREAMS)
        multiply_tile((out, bias, residual, 0, 0), inputs, (0,), weights, panels, (_AHEAD, LINE))


@compiled
def _many_rows(
    part: int,
    parts: int,
    x: np.ndarray,
    codes: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    bias: np.ndarray,
    residual: np.ndarray,
    out: np.ndarray,
) -> None:
    first, last = len(codes) * part // parts, len(codes) * (part + 1) // parts
    apart = -(-(last - first) // _PANELS)
    for top in range(0, len(x), _CHUNK):
        inputs = _room(min(_CHUNK, len(x) - top), x)
        for row in range(len(inputs)):
            round_row(inputs, row, x, top + row, bias[:0], codes)
        for start in range(first, first + apart):
            panels = spaced(start, apart, last, _PANELS)
            _all_rows((out, bias, residual, top, 0), inputs, (codes, scales, offsets), panels)


@compiled
def _transposed(
    part: int,
    parts: int,
    gradient: np.ndarray,
    codes: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    factors: np.ndarray,
    inverses: np.ndarray,
    scratch: np.ndarray,
    ones: np.ndarray,
    out: np.ndarray,
) -> None:
    """The weight is transposed 32 inputs at a time, into two panels that stay in the cache."""
    turned, blocks, nothing = scratch[part], -(-out.shape[1] // BLOCK), factors[:0]
    size = codes.shape[1] * LINE // blocks
    for top in range(0, len(gradient), _CHUNK):
        inputs = _room(min(_CHUNK, len(gradient) - top), gradient)
        for row in range(len(inputs)):
            round_row(inputs, row, gradient, top + row, factors, turned)
        for block in range(blocks * part // parts, blocks * (part + 1) // parts):
            for panel in range(len(codes)):
                for byte in range(0, size, LINE):
                    prefetch(codes, ((panel + 4) * blocks + block) * size + byte)
                transpose_block(turned, (codes, scales, offsets), inverses, panel, block)
            for start in range(0, 2, _PANELS):
                results = out, nothing, nothing, top, 2 * block
                _all_rows(results, inputs, (turned, ones, ones), spaced(start, 1, 2, _PANELS))


@compiled
def _look_up(
    ids: np.ndarray, codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    width, padded = out.shape[1], -(-out.shape[1] // BLOCK) * BLOCK
    blocks, is_packed = scales.size // (len(codes) * PANEL), codes.shape[1] == padded // 8
    block, terms = padded // blocks, np.empty(2 * LANES, np.float32)
    for index in range(len(ids)):
        panel, row = divmod(ids[index], PANEL)
        for start in range(0, width, block):
            at = (panel * blocks + start // block) * PANEL + row // LANES * LANES
            store(terms, 0, load(scales, at))
            store(terms, LANES, load(offsets, at) if len(offsets) else splat(0))
            for k in range(start, min(start + block, width)):
                if is_packed:
                    code = (codes[panel, k // 8, 4 * row + k % 4] >> (k & 4) & 15) - 8
                else:
                    code = codes[panel, k // 4, 4 * row + k % 4]
                out[index, k] = np.float32(code) * terms[row % LANES] + terms[LANES + row % LANES]


@helper
def _room(rows: int, x: np.ndarray) -> np.ndarray:
    """Space for so many rows of `x`, once they are rounded."""
    return np.empty((rows, -(-x.shape[1] // BLOCK), WORDS), np.int32)


@partial(helper, inline="always")
def _all_rows(results: tuple, inputs: np.ndarray, weights: tuple, panels: tuple) -> None:
    """All the inputs against some panels. Each tile asks memory for its share of the next ones."""
    size, tiles = weights[0].shape[1] * LINE, -(-len(inputs) // _ROWS)
    for tile in range(tiles):
        rows = spaced(tile * _ROWS, 1, len(inputs), _ROWS)
        ahead = size + size * tile // tiles, -(-LINE // tiles)
        multiply_tile(results, inputs, rows, weights, panels, ahead)
