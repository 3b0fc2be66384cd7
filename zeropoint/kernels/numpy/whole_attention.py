"""Causal attention over whole sequences, with no cache, and its gradient."""

import math

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.numpy.attention import (
    blocks,
    group,
    softmax_backward_in_place,
    ungroup,
    unpack,
)


@dispatched
def attention(qkv: np.ndarray, kv_heads: int, dropout: float, seed: int) -> np.ndarray:
    """The result of every head, side by side: (batch, time, heads * head_dim)."""
    queries, keys, values = unpack(qkv, kv_heads)
    result = np.empty_like(queries)
    for rows, weights, kept in blocks(queries, keys, qkv.shape[1], dropout, seed):
        if kept is not None:
            weights *= kept
        np.matmul(weights, values[:, :, : weights.shape[-1]], out=result[:, :, rows])
    return ungroup(result, qkv.shape[1]).reshape(*qkv.shape[:2], -1)


@dispatched
def attention_backward(
    gradient: np.ndarray, qkv: np.ndarray, kv_heads: int, dropout: float, seed: int
) -> np.ndarray:
    """The gradient of qkv. The attention weights are computed again, not stored."""
    batch, time, _, head_dim = qkv.shape
    queries, keys, values = unpack(qkv, kv_heads)
    gradient = group(gradient.reshape(batch, time, -1, head_dim), kv_heads)
    to_queries = np.empty_like(queries)
    to_keys, to_values = np.zeros((2, *keys.shape), qkv.dtype)
    for rows, weights, kept in blocks(queries, keys, time, dropout, seed):
        seen = np.s_[:, :, : weights.shape[-1]]
        to_scores = gradient[:, :, rows] @ values[seen].mT
        if kept is not None:
            to_scores *= kept
        to_values[seen] += (weights if kept is None else weights * kept).mT @ gradient[:, :, rows]
        softmax_backward_in_place(to_scores, weights)
        np.matmul(to_scores, keys[seen], out=to_queries[:, :, rows])
        to_keys[seen] += to_scores.mT @ queries[:, :, rows]
    to_queries /= math.sqrt(head_dim)
    parts = ungroup(to_queries, time), to_keys.swapaxes(1, 2), to_values.swapaxes(1, 2)
    return np.concatenate(parts, axis=2, out=np.empty(qkv.shape, qkv.dtype))
