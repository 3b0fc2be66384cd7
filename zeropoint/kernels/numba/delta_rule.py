"""The gated delta rule, a token at a time.

A head's S stays in the core's cache from one token to the next, so compiled code gains nothing
from chunks, which take more arithmetic.
"""

import numpy as np
from numpy import float32

from zeropoint.base.threads import thread_count
from zeropoint.kernels.numba.jit import compiled, helper
from zeropoint.kernels.numba.pool import in_numpy, launch_parts
from zeropoint.kernels.numba.simd import LANES, load, load_splat, multiply_add, splat, store
from zeropoint.kernels.numpy import delta_rule as reference
from zeropoint.kernels.numpy.delta_rule import EPS, output_shape

_STRIP = 4 * LANES  # columns of S that are worked on together


def delta_rule(
    qkv: np.ndarray,
    gates: np.ndarray,
    log_rate: np.ndarray,
    bias: np.ndarray,
    state: np.ndarray,
    count: np.ndarray,
) -> np.ndarray:
    if state.shape[3] % _STRIP:
        return in_numpy(reference.delta_rule, qkv, gates, log_rate, bias, state, count)
    result = np.empty(output_shape(qkv, state), float32)
    inputs = map(np.ascontiguousarray, (qkv, gates))
    launch_parts(_delta_rule, thread_count(), *inputs, log_rate, bias, state, count, result)
    return result


@compiled
def _delta_rule(
    part: int,
    parts: int,
    qkv: np.ndarray,
    gates: np.ndarray,
    log_rate: np.ndarray,
    bias: np.ndarray,
    state: np.ndarray,
    count: np.ndarray,
    out: np.ndarray,
) -> None:
    batch, heads, key_dim, value_dim = state.shape
    keys = (qkv.shape[2] - heads * value_dim) // 2  # channels
    for task in range(batch * heads * part // parts, batch * heads * (part + 1) // parts):
        row, head = task // heads, task % heads
        first = head * (keys // key_dim) // heads * key_dim
        for time in range(count[row]):
            token = qkv[row, time]
            q, k = token[first : first + key_dim], token[keys + first : keys + first + key_dim]
            a = gates[row, time, heads + head] + bias[head]
            softplus = max(a, 0) + np.log1p(np.exp(-abs(a)))
            decay = float32(np.exp(-np.exp(log_rate[head]) * softplus))
            beta = float32(1 / (1 + np.exp(-gates[row, time, head])))
            v = token[2 * keys + head * value_dim :]
            _one_token(state[row, head], q, k, v, beta, decay, out[row, time, head])
        for time in range(count[row], qkv.shape[1]):
            for column in range(0, value_dim, LANES):
                store(out[row, time, head], column, splat(0))


@helper
def _one_token(
    state: np.ndarray,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    beta: float32,
    decay: float32,
    out: np.ndarray,
) -> None:
    """Two passes over each strip of S: one reads what k finds, and one writes and reads with q."""
    key_dim, width = state.shape
    q_square = k_square = float32(EPS)
    for i in range(key_dim):
        q_square += q[i] * q[i]
        k_square += k[i] * k[i]
    q_scale, k_scale = float32(1 / np.sqrt(q_square * key_dim)), float32(1 / np.sqrt(k_square))
    fade, recall, gain = splat(decay), splat(-decay * k_scale), splat(beta * k_scale)
    for column in range(0, width, _STRIP):
        found = splat(0), splat(0), splat(0), splat(0)
        for i in range(key_dim):
            found = _add_scaled(load_splat(k, i), _strip(state, i * width + column), found)
        writes = _scaled(gain, _add_scaled(recall, found, _strip(v, column)))
        read = splat(0), splat(0), splat(0), splat(0)
        for i in range(key_dim):
            at = i * width + column
            line = _add_scaled(load_splat(k, i), writes, _scaled(fade, _strip(state, at)))
            _put(state, at, line)
            read = _add_scaled(load_splat(q, i), line, read)
        _put(out, column, _scaled(splat(q_scale), read))


@helper
def _strip(x: np.ndarray, at: int) -> tuple:
    return load(x, at), load(x, at + LANES), load(x, at + 2 * LANES), load(x, at + 3 * LANES)


@helper
def _put(x: np.ndarray, at: int, strip: tuple) -> None:
    store(x, at, strip[0])
    store(x, at + LANES, strip[1])
    store(x, at + 2 * LANES, strip[2])
    store(x, at + 3 * LANES, strip[3])


@helper
def _scaled(factor: object, strip: tuple) -> tuple:
    return factor * strip[0], factor * strip[1], factor * strip[2], factor * strip[3]


@helper
def _add_scaled(factor: object, strip: tuple, sums: tuple) -> tuple:
    return (
        multiply_add(factor, strip[0], sums[0]),
        multiply_add(factor, strip[1], sums[1]),
        multiply_add(factor, strip[2], sums[2]),
        multiply_add(factor, strip[3], sums[3]),
    )
