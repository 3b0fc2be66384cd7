"""An encoder's attention, in which a token sees its own text on both sides.

Queries, keys and values arrive packed as (tokens, 3 * heads, head_dim): text after text, with no
padding. `mask` is (batch, time), and true where a token lies. A query sees the keys that are at
most `window` places away. `bias` is None or (heads, 2 * time - 1), and is added to a score by the
key's offset from the query, from 1 - time up. Queries run in blocks, so memory grows linearly.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zeropoint.kernels.arrays import beside
from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.numpy.attention import softmax_backward_in_place

_BLOCK = 128


@dispatched
def bidirectional_attention(
    qkv: np.ndarray,
    mask: np.ndarray,
    bias: np.ndarray | None,
    window: int,
    dropout: float,
    seed: int,
) -> np.ndarray:
    """softmax(q k^T / sqrt(head_dim) + bias) v, as (tokens, heads * head_dim)."""
    queries, keys, values = np.split(_by_head(qkv, mask), 3, axis=1)
    mixed = np.empty_like(queries)
    for rows, seen, _, weights, kept in _blocks(queries, keys, mask, bias, window, dropout, seed):
        np.matmul(weights if kept is None else weights * kept, values[seen], out=mixed[rows])
    return mixed.swapaxes(1, 2)[mask].reshape(len(qkv), -1)


def bidirectional_attention_backward(
    gradient: np.ndarray,
    qkv: np.ndarray,
    mask: np.ndarray,
    bias: np.ndarray | None,
    window: int,
    dropout: float,
    seed: int,
) -> tuple[np.ndarray, np.ndarray | None]:
    """The gradients of qkv and of the bias. The attention weights are computed again."""
    inputs, head_dim = _by_head(qkv, mask), qkv.shape[2]
    grad_inputs, grad_bias = np.zeros_like(inputs), None if bias is None else np.zeros_like(bias)
    queries, keys, values = np.split(inputs, 3, axis=1)
    grad_queries, grad_keys, grad_values = np.split(grad_inputs, 3, axis=1)
    gradient = _by_head(gradient.reshape(len(qkv), -1, head_dim), mask)
    blocks = _blocks(queries, keys, mask, bias, window, dropout, seed)
    for rows, seen, columns, weights, kept in blocks:
        grad_values[seen] += (weights if kept is None else weights * kept).mT @ gradient[rows]
        grad_scores = np.matmul(gradient[rows], values[seen].mT, order="C")
        if kept is not None:
            grad_scores *= kept
        softmax_backward_in_place(grad_scores, weights)
        if grad_bias is not None:
            for total, terms in zip(grad_bias, grad_scores.sum(axis=0), strict=True):
                total += np.bincount(beside(columns.ravel(), terms), terms.ravel(), len(total))
        grad_scores *= head_dim**-0.5
        np.matmul(grad_scores, keys[seen], out=grad_queries[rows])
        grad_keys[seen] += grad_scores.mT @ queries[rows]
    return grad_inputs.swapaxes(1, 2)[mask], grad_bias


def with_padding(packed: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """(tokens, ...) to (batch, time, ...), with zeros for padding."""
    shape = (*mask.shape, *packed.shape[1:])
    if len(packed) == mask.size:
        return packed.reshape(shape)
    result = np.zeros(shape, packed.dtype, like=packed)
    result[mask] = packed
    return result


def _by_head(packed: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return with_padding(packed, mask).swapaxes(1, 2)


class _Block(NamedTuple):
    rows: tuple[slice, ...]  # the index of its queries
    seen: tuple[slice, ...]  # and of the keys that any of them sees
    columns: np.ndarray  # of the bias, for each query and key
    weights: np.ndarray
    kept: np.ndarray | None  # dropout's factor for each weight


def _blocks(
    queries: np.ndarray,
    keys: np.ndarray,
    mask: np.ndarray,
    bias: np.ndarray | None,
    window: int,
    dropout: float,
    seed: int,
) -> Iterator[_Block]:
    time, places = mask.shape[1], np.arange(mask.shape[1])
    lowest = np.finfo(queries.dtype).min / 2  # Not -inf, as padding may see no key at all.
    for first in range(0, time, _BLOCK):
        own = slice(first, first + _BLOCK)
        near = slice(max(first - window, 0), min(first + _BLOCK + window, time))
        rows, seen, offsets = np.s_[:, :, own], np.s_[:, :, near], places[near] - places[own, None]
        weights = np.matmul(queries[rows], keys[seen].mT, order="C")
        weights *= queries.shape[3] ** -0.5
        if bias is not None:
            weights += bias[:, offsets + time - 1]
        is_hidden = ~mask[:, None, None, near] | (abs(offsets) > window)
        np.copyto(weights, lowest, where=beside(is_hidden, weights))
        weights -= weights.max(axis=-1, keepdims=True)
        np.exp(weights, out=weights)
        weights /= weights.sum(axis=-1, keepdims=True)
        kept = None
        if dropout:
            draws = np.random.default_rng([seed, first]).random(weights.shape, np.float32)
            kept = beside(draws >= dropout, weights) / weights.dtype.type(1 - dropout)
        yield _Block(rows, seen, offsets + time - 1, weights, kept)
