"""Causal attention, a block of queries at a time, so that memory grows linearly with length.

Queries, keys and values arrive packed as (batch, time, heads + 2 * kv_heads, head_dim). The
`group = heads / kv_heads` query heads that share keys become neighbouring rows of one product.
"""

import math
from collections.abc import Iterator

import numpy as np

from zeropoint.kernels.dispatch import dispatched

_BLOCK = 64


@dispatched
def cached_attention(
    qkv: np.ndarray, keys: np.ndarray, values: np.ndarray, start: np.ndarray, count: np.ndarray
) -> np.ndarray:
    """Append each row's first `count` keys and values at `start`, then attend to all so far.

    `keys` and `values` are (batch, kv_heads, capacity, head_dim). Padding gets zeros.
    """
    batch, time, packed, head_dim = qkv.shape
    kv_heads = keys.shape[1]
    result = np.zeros((batch, time, packed - 2 * kv_heads, head_dim), qkv.dtype)
    for row, (first, new) in enumerate(zip(start.tolist(), count.tolist(), strict=True)):
        if new == 0:
            continue
        if new == 1:
            _step(
                qkv[row, 0], keys[row, :, : first + 1], values[row, :, : first + 1], result[row, 0]
            )
            continue
        queries, new_keys, new_values = unpack(qkv[row : row + 1, :new], kv_heads)
        keys[row, :, first : first + new] = new_keys[0]
        values[row, :, first : first + new] = new_values[0]
        mixed = np.empty_like(queries)
        for rows, weights, _ in blocks(queries, keys[row : row + 1, :, : first + new], new):
            np.matmul(weights, values[row, :, : weights.shape[-1]], out=mixed[:, :, rows])
        result[row, :new] = ungroup(mixed, new)[0]
    return result.reshape(batch, time, -1)


def _step(qkv: np.ndarray, keys: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """The same for one token, in as few calls as can be: decoding is bound by their number."""
    kv_heads, _, head_dim = keys.shape
    keys[:, -1], values[:, -1] = qkv[-2 * kv_heads : -kv_heads], qkv[-kv_heads:]
    weights = qkv[: -2 * kv_heads].reshape(kv_heads, -1, head_dim) @ keys.mT
    weights -= np.maximum.reduce(weights, -1, keepdims=True)
    weights *= head_dim**-0.5
    np.exp(weights, out=weights)
    weights /= np.add.reduce(weights, -1, keepdims=True)
    np.matmul(weights, values, out=out.reshape(kv_heads, -1, head_dim))


@dispatched
def causal_softmax_in_place(scores: np.ndarray, group_size: int) -> None:
    """Softmax of contiguous (..., queries * group_size, keys). The last query sees every key."""
    queries = scores.shape[-2] // group_size
    if queries > 1:
        is_later = np.arange(queries) > np.arange(queries).repeat(group_size)[:, None]
        np.copyto(scores[..., -queries:], -np.inf, where=is_later)
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)


@dispatched
def softmax_backward_in_place(gradient: np.ndarray, weights: np.ndarray) -> None:
    """Turn the contiguous gradient of a softmax's result `weights` into that of its input."""
    gradient -= np.vecdot(gradient, weights)[..., None]
    gradient *= weights


def unpack(qkv: np.ndarray, kv_heads: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Grouped queries, divided by sqrt(head_dim), and (batch, kv_heads, time, head_dim) views."""
    queries = group(qkv[:, :, : -2 * kv_heads] / math.sqrt(qkv.shape[-1]), kv_heads)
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


def blocks(
    queries: np.ndarray, keys: np.ndarray, time: int, dropout: float = 0.0, seed: int = 0
) -> Iterator[tuple[slice, np.ndarray, np.ndarray | None]]:
    """For each block: its rows, their weights over the keys so far, and their dropout factors."""
    group_size, earlier = queries.shape[2] // time, keys.shape[2] - time
    for first in range(0, time, _BLOCK):
        last = min(first + _BLOCK, time)
        rows = slice(first * group_size, last * group_size)
        weights = np.matmul(queries[:, :, rows], keys[:, :, : earlier + last].mT, order="C")
        causal_softmax_in_place(weights, group_size)
        kept = None
        if dropout:
            draws = np.random.default_rng([seed, first]).random(weights.shape, np.float32)
            kept = (draws >= dropout) / weights.dtype.type(1 - dropout)
        yield rows, weights, kept
