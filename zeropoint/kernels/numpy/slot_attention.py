"""Attention over memory slots and a window of tokens, in one softmax.

A query sees the slots, the previous block, and its own block up to itself. They lie in that order,
so that until the slots are full a memory is laid out like any cache of keys and values.
"""

import math
from typing import NamedTuple

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.numpy.attention import (
    causal_softmax_in_place,
    group,
    mixed_shape,
    softmax_backward_in_place,
    ungroup,
    unpack,
)
from zeropoint.kernels.numpy.slots import (
    AGE,
    COUNT,
    MASS,
    SPREAD,
    Entries,
    Layout,
    write,
    write_backward,
)
from zeropoint.kernels.replay import recordable

GATE_BOUND = 6.0  # on the logarithm of a token's mass


class Terms(NamedTuple):
    """How each key/value head scores an entry. For a single token, all three do nothing.

    score = (1 + spread_scale * spread) * q.k + count_bias * log(count) + spread_bias * spread
    """

    count_bias: np.ndarray
    spread_bias: np.ndarray
    spread_scale: np.ndarray


# For each block, the entries that it read and the routing of the write just before it, if any.
Trace = list[tuple[Entries, np.ndarray]]


def slot_attention(
    qkv: np.ndarray,
    gates: np.ndarray,
    terms: Terms,
    metric: np.ndarray,
    layout: Layout,
    trace: Trace | None,
) -> np.ndarray:
    """Whole sequences, a block at a time. `trace` is filled with what the backward pass needs."""
    time, block = qkv.shape[1], layout.block_size
    queries, tokens = _tokens(qkv, gates, 0, block)
    group_size, result = queries.shape[2] // time, np.empty_like(queries)
    seen, destination = tokens.part(0, 0), np.empty(0, np.int64)
    for first in range(0, time, block):
        if layout.writes_at(first):
            seen, destination = write(seen.part(0, seen.size - block), metric, layout)
            seen = seen.followed_by(tokens.part(first - block, first + block))
        else:
            seen = tokens.part(0, first + block)
        rows = np.s_[:, :, first * group_size : (first + block) * group_size]
        np.matmul(
            _weights(queries[rows], seen, terms, group_size)[0], seen.values, out=result[rows]
        )
        if trace is not None:
            trace.append((seen, destination))
    return ungroup(result, time).reshape(*qkv.shape[:2], -1)


def slot_attention_backward(
    gradient: np.ndarray,
    qkv: np.ndarray,
    gates: np.ndarray,
    terms: Terms,
    metric: np.ndarray,
    layout: Layout,
    trace: Trace,
) -> tuple[np.ndarray, ...]:
    """The gradients of qkv, the gates and each of the terms, from the last block to the first."""
    (batch, time, _, head_dim), block = qkv.shape, layout.block_size
    queries, tokens = _tokens(qkv, gates, 0, block)
    group_size = queries.shape[2] // time
    gradient = group(gradient.reshape(batch, time, -1, head_dim), len(metric))
    grad_queries, grad_terms = np.empty_like(queries), np.zeros((3, len(metric)), qkv.dtype)
    grad_tokens = Entries(*(np.zeros(array.shape, qkv.dtype) for array in tokens))
    grad_pool = grad_tokens.part(0, 0)
    for index, (seen, destination) in reversed(list(enumerate(trace))):
        first = index * block
        rows = np.s_[:, :, first * group_size : (first + block) * group_size]
        grad_queries[rows], grad_seen, shares = _read_backward(
            gradient[rows], queries[rows], seen, terms, group_size
        )
        grad_terms += shares
        _add(grad_seen, grad_pool)
        window = grad_tokens.part(max(first - block, 0), first + block)
        slots = seen.size - window.size
        _add(window, grad_seen.part(slots, seen.size))
        grad_pool = grad_seen.part(0, slots)
        if slots:
            pool = trace[index - 1][0].part(0, destination.shape[-1])
            grad_pool = write_backward(
                grad_pool, pool, seen.part(0, slots), destination, metric, layout
            )
    grad_queries /= math.sqrt(head_dim)
    parts = ungroup(grad_queries, time), *(array.swapaxes(1, 2) for array in grad_tokens[:2])
    grad_log_mass = (grad_tokens.stats[..., MASS] * tokens.stats[..., MASS]).swapaxes(1, 2)
    grad_gates = grad_log_mass * (1 - np.tanh(gates / GATE_BOUND) ** 2)
    return (
        np.concatenate(parts, axis=2, out=np.empty(qkv.shape, qkv.dtype)),
        grad_gates,
        *grad_terms,
    )


@recordable()
def cached_token_shift(
    qkv: np.ndarray, shares: np.ndarray, latest: np.ndarray, count: np.ndarray
) -> np.ndarray:
    """`token_shift` after the keys and values `latest`, which become each row's last real ones."""
    result, rows = token_shift(qkv, shares, latest)[0], np.flatnonzero(count)
    latest[rows] = qkv[rows, count[rows] - 1, -len(shares) :]
    return result


def token_shift(
    qkv: np.ndarray, shares: np.ndarray, before: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Move keys and values towards the previous token's by `shares`. Also give the whole step.

    `before` (batch, 2 * kv_heads, head_dim) stands for the token before the first.
    """
    current, result = qkv[:, :, -len(shares) :], qkv.copy()
    step = np.concatenate([before[:, None], current[:, :-1]], axis=1) - current
    result[:, :, -len(shares) :] += shares[:, None] * step
    return result, step


@recordable(lambda qkv, gates, *_: mixed_shape(qkv, gates.shape[-1]))
@dispatched
def cached_slot_attention(
    qkv: np.ndarray,
    gates: np.ndarray,
    terms: Terms,
    metric: np.ndarray,
    layout: Layout,
    memory: Entries,
    start: np.ndarray,
    count: np.ndarray,
) -> np.ndarray:
    """Give `memory` each row's first `count` tokens, which follow `start` others, and read it."""
    batch, time, packed, head_dim = qkv.shape
    heads, block = packed - 2 * len(metric), layout.block_size
    result = np.zeros((batch, time, heads, head_dim), qkv.dtype)
    for row, (before, new) in enumerate(zip(start.tolist(), count.tolist(), strict=True)):
        mine, first = Entries(*(array[row : row + 1] for array in memory)), 0
        while first < new:
            position = before + first
            last = min(first + block - position % block, new)
            if layout.writes_at(position):
                make_room(memory, row, position, metric, layout)
            chunk = np.s_[row : row + 1, first:last]
            queries, tokens = _tokens(qkv[chunk], gates[chunk], position, block)
            mine.put(layout.held(position), tokens)
            seen = mine.part(0, layout.held(position) + tokens.size)
            weights = _weights(queries, seen, terms, heads // len(metric))[0]
            result[chunk], first = ungroup(weights @ seen.values, tokens.size), last
    return result.reshape(batch, time, -1)


def make_room(memory: Entries, row: int, position: int, metric: np.ndarray, layout: Layout) -> None:
    """Write the older block of one row's window to its slots, and move the newer block up."""
    mine = Entries(*(array[row : row + 1] for array in memory))
    end = layout.held(position - 1) + 1
    slots = write(mine.part(0, end - layout.block_size), metric, layout)[0]
    mine.put(0, slots)
    mine.put(slots.size, mine.part(end - layout.block_size, end))


def _tokens(
    qkv: np.ndarray, gates: np.ndarray, position: int, block: int
) -> tuple[np.ndarray, Entries]:
    """Grouped queries, and an entry for each token. `gates` is (batch, time, kv_heads)."""
    queries, keys, values = unpack(qkv, gates.shape[-1], qkv.shape[-1] ** -0.5)
    stats = np.zeros((*keys.shape[:3], 4), qkv.dtype)
    stats[..., MASS] = np.exp(GATE_BOUND * np.tanh(gates / GATE_BOUND)).swapaxes(1, 2)
    stats[..., COUNT] = 1
    stats[..., AGE] = block - (position + np.arange(qkv.shape[1])) % block
    return queries, Entries(keys, values, stats)


def _weights(
    queries: np.ndarray, seen: Entries, terms: Terms, group_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The attention of queries that end at the last entry, and the factor on each key."""
    spread, log_count = seen.stats[..., SPREAD], np.log(seen.stats[..., COUNT])
    scale = (1 + terms.spread_scale[:, None] * spread)[..., None]
    bias = terms.count_bias[:, None] * log_count + terms.spread_bias[:, None] * spread
    weights = np.matmul(queries, (seen.keys * scale).mT, order="C")
    weights += bias[..., None, :]
    causal_softmax_in_place(weights, group_size)
    return weights, scale


def _read_backward(
    gradient: np.ndarray, queries: np.ndarray, seen: Entries, terms: Terms, group_size: int
) -> tuple[np.ndarray, Entries, np.ndarray]:
    """The gradients of one block's queries, of the entries that they read, and of the terms."""
    weights, scale = _weights(queries, seen, terms, group_size)
    grad_scores = np.matmul(gradient, seen.values.mT, order="C")
    softmax_backward_in_place(grad_scores, weights)
    grad_keys = grad_scores.mT @ queries
    grad_bias, grad_scale = grad_scores.sum(axis=2), np.vecdot(grad_keys, seen.keys)
    grad_keys *= scale
    grad_stats = np.zeros(seen.stats.shape, gradient.dtype)
    grad_stats[..., SPREAD] = terms.spread_bias[:, None] * grad_bias
    grad_stats[..., SPREAD] += terms.spread_scale[:, None] * grad_scale
    spread, log_count = seen.stats[..., SPREAD], np.log(seen.stats[..., COUNT])
    grad_terms = np.sum(
        [grad_bias * log_count, grad_bias * spread, grad_scale * spread], axis=(1, 3)
    )
    grad_seen = Entries(grad_keys, weights.mT @ gradient, grad_stats)
    return grad_scores @ (seen.keys * scale), grad_seen, grad_terms


def _add(sums: Entries, terms: Entries) -> None:
    """Add `terms` to the first of `sums`."""
    for total, term in zip(sums, terms, strict=True):
        total[:, :, : terms.size] += term
