"""Causal attention over whole sequences, and its gradient, on one thread, as training needs them.

One head at a time is copied into small arrays, padded with zeros to whole tiles. A block of its
queries then goes through every product and the softmax while it is in the core's cache.
"""

import inspect

import numpy as np
from numpy import float32

from zeropoint.base.threads import thread_count
from zeropoint.kernels.numba.gemm import SUITS_THIS_CPU, WIDTH, accumulate, put
from zeropoint.kernels.numba.jit import compiled, helper
from zeropoint.kernels.numba.scalars import softmax_in_place
from zeropoint.kernels.numba.simd import LANES, load, splat, store
from zeropoint.kernels.numpy import whole_attention

_BLOCK = 2 * WIDTH  # queries
_LONGEST = 1024  # Beyond this, a head's keys leave the cache and BLAS is as fast.


def attention(qkv: np.ndarray, kv_heads: int, dropout: float, seed: int) -> np.ndarray:
    if not _suits(qkv, dropout):
        return inspect.unwrap(whole_attention.attention)(qkv, kv_heads, dropout, seed)
    batch, time, packed, head_dim = qkv.shape
    result = np.empty((batch, time, packed - 2 * kv_heads, head_dim), float32)
    _forward(np.ascontiguousarray(qkv), kv_heads, result)
    return result.reshape(batch, time, -1)


def attention_backward(
    gradient: np.ndarray, qkv: np.ndarray, kv_heads: int, dropout: float, seed: int
) -> np.ndarray:
    if not _suits(qkv, dropout):
        plain = inspect.unwrap(whole_attention.attention_backward)
        return plain(gradient, qkv, kv_heads, dropout, seed)
    by_head = np.ascontiguousarray(gradient).reshape(*qkv.shape[:2], -1, qkv.shape[3])
    result = np.empty(qkv.shape, float32)
    _backward(by_head, np.ascontiguousarray(qkv), kv_heads, result)
    return result


def _suits(qkv: np.ndarray, dropout: float) -> bool:
    fits = qkv.shape[1] <= _LONGEST and not qkv.shape[3] % WIDTH
    return fits and not dropout and SUITS_THIS_CPU and thread_count() == 1


@compiled
def _forward(qkv: np.ndarray, kv_heads: int, out: np.ndarray) -> None:
    batch, time, heads, head_dim = out.shape
    padded, group = -(-time // _BLOCK) * _BLOCK, heads // kv_heads
    rows = np.zeros((3, padded, head_dim), float32)
    queries, values, mixed = rows[0], rows[1], rows[2]
    turned_keys = np.zeros((head_dim, padded + WIDTH), float32)
    weights = np.empty((_BLOCK, padded + WIDTH), float32)
    for row in range(batch):
        for head in range(heads):
            if head % group == 0:
                _take_turned(qkv[row], heads + head // group, turned_keys)
                _take(qkv[row], heads + kv_heads + head // group, float32(1), values)
            _take(qkv[row], head, float32(head_dim**-0.5), queries)
            for first in range(0, padded, _BLOCK):
                seen = first + _BLOCK
                _weigh(queries[first:seen], turned_keys, seen, weights)
                _product(mixed[first:seen], head_dim, weights, False, values, seen, False)
            _give(mixed, float32(1), out[row], head)


@compiled
def _backward(gradient: np.ndarray, qkv: np.ndarray, kv_heads: int, out: np.ndarray) -> None:
    batch, time, heads, head_dim = gradient.shape
    padded, group = -(-time // _BLOCK) * _BLOCK, heads // kv_heads
    scale, one = float32(head_dim**-0.5), float32(1)
    rows = np.zeros((6, padded, head_dim), float32)
    queries, keys, to_mixed = rows[0], rows[1], rows[2]
    to_queries, to_keys, to_values = rows[3], rows[4], rows[5]
    turned = np.zeros((2, head_dim, padded + WIDTH), float32)
    scores = np.empty((2, _BLOCK, padded + WIDTH), float32)
    turned_keys, turned_values, weights, to_scores = turned[0], turned[1], scores[0], scores[1]
    for row in range(batch):
        for shared in range(kv_heads):
            _take(qkv[row], heads + shared, one, keys)
            _take_turned(qkv[row], heads + shared, turned_keys)
            _take_turned(qkv[row], heads + kv_heads + shared, turned_values)
            rows[4:] = 0
            for head in range(shared * group, (shared + 1) * group):
                _take(qkv[row], head, scale, queries)
                _take(gradient[row], head, one, to_mixed)
                for first in range(0, padded, _BLOCK):
                    seen = first + _BLOCK
                    asking, to_block = queries[first:seen], to_mixed[first:seen]
                    _weigh(asking, turned_keys, seen, weights)
                    _product(to_values[:seen], head_dim, weights, True, to_block, _BLOCK, True)
                    _product(to_scores, seen, to_block, False, turned_values, head_dim, False)
                    _through_softmax(to_scores, weights, seen)
                    _product(to_queries[first:seen], head_dim, to_scores, False, keys, seen, False)
                    _product(to_keys[:seen], head_dim, to_scores, True, asking, _BLOCK, True)
                _give(to_queries, scale, out[row], head)
            _give(to_keys, one, out[row], heads + shared)
            _give(to_values, one, out[row], heads + kv_heads + shared)


@helper
def _weigh(queries: np.ndarray, turned_keys: np.ndarray, seen: int, weights: np.ndarray) -> None:
    """The attention of a block of queries on the first `seen` keys, which end with its own."""
    _product(weights, seen, queries, False, turned_keys, len(turned_keys), False)
    for query in range(_BLOCK):
        row, own = weights[query, :seen], seen - _BLOCK + query
        last = row[seen - _BLOCK :]
        for index in range(_BLOCK):  # Loops of a fixed length become a few vector instructions.
            last[index] = last[index] if index <= query else float32(-np.inf)
        softmax_in_place(row)
        row[own + 1 :] = 0


@helper
def _through_softmax(gradient: np.ndarray, weights: np.ndarray, seen: int) -> None:
    for query in range(_BLOCK):
        slopes, shares, mean = gradient[query], weights[query], float32(0)
        for index in range(seen):
            mean += slopes[index] * shares[index]
        for index in range(seen):
            slopes[index] = (slopes[index] - mean) * shares[index]


@helper
def _product(
    out: np.ndarray,
    columns: int,
    left: np.ndarray,
    turned: bool,
    right: np.ndarray,
    depth: int,
    adds: bool,
) -> None:
    """out[:, :columns] = left[:, :depth] @ right[:depth], or +=. left may be turned."""
    down, across = (1, left.shape[1]) if turned else (left.shape[1], 1)
    for column in range(0, columns, WIDTH):
        for row in range(0, len(out), 4):
            a = b = c = d = (splat(0), splat(0))
            for k in range(depth):
                at, term = row * down + k * across, k * right.shape[1] + column
                line = load(right, term), load(right, term + LANES)
                a, b = accumulate(a, left, at, line), accumulate(b, left, at + down, line)
                c = accumulate(c, left, at + 2 * down, line)
                d = accumulate(d, left, at + 3 * down, line)
            at, step = row * out.shape[1] + column, out.shape[1]
            put(out, at, a, out, adds)
            put(out, at + step, b, out, adds)
            put(out, at + 2 * step, c, out, adds)
            put(out, at + 3 * step, d, out, adds)


@helper
def _take(packed: np.ndarray, head: int, scale: float32, out: np.ndarray) -> None:
    """One head of (time, heads, head_dim), scaled, into the first rows of `out`."""
    time, heads, head_dim = packed.shape
    for token in range(time):
        for k in range(0, head_dim, LANES):
            values = load(packed, (token * heads + head) * head_dim + k)
            store(out, token * head_dim + k, values * splat(scale))


@helper
def _take_turned(packed: np.ndarray, head: int, out: np.ndarray) -> None:
    for token in range(len(packed)):
        for k in range(len(out)):
            out[k, token] = packed[token, head, k]


@helper
def _give(rows: np.ndarray, scale: float32, packed: np.ndarray, head: int) -> None:
    """The inverse of `_take`."""
    time, heads, head_dim = packed.shape
    for token in range(time):
        for k in range(0, head_dim, LANES):
            values = load(rows, token * head_dim + k)
            store(packed, (token * heads + head) * head_dim + k, values * splat(scale))
