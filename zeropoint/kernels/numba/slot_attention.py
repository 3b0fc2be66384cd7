"""The decoding step of slot attention as one call."""

import inspect

import numpy as np
from numba import prange
from numpy import float32

from zeropoint.kernels.numba.attention import add_values, score_keys
from zeropoint.kernels.numba.jit import helper, on_all_cores
from zeropoint.kernels.numba.scalars import softmax_in_place
from zeropoint.kernels.numba.simd import LANES
from zeropoint.kernels.numpy import slot_attention
from zeropoint.kernels.numpy.slot_attention import GATE_BOUND, Terms, make_room
from zeropoint.kernels.numpy.slots import AGE, COUNT, MASS, SPREAD, Entries, Layout

_with_blas = inspect.unwrap(slot_attention.cached_slot_attention)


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
    batch, time, packed, head_dim = qkv.shape
    if time > 1 or head_dim % LANES:
        return _with_blas(qkv, gates, terms, metric, layout, memory, start, count)
    for row, position in enumerate(start.tolist()):
        if layout.writes_at(position) and count[row]:
            make_room(memory, row, position, metric, layout)
    result = np.zeros((batch, 1, (packed - 2 * len(metric)) * head_dim), float32)
    sizes = layout.num_slots, layout.block_size
    _step(np.ascontiguousarray(qkv), gates, (*terms,), (*memory,), sizes, start, count, result)
    return result


@on_all_cores
def _step(
    parts: int,
    qkv: np.ndarray,
    gates: np.ndarray,
    terms: tuple,
    memory: tuple,
    sizes: tuple[int, int],
    start: np.ndarray,
    count: np.ndarray,
    out: np.ndarray,
) -> None:
    lengths = _append(qkv, gates, memory, sizes, start, count)
    if parts == 1:
        return _attend_part(np.int64(0), parts, qkv, terms, memory, lengths, out)
    for part in prange(parts):
        _attend_part(np.int64(part), parts, qkv, terms, memory, lengths, out)


@helper
def _append(
    qkv: np.ndarray,
    gates: np.ndarray,
    memory: tuple,
    sizes: tuple[int, int],
    start: np.ndarray,
    count: np.ndarray,
) -> np.ndarray:
    """Store each row's token, and return how many entries it is to read: none for padding."""
    (keys, values, stats), (slots, block) = memory, sizes
    batch, kv_heads, _, head_dim = keys.shape
    lengths = np.zeros(batch, np.int64)
    for row in range(batch):
        if not count[row]:
            continue
        at = min(start[row], slots + block + start[row] % block)
        lengths[row] = at + 1
        for head in range(kv_heads):
            for i in range(head_dim):
                keys[row, head, at, i] = qkv[row, 0, head - 2 * kv_heads, i]
                values[row, head, at, i] = qkv[row, 0, head - kv_heads, i]
            mine = stats[row, head, at]
            mine[MASS] = np.exp(GATE_BOUND * np.tanh(gates[row, 0, head] / GATE_BOUND))
            mine[COUNT], mine[SPREAD], mine[AGE] = 1, 0, block - start[row] % block
    return lengths


@helper
def _attend_part(
    part: int,
    parts: int,
    qkv: np.ndarray,
    terms: tuple,
    memory: tuple,
    lengths: np.ndarray,
    out: np.ndarray,
) -> None:
    """Neighbouring heads go to one thread, and share their entries' scales and biases."""
    (keys, values, stats), (count_bias, spread_bias, spread_scale) = memory, terms
    batch, kv_heads, capacity, head_dim = keys.shape
    heads, ready = qkv.shape[2] - 2 * kv_heads, -1
    scratch, scale, bias = np.empty((3, capacity), float32)
    for task in range(batch * heads * part // parts, batch * heads * (part + 1) // parts):
        row, head = task // heads, task % heads
        shared, weights = head * kv_heads // heads, scratch[: lengths[row]]
        if not len(weights):
            continue
        if ready != row * kv_heads + shared:
            ready, mine = row * kv_heads + shared, stats[row, shared]
            for entry in range(len(weights)):
                scale[entry] = float32(1) + spread_scale[shared] * mine[entry, SPREAD]
                bias[entry] = spread_bias[shared] * mine[entry, SPREAD]
                bias[entry] += count_bias[shared] * np.log(mine[entry, COUNT])
        score_keys(qkv[row, 0, head], keys[row, shared], weights)
        for entry in range(len(weights)):
            weights[entry] = weights[entry] * scale[entry] + bias[entry]
        softmax_in_place(weights)
        add_values(weights, values[row, shared], out[row, 0, head * head_dim :])
