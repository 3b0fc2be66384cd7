"""Attention of new tokens to a KV cache: one query at a time, or in tiles if there are many."""

import numpy as np
from numpy import float32

from zeropoint.base.threads import thread_count
from zeropoint.kernels.numba.attention import WIDTH, matmul
from zeropoint.kernels.numba.float16 import is_loadable, loadable
from zeropoint.kernels.numba.jit import compiled, helper
from zeropoint.kernels.numba.pool import barrier, in_numpy, launch, launch_parts
from zeropoint.kernels.numba.simd import (
    LANES,
    exp,
    load,
    maximum,
    multiply_add,
    prefetch,
    softmax_in_place,
    splat,
    store,
    total,
)
from zeropoint.kernels.numpy import cached_attention as reference
from zeropoint.kernels.numpy.attention import mixed_shape

_STEP = 2 * LANES  # numbers from one prefetch to the next
_AHEAD = 512  # numbers between what is read and what is asked for
_LEAST_QUERIES = 6  # of a row that share their keys, for tiles to be faster than one at a time
_PANELS, _TILE = 3, 64  # A tile is this many panels of WIDTH queries against this many keys.


def cached_attention(
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    start: np.ndarray,
    count: np.ndarray,
    scale: float,
    window: int,
) -> np.ndarray:
    if not is_loadable(keys):
        return in_numpy(reference.cached_attention, qkv, keys, values, start, count, scale, window)
    result, parts = np.empty(mixed_shape(qkv, keys.shape[1]), float32), thread_count()
    tokens = np.ascontiguousarray(qkv).reshape(-1, *qkv.shape[2:])
    stride = qkv.shape[1] if len(qkv) == len(keys) else 0  # from row to row, unless it is packed
    firsts, out = np.empty(len(keys), np.int64), result.reshape(len(tokens), -1)
    operands = tokens, loadable(keys), loadable(values), start, count, firsts, out
    launch(_append, *operands, stride)
    barrier()
    settings, head_dim = (float(scale), window), keys.shape[3]
    launch_parts(_attend, parts, *operands, *settings, np.empty((parts, keys.shape[2]), float32))
    if qkv.shape[1] > 1:
        panels = np.empty((parts, _PANELS, 2, head_dim + 1, WIDTH), float32)
        tiles = np.empty((parts, 2, _TILE, head_dim), float32)
        scores = np.empty((parts, _TILE + 1, WIDTH), float32)
        launch_parts(_attend_in_tiles, parts, *operands, *settings, panels, tiles, scores)
    return result


@compiled
def _append(
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    start: np.ndarray,
    count: np.ndarray,
    firsts: np.ndarray,
    out: np.ndarray,
    stride: int,
) -> None:
    """Also notes in `firsts` where each row's tokens begin, and gives the padding zeros."""
    batch, kv_heads = keys.shape[:2]
    first = 0
    for row in range(batch):
        firsts[row] = first
        for time in range(count[row]):
            for head in range(kv_heads):
                token, position = qkv[first + time], start[row] + time
                copy_row(token[head - 2 * kv_heads], keys[row, head, position])
                copy_row(token[head - kv_heads], values[row, head, position])
        padding, first = first + count[row], first + (stride or count[row])
        end = first if row < batch - 1 else len(out)
        for at in range(padding * out.shape[1], end * out.shape[1], LANES):
            store(out, at, splat(0))


@helper
def copy_row(source: np.ndarray, target: np.ndarray) -> None:
    for k in range(0, len(source), LANES):
        store(target, k, load(source, k))


@helper
def _suits_tiles(count: int, group: int) -> bool:
    return count > 1 and count * group >= _LEAST_QUERIES


@compiled
def _attend(
    part: int,
    parts: int,
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    start: np.ndarray,
    count: np.ndarray,
    firsts: np.ndarray,
    out: np.ndarray,
    scale: float,
    window: int,
    scratch: np.ndarray,
) -> None:
    """The rows with few queries, one query at a time. Each thread reads about as many keys.

    Neighbouring heads go to one thread, which then finds their shared keys in its cache.
    """
    batch, kv_heads, _, head_dim = keys.shape
    heads = qkv.shape[1] - 2 * kv_heads
    whole = done = 0
    for row in range(batch):
        if not _suits_tiles(count[row], heads // kv_heads):
            whole += heads * count[row] * min(start[row] + 1, window)
    for row in range(batch):
        if not count[row] or _suits_tiles(count[row], heads // kv_heads):
            continue
        for head in range(heads):
            cost, shared = count[row] * min(start[row] + 1, window), head * kv_heads // heads
            is_mine, done = (done + cost // 2) * parts // whole == part, done + cost
            for time in range(count[row] if is_mine else 0):
                token, end = firsts[row] + time, start[row] + time + 1
                first = max(end - window, 0)
                weights = scratch[part, : end - first]
                score_keys(qkv[token, head], keys[row, shared, first:], float32(scale), weights)
                softmax_in_place(weights)
                mix_values(weights, values[row, shared, first:], out[token, head * head_dim :])


@compiled
def _attend_in_tiles(
    part: int,
    parts: int,
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    start: np.ndarray,
    count: np.ndarray,
    firsts: np.ndarray,
    out: np.ndarray,
    scale: float,
    window: int,
    panels: np.ndarray,
    tiles: np.ndarray,
    scores: np.ndarray,
) -> None:
    """The rows with many queries, as in FlashAttention: a running softmax over tiles of keys.

    The queries that share a head of keys are numbered by token and then by head, and are the
    columns of panels. So the keys stay as they are, and the softmax works on whole vectors. A
    panel has its queries and then their largest scores, and its sums and then their weights.
    """
    batch, kv_heads, _, head_dim = keys.shape
    group, task = qkv.shape[1] // kv_heads - 2, 0
    mine, tile, weights = panels[part], tiles[part], scores[part]
    for row in range(batch):
        queries = count[row] * group if _suits_tiles(count[row], group) else 0
        for first in range(0, queries, _PANELS * WIDTH):
            for shared in range(kv_heads):
                task += 1
                if task % parts != part:
                    continue
                last = min(first + _PANELS * WIDTH, queries)
                columns = -(-(last - first) // WIDTH) * WIDTH
                for column in range(columns):
                    panel, query = mine[column // WIDTH], min(first + column, last - 1)
                    source = qkv[firsts[row] + query // group, shared * group + query % group]
                    for k in range(head_dim):
                        panel[0, k, column % WIDTH] = source[k] * float32(scale)
                        panel[1, k, column % WIDTH] = 0
                    panel[0, head_dim, column % WIDTH] = -1e30
                    panel[1, head_dim, column % WIDTH] = 0
                oldest = max(start[row] + first // group + 1 - window, 0)
                end = start[row] + (last - 1) // group + 1
                for key in range(oldest, end, _TILE):
                    size = min(_TILE, end - key)
                    _copy_rows(keys[row, shared], key, size, tile[0])
                    _copy_rows(values[row, shared], key, size, tile[1])
                    for query in range(first, last, WIDTH):
                        panel = mine[(query - first) // WIDTH]
                        lead = start[row] - key  # of the row's first new token over the tile
                        _attend_tile(panel, tile, size, weights, query, group, lead, window)
                for query in range(first, last):
                    sums, column = mine[(query - first) // WIDTH, 1], (query - first) % WIDTH
                    head, factor = shared * group + query % group, float32(1) / sums[-1, column]
                    target = out[firsts[row] + query // group, head * head_dim :]
                    for k in range(head_dim):
                        target[k] = sums[k, column] * factor


@helper
def _copy_rows(source: np.ndarray, first: int, count: int, target: np.ndarray) -> None:
    """Into the start of `target`, with zeros up to a multiple of four rows."""
    width = source.shape[1]
    for at in range(0, count * width, LANES):
        store(target, at, load(source, first * width + at))
    for at in range(count * width, -(-count // 4) * 4 * width, LANES):
        store(target, at, splat(0))


@helper
def _attend_tile(
    panel: np.ndarray,
    tile: np.ndarray,
    size: int,
    scores: np.ndarray,
    first: int,
    group: int,
    lead: int,
    window: int,
) -> None:
    """Add a tile's first `size` keys and values to the panel whose queries start at `first`."""
    queries, sums, head_dim = panel[0], panel[1], tile.shape[2]
    earliest, latest = lead + first // group, lead + (first + WIDTH - 1) // group
    size = min(size, latest + 1)
    if size <= 0:
        return
    matmul(scores[: -(-size // 4) * 4], WIDTH, tile[0], False, queries, head_dim, False)
    if size - 1 > earliest or latest >= window:
        for column in range(WIDTH):
            own = lead + (first + column) // group
            for key in range(min(own + 1 - window, size)):
                scores[key, column] = -np.inf
            for key in range(max(own + 1, 0), size):
                scores[key, column] = -np.inf
    last = head_dim * WIDTH
    for lane in range(0, WIDTH, LANES):
        peak = before = load(queries, last + lane)
        for key in range(size):
            peak = maximum(peak, load(scores, key * WIDTH + lane))
        for key in range(size):
            store(scores, key * WIDTH + lane, load(scores, key * WIDTH + lane) - peak)
        store(queries, last + lane, peak)
        store(scores, size * WIDTH + lane, before - peak)  # It becomes the earlier sums' factor.
    flat = scores.ravel()
    for at in range((size + 1) * WIDTH):
        flat[at] = exp(flat[at])
    for lane in range(0, WIDTH, LANES):
        factor, weight = load(scores, size * WIDTH + lane), splat(0)
        for key in range(size):
            weight = weight + load(scores, key * WIDTH + lane)
        for at in range(lane, last, WIDTH):
            store(sums, at, load(sums, at) * factor)
        store(sums, last + lane, multiply_add(load(sums, last + lane), factor, weight))
    matmul(sums[:head_dim], WIDTH, tile[1], True, scores, size, True)


@helper
def score_keys(query: np.ndarray, keys: np.ndarray, scale: float32, scores: np.ndarray) -> None:
    """scores = scale * keys[: len(scores)] @ query, four keys at a time."""
    head_dim, top = len(query), len(scores) - 1
    for a in range(0, top + 1, 4):
        b, c, d = min(a + 1, top), min(a + 2, top), min(a + 3, top)
        sum_a = sum_b = sum_c = sum_d = splat(0)
        for k in range(0, head_dim, LANES):
            prefetch(keys, a * head_dim + 4 * k + _AHEAD)
            prefetch(keys, a * head_dim + 4 * k + _AHEAD + _STEP)
            inputs = load(query, k)
            sum_a = multiply_add(inputs, load(keys, a * head_dim + k), sum_a)
            sum_b = multiply_add(inputs, load(keys, b * head_dim + k), sum_b)
            sum_c = multiply_add(inputs, load(keys, c * head_dim + k), sum_c)
            sum_d = multiply_add(inputs, load(keys, d * head_dim + k), sum_d)
        scores[a], scores[b] = total(sum_a) * scale, total(sum_b) * scale
        scores[c], scores[d] = total(sum_c) * scale, total(sum_d) * scale


@helper
def mix_values(weights: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """out[:head_dim] = weights @ values[: len(weights)], four values at a time."""
    head_dim, whole = values.shape[1], len(weights) // 4 * 4
    for k in range(0, head_dim, LANES):
        store(out, k, splat(0))
    for a in range(0, whole, 4):
        weight_a, weight_b = splat(weights[a]), splat(weights[a + 1])
        weight_c, weight_d = splat(weights[a + 2]), splat(weights[a + 3])
        for k in range(0, head_dim, LANES):
            at = a * head_dim + k
            prefetch(values, at + 3 * k + _AHEAD)
            prefetch(values, at + 3 * k + _AHEAD + _STEP)
            mixed = multiply_add(weight_a, load(values, at), load(out, k))
            mixed = multiply_add(weight_b, load(values, at + head_dim), mixed)
            mixed = multiply_add(weight_c, load(values, at + 2 * head_dim), mixed)
            store(out, k, multiply_add(weight_d, load(values, at + 3 * head_dim), mixed))
    for a in range(whole, len(weights)):
        for k in range(0, head_dim, LANES):
            value = load(values, a * head_dim + k)
            store(out, k, multiply_add(splat(weights[a]), value, load(out, k)))
