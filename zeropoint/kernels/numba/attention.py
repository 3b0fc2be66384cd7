"""The decoding step of attention as one call, and the softmax between BLAS's products."""

import inspect

import numpy as np
from numba import prange
from numpy import float32

from zeropoint.kernels.numba.jit import as_rows, compiled, helper, on_all_cores
from zeropoint.kernels.numba.scalars import softmax_in_place
from zeropoint.kernels.numba.simd import (
    LANES,
    load,
    multiply_add,
    prefetch,
    splat,
    store,
    total,
)
from zeropoint.kernels.numpy import attention

_STEP = 2 * LANES
_AHEAD = 512  # numbers between what is read and what is asked for
_MOST_QUERIES = 48  # With more new tokens than this, BLAS is faster.
_with_blas = inspect.unwrap(attention.cached_attention)


def cached_attention(
    qkv: np.ndarray, keys: np.ndarray, values: np.ndarray, start: np.ndarray, count: np.ndarray
) -> np.ndarray:
    batch, time, packed, head_dim = qkv.shape
    if batch * time > max(_MOST_QUERIES, batch) or head_dim % _STEP:
        return _with_blas(qkv, keys, values, start, count)
    result = np.zeros((batch, time, (packed - 2 * keys.shape[1]) * head_dim), float32)
    _cached_attention(np.ascontiguousarray(qkv), keys, values, start, count, result)
    return result


def causal_softmax_in_place(scores: np.ndarray, group_size: int) -> None:
    _causal_softmax(as_rows(scores), scores.shape[-2], group_size)


def softmax_backward_in_place(gradient: np.ndarray, weights: np.ndarray) -> None:
    _softmax_backward(as_rows(gradient), as_rows(weights))


@on_all_cores
def _cached_attention(
    parts: int,
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    start: np.ndarray,
    count: np.ndarray,
    out: np.ndarray,
) -> None:
    _append(qkv, keys, values, start, count)
    if parts == 1:
        return _attend_part(np.int64(0), parts, qkv, keys, values, start, count, out)
    for part in prange(parts):
        _attend_part(np.int64(part), parts, qkv, keys, values, start, count, out)


@helper
def _append(
    qkv: np.ndarray, keys: np.ndarray, values: np.ndarray, start: np.ndarray, count: np.ndarray
) -> None:
    batch, kv_heads, _, head_dim = keys.shape
    for row in range(batch):
        for time in range(count[row]):
            for head in range(kv_heads):
                for i in range(head_dim):
                    keys[row, head, start[row] + time, i] = qkv[row, time, head - 2 * kv_heads, i]
                    values[row, head, start[row] + time, i] = qkv[row, time, head - kv_heads, i]


@helper
def _attend_part(
    part: int,
    parts: int,
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    start: np.ndarray,
    count: np.ndarray,
    out: np.ndarray,
) -> None:
    """Neighbouring heads go to one thread, which then finds their shared keys in its cache."""
    batch, kv_heads, capacity, head_dim = keys.shape
    heads = qkv.shape[2] - 2 * kv_heads
    scratch = np.empty(capacity, float32)
    for task in range(batch * heads * part // parts, batch * heads * (part + 1) // parts):
        row, head = task // heads, task % heads
        shared = head * kv_heads // heads
        for time in range(count[row]):
            weights = scratch[: start[row] + time + 1]
            score_keys(qkv[row, time, head], keys[row, shared], weights)
            softmax_in_place(weights)
            add_values(weights, values[row, shared], out[row, time, head * head_dim :])


@helper
def score_keys(query: np.ndarray, keys: np.ndarray, scores: np.ndarray) -> None:
    """scores = keys[: len(scores)] @ query / sqrt(head_dim), four keys at a time."""
    head_dim, top = len(query), len(scores) - 1
    scale = float32(1 / np.sqrt(head_dim))
    for a in range(0, top + 1, 4):
        b, c, d = min(a + 1, top), min(a + 2, top), min(a + 3, top)
        sum_a = sum_b = sum_c = sum_d = splat(0)
        for k in range(0, head_dim, LANES):
            prefetch(keys, a * head_dim + 4 * k + _AHEAD)
            prefetch(keys, a * head_dim + 4 * k + _AHEAD + _STEP)
            inputs = load(query, k)
            sum_a = multiply_add(inputs, load(keys, a * head_dim + k), sum_a)
            sum_b = multiply_add(inputs, load(keys, b * head_dim + k), sum_b)
            sum_c = multiply_add(inputs, load(keys, c * head_dim + k), sum_c)
            sum_d = multiply_add(inputs, load(keys, d * head_dim + k), sum_d)
        scores[a], scores[b] = total(sum_a) * scale, total(sum_b) * scale
        scores[c], scores[d] = total(sum_c) * scale, total(sum_d) * scale


@helper
def add_values(weights: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """out[:head_dim] += weights @ values[: len(weights)], four values at a time."""
    head_dim, whole = values.shape[1], len(weights) // 4 * 4
    for a in range(0, whole, 4):
        weight_a, weight_b = splat(weights[a]), splat(weights[a + 1])
        weight_c, weight_d = splat(weights[a + 2]), splat(weights[a + 3])
        for k in range(0, head_dim, LANES):
            at = a * head_dim + k
            prefetch(values, at + 3 * k + _AHEAD)
            prefetch(values, at + 3 * k + _AHEAD + _STEP)
            mixed = multiply_add(weight_a, load(values, at), load(out, k))
            mixed = multiply_add(weight_b, load(values, at + head_dim), mixed)
            mixed = multiply_add(weight_c, load(values, at + 2 * head_dim), mixed)
            store(out, k, multiply_add(weight_d, load(values, at + 3 * head_dim), mixed))
    for a in range(whole, len(weights)):
        for k in range(0, head_dim, LANES):
            value = load(values, a * head_dim + k)
            store(out, k, multiply_add(splat(weights[a]), value, load(out, k)))


@compiled
def _causal_softmax(scores: np.ndarray, rows_per_matrix: int, group_size: int) -> None:
    for row in range(len(scores)):
        later_queries = (rows_per_matrix - 1 - row % rows_per_matrix) // group_size
        seen = scores.shape[1] - later_queries
        softmax_in_place(scores[row, :seen])
        scores[row, seen:] = 0


@compiled
def _softmax_backward(gradient: np.ndarray, weights: np.ndarray) -> None:
    for row in range(len(gradient)):
        mean = float32(0)
        for i in range(gradient.shape[1]):
            mean += gradient[row, i] * weights[row, i]
        for i in range(gradient.shape[1]):
            gradient[row, i] = (gradient[row, i] - mean) * weights[row, i]
