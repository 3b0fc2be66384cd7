"""Writing to memory slots: a block that leaves the window is merged into a fixed number of them.

An entry is one token, or a slot that stands for several. Besides a key and a value it has four
statistics, whose columns are named below.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.numpy.rope import rope

MASS = 0  # the sum of its tokens' gates, which weight every mean
COUNT = 1  # how many tokens it stands for
SPREAD = 2  # the variance of their keys
AGE = 3  # their mean distance from the start of the block being read

# Repeated tokens tie, and rounding must not break the tie, or a text read whole would be routed
# otherwise than the same text read token by token.
SENIORITY = 1e-5  # Each entry counts as this much heavier than the next.
TOLERANCE = 1e-5  # A squared distance within this share of the squared lengths is zero.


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

    def followed_by(self, others: "Entries") -> "Entries":
        return Entries(*(np.concatenate(pair, axis=2) for pair in zip(self, others, strict=True)))

    def put(self, first: int, others: "Entries") -> None:
        for mine, theirs in zip(self, others, strict=True):
            mine[:, :, first : first + others.size] = theirs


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

    def held(self, position: int) -> int:
        """How many entries come before the token at `position`."""
        return min(position, self.num_slots + self.block_size + position % self.block_size)

    def writes_at(self, position: int) -> bool:
        """Whether a block leaves the window just before the token at `position` is read."""
        return position % self.block_size == 0 and position >= 2 * self.block_size


def write(pool: Entries, metric: np.ndarray, layout: Layout) -> tuple[Entries, np.ndarray]:
    """Reduce `pool`, the slots and then one block, to the new slots. Also say where each went.

    `metric` (kv_heads, 2 * head_dim) scales the channels of keys, then values, in all distances.
    """
    pool = _grow_older(pool, layout)[0]
    sinks, slots = layout.num_sinks, layout.num_slots
    destination = np.tile(np.arange(pool.size), (*pool.keys.shape[:2], 1))
    if pool.size <= slots:
        return pool, destination
    if layout.merges:
        router, free = layout.router or route, pool.part(sinks, pool.size)
        destination[..., sinks:] = sinks + router(*free, metric, slots - sinks)
    else:
        destination[..., sinks:] = np.maximum(destination[..., sinks:] - pool.size + slots, sinks)
    return Entries(*merge(*pool, destination, metric, slots)), destination


def write_backward(
    gradient: Entries,
    pool: Entries,
    slots: Entries,
    destination: np.ndarray,
    metric: np.ndarray,
    layout: Layout,
) -> Entries:
    """The gradient of `pool` from that of `slots`. Routing, counts and ages have none."""
    pool, cos, sin, kept = _grow_older(pool, layout)
    if pool.size > slots.size:
        gradient = Entries(*merge_backward(*gradient, *pool, *slots, destination, metric))
    stats = gradient.stats.copy()
    stats[..., MASS] *= kept
    return Entries(_turn(gradient.keys, cos, -sin), gradient.values, stats)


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
    lightness = np.exp(SENIORITY * np.arange(size, dtype=keys.dtype)) / stats[..., MASS]
    lengths = np.vecdot(points, points) * (1 - TOLERANCE)
    cost = (-2 * points) @ points.mT
    cost += lengths[..., None]
    cost += lengths[..., None, :]
    np.maximum(cost, 0, out=cost)
    cost /= lightness[..., None] + lightness[..., None, :]

    scores = np.where(lightness[..., None, :] < lightness[..., None], cost, np.inf).min(axis=-1)
    dropped = np.argsort(scores, kind="stable")[..., : size - slots]
    survives = np.ones(scores.shape, bool)
    np.put_along_axis(survives, dropped, False, axis=-1)
    destination = np.maximum(survives.cumsum(axis=-1) - 1, 0)
    hosts = np.where(survives[..., None, :], _gather(cost, dropped), np.inf).argmin(axis=-1)
    np.put_along_axis(destination, dropped, _gather(destination, hosts), axis=-1)
    return destination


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
    members = (destination[..., None, :] == np.arange(slots)[:, None]).astype(keys.dtype)
    merged = members @ stats
    shares = members * (stats[..., MASS] / _gather(merged[..., MASS], destination))[..., None, :]
    mean_keys = shares @ keys
    offsets = (keys - _gather(mean_keys, destination)) * metric[:, None, : keys.shape[-1]]
    merged[..., SPREAD] = np.vecdot(
        shares, (stats[..., SPREAD] + np.vecdot(offsets, offsets))[..., None, :]
    )
    merged[..., AGE] = np.vecdot(shares, stats[..., None, :, AGE])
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
        np.vecdot(grad_keys, offsets)
        + np.vecdot(grad_values, values - mean_values)
        + grad_spread * (stats[..., SPREAD] + np.vecdot(pull, offsets) - merged[..., SPREAD])
    ) / merged[..., MASS]
    grad_keys += 2 * grad_spread[..., None] * pull
    grad_stats[..., SPREAD] *= share[..., 0]
    return grad_keys * share, grad_values * share, grad_stats


def _grow_older(
    pool: Entries, layout: Layout
) -> tuple[Entries, np.ndarray, np.ndarray, np.ndarray]:
    """The pool one block later, the cos and sin that turned its keys, and its factors of mass."""
    block, sinks, stats = layout.block_size, layout.num_sinks, pool.stats.copy()
    kept = np.ones(pool.size, stats.dtype)
    kept[sinks:] = math.exp(-layout.decay * block / layout.num_slots)
    if not layout.merges:
        kept[sinks : sinks + max(pool.size - layout.num_slots, 0)] = 0
    stats[..., MASS] *= kept
    # Counts fade, so that the slots never stand for more tokens than the model has met at once.
    stats[..., COUNT] = 1 + (stats[..., COUNT] - 1) * math.exp(-block / layout.horizon)
    # A key that would pass the horizon turns along with the queries, and so stops ageing.
    turns = stats[..., AGE] + 2 * block > layout.horizon
    stats[..., AGE] += block * ~turns
    angles = np.outer([0, block], layout.frequencies)
    tables = np.array([np.cos(angles), np.sin(angles)], stats.dtype) * layout.keeps_positions
    cos, sin = tables.take(turns.reshape(1, -1), axis=1)
    return Entries(_turn(pool.keys, cos, sin), pool.values, stats), cos, sin, kept


def _turn(keys: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    return rope(keys.reshape(1, -1, 1, keys.shape[-1]), cos, sin, 1).reshape(keys.shape)


def _gather(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """For each row and head, the entries of `array` that (batch, kv_heads, count) indices name."""
    batch, kv_heads, _ = indices.shape
    return array[np.arange(batch)[:, None, None], np.arange(kv_heads)[:, None], indices]
