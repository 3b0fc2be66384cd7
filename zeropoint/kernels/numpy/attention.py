"""Causal attention, a block of queries at a time, so that memory grows linearly with length.

Queries, keys and values arrive packed as (batch, time, heads + 2 * kv_heads, head_dim). The
`group = heads / kv_heads` query heads that share keys become neighbouring rows of one matmul.
Scores are `scale` * q.k, and a query sees the last `window` tokens, itself included.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zeropoint.kernels.arrays import beside, vecdot
from zeropoint.kernels.dispatch import dispatched

NO_WINDOW = 1 << 40
_BLOCK = 64


def mixed_shape(qkv: np.ndarray, kv_heads: int) -> tuple[int, int, int]:
    """That of attention's result, with the heads side by side."""
    batch, time, packed, head_dim = qkv.shape
    return batch, time, (packed - 2 * kv_heads) * head_dim


@dispatched
def attention(
    qkv: np.ndarray, kv_heads: int, scale: float, window: int, dropout: float, seed: int
) -> np.ndarray:
    """Attention over whole sequences: (batch, time, heads * head_dim)."""
    queries, keys, values = unpack(qkv, kv_heads, scale)
    result = np.empty_like(queries)
    for rows, seen, weights, kept in blocks(queries, keys, qkv.shape[1], window, dropout, seed):
        if kept is not None:
            weights *= kept
        np.matmul(weights, values[seen], out=result[rows])
    return ungroup(result, qkv.shape[1]).reshape(*qkv.shape[:2], -1)


@dispatched
def attention_backward(
    gradient: np.ndarray,
    qkv: np.ndarray,
    kv_heads: int,
    scale: float,
    window: int,
    dropout: float,
    seed: int,
) -> np.ndarray:
    """The gradient of qkv. The attention weights are computed again, not stored."""
    batch, time, _, head_dim = qkv.shape
    queries, keys, values = unpack(qkv, kv_heads, scale)
    gradient = group(gradient.reshape(batch, time, -1, head_dim), kv_heads)
    grad_queries = np.empty_like(queries)
    grad_keys, grad_values = np.zeros((2, *keys.shape), qkv.dtype, like=qkv)
    for rows, seen, weights, kept in blocks(queries, keys, time, window, dropout, seed):
        grad_scores = gradient[rows] @ values[seen].mT
        if kept is not None:
            grad_scores *= kept
        grad_values[seen] += (weights if kept is None else weights * kept).mT @ gradient[rows]
        softmax_backward_in_place(grad_scores, weights)
        np.matmul(grad_scores, keys[seen], out=grad_queries[rows])
        grad_keys[seen] += grad_scores.mT @ queries[rows]
    grad_queries *= scale
    parts = ungroup(grad_queries, time), grad_keys.swapaxes(1, 2), grad_values.swapaxes(1, 2)
    return np.concatenate(parts, axis=2, out=np.empty(qkv.shape, qkv.dtype, like=qkv))


@dispatched
def causal_softmax_in_place(scores: np.ndarray, group_size: int) -> None:
    """Softmax of contiguous (..., queries * group_size, keys). The last query sees every key."""
    queries = scores.shape[-2] // group_size
    if queries > 1:
        is_later = np.arange(queries) > np.arange(queries).repeat(group_size)[:, None]
        np.copyto(scores[..., -queries:], -np.inf, where=beside(is_later, scores))
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)


@dispatched
def softmax_backward_in_place(gradient: np.ndarray, weights: np.ndarray) -> None:
    """Turn the contiguous gradient of a softmax's result `weights` into that of its input."""
    gradient -= vecdot(gradient, weights)[..., None]
    gradient *= weights


def unpack(
    qkv: np.ndarray, kv_heads: int, scale: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Grouped queries times `scale`, and (batch, kv_heads, time, head_dim) views of k and v."""
    queries = group(qkv[:, :, : -2 * kv_heads] * scale, kv_heads)
    by_head = qkv.swapaxes(1, 2)
    return queries, by_head[:, -2 * kv_heads : -kv_heads], by_head[:, -kv_heads:]


def group(x: np.ndarray, kv_heads: int) -> np.ndarray:
    """(batch, time, heads, head_dim) to (batch, kv_heads, time * group, head_dim)."""
    batch, time, _, head_dim = x.shape
    return (
        x.reshape(batch, time, kv_heads, -1).swapaxes(1, 2).reshape(batch, kv_heads, -1, head_dim)
    )


def ungroup(x: np.ndarray, time: int) -> np.ndarray:
    """The inverse of `group`."""
    batch, kv_heads, _, head_dim = x.shape
    return x.reshape(batch, kv_heads, time, -1).swapaxes(1, 2).reshape(batch, time, -1, head_dim)


class _Block(NamedTuple):
    rows: tuple[slice, ...]  # the index of its queries
    seen: tuple[slice, ...]  # and of the keys that any of them sees
    weights: np.ndarray
    kept: np.ndarray | None  # dropout's factor for each weight


def blocks(
    queries: np.ndarray,
    keys: np.ndarray,
    time: int,
    window: int,
    dropout: float = 0.0,
    seed: int = 0,
) -> Iterator[_Block]:
    """The attention weights of the last `time` tokens."""
    group_size, earlier = queries.shape[2] // time, keys.shape[2] - time
    for first in range(0, time, _BLOCK):
        last, oldest = min(first + _BLOCK, time), max(earlier + first + 1 - window, 0)
        rows = np.s_[:, :, first * group_size : last * group_size]
        seen = np.s_[:, :, oldest : earlier + last]
        weights = np.matmul(queries[rows], keys[seen].mT, order="C")
        if (edge := earlier + last - window - oldest) > 0:  # keys that some of the block can't see
            positions = earlier + np.arange(first, last).repeat(group_size)[:, None]
            is_too_old = positions - np.arange(oldest, oldest + edge) >= window
            np.copyto(weights[..., :edge], -np.inf, where=beside(is_too_old, weights))
        causal_softmax_in_place(weights, group_size)
        kept = None
        if dropout:
            draws = np.random.default_rng([seed, first]).random(weights.shape, np.float32)
            kept = beside(draws >= dropout, weights) / weights.dtype.type(1 - dropout)
        yield _Block(rows, seen, weights, kept)
