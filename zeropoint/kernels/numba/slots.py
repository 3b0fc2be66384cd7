"""Routing without the whole matrix of costs, and merging without a matrix product."""

import numpy as np
from numpy import float32

from zeropoint.base.threads import thread_count
from zeropoint.kernels.numba.attention import WIDTH, matmul
from zeropoint.kernels.numba.jit import compiled, helper
from zeropoint.kernels.numba.pool import launch_parts
from zeropoint.kernels.numba.simd import LANES, load, multiply_add, splat, store
from zeropoint.kernels.numpy.slots import AGE, COUNT, MASS, SENIORITY, SPREAD, TOLERANCE

_ROWS, _COLUMNS = 4, 3 * LANES  # a tile of products: twelve sums, which just fit the registers
_NEVER = 0x7F800000  # Costs are compared as integers, for that vectorises. This is infinity.
_SPAN = 32  # entries that meet all the dropped ones while they are in the core's cache

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]


def route(
    keys: np.ndarray, values: np.ndarray, stats: np.ndarray, metric: np.ndarray, slots: int
) -> np.ndarray:
    shape = keys.shape[:3]
    points = np.concatenate([keys, values], axis=-1).reshape(-1, shape[2], metric.shape[1])
    lightness = np.exp(SENIORITY * np.arange(shape[2], dtype=float32)) / stats[..., MASS]
    lightness = lightness.reshape(-1, shape[2])
    # With the heaviest first, each entry need be compared only with those before it.
    order = np.argsort(lightness)
    ranked = _rank(points, np.ascontiguousarray(metric), lightness, order)
    scores = np.empty(order.shape, np.int32)
    launch_parts(_score, thread_count(), *ranked, order, scores)
    dropped = np.argsort(scores, kind="stable")[:, : shape[2] - slots].copy()
    return _assign(ranked, order, dropped).reshape(shape)


def nearest_survivors(
    keys: np.ndarray,
    values: np.ndarray,
    metric: np.ndarray,
    handicaps: np.ndarray,
    dropped: np.ndarray,
) -> np.ndarray:
    hosts = np.empty_like(dropped)
    for head in np.ndindex(dropped.shape[:2]):  # Each is contiguous, though the whole may not be.
        arrays = keys[head], values[head], metric[head[1]], handicaps, dropped[head]
        hosts[head] = _nearest(*map(np.ascontiguousarray, arrays))
    return hosts


def merge(*arguments: np.ndarray) -> Arrays:
    return _merge(*map(np.ascontiguousarray, arguments[:-1]), arguments[-1])


def merge_backward(*arguments: np.ndarray) -> Arrays:
    return _merge_backward(*map(np.ascontiguousarray, arguments))


@compiled
def _rank(
    points: np.ndarray, metric: np.ndarray, lightness: np.ndarray, order: np.ndarray
) -> Arrays:
    """The points in `order`, scaled, centred and in tiles, with their lengths and lightness."""
    banks, size, width = points.shape
    tiles = np.zeros((banks, -(-size // _COLUMNS), width, _COLUMNS), float32)
    lengths, lights = np.empty((banks, size), float32), np.empty((banks, size), float32)
    for bank in range(banks):
        scales, centre = metric[bank % len(metric)], np.zeros(width, float32)
        for entry in range(size):
            for i in range(width):
                centre[i] += points[bank, entry, i] * float32(1 / size)
        for rank in range(size):
            point, tile = points[bank, order[bank, rank]], tiles[bank, rank // _COLUMNS]
            length = float32(0)
            for i in range(width):
                number = (point[i] - centre[i]) * scales[i]
                tile[i, rank % _COLUMNS] = number
                length += number * number
            lengths[bank, rank] = length * float32(1 - TOLERANCE)
            lights[bank, rank] = lightness[bank, order[bank, rank]]
    return tiles, lengths, lights


@compiled
def _score(
    part: int,
    parts: int,
    tiles: np.ndarray,
    lengths: np.ndarray,
    lightness: np.ndarray,
    order: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Each entry's least cost to a heavier one."""
    (banks, size), ranked = order.shape, (tiles, lengths, lightness)
    costs, ranks = np.empty((_ROWS, size + _COLUMNS), float32), np.empty(_ROWS, np.int64)
    for bank in range(banks):
        lights = ranked[2][bank]
        for first in range(part * _ROWS, size, parts * _ROWS):
            for row in range(_ROWS):
                ranks[row] = min(first + row, size - 1)
            _costs(ranked, bank, ranks, ranks[-1], costs)
            for row in range(_ROWS):
                bits, best, mine = costs[row].view(np.int32), np.int32(_NEVER), lights[ranks[row]]
                for other in range(ranks[row]):
                    best = min(best, bits[other] if lights[other] < mine else np.int32(_NEVER))
                scores[bank, order[bank, ranks[row]]] = best


@compiled
def _assign(ranked: Arrays, order: np.ndarray, dropped: np.ndarray) -> np.ndarray:
    """Number the survivors, and give each dropped entry the number of its cheapest."""
    banks, size = order.shape
    destination = np.zeros((banks, size), np.int64)
    costs, ranks = np.empty((_ROWS, size + _COLUMNS), float32), np.empty(_ROWS, np.int64)
    rank_of, survivors = np.empty(size, np.int64), np.empty(size - dropped.shape[1], np.int64)
    for bank in range(banks):
        for rank in range(size):
            rank_of[order[bank, rank]] = rank
        for entry in dropped[bank]:
            destination[bank, entry] = -1
        slot = 0
        for entry in range(size):
            if destination[bank, entry] == 0:
                destination[bank, entry], survivors[slot] = slot, rank_of[entry]
                slot += 1
        for first in range(0, dropped.shape[1], _ROWS):
            entries = dropped[bank, first : first + _ROWS]
            for row in range(_ROWS):
                ranks[row] = rank_of[entries[min(row, len(entries) - 1)]]
            _costs(ranked, bank, ranks, size, costs)
            for row in range(len(entries)):
                host, least = 0, float32(np.inf)
                for slot in range(len(survivors)):
                    if costs[row, survivors[slot]] < least:
                        host, least = slot, costs[row, survivors[slot]]
                destination[bank, entries[row]] = host
    return destination


@helper
def _costs(ranked: Arrays, bank: int, ranks: np.ndarray, count: int, out: np.ndarray) -> None:
    """The cost of merging each of four entries with each of the `count` heaviest."""
    tiles, lengths, lights = ranked[0][bank], ranked[1][bank], ranked[2][bank]
    width, flat = tiles.shape[1], tiles.reshape(-1)
    p, q = _start(ranks[0], width), _start(ranks[1], width)
    r, s = _start(ranks[2], width), _start(ranks[3], width)
    for first in range(0, count, _COLUMNS):
        sums_p = sums_q = sums_r = sums_s = (splat(0), splat(0), splat(0))
        for i in range(0, width * _COLUMNS, _COLUMNS):
            at = first * width + i
            others = load(flat, at), load(flat, at + LANES), load(flat, at + 2 * LANES)
            sums_p = _accumulate(sums_p, flat[np.uint64(p + i)], others)
            sums_q = _accumulate(sums_q, flat[np.uint64(q + i)], others)
            sums_r = _accumulate(sums_r, flat[np.uint64(r + i)], others)
            sums_s = _accumulate(sums_s, flat[np.uint64(s + i)], others)
        for row, sums in enumerate((sums_p, sums_q, sums_r, sums_s)):
            at = row * out.shape[1] + first
            store(out, at, sums[0])
            store(out, at + LANES, sums[1])
            store(out, at + 2 * LANES, sums[2])
    for row in range(_ROWS):
        costs, length, light = out[row], lengths[ranks[row]], lights[ranks[row]]
        for other in range(count):
            distance = length + lengths[other] - float32(2) * costs[other]
            costs[other] = (distance if distance > 0 else float32(0)) / (light + lights[other])


@helper
def _start(rank: int, width: int) -> int:
    """Where an entry's first number lies among the tiles."""
    return rank // _COLUMNS * width * _COLUMNS + rank % _COLUMNS


@helper
def _accumulate(sums: tuple, number: float32, others: tuple) -> tuple:
    factor = splat(number)
    return (
        multiply_add(factor, others[0], sums[0]),
        multiply_add(factor, others[1], sums[1]),
        multiply_add(factor, others[2], sums[2]),
    )


@compiled
def _nearest(
    keys: np.ndarray,
    values: np.ndarray,
    metric: np.ndarray,
    handicaps: np.ndarray,
    dropped: np.ndarray,
) -> np.ndarray:
    """One pass over a head's entries, with no copy of them all."""
    (size, head_dim), count, width = keys.shape, len(dropped), len(metric)
    columns, centre = -(-count // WIDTH) * WIDTH, np.zeros(width, float32)
    survives = np.ones(size, np.bool_)
    for entry in dropped:
        survives[entry] = False
        for i in range(head_dim):
            centre[i] += keys[entry, i] * float32(1 / count)
            centre[head_dim + i] += values[entry, i] * float32(1 / count)
    points, lengths = np.zeros((_SPAN, width), float32), np.empty(_SPAN, float32)
    own, own_lengths = np.zeros((width, columns), float32), np.empty(count, float32)
    for j in range(count):
        own_lengths[j] = _point(keys[dropped[j]], values[dropped[j]], centre, metric, points[0])
        for i in range(width):
            own[i, j] = float32(-2) * points[0, i]
    products, least = np.empty((_SPAN, columns), float32), np.full(count, np.inf, float32)
    hosts = np.full(count, np.argmax(survives), np.int32)
    for first in range(0, size, _SPAN):
        rows = min(_SPAN, size - first)
        for row in range(rows):
            lengths[row] = _point(
                keys[first + row], values[first + row], centre, metric, points[row]
            )
        matmul(products, columns, points, False, own, width, False)
        for row in range(rows):
            entry, length, handicap = np.int32(first + row), lengths[row], handicaps[first + row]
            for j in range(count if survives[entry] else 0):
                distance = products[row, j] + length + own_lengths[j]
                distance = (distance if distance > 0 else float32(0)) * handicap
                hosts[j] = entry if distance < least[j] else hosts[j]
                least[j] = distance if distance < least[j] else least[j]
    return hosts


@helper
def _point(
    key: np.ndarray, value: np.ndarray, centre: np.ndarray, metric: np.ndarray, out: np.ndarray
) -> float32:
    """Write an entry as a centred and scaled point, and return its squared length."""
    head_dim, length = np.uint64(len(key)), float32(0)
    for i in range(head_dim):
        out[i] = (key[i] - centre[i]) * metric[i]
    for i in range(head_dim):
        out[head_dim + i] = (value[i] - centre[head_dim + i]) * metric[head_dim + i]
    for i in range(len(out)):
        length += out[i] * out[i]
    return length * float32(1 - TOLERANCE)


@compiled
def _merge(
    keys: np.ndarray,
    values: np.ndarray,
    stats: np.ndarray,
    destination: np.ndarray,
    metric: np.ndarray,
    slots: int,
) -> Arrays:
    batch, kv_heads, size, head_dim = keys.shape
    mean_keys = np.zeros((batch, kv_heads, slots, head_dim), float32)
    mean_values = np.zeros((batch, kv_heads, slots, head_dim), float32)
    merged = np.zeros((batch, kv_heads, slots, 4), float32)
    for b, h in np.ndindex(batch, kv_heads):
        for entry, slot in enumerate(destination[b, h]):
            merged[b, h, slot, MASS] += stats[b, h, entry, MASS]
            merged[b, h, slot, COUNT] += stats[b, h, entry, COUNT]
        for entry in range(size):
            slot = np.uint64(destination[b, h, entry])
            share = stats[b, h, entry, MASS] / merged[b, h, slot, MASS]
            merged[b, h, slot, AGE] += share * stats[b, h, entry, AGE]
            for i in range(head_dim):
                mean_keys[b, h, slot, i] += share * keys[b, h, entry, i]
            for i in range(head_dim):
                mean_values[b, h, slot, i] += share * values[b, h, entry, i]
        for entry in range(size):
            slot, spread = np.uint64(destination[b, h, entry]), stats[b, h, entry, SPREAD]
            for i in range(head_dim):
                offset = (keys[b, h, entry, i] - mean_keys[b, h, slot, i]) * metric[h, i]
                spread += offset * offset
            merged[b, h, slot, SPREAD] += (
                spread * stats[b, h, entry, MASS] / merged[b, h, slot, MASS]
            )
    return mean_keys, mean_values, merged


@compiled
def _merge_backward(
    grad_keys: np.ndarray,
    grad_values: np.ndarray,
    grad_stats: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    stats: np.ndarray,
    mean_keys: np.ndarray,
    mean_values: np.ndarray,
    merged: np.ndarray,
    destination: np.ndarray,
    metric: np.ndarray,
) -> Arrays:
    result = np.empty_like(keys), np.empty_like(values), np.empty_like(stats)
    for b, h, entry in np.ndindex(keys.shape[:3]):
        slot = np.uint64(destination[b, h, entry])
        mass, grad_spread = merged[b, h, slot, MASS], grad_stats[b, h, slot, SPREAD]
        share = stats[b, h, entry, MASS] / mass
        moved = grad_spread * (stats[b, h, entry, SPREAD] - merged[b, h, slot, SPREAD])
        for i in range(keys.shape[3]):
            offset = keys[b, h, entry, i] - mean_keys[b, h, slot, i]
            pull = grad_spread * offset * metric[h, i] * metric[h, i]
            moved += (grad_keys[b, h, slot, i] + pull) * offset
            result[0][b, h, entry, i] = (grad_keys[b, h, slot, i] + float32(2) * pull) * share
        for i in range(keys.shape[3]):
            moved += grad_values[b, h, slot, i] * (
                values[b, h, entry, i] - mean_values[b, h, slot, i]
            )
            result[1][b, h, entry, i] = grad_values[b, h, slot, i] * share
        for column in range(4):
            result[2][b, h, entry, column] = grad_stats[b, h, slot, column]
        result[2][b, h, entry, MASS] += moved / mass
        result[2][b, h, entry, SPREAD] *= share
    return result
