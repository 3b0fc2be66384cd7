"""Matmuls with a weight that stays in BF16 until it is in a register. See also integer_matmul.py.

Decoding is bound by how fast weights arrive from memory. Each thread reads its share as several
streams that lie far apart, which keeps more requests in flight than one stream does.
"""

import numpy as np

from zeropoint.base.threads import thread_count
from zeropoint.kernels.formats import BFLOAT16, Matrix, QuantizedMatrix
from zeropoint.kernels.numba import gemm, integer_matmul
from zeropoint.kernels.numba.jit import NOTHING, as_rows, compiled, helper
from zeropoint.kernels.numba.pool import in_numpy, launch, launch_parts
from zeropoint.kernels.numba.simd import (
    LANES,
    load,
    load_splat,
    multiply_add,
    prefetch,
    splat,
    store,
    total,
    transposed,
)
from zeropoint.kernels.numpy import matmul

_STEP = 4 * LANES
_AHEAD = 512  # bytes between what a stream reads and what it asks for
_MOST_ROWS = 48  # With more rows than this, a GEMM is faster than streaming the weights.
_LEAST_PART = 1 << 14  # Fewer weights than this aren't worth another thread.


def linear(
    x: np.ndarray, weight: Matrix, bias: np.ndarray | None, residual: np.ndarray | None
) -> np.ndarray:
    values, (outputs, width) = _stored(weight), weight.shape
    is_few = values is not None and x.size <= _MOST_ROWS * width and width and not width % _STEP
    is_float32 = all(term is None or term.dtype == np.float32 for term in (bias, residual))
    if not is_float32 or not (is_few or isinstance(weight, QuantizedMatrix) or _suits_gemm(weight)):
        return in_numpy(matmul.linear, x, weight, bias, residual)
    result = np.empty((*x.shape[:-1], outputs), np.float32)
    bias, residual = (NOTHING if term is None else term.ravel() for term in (bias, residual))
    if isinstance(weight, QuantizedMatrix):
        integer_matmul.linear(as_rows(x), weight, bias, residual, as_rows(result))
    elif is_few:
        parts = min(outputs * width // _LEAST_PART or 1, thread_count())
        launch_parts(_linear, parts, x.ravel(), values, bias, residual, result.ravel())
    else:
        launch(gemm.gemm, as_rows(result), as_rows(x), values, True, bias, residual)
    return result


def linear_input_gradient(gradient: np.ndarray, weight: Matrix) -> np.ndarray:
    result = np.empty((len(gradient), weight.shape[1]), np.float32)
    if isinstance(weight, QuantizedMatrix):
        integer_matmul.input_gradient(as_rows(gradient), weight, result)
    elif _suits_gemm(weight):
        launch(gemm.gemm, result, as_rows(gradient), _stored(weight), False, NOTHING, NOTHING)
    else:
        return in_numpy(matmul.linear_input_gradient, gradient, weight)
    return result


def add_linear(
    out: np.ndarray, start: int, x: np.ndarray, weight: np.ndarray, scale: float
) -> np.ndarray:
    (outputs, rank), is_few = weight.shape, x.size <= _MOST_ROWS * weight.shape[1]
    is_plain = out.flags.c_contiguous and x.dtype == weight.dtype == np.float32
    if not is_plain or (not is_few and (outputs % _STEP or rank > 2 * LANES)):
        return in_numpy(matmul.add_linear, out, start, x, weight, scale)
    if is_few:
        operands = as_rows(out), start, as_rows(x), as_rows(weight), float(scale)
        launch_parts(_add_few_rows, thread_count(), *operands)
    else:
        _add_many_rows(as_rows(out), start, as_rows(scale * x), np.ascontiguousarray(weight.T))
    return out


def embedding(ids: np.ndarray, weight: Matrix) -> np.ndarray:
    result, values = np.empty((*ids.shape, weight.shape[1]), np.float32), _stored(weight)
    if isinstance(weight, QuantizedMatrix):
        integer_matmul.look_up(ids.ravel(), weight, as_rows(result))
    elif values is None or weight.shape[1] % LANES:
        return in_numpy(matmul.embedding, ids, weight)
    else:
        launch(_widen_rows, as_rows(result), values, ids.ravel())
    return result


def dequantize_into(out: np.ndarray, weight: Matrix) -> None:
    if (values := _stored(weight)) is None or out.shape[1] % LANES:
        return in_numpy(matmul.dequantize_into, out, weight)
    launch(_widen_rows, out, values, np.arange(len(out)))


def _suits_gemm(weight: Matrix) -> bool:
    is_even = all(size and not size % gemm.WIDTH for size in weight.shape)
    is_readable = _stored(weight) is not None
    return is_even and is_readable and gemm.SUITS_THIS_CPU and thread_count() == 1


@compiled
def _add_few_rows(
    part: int,
    parts: int,
    out: np.ndarray,
    start: int,
    x: np.ndarray,
    weight: np.ndarray,
    scale: float,
) -> None:
    """Eight outputs at a time, from a square of the weight that is transposed in registers."""
    outputs, rank = weight.shape
    groups = outputs // LANES if rank % LANES == 0 else 0
    for row in range(len(out)):
        for group in range(groups * part // parts, groups * (part + 1) // parts):
            sums = splat(0)
            for k in range(0, rank, LANES):
                at = group * LANES * rank + k
                square = (
                    load(weight, at),
                    load(weight, at + rank),
                    load(weight, at + 2 * rank),
                    load(weight, at + 3 * rank),
                    load(weight, at + 4 * rank),
                    load(weight, at + 5 * rank),
                    load(weight, at + 6 * rank),
                    load(weight, at + 7 * rank),
                )
                for index, column in enumerate(transposed(square)):
                    prefetch(weight, at + index * rank + _AHEAD)
                    sums = multiply_add(load_splat(x, row * rank + k + index), column, sums)
            at = row * out.shape[1] + start + group * LANES
            store(out, at, multiply_add(splat(scale), sums, load(out, at)))
        for output in range(groups * LANES + part, outputs, parts):
            term = np.float32(0)
            for k in range(rank):
                term += x[row, k] * weight[output, k]
            out[row, start + output] += np.float32(scale) * term


@compiled
def _add_many_rows(out: np.ndarray, start: int, left: np.ndarray, right: np.ndarray) -> None:
    """One pass over `out`, where BLAS would write the product and NumPy read it again."""
    depth, width = right.shape
    for row in range(len(out)):
        for column in range(0, width, _STEP):
            at = row * out.shape[1] + start + column
            a, b = load(out, at), load(out, at + LANES)
            c, d = load(out, at + 2 * LANES), load(out, at + 3 * LANES)
            for k in range(depth):
                factor, term = splat(left[row, k]), k * width + column
                a = multiply_add(factor, load(right, term), a)
                b = multiply_add(factor, load(right, term + LANES), b)
                c = multiply_add(factor, load(right, term + 2 * LANES), c)
                d = multiply_add(factor, load(right, term + 3 * LANES), d)
            for index, sums in enumerate((a, b, c, d)):
                store(out, at + index * LANES, sums)


def _stored(weight: Matrix) -> np.ndarray | None:
    """The array that the loops here read, or None for a matrix that they can't."""
    if isinstance(weight, QuantizedMatrix) or not weight.flags.c_contiguous:
        return None
    if weight.dtype == BFLOAT16:
        return weight.view(np.uint16)
    return weight if weight.dtype == np.float32 else None


@compiled
def _widen_rows(out: np.ndarray, values: np.ndarray, rows: np.ndarray) -> None:
    width = out.shape[1]
    for index in range(len(rows)):
        for k in range(0, width, LANES):
            store(out, index * width + k, load(values, rows[index] * width + k))


@compiled
def _linear(
    part: int,
    parts: int,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    residual: np.ndarray,
    out: np.ndarray,
) -> None:
    outputs, width = weight.shape
    first, last = outputs * part // parts, outputs * (part + 1) // parts
    if len(x) == width:
        _one_row(x, weight, first, last, out)
    else:
        _several_rows(x, weight, first, last, out)
    for base in range(0, len(out), outputs):
        mine = out[base + first : base + last]
        if len(bias):
            _add(mine, bias[first:last])
        if len(residual):
            _add(mine, residual[base + first : base + last])


@helper
def _add(out: np.ndarray, terms: np.ndarray) -> None:
    for index in range(len(out)):
        out[index] += terms[index]


@helper
def _one_row(x: np.ndarray, weight: np.ndarray, first: int, last: int, out: np.ndarray) -> None:
    """Four streams. Where the share doesn't divide, the last weight row is just done again."""
    width, ahead = weight.shape[1], _AHEAD // weight.itemsize
    apart = (last - first + 3) // 4
    for a in range(first, first + apart):
        b, c, d = (
            min(a + apart, last - 1),
            min(a + 2 * apart, last - 1),
            min(a + 3 * apart, last - 1),
        )
        sum_a = sum_b = sum_c = sum_d = splat(0)
        for start in range(0, width, _STEP):
            for stream in (a, b, c, d):
                prefetch(weight, stream * width + start + ahead)
            for offset in range(0, _STEP, LANES):
                k = start + offset
                inputs = load(x, k)
                sum_a = multiply_add(inputs, load(weight, a * width + k), sum_a)
                sum_b = multiply_add(inputs, load(weight, b * width + k), sum_b)
                sum_c = multiply_add(inputs, load(weight, c * width + k), sum_c)
                sum_d = multiply_add(inputs, load(weight, d * width + k), sum_d)
        out[a], out[b], out[c], out[d] = total(sum_a), total(sum_b), total(sum_c), total(sum_d)


@helper
def _several_rows(
    x: np.ndarray, weight: np.ndarray, first: int, last: int, out: np.ndarray
) -> None:
    """Three weight rows against four input rows: twelve sums, which just fit the registers."""
    outputs, width = weight.shape
    top, apart = len(x) // width - 1, (last - first + 2) // 3
    for a in range(first, first + apart):
        b, c = min(a + apart, last - 1), min(a + 2 * apart, last - 1)
        for p in range(0, top + 1, 4):
            q, r, s = min(p + 1, top), min(p + 2, top), min(p + 3, top)
            sums_p = sums_q = sums_r = sums_s = (splat(0), splat(0), splat(0))
            for k in range(0, width, LANES):
                at_a, at_b, at_c = a * width + k, b * width + k, c * width + k
                prefetch(weight, at_a + width)
                prefetch(weight, at_b + width)
                prefetch(weight, at_c + width)
                weights = load(weight, at_a), load(weight, at_b), load(weight, at_c)
                sums_p = _accumulate(sums_p, load(x, p * width + k), weights)
                sums_q = _accumulate(sums_q, load(x, q * width + k), weights)
                sums_r = _accumulate(sums_r, load(x, r * width + k), weights)
                sums_s = _accumulate(sums_s, load(x, s * width + k), weights)
            for row, sums in ((p, sums_p), (q, sums_q), (r, sums_r), (s, sums_s)):
                out[row * outputs + a] = total(sums[0])
                out[row * outputs + b] = total(sums[1])
                out[row * outputs + c] = total(sums[2])


@helper
def _accumulate(sums: tuple, inputs: object, weights: tuple) -> tuple:
    return (
        multiply_add(inputs, weights[0], sums[0]),
        multiply_add(inputs, weights[1], sums[1]),
        multiply_add(inputs, weights[2], sums[2]),
    )
