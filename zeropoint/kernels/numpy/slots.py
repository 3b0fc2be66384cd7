"""Writing to memory slots: a block that leaves the window is merged into a fixed number of them.

An entry is one token, or a slot that stands for several. Besides a key and a value it has four
statistics, whose columns are named below.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zeropoint.kernels.arrays import beside, vecdot
from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.numpy.float16 import stored_like, widened
from zeropoint.kernels.numpy.rope import rope

MASS = 0  # the sum of its tokens' gates, which weight every mean
COUNT = 1  # how many tokens it stands for
SPREAD = 2  # the variance of their keys
AGE = 3  # their mean distance from the start of the block being read

# Repeated tokens tie, and rounding must not break the tie, or a text read whole would be routed
# otherwise than the same text read token by token.
SENIORITY = 1e-5  # Each entry counts as this much heavier than the next.
TOLERANCE = 1e-5  # A squared distance within this share of the squared lengths is zero.

ALL_PAIRS_UP_TO = 512  # A head with a larger budget gets the write of linear cost.


class Entries(NamedTuple):
    """Keys and values (batch, kv_heads, entries, head_dim), and stats (..., entries, 4)."""

    keys: np.ndarray
    values: np.ndarray
    stats: np.ndarray

    @property
    def size(self) -> int:
        return self.keys.shape[2]

    def part(self, first: int, last: int) -> "Entries":
        return Entries(*(array[:, :, first:last] for array in self))

    def heads(self, which: slice) -> "Entries":
        return Entries(*(array[:, which] for array in self))

    def copy(self) -> "Entries":
        return Entries(*(array.copy() for array in self))

    def widened(self) -> "Entries":
        return Entries(widened(self.keys), widened(self.values), self.stats)

    def followed_by(self, others: "Entries") -> "Entries":
        return Entries(*(np.concatenate(pair, axis=2) for pair in zip(self, others, strict=True)))

    def put(self, first: int, others: "Entries") -> None:
        for mine, theirs in zip(self, others, strict=True):
            mine[:, :, first : first + others.size] = stored_like(theirs, mine)


@dataclass(frozen=True)
class Layout:
    """The settings of a memory. docs/slots.md explains each."""

    num_slots: int
    block_size: int
    num_sinks: int
    horizon: int
    frequencies: np.ndarray  # of RoPE
    decay: float = 0.0
    keeps_positions: bool = True
    merges: bool = True  # If not, the oldest entries are forgotten: a window with sinks.
    router: Callable[..., np.ndarray] | None = None  # stands in for `route`, to hold it still
    budgets: tuple[int, ...] = ()  # each key/value head's slots, if they are not all `num_slots`

    def slots_by_head(self, kv_heads: int) -> tuple[int, ...]:
        return self.budgets or (self.num_slots,) * kv_heads

    def runs(self, kv_heads: int) -> Iterator[tuple[slice, "Layout"]]:
        """Each run of heads with equal budgets, which are computed together, and its layout.

        `held` and the functions of this file are for one run.
        """
        first = 0
        for slots, equal in itertools.groupby(self.slots_by_head(kv_heads)):
            heads = slice(first, first := first + len(list(equal)))
            yield heads, replace(self, num_slots=slots, budgets=self.budgets[heads])

    def held(self, position: int) -> int:
        """How many entries come before the token at `position`."""
        return min(position, self.num_slots + self.block_size + position % self.block_size)

    def writes_at(self, position: int) -> bool:
        """Whether a block leaves the window just before the token at `position` is read."""
        return position % self.block_size == 0 and position >= 2 * self.block_size


def write(pool: Entries, metric: np.ndarray, layout: Layout) -> tuple[Entries, np.ndarray]:
    """Reduce `pool`, the slots and then one block, to the new slots. Also say where each went.

    It works in place: the new slots are the pool's first entries. `metric` (kv_heads, 2 * head_dim)
    scales the channels of keys, then values, in all distances.
    """
    _grow_older(pool, layout)
    sinks, slots = layout.num_sinks, layout.num_slots
    destination = np.empty(pool.stats.shape[:3], np.int64, like=pool.stats)
    destination[:] = np.arange(pool.size, like=destination)
    if pool.size <= slots:
        return pool, destination
    free = pool.part(sinks, pool.size)
    if not layout.merges:
        destination[..., sinks:] = np.maximum(destination[..., sinks:] - pool.size + slots, sinks)
        free.put(0, free.part(pool.size - slots, free.size))
    elif layout.budgets and slots > ALL_PAIRS_UP_TO and not layout.router:
        destination[..., sinks:] = sinks + route_lightest(*free.widened(), metric, slots - sinks)
        _merge_changed(pool, destination, metric, slots)
    else:
        router, wide = layout.router or route, pool.widened()
        free = wide.part(sinks, pool.size)
        destination[..., sinks:] = sinks + router(*free, metric, slots - sinks)
        pool.put(0, Entries(*merge(*wide, destination, metric, slots)))
    return pool.part(0, slots), destination


def write_backward(
    gradient: Entries,
    pool: Entries,
    slots: Entries,
    destination: np.ndarray,
    metric: np.ndarray,
    layout: Layout,
) -> Entries:
    """The gradient of `pool`, as it was before `write`, from that of `slots`.

    Routing, counts and ages have none. `gradient` is overwritten.
    """
    turns, kept = _grow_older(pool := pool.copy(), layout)
    if pool.size > slots.size:
        gradient = Entries(*merge_backward(*gradient, *pool, *slots, destination, metric))
    gradient.stats[..., MASS] *= kept
    _turn(gradient.keys, turns, -layout.block_size, layout)
    return gradient


@dispatched
def route(
    keys: np.ndarray, values: np.ndarray, stats: np.ndarray, metric: np.ndarray, slots: int
) -> np.ndarray:
    """The slot that each entry goes to: (batch, kv_heads, entries).

    Merging two entries costs the variance that it would add, as in Ward's clustering. Those that
    cost least to merge into a heavier one give up their place, each to its cheapest survivor.
    """
    size = keys.shape[2]
    points = np.concatenate([keys, values], axis=-1) * metric[:, None]
    points -= points.mean(axis=2, keepdims=True)
    lightness = np.exp(SENIORITY * np.arange(size, dtype=keys.dtype, like=keys)) / stats[..., MASS]
    lengths = vecdot(points, points) * (1 - TOLERANCE)
    cost = (-2 * points) @ points.mT
    cost += lengths[..., None]
    cost += lengths[..., None, :]
    np.maximum(cost, 0, out=cost)
    cost /= lightness[..., None] + lightness[..., None, :]

    scores = np.where(lightness[..., None, :] < lightness[..., None], cost, np.inf).min(axis=-1)
    dropped = np.argsort(scores, kind="stable")[..., : size - slots]
    survives = np.ones_like(scores, bool)
    np.put_along_axis(survives, dropped, False, axis=-1)
    destination = np.maximum(survives.cumsum(axis=-1) - 1, 0)
    hosts = np.where(survives[..., None, :], _gather(cost, dropped), np.inf).argmin(axis=-1)
    np.put_along_axis(destination, dropped, _gather(destination, hosts), axis=-1)
    return destination


def route_lightest(
    keys: np.ndarray, values: np.ndarray, stats: np.ndarray, metric: np.ndarray, slots: int
) -> np.ndarray:
    """`route` at a cost that is linear in the slots: the lightest entries join their nearest.

    Survivors keep their places, but for those past the last slot, which take the vacant ones.
    """
    size = keys.shape[2]
    # It repeats, so that even in the largest head it only breaks ties.
    handicaps = np.exp(SENIORITY * (np.arange(size, like=keys) % 1024)).astype(stats.dtype)
    lightness = handicaps / stats[..., MASS]
    dropped = np.sort(np.argpartition(lightness, slots)[..., slots:])
    survives = np.ones_like(lightness, bool)
    np.put_along_axis(survives, dropped, False, axis=-1)
    destination = np.empty(lightness.shape, np.int64, like=keys)
    destination[:] = np.arange(size, like=keys)
    destination[..., slots:][survives[..., slots:]] = dropped[dropped < slots]
    hosts = nearest_survivors(keys, values, metric, handicaps, dropped)
    np.put_along_axis(destination, dropped, _gather(destination, hosts), axis=-1)
    return destination


@dispatched
def nearest_survivors(
    keys: np.ndarray,
    values: np.ndarray,
    metric: np.ndarray,
    handicaps: np.ndarray,
    dropped: np.ndarray,
) -> np.ndarray:
    """For each of the (batch, kv_heads, count) entries `dropped`, the nearest that is not one.

    The squared distance to an entry is multiplied by its handicap.
    """
    points = np.concatenate([keys, values], axis=-1)
    points -= _gather(points, dropped).mean(axis=2, keepdims=True)
    points *= metric[:, None]
    lengths, own = vecdot(points, points) * (1 - TOLERANCE), _gather(points, dropped)
    distances = (-2 * own) @ points.mT
    distances += lengths[..., None, :]
    distances += _gather(lengths, dropped)[..., None]
    np.fmax(distances, 0, out=distances)  # NaN becomes 0 too, so that a survivor is always found.
    distances *= handicaps
    np.put_along_axis(distances, dropped[..., None, :], np.inf, axis=-1)
    return distances.argmin(axis=-1)


def _merge_changed(pool: Entries, destination: np.ndarray, metric: np.ndarray, slots: int) -> None:
    """`merge` in place after `route_lightest`, which changes two slots an entry at the most."""
    is_changed = destination != np.arange(pool.size, like=destination)
    rows, heads, _ = moved = np.nonzero(is_changed)
    is_changed[rows, heads, destination[moved]] = True
    count = int(is_changed.sum(axis=-1).max())  # Heads with fewer take in slots that stay the same.
    members = np.sort(np.argsort(~is_changed, kind="stable")[..., :count])
    places, numbers = members[..., : count - (pool.size - slots)], np.empty_like(destination)
    np.put_along_axis(numbers, members, np.arange(count, like=numbers), axis=-1)
    among_members = _gather(numbers, _gather(destination, members))
    changed = Entries(*(_gather(array, members) for array in pool)).widened()
    merged = merge(*changed, among_members, metric, places.shape[-1])
    for array, new in zip(pool, merged, strict=True):
        array[_index(places)] = new


@dispatched
def merge(
    keys: np.ndarray,
    values: np.ndarray,
    stats: np.ndarray,
    destination: np.ndarray,
    metric: np.ndarray,
    slots: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The keys, values and stats of the slots. Masses and counts add up; the rest are means."""
    members = (destination[..., None, :] == np.arange(slots, like=keys)[:, None]).astype(keys.dtype)
    merged = members @ stats
    shares = members * (stats[..., MASS] / _gather(merged[..., MASS], destination))[..., None, :]
    mean_keys = shares @ keys
    offsets = (keys - _gather(mean_keys, destination)) * metric[:, None, : keys.shape[-1]]
    merged[..., SPREAD] = vecdot(
        shares, (stats[..., SPREAD] + vecdot(offsets, offsets))[..., None, :]
    )
    merged[..., AGE] = vecdot(shares, stats[..., None, :, AGE])
    return mean_keys, shares @ values, merged


@dispatched
def merge_backward(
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
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gradients of `merge`'s inputs, from those of its results, the inputs and the results."""
    grad_keys, grad_values, grad_stats, mean_keys, mean_values, merged = (
        _gather(array, destination)
        for array in (grad_keys, grad_values, grad_stats, mean_keys, mean_values, merged)
    )
    share, grad_spread = (stats[..., MASS] / merged[..., MASS])[..., None], grad_stats[..., SPREAD]
    offsets = keys - mean_keys
    pull = offsets * metric[:, None, : keys.shape[-1]] ** 2
    # More mass moves each of the slot's means towards the entry.
    grad_stats[..., MASS] += (
        vecdot(grad_keys, offsets)
        + vecdot(grad_values, values - mean_values)
        + grad_spread * (stats[..., SPREAD] + vecdot(pull, offsets) - merged[..., SPREAD])
    ) / merged[..., MASS]
    grad_keys += 2 * grad_spread[..., None] * pull
    grad_stats[..., SPREAD] *= share[..., 0]
    return grad_keys * share, grad_values * share, grad_stats


def _grow_older(pool: Entries, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Make the pool one block older. Return which keys were turned, and the factors of mass."""
    block, sinks, stats = layout.block_size, layout.num_sinks, pool.stats
    kept = np.ones_like(stats, shape=pool.size)
    kept[sinks:] = math.exp(-layout.decay * block / layout.num_slots)
    if not layout.merges:
        kept[sinks : sinks + max(pool.size - layout.num_slots, 0)] = 0
    stats[..., MASS] *= kept
    # Counts fade, so that the slots never stand for more tokens than the model has met at once.
    stats[..., COUNT] = 1 + (stats[..., COUNT] - 1) * math.exp(-block / layout.horizon)
    # A key that would pass the horizon turns along with the queries, and so stops ageing.
    turns = stats[..., AGE] + 2 * block > layout.horizon
    stats[..., AGE] += block * ~turns
    _turn(pool.keys, turns, block, layout)
    return turns, kept


def _turn(keys: np.ndarray, turns: np.ndarray, distance: int, layout: Layout) -> None:
    """Move the keys that `turns` marks forward by RoPE. Without positions, clear those of all."""
    if not layout.keeps_positions:
        keys[..., : 2 * len(layout.frequencies)] = 0
    elif count := int(np.count_nonzero(turns)):
        angles = beside(distance * layout.frequencies[None, None], keys)
        moving = widened(keys[turns])
        cos, sin = np.cos(angles).astype(moving.dtype), np.sin(angles).astype(moving.dtype)
        keys[turns] = stored_like(rope(moving[None, None], cos, sin, count)[0, 0], keys)


def _gather(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return array[_index(indices)]


def _index(indices: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each row and head, the entries that (batch, kv_heads, count) indices name."""
    batch, kv_heads, _ = indices.shape
    return np.arange(batch)[:, None, None], np.arange(kv_heads)[:, None], indices
