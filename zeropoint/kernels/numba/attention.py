"""Causal attention over whole sequences, and its gradient.

It runs on one thread, as training needs it. One head at a time is copied into small arrays, padded
with zeros to whole tiles. A block of its queries then goes through every matmul and the softmax
while it is in the core's cache.
"""

import numpy as np
from numpy import float32

from zeropoint.base.threads import thread_count
from zeropoint.kernels.numba import gemm
from zeropoint.kernels.numba.gemm import put
from zeropoint.kernels.numba.jit import as_rows, compiled, helper
from zeropoint.kernels.numba.pool import in_numpy
from zeropoint.kernels.numba.simd import (
    LANES,
    accumulate,
    load,
    load_like,
    softmax_in_place,
    splat,
    store,
    zeros,
)
from zeropoint.kernels.numpy import attention as reference

WIDTH = 2 * LANES  # columns of a tile
_BLOCK = 2 * WIDTH  # queries
_LONGEST = 1024  # Beyond this, a head's keys leave the cache and BLAS is as fast.


def causal_softmax_in_place(scores: np.ndarray, group_size: int) -> None:
    _causal_softmax(as_rows(scores), scores.shape[-2], group_size)


def softmax_backward_in_place(gradient: np.ndarray, weights: np.ndarray) -> None:
    _softmax_backward(as_rows(gradient), as_rows(weights))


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


def attention(
    qkv: np.ndarray, kv_heads: int, scale: float, window: int, dropout: float, seed: int
) -> np.ndarray:
    if not _suits(qkv, window, dropout):
        return in_numpy(reference.attention, qkv, kv_heads, scale, window, dropout, seed)
    batch, time, packed, head_dim = qkv.shape
    result = np.empty((batch, time, packed - 2 * kv_heads, head_dim), float32)
    _forward(np.ascontiguousarray(qkv), kv_heads, float32(scale), result)
    return result.reshape(batch, time, -1)


def attention_backward(
    gradient: np.ndarray,
    qkv: np.ndarray,
    kv_heads: int,
    scale: float,
    window: int,
    dropout: float,
    seed: int,
) -> np.ndarray:
    if not _suits(qkv, window, dropout):
        settings = kv_heads, scale, window, dropout, seed
        return in_numpy(reference.attention_backward, gradient, qkv, *settings)
    by_head = np.ascontiguousarray(gradient).reshape(*qkv.shape[:2], -1, qkv.shape[3])
    result = np.empty(qkv.shape, float32)
    _backward(by_head, np.ascontiguousarray(qkv), kv_heads, float32(scale), result)
    return result


def _suits(qkv: np.ndarray, window: int, dropout: float) -> bool:
    fits = qkv.shape[1] <= min(_LONGEST, window) and not qkv.shape[3] % WIDTH
    return fits and not dropout and gemm.SUITS_THIS_CPU and thread_count() == 1


@compiled
def _forward(qkv: np.ndarray, kv_heads: int, scale: float32, out: np.ndarray) -> None:
    batch, time, heads, head_dim = out.shape
    padded, group = -(-time // _BLOCK) * _BLOCK, heads // kv_heads
    rows = np.zeros((3, padded, head_dim), float32)
    queries, values, mixed = rows[0], rows[1], rows[2]
    keys_t = np.zeros((head_dim, padded + WIDTH), float32)
    weights = np.empty((_BLOCK, padded + WIDTH), float32)
    for row in range(batch):
        for head in range(heads):
            if head % group == 0:
                _gather_transposed(qkv[row], heads + head // group, keys_t)
                _gather(qkv[row], heads + kv_heads + head // group, float32(1), values)
            _gather(qkv[row], head, scale, queries)
            for first in range(0, padded, _BLOCK):
                seen = first + _BLOCK
                _block_weights(queries[first:seen], keys_t, seen, weights)
                matmul(mixed[first:seen], head_dim, weights, False, values, seen, False)
            _scatter(mixed, float32(1), out[row], head)


@compiled
def _backward(
    gradient: np.ndarray, qkv: np.ndarray, kv_heads: int, scale: float32, out: np.ndarray
) -> None:
    batch, time, heads, head_dim = gradient.shape
    padded, group = -(-time // _BLOCK) * _BLOCK, heads // kv_heads
    one = float32(1)
    rows = np.zeros((6, padded, head_dim), float32)
    queries, keys, grad_mixed = rows[0], rows[1], rows[2]
    grad_queries, grad_keys, grad_values = rows[3], rows[4], rows[5]
    transposed = np.zeros((2, head_dim, padded + WIDTH), float32)
    scores = np.empty((2, _BLOCK, padded + WIDTH), float32)
    keys_t, values_t, weights, grad_scores = transposed[0], transposed[1], scores[0], scores[1]
    for row in range(batch):
        for shared in range(kv_heads):
            _gather(qkv[row], heads + shared, one, keys)
            _gather_transposed(qkv[row], heads + shared, keys_t)
            _gather_transposed(qkv[row], heads + kv_heads + shared, values_t)
            rows[4:] = 0
            for head in range(shared * group, (shared + 1) * group):
                _gather(qkv[row], head, scale, queries)
                _gather(gradient[row], head, one, grad_mixed)
                for first in range(0, padded, _BLOCK):
                    seen = first + _BLOCK
                    block, grad_block = queries[first:seen], grad_mixed[first:seen]
                    _block_weights(block, keys_t, seen, weights)
                    matmul(grad_values[:seen], head_dim, weights, True, grad_block, _BLOCK, True)
                    matmul(grad_scores, seen, grad_block, False, values_t, head_dim, False)
                    _block_softmax_backward(grad_scores, weights, seen)
                    matmul(
                        grad_queries[first:seen], head_dim, grad_scores, False, keys, seen, False
                    )
                    matmul(grad_keys[:seen], head_dim, grad_scores, True, block, _BLOCK, True)
                _scatter(grad_queries, scale, out[row], head)
            _scatter(grad_keys, one, out[row], heads + shared)
            _scatter(grad_values, one, out[row], heads + kv_heads + shared)


@helper
def _block_weights(queries: np.ndarray, keys_t: np.ndarray, seen: int, weights: np.ndarray) -> None:
    """The attention of a block of queries on the first `seen` keys, which end with its own."""
    matmul(weights, seen, queries, False, keys_t, len(keys_t), False)
    for query in range(_BLOCK):
        row, own = weights[query, :seen], seen - _BLOCK + query
        last = row[seen - _BLOCK :]
        for index in range(_BLOCK):  # Loops of a fixed length become a few vector instructions.
            last[index] = last[index] if index <= query else float32(-np.inf)
        softmax_in_place(row)
        row[own + 1 :] = 0


@helper
def _block_softmax_backward(gradient: np.ndarray, weights: np.ndarray, seen: int) -> None:
    for query in range(_BLOCK):
        slopes, shares, mean = gradient[query], weights[query], float32(0)
        for index in range(seen):
            mean += slopes[index] * shares[index]
        for index in range(seen):
            slopes[index] = (slopes[index] - mean) * shares[index]


@helper
def matmul(
    out: np.ndarray,
    columns: int,
    left: np.ndarray,
    transposed: bool,
    right: np.ndarray,
    depth: int,
    adds: bool,
) -> None:
    """out[:, :columns] = left[:, :depth] @ right[:depth], or +=. left may be transposed."""
    down, across = (1, left.shape[1]) if transposed else (left.shape[1], 1)
    for column in range(0, columns, WIDTH):
        for row in range(0, len(out), 4):
            a = b = c = d = zeros(WIDTH)
            for k in range(depth):
                at, term = row * down + k * across, k * right.shape[1] + column
                line = load_like(right, term, a)
                a, b = accumulate(a, left, at, line), accumulate(b, left, at + down, line)
                c = accumulate(c, left, at + 2 * down, line)
                d = accumulate(d, left, at + 3 * down, line)
            at, step = row * out.shape[1] + column, out.shape[1]
            put(out, at, a, out, adds)
            put(out, at + step, b, out, adds)
            put(out, at + 2 * step, c, out, adds)
            put(out, at + 3 * step, d, out, adds)


@helper
def _gather(packed: np.ndarray, head: int, scale: float32, out: np.ndarray) -> None:
    """One head of (time, heads, head_dim), scaled, into the first rows of `out`."""
    time, heads, head_dim = packed.shape
    for token in range(time):
        for k in range(0, head_dim, LANES):
            values = load(packed, (token * heads + head) * head_dim + k)
            store(out, token * head_dim + k, values * splat(scale))


@helper
def _gather_transposed(packed: np.ndarray, head: int, out: np.ndarray) -> None:
    for token in range(len(packed)):
        for k in range(len(out)):
            out[k, token] = packed[token, head, k]


@helper
def _scatter(rows: np.ndarray, scale: float32, packed: np.ndarray, head: int) -> None:
    """The inverse of `_gather`."""
    time, heads, head_dim = packed.shape
    for token in range(time):
        for k in range(0, head_dim, LANES):
            values = load(rows, token * head_dim + k)
            store(packed, (token * heads + head) * head_dim + k, values * splat(scale))
