"""The decoding step of a slot model."""

import numpy as np
from numpy import float32

from zeropoint.base.threads import thread_count
from zeropoint.kernels.numba.attention import mix_values, score_keys
from zeropoint.kernels.numba.jit import compiled
from zeropoint.kernels.numba.pool import barrier, in_numpy, launch, launch_parts
from zeropoint.kernels.numba.simd import LANES, softmax_in_place
from zeropoint.kernels.numpy import slot_attention as reference
from zeropoint.kernels.numpy.attention import mixed_shape
from zeropoint.kernels.numpy.slot_attention import GATE_BOUND, Terms, make_room
from zeropoint.kernels.numpy.slots import AGE, COUNT, MASS, SPREAD, Entries, Layout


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
    memory: Entries,
    start: np.ndarray,
    count: np.ndarray,
) -> np.ndarray:
    if qkv.shape[1] > 1 or qkv.shape[3] % LANES:
        arguments = qkv, gates, terms, metric, layout, memory, start, count
        return in_numpy(reference.cached_slot_attention, *arguments)
    for row, position in enumerate(start.tolist()):
        if layout.writes_at(position) and count[row]:  # Such a step is never replayed.
            in_numpy(make_room, memory, row, position, metric, layout)
    qkv, gates, parts = np.ascontiguousarray(qkv), np.ascontiguousarray(gates), thread_count()
    result, lengths = np.empty(mixed_shape(qkv, len(metric)), float32), np.empty_like(start)
    launch(_append, qkv, gates, *memory, layout.num_slots, layout.block_size, start, count, lengths)
    barrier()
    scratch = np.empty((parts, 3, memory.size), float32)
    launch_parts(_attend, parts, qkv, *terms, *memory, lengths, scratch, result)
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
    slots: int,
    block: int,
    start: np.ndarray,
    count: np.ndarray,
    lengths: np.ndarray,
) -> None:
    """Store each row's token. `lengths` gets how many entries it is to read: none for padding."""
    batch, kv_heads, _, head_dim = keys.shape
    for row in range(batch):
        at = min(start[row], slots + block + start[row] % block)
        lengths[row] = at + 1 if count[row] else 0
        for head in range(kv_heads if count[row] else 0):
            for i in range(head_dim):
                keys[row, head, at, i] = qkv[row, 0, head - 2 * kv_heads, i]
                values[row, head, at, i] = qkv[row, 0, head - kv_heads, i]
            entry = stats[row, head, at]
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
    lengths: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Neighbouring heads go to one thread, and share their entries' scales and biases."""
    batch, kv_heads, _, head_dim = keys.shape
    heads, ready = qkv.shape[2] - 2 * kv_heads, -1
    scale, bias = scratch[part, 1], scratch[part, 2]
    for task in range(batch * heads * part // parts, batch * heads * (part + 1) // parts):
        row, head = task // heads, task % heads
        shared, weights = head * kv_heads // heads, scratch[part, 0, : lengths[row]]
        if ready != row * kv_heads + shared:
            ready, own = row * kv_heads + shared, stats[row, shared]
            for entry in range(len(weights)):
                scale[entry] = float32(1) + spread_scale[shared] * own[entry, SPREAD]
                bias[entry] = spread_bias[shared] * own[entry, SPREAD]
                bias[entry] += count_bias[shared] * np.log(own[entry, COUNT])
        score_keys(qkv[row, 0, head], keys[row, shared], float32(head_dim**-0.5), weights)
        for entry in range(len(weights)):
            weights[entry] = weights[entry] * scale[entry] + bias[entry]
        softmax_in_place(weights)
        mix_values(weights, values[row, shared], out[row, 0, head * head_dim :])
