"""The decoding step of a slot model.

One head may hold most of a layer's entries. So the threads share out spans of entries, not heads.
Each span gets a softmax of its own, and a second softmax weighs the spans' results.
"""

import itertools

import numpy as np
from numpy import float32

from zeropoint.base.threads import thread_count
from zeropoint.kernels.numba.cached_attention import copy_row, mix_values, score_keys
from zeropoint.kernels.numba.float16 import is_loadable, loadable
from zeropoint.kernels.numba.jit import compiled
from zeropoint.kernels.numba.pool import barrier, in_numpy, launch, launch_parts
from zeropoint.kernels.numba.simd import softmax_in_place
from zeropoint.kernels.numpy import slot_attention as reference
from zeropoint.kernels.numpy.attention import mixed_shape
from zeropoint.kernels.numpy.slot_attention import GATE_BOUND, Memory, Terms, make_room
from zeropoint.kernels.numpy.slots import AGE, COUNT, MASS, SPREAD, Layout

_SPAN = 128  # entries, which stay in the core's cache for all the queries that share them


def cached_token_shift(
    qkv: np.ndarray, shares: np.ndarray, latest: np.ndarray, count: np.ndarray
) -> np.ndarray:
    if qkv.shape[1] > 1:
        return in_numpy(reference.cached_token_shift, qkv, shares, latest, count)
    result = np.empty(qkv.shape, float32)
    launch(_shift, qkv, shares, latest, count, result)
    return result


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
    if qkv.shape[1] > 1 or not is_loadable(memory.keys):
        arguments = qkv, gates, terms, metric, layout, memory, start, count
        return in_numpy(reference.cached_slot_attention, *arguments)
    (batch, _, packed, head_dim), kv_heads, block = qkv.shape, len(metric), layout.block_size
    for row, position in enumerate(start.tolist()):
        if layout.writes_at(position) and count[row]:  # Such a step is never replayed.
            for heads, own, entries in memory.runs(row, layout, kv_heads):
                in_numpy(make_room, entries, position, metric[heads], own)
    qkv, gates, parts = np.ascontiguousarray(qkv), np.ascontiguousarray(gates), thread_count()
    sizes = [slots + 2 * block for slots in layout.slots_by_head(kv_heads)]
    offsets, lengths = np.array([0, *itertools.accumulate(sizes)]), np.empty((batch, kv_heads), int)
    stored = *map(loadable, memory), offsets
    launch(_append, qkv, gates, *stored, block, start, count, lengths)
    barrier()
    shape = batch, packed - 2 * kv_heads, -(-max(sizes) // _SPAN)
    spans = np.empty(shape, float32), np.empty((*shape, head_dim), float32)
    scratch = np.empty((parts, 3, _SPAN), float32)
    launch_parts(_attend, parts, qkv, *terms, *stored, lengths, scratch, *spans)
    barrier()
    result = np.empty(mixed_shape(qkv, kv_heads), float32)
    launch(_join, lengths, *spans, result)
    return result


@compiled
def _shift(
    qkv: np.ndarray, shares: np.ndarray, latest: np.ndarray, count: np.ndarray, out: np.ndarray
) -> None:
    batch, _, packed, head_dim = qkv.shape
    for row in range(batch):
        for head in range(packed):
            shifted, current = head - (packed - len(shares)), qkv[row, 0, head]
            for i in range(head_dim):
                out[row, 0, head, i] = current[i]
            for i in range(head_dim if shifted >= 0 else 0):
                out[row, 0, head, i] += shares[shifted] * (latest[row, shifted, i] - current[i])
                if count[row]:
                    latest[row, shifted, i] = current[i]


@compiled
def _append(
    qkv: np.ndarray,
    gates: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    stats: np.ndarray,
    offsets: np.ndarray,
    block: int,
    start: np.ndarray,
    count: np.ndarray,
    lengths: np.ndarray,
) -> None:
    """Store each row's token. `lengths` gets how many entries each head reads: none for padding."""
    batch, kv_heads = lengths.shape
    for row in range(batch):
        for head in range(kv_heads):
            room = offsets[head + 1] - offsets[head]
            held = min(start[row], room - block + start[row] % block)
            lengths[row, head], at = held + 1 if count[row] else 0, offsets[head] + held
            if count[row]:
                copy_row(qkv[row, 0, head - 2 * kv_heads], keys[row, at])
                copy_row(qkv[row, 0, head - kv_heads], values[row, at])
                entry = stats[row, at]
                entry[MASS] = np.exp(GATE_BOUND * np.tanh(gates[row, 0, head] / GATE_BOUND))
                entry[COUNT], entry[SPREAD], entry[AGE] = 1, 0, block - start[row] % block


@compiled
def _attend(
    part: int,
    parts: int,
    qkv: np.ndarray,
    count_bias: np.ndarray,
    spread_bias: np.ndarray,
    spread_scale: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    stats: np.ndarray,
    offsets: np.ndarray,
    lengths: np.ndarray,
    scratch: np.ndarray,
    log_sums: np.ndarray,
    mixed: np.ndarray,
) -> None:
    """Each query's attention over each span, and the log of the sum of its exponentials."""
    (batch, kv_heads), head_dim = lengths.shape, keys.shape[2]
    group, everything, passed = mixed.shape[1] // kv_heads, lengths.sum(), 0
    scale, bias = scratch[part, 1], scratch[part, 2]
    for row in range(batch):
        for shared in range(kv_heads):
            for first in range(0, lengths[row, shared], _SPAN):
                size, at = min(_SPAN, lengths[row, shared] - first), offsets[shared] + first
                passed += size
                if (passed - (size + 1) // 2) * parts // everything != part:
                    continue
                own, weights = stats[row, at:], scratch[part, 0, :size]
                for entry in range(size):
                    scale[entry] = float32(1) + spread_scale[shared] * own[entry, SPREAD]
                    bias[entry] = spread_bias[shared] * own[entry, SPREAD]
                    if own[entry, COUNT] != 1:
                        bias[entry] += count_bias[shared] * np.log(own[entry, COUNT])
                for head in range(shared * group, (shared + 1) * group):
                    score_keys(qkv[row, 0, head], keys[row, at:], float32(head_dim**-0.5), weights)
                    for entry in range(size):
                        weights[entry] = weights[entry] * scale[entry] + bias[entry]
                    log_sums[row, head, first // _SPAN] = softmax_in_place(weights)
                    mix_values(weights, values[row, at:], mixed[row, head, first // _SPAN])


@compiled
def _join(lengths: np.ndarray, log_sums: np.ndarray, mixed: np.ndarray, out: np.ndarray) -> None:
    batch, heads, _, head_dim = mixed.shape
    for row in range(batch):
        for head in range(heads):
            length = lengths[row, head * lengths.shape[1] // heads]
            weights = log_sums[row, head, : -(-length // _SPAN)]
            softmax_in_place(weights)
            mix_values(weights, mixed[row, head], out[row, 0, head * head_dim :])
