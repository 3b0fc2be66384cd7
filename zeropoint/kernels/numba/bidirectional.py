"""An encoder's attention, straight from the packed tokens.

Sixteen queries of one head run at once, each in a lane of its own. So the softmax over a text of a
dozen tokens is as well vectorised as over a thousand, and keys and values are read where they lie.
"""

import numpy as np
from numpy import float32

from zeropoint.base.threads import thread_count
from zeropoint.kernels.numba.jit import NOTHING, compiled, helper
from zeropoint.kernels.numba.pool import in_numpy, launch_parts
from zeropoint.kernels.numba.simd import LANES, exp, load, load_splat, multiply_add, splat, store
from zeropoint.kernels.numpy import bidirectional as reference

_WIDE = 2 * LANES


def bidirectional_attention(
    qkv: np.ndarray,
    mask: np.ndarray,
    bias: np.ndarray | None,
    window: int,
    dropout: float,
    seed: int,
) -> np.ndarray:
    tokens, packed, head_dim = qkv.shape
    if dropout or head_dim % _WIDE:
        return in_numpy(reference.bidirectional_attention, qkv, mask, bias, window, dropout, seed)
    result, (batch, time) = np.empty((tokens, packed // 3 * head_dim), float32), mask.shape
    starts, places = np.append(0, mask.sum(axis=1).cumsum()), np.flatnonzero(mask) % time
    table = NOTHING if bias is None else np.ascontiguousarray(bias, float32).ravel()
    operands = np.ascontiguousarray(qkv), starts, places, table, time, min(window, time), result
    launch_parts(_attend, min(thread_count(), batch * packed // 3), *operands)
    return result


@compiled
def _attend(
    part: int,
    parts: int,
    qkv: np.ndarray,
    starts: np.ndarray,
    places: np.ndarray,
    bias: np.ndarray,
    time: int,
    window: int,
    out: np.ndarray,
) -> None:
    heads, head_dim = qkv.shape[1] // 3, qkv.shape[2]
    queries, scale = np.zeros((head_dim, _WIDE), float32), float32(head_dim**-0.5)
    scores = np.empty((min(time, 2 * window + _WIDE) + 4) * _WIDE, float32)  # (keys, queries)
    spare = np.empty(_WIDE, float32)
    for task in range(part, (len(starts) - 1) * heads, parts):
        start, end, head = starts[task // heads], starts[task // heads + 1], task % heads
        for first in range(start, end, _WIDE):
            count = min(_WIDE, end - first)
            low, high = max(first - window, start), min(first + count + window, end)
            for query in range(count):
                own = qkv[first + query, head]
                for k in range(head_dim):
                    queries[k, query] = own[k] * scale
            _score(scores, queries, qkv, heads + head, low, high)
            if len(bias) or window < time:
                centre = head * (2 * time - 1) + time - 1
                _adjust(
                    scores, places[first : first + count], places[low:high], bias, centre, window
                )
            _exponentials(scores[: (high - low) * _WIDE], spare)
            _mix(out[first : first + count], head, scores, spare, qkv[low:high], 2 * heads + head)


@helper
def _score(
    scores: np.ndarray, queries: np.ndarray, qkv: np.ndarray, head: int, low: int, high: int
) -> None:
    """Each key from `low` to `high` times the queries, which are (head_dim, 16)."""
    head_dim, step, last = qkv.shape[2], qkv.shape[1] * qkv.shape[2], high - 1
    for key in range(low, high, 4):
        at = key * step + head * head_dim
        more = min(1, last - key) * step, min(2, last - key) * step, min(3, last - key) * step
        sums = _tile(qkv, at, more, 1, queries, 0, _WIDE, head_dim)
        for row in range(4):
            store(scores, (key - low + row) * _WIDE, sums[row][0])
            store(scores, (key - low + row) * _WIDE + LANES, sums[row][1])


@helper
def _adjust(
    scores: np.ndarray,
    queries: np.ndarray,
    keys: np.ndarray,
    bias: np.ndarray,
    centre: int,
    window: int,
) -> None:
    """Add the bias and apply the window, given the places of the queries and of the keys."""
    for key in range(len(keys)):
        for query in range(len(queries)):
            offset, at = keys[key] - queries[query], key * _WIDE + query
            if abs(offset) > window:
                scores[at] = -np.inf
            elif len(bias):
                scores[at] += bias[centre + offset]


@helper
def _exponentials(scores: np.ndarray, sums: np.ndarray) -> None:
    """exp(score - the largest of its query's), in place, and each query's sum of those."""
    for query in range(_WIDE):
        sums[query] = scores[query]
    for at in range(_WIDE, len(scores), _WIDE):
        line = scores[at:]
        for query in range(_WIDE):
            sums[query] = line[query] if line[query] > sums[query] else sums[query]
    for half in range(0, _WIDE, LANES):
        less = load(sums, half) * splat(-1)
        for at in range(half, len(scores), _WIDE):
            store(scores, at, load(scores, at) + less)
    for at in range(len(scores)):
        scores[at] = exp(scores[at])
    for half in range(0, _WIDE, LANES):
        total = splat(0)
        for at in range(half, len(scores), _WIDE):
            total = total + load(scores, at)
        store(sums, half, total)


@helper
def _mix(
    out: np.ndarray, head: int, weights: np.ndarray, sums: np.ndarray, qkv: np.ndarray, values: int
) -> None:
    """One head of each query's row in `out`: the weighted mean of the head `values` of `qkv`."""
    head_dim, step = qkv.shape[2], qkv.shape[1] * qkv.shape[2]
    for query in range(0, len(out), 4):
        for k in range(0, head_dim, _WIDE):
            tile = _tile(
                weights, query, (1, 2, 3), _WIDE, qkv, values * head_dim + k, step, len(qkv)
            )
            for row in range(min(4, len(out) - query)):
                at = (query + row) * out.shape[1] + head * head_dim + k
                share = splat(float32(1) / sums[query + row])
                store(out, at, tile[row][0] * share)
                store(out, at + LANES, tile[row][1] * share)


@helper
def _tile(
    left: np.ndarray,
    at: int,
    more: tuple[int, int, int],
    across: int,
    right: np.ndarray,
    term: int,
    down: int,
    depth: int,
) -> tuple:
    """Four rows by sixteen columns of a matmul.

    The rows of `left` start at `at` and at three offsets `more`, and go on in steps of `across`.
    Those of `right` start at `term`, and lie `down` apart.
    """
    a = b = c = d = (splat(0), splat(0))
    for _ in range(depth):
        line = load(right, term), load(right, term + LANES)
        a, b = _plus(a, left, at, line), _plus(b, left, at + more[0], line)
        c, d = _plus(c, left, at + more[1], line), _plus(d, left, at + more[2], line)
        at, term = at + across, term + down
    return a, b, c, d


@helper
def _plus(sums: tuple, left: np.ndarray, at: int, line: tuple) -> tuple:
    factor = load_splat(left, at)
    return multiply_add(factor, line[0], sums[0]), multiply_add(factor, line[1], sums[1])
