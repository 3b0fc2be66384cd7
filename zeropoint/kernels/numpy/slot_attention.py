"""Attention over memory slots and a window of tokens, in one softmax.

A query sees the slots, the previous block, and its own block up to itself. They lie in that order,
so that until the slots are full a memory is laid out like any cache of keys and values. Heads
may have different numbers of slots. Those with equal numbers are computed together, as one run.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zeropoint.kernels.arrays import vecdot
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

    def heads(self, which: slice) -> "Terms":
        return Terms(*(term[which] for term in self))


class Memory(NamedTuple):
    """A cache's keys and values (batch, entries, head_dim), and stats (batch, entries, 4).

    The heads lie one after another, each with room for its own slots and two blocks.
    """

    keys: np.ndarray
    values: np.ndarray
    stats: np.ndarray

    def runs(
        self, row: int, layout: Layout, kv_heads: int
    ) -> Iterator[tuple[slice, Layout, Entries]]:
        """`layout.runs`, each with a view of its entries in one row."""
        first = 0
        for heads, own in layout.runs(kv_heads):
            shape = 1, heads.stop - heads.start, own.num_slots + 2 * own.block_size
            entries = slice(first, first := first + math.prod(shape))
            yield heads, own, Entries(*(x[row, entries].reshape(*shape, -1) for x in self))


# For each run and block, the entries that were read and the routing of the write before, if any.
Trace = list[list[tuple[Entries, np.ndarray]]]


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
    queries, every_head = _tokens(qkv, gates, 0, block)
    group_size, result = queries.shape[2] // time, np.empty_like(queries)
    for heads, own in layout.runs(len(metric)):
        tokens, steps = every_head.heads(heads), []
        seen, destination = tokens.part(0, 0), np.empty(0, np.int64)
        for first in range(0, time, block):
            if layout.writes_at(first):
                pool = seen.part(0, seen.size - block).copy()
                seen, destination = write(pool, metric[heads], own)
                seen = seen.followed_by(tokens.part(first - block, first + block))
            else:
                seen = tokens.part(0, first + block)
            rows = np.s_[:, heads, first * group_size : (first + block) * group_size]
            weights = _weights(queries[rows], seen, terms.heads(heads), group_size)[0]
            np.matmul(weights, seen.values, out=result[rows])
            if trace is not None:
                steps.append((seen, destination))
        if trace is not None:
            trace.append(steps)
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
    grad_queries = np.empty_like(queries)
    grad_terms = np.zeros((3, len(metric)), qkv.dtype, like=qkv)
    grad_tokens = Entries(*(np.zeros(array.shape, qkv.dtype, like=qkv) for array in tokens))
    for (heads, own), steps in zip(layout.runs(len(metric)), trace, strict=True):
        grad_pool = grad_tokens.heads(heads).part(0, 0)
        for index, (seen, destination) in reversed(list(enumerate(steps))):
            first = index * block
            rows = np.s_[:, heads, first * group_size : (first + block) * group_size]
            grad_queries[rows], grad_seen, shares = _read_backward(
                gradient[rows], queries[rows], seen, terms.heads(heads), group_size
            )
            grad_terms[:, heads] += shares
            _add(grad_seen, grad_pool)
            window = grad_tokens.heads(heads).part(max(first - block, 0), first + block)
            slots = seen.size - window.size
            _add(window, grad_seen.part(slots, seen.size))
            grad_pool = grad_seen.part(0, slots)
            if slots:
                pool = steps[index - 1][0].part(0, destination.shape[-1])
                grad_pool = write_backward(
                    grad_pool, pool, seen.part(0, slots), destination, metric[heads], own
                )
    grad_queries /= math.sqrt(head_dim)
    parts = ungroup(grad_queries, time), *(array.swapaxes(1, 2) for array in grad_tokens[:2])
    grad_log_mass = (grad_tokens.stats[..., MASS] * tokens.stats[..., MASS]).swapaxes(1, 2)
    grad_gates = grad_log_mass * (1 - np.tanh(gates / GATE_BOUND) ** 2)
    return (
        np.concatenate(parts, axis=2, out=np.empty(qkv.shape, qkv.dtype, like=qkv)),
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
    memory: Memory,
    start: np.ndarray,
    count: np.ndarray,
) -> np.ndarray:
    """Give `memory` each row's first `count` tokens, which follow `start` others, and read it."""
    result, block = np.zeros(mixed_shape(qkv, len(metric)), qkv.dtype, like=qkv), layout.block_size
    for row in np.flatnonzero(count).tolist():
        before, new = int(start[row]), int(count[row])
        real = np.s_[row : row + 1, :new]
        queries, tokens = _tokens(qkv[real], gates[real], before, block)
        group_size, mixed = queries.shape[2] // new, np.empty_like(queries)
        cuts = [0, *range(block - before % block, new, block), new]
        for heads, own, entries in memory.runs(row, layout, len(metric)):
            for first, last in itertools.pairwise(cuts):
                if layout.writes_at(position := before + first):
                    make_room(entries, position, metric[heads], own)
                entries.put(own.held(position), tokens.heads(heads).part(first, last))
                seen = entries.part(0, own.held(position) + last - first).widened()
                rows = np.s_[:, heads, first * group_size : last * group_size]
                weights = _weights(queries[rows], seen, terms.heads(heads), group_size)[0]
                np.matmul(weights, seen.values, out=mixed[rows])
        result[real] = ungroup(mixed, new).reshape(new, -1)
    return result


def make_room(entries: Entries, position: int, metric: np.ndarray, layout: Layout) -> None:
    """Write the older block of one run's window to its slots, and move the newer block up."""
    newer = layout.held(position - 1) + 1 - layout.block_size
    slots = write(entries.part(0, newer), metric, layout)[0]
    if slots.size < newer:
        entries.put(slots.size, entries.part(newer, newer + layout.block_size))


def _tokens(
    qkv: np.ndarray, gates: np.ndarray, position: int, block: int
) -> tuple[np.ndarray, Entries]:
    """Grouped queries, and an entry for each token. `gates` is (batch, time, kv_heads)."""
    queries, keys, values = unpack(qkv, gates.shape[-1], qkv.shape[-1] ** -0.5)
    stats = np.zeros((*keys.shape[:3], 4), qkv.dtype, like=qkv)
    stats[..., MASS] = np.exp(GATE_BOUND * np.tanh(gates / GATE_BOUND)).swapaxes(1, 2)
    stats[..., COUNT] = 1
    stats[..., AGE] = block - (position + np.arange(qkv.shape[1], like=qkv)) % block
    return queries, Entries(keys, values, stats)


def _weights(
    queries: np.ndarray, seen: Entries, terms: Terms, group_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The attention of queries that end at the last entry, and the factor on each key."""
    spread, log_count = seen.stats[..., SPREAD], np.log(seen.stats[..., COUNT])
    scale = (1 + terms.spread_scale[:, None] * spread)[..., None]
    bias = terms.count_bias[:, None] * log_count + terms.spread_bias[:, None] * spread
    is_plain = not bias.any() and (scale == 1).all()  # as in a head that has merged nothing yet
    weights = np.matmul(queries, (seen.keys if is_plain else seen.keys * scale).mT, order="C")
    if not is_plain:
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
    grad_bias, grad_scale = grad_scores.sum(axis=2), vecdot(grad_keys, seen.keys)
    grad_keys *= scale
    grad_stats = np.zeros(seen.stats.shape, gradient.dtype, like=gradient)
    grad_stats[..., SPREAD] = terms.spread_bias[:, None] * grad_bias
    grad_stats[..., SPREAD] += terms.spread_scale[:, None] * grad_scale
    spread, log_count = seen.stats[..., SPREAD], np.log(seen.stats[..., COUNT])
    grad_terms = np.stack([grad_bias * log_count, grad_bias * spread, grad_scale * spread])
    grad_seen = Entries(grad_keys, weights.mT @ gradient, grad_stats)
    return grad_scores @ (seen.keys * scale), grad_seen, grad_terms.sum(axis=(1, 3))


def _add(sums: Entries, terms: Entries) -> None:
    """Add `terms` to the first of `sums`."""
    for total, term in zip(sums, terms, strict=True):
        total[:, :, : terms.size] += term
