"""What a model keeps of the tokens that it has read. It lies outside the model."""

from __future__ import annotations

import copy
import threading
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any, NamedTuple, Protocol, Self, cast

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.kernels.arrays import beside, is_ndarray, on_device
from zeropoint.models import cache_files

MOST_SNAPSHOTS = 6  # for a row
CACHE_DTYPES = ("float32", "float16")  # of keys and values


class State(Protocol):
    """The least that one layer's cache must have. That of a user's own mixer needs no more."""

    rewinds: bool  # whether a smaller `start` is enough to forget the tokens after it

    @property
    def nbytes(self) -> int: ...

    def reserve(self, length: int) -> None:
        """Make room for sequences of `length` tokens."""


class LayerCache:
    """One layer's cache, of any kind: arrays with the batch first, and perhaps an inner cache.

    A subclass sets them as attributes, and its other attributes never change. Only `set_dtype` and
    `reserve` may replace an array, the latter by one that has the old entries at their old indices.
    """

    rewinds = False
    eager_every = 0  # A step at a multiple of this position does work that can't be replayed.

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts().values())

    def reserve(self, length: int) -> None:
        """A cache of fixed size always has room."""

    def state_dict(self) -> dict[str, np.ndarray]:
        """Every array by its dotted path. They are not copied."""
        arrays: dict[str, np.ndarray] = {}
        for name, part in self._parts().items():
            inner = {"": part} if is_ndarray(part) else part.state_dict()
            arrays |= {f"{name}.{key}".rstrip("."): value for key, value in inner.items()}
        return arrays

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        """A cache with `function` of each array."""
        result = copy.copy(self)
        for name, part in self._parts().items():
            is_array = is_ndarray(part)
            setattr(result, name, function(part) if is_array else part.map(function))
        return result

    def used(self, length: int) -> Self:
        """Views without the room that `length` tokens don't reach."""
        result = copy.copy(self)
        for name, part in self._parts().items():
            setattr(result, name, part.used(length) if isinstance(part, LayerCache) else part)
        return result

    def _parts(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if hasattr(value, "nbytes")}


def _has_rows(state: object) -> bool:
    """Whether it is all arrays whose rows can be told apart, which a user's own state isn't."""
    parts = state._parts().values() if isinstance(state, LayerCache) else [None]
    return all(is_ndarray(x) or (x is not None and _has_rows(x)) for x in parts)


def _used(state: State, length: int) -> State:
    return cast(LayerCache, state).used(length) if _has_rows(state) else state


def _row_of(state: State, row: int, length: int) -> State:
    """Views of one row's first `length` tokens. A user's own state has only that row."""
    if not _has_rows(state):
        return state
    return cast(LayerCache, state).used(length).map(lambda values: values[row : row + 1])


def common_prefix(a: Sequence[int] | np.ndarray, b: Sequence[int] | np.ndarray) -> int:
    """How many tokens both begin with."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(np.asarray(a[:length]) != np.asarray(b[:length]))
    return int(differences[0]) if len(differences) else length


def eager_every(state: State) -> int:
    """Every step on a user's own state is eager, as it may do anything."""
    return state.eager_every if isinstance(state, LayerCache) else 1


def checked_dtype(name: str, dtype: Any) -> str:
    """The argument `name`, which must name a dtype that a cache can have."""
    if not isinstance(dtype, str) or dtype not in CACHE_DTYPES:
        wanted = " or ".join(map(repr, CACHE_DTYPES))
        raise ZeroPointError(f"{name} must be {wanted}, not {dtype!r:.80}.")
    return dtype


def set_dtype(state: State, dtype: str) -> None:
    """Have an empty cache hold its keys and values as `dtype`."""
    if not isinstance(state, LayerCache):
        raise ZeroPointError(f"A state of type {type(state).__name__} can't be held as {dtype}.")
    for name, part in state._parts().items():
        if name in ("keys", "values"):
            setattr(state, name, np.zeros(part.shape, dtype))
        elif not is_ndarray(part):
            set_dtype(part, dtype)


def placed(state: State, weight: np.ndarray) -> State:
    """A cache with its floats where `weight` is. A user's own state is left as it is."""
    if not on_device(weight) or not _has_rows(state):
        return state
    return cast(LayerCache, state).map(lambda x: beside(x, weight) if x.dtype.kind == "f" else x)


class KVCache(LayerCache):
    """Keys and values, each (batch, kv_heads, capacity, head_dim)."""

    rewinds = True

    def __init__(self, batch_size: int, kv_heads: int, head_dim: int) -> None:
        self.keys, self.values = np.empty((2, batch_size, kv_heads, 0, head_dim), np.float32)

    def reserve(self, length: int) -> None:
        batch_size, kv_heads, capacity, head_dim = self.keys.shape
        if length > capacity:
            shape = 2, batch_size, kv_heads, length, head_dim
            keys, values = np.zeros(shape, self.keys.dtype, like=self.keys)
            keys[:, :, :capacity], values[:, :, :capacity] = self.keys, self.values
            self.keys, self.values = keys, values

    def used(self, length: int) -> Self:
        result = copy.copy(self)
        result.keys, result.values = self.keys[:, :, :length], self.values[:, :, :length]
        return result


class Snapshot(NamedTuple):
    """Copies of one row of the layers that can't rewind, by their index, after `length` tokens."""

    length: int
    layers: dict[int, State]


class Cache:
    """A cache for each layer of the decoder `owner`, for a batch of sequences.

    `tokens` has the ids that each row has read, and `lengths` counts them. `nbytes` is the memory
    set aside, used or not, without the `snapshots`. `dtype` is that of the keys and values.
    """

    def __init__(
        self,
        layers: list[State],
        batch_size: int,
        owner: object,
        dtype: str,
        short_length: int | None = None,
    ) -> None:
        self.dtype, self.short_length = dtype, short_length
        self.owner, self.lengths = owner, np.zeros(batch_size, np.int64)
        self.uses = 0  # counts every change, so that a reader can tell if another came between
        self.origin: cache_files.Origin | None = None  # the model that first wrote to it
        self.notes: dict[str, Any] = {}  # plain values, which are saved with it
        self._lock = threading.RLock()
        self.restart(layers)

    def restart(self, layers: list[State]) -> None:
        """Forget everything, and go on with these empty caches."""
        self.lengths, self.tokens = np.zeros_like(self.lengths), [array("i") for _ in self.lengths]
        self.snapshots: list[list[Snapshot]] = [[] for _ in self.lengths]  # the shortest first
        self.layers, self.eager_every = layers, {eager_every(layer) for layer in layers} - {0}
        self.rewinds = all(layer.rewinds for layer in layers)
        self.has_rows = all(map(_has_rows, layers))
        # Only attention on a plain KV cache takes several rows' tokens laid end to end.
        self.packs = all(type(layer) is KVCache for layer in layers)
        self.recordings: dict[Any, Any] = {}  # steps that are bound to the arrays of `layers`
        self._capacity = 0
        self._torn: set[int] = set()  # the rows that were interrupted in a change
        self.uses += 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recordings": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def copy(self) -> Cache:
        """A cache that goes on from here by itself."""
        with self.locked():
            return copy.deepcopy(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a safetensors file, whole or not at all, for the model's `load_cache`."""
        with self.locked():
            self._require_whole(range(len(self.tokens)))
            longest = int(self.lengths.max())
            layers = [_used(layer, longest) for layer in self.layers]
            # The last snapshot is enough for a prompt that branches off near the end.
            shorter = zip(self.snapshots, self.lengths, strict=True)
            latest = [[x for x in row if x.length < length][-1:] for row, length in shorter]
            cache_files.write(
                path, self.origin, self.dtype, self.notes, self.tokens, layers, latest
            )

    def fill(self, file: cache_files.CacheFile) -> None:
        """Fill this new cache, which has the file's number of rows and its dtype."""
        self.tokens, self.lengths = file.tokens, np.array(list(map(len, file.tokens)))
        self.origin, self.notes, longest = file.origin, file.notes, int(self.lengths.max())
        self.reserve(longest + longest // 8 + 512)  # A first question and its answer copy nothing.
        for index, layer in enumerate(self.layers):
            is_users = not _has_rows(layer)
            file.fill(f"layers.{index}", layer if is_users else _used(layer, longest), is_users)
            layer.reserve(self._capacity)
        for row, lengths in enumerate(file.snapshots):
            for length in lengths:
                self.snapshots[row].append(snapshot := self.snapshot(row, length))
                for index, layer in snapshot.layers.items():
                    file.fill(f"snapshots.{row}.{length}.{index}", layer, not _has_rows(layer))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Refuse other threads meanwhile. The compiled kernels trust the lengths and the arrays."""
        if not self._lock.acquire(blocking=False):
            raise ZeroPointError("Another thread is using this cache. Give each thread its own.")
        try:
            yield
        finally:
            self._lock.release()

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def reserve(self, length: int) -> None:
        """Make room for sequences of `length` tokens now, so that no later step has to."""
        if length > self._capacity:  # Growing by a factor keeps the copying linear in the length.
            self.recordings, capacity = {}, max(length, self._capacity * 3 // 2)
            for layer in self.layers:
                layer.reserve(capacity)
            self._capacity = capacity

    def layers_of(self, rows: slice) -> list[State]:
        """The layers' caches for a range of rows, as views."""
        if rows == slice(0, len(self.tokens)):
            return self.layers
        return [cast(LayerCache, x).map(lambda values: values[rows]) for x in self.layers]

    @contextmanager
    def advancing(self, tokens: Mapping[int, list[int]]) -> Iterator[None]:
        """Wraps a forward pass of these rows' tokens, and notices an interruption."""
        self._require_whole(tokens)
        lengths = self.lengths.tolist()
        self.reserve(max(lengths[row] + len(new) for row, new in tokens.items()))
        self._torn.update(tokens)
        self.uses += 1
        yield
        for row, new in tokens.items():
            self.tokens[row][lengths[row] :] = array("i", new)
            lengths[row] += len(new)
        self.lengths = np.array(lengths)
        self._torn.difference_update(tokens)

    def check_range(self, results: np.ndarray) -> None:
        """Float16 holds NaN for what overflowed, and so do the `results` that come of it."""
        if self.dtype == "float16" and np.isnan(results[..., 0]).any():
            raise ZeroPointError(
                "A key or a value is NaN, or beyond the 65,504 that a float16 cache can hold. "
                "Use a float32 cache."
            )

    def is_whole(self, row: int) -> bool:
        """False if a row's layers may be at different tokens, and can't simply go back."""
        return self.rewinds or row not in self._torn

    def _require_whole(self, rows: Any) -> None:
        if self._torn and not all(map(self.is_whole, rows)):
            raise ZeroPointError(
                "This cache was interrupted in the middle of a step. Make a new one."
            )

    # Going back, and moving rows

    def snapshot(self, row: int, length: int) -> Snapshot:
        """What it would take to come back to where a row is now, at `length`."""
        fixed = {i: _row_of(x, row, length) for i, x in enumerate(self.layers) if not x.rewinds}
        return Snapshot(length, copy.deepcopy(fixed))

    def keep_snapshot(self, row: int) -> None:
        """If that makes too many, an earlier one goes: the one that saves the least reading."""
        kept = self.snapshots[row]
        if (length := int(self.lengths[row])) > (kept[-1].length if kept else 0):
            kept.append(self.snapshot(row, length))
        if len(kept) > MOST_SNAPSHOTS:
            earlier = [snapshot.length for snapshot in kept[: MOST_SNAPSHOTS // 2 + 1]]
            del kept[np.diff(earlier, prepend=0).argmin()]

    def changes_rope(self, shorter: int, longer: int) -> bool:
        """Whether LongRoPE gives sequences of these two lengths different keys."""
        return self.short_length is not None and bool(shorter <= self.short_length < longer)

    def reusable(self, row: int, tokens: Sequence[int] | np.ndarray) -> int:
        """The most of the start of `tokens` that a row holds, and can go back to."""
        shared = min(common_prefix(self.tokens[row], tokens), int(self.lengths[row]))
        if not self.rewinds and not (shared == self.lengths[row] and self.is_whole(row)):
            shared = max((x.length for x in self.snapshots[row] if x.length <= shared), default=0)
        return 0 if self.changes_rope(shared, self.lengths[row]) else shared

    def trim(self, length: int) -> bool:
        """Keep only each row's first `length` tokens. Return False if the layers can't rewind."""
        rewinds = self.rewinds and not self.changes_rope(length, self.lengths.max())
        for row in range(len(self.tokens) if rewinds else 0):
            self.take(row, self, row, min(length, int(self.lengths[row])))
        return rewinds

    def rewind(self, row: int, length: int, snapshot: Snapshot) -> None:
        """Go back to `length` tokens, or if the layers can't, to the earlier `snapshot`."""
        self._become(row, self, row, snapshot._replace(length=length) if self.rewinds else snapshot)

    def take(self, row: int, source: Cache, source_row: int, length: int | None = None) -> None:
        """Make a row a copy of one of `source`: all of it, or a `length` that is `reusable`."""
        is_all = length is None or (length == source.lengths[source_row])
        if length is None or (is_all and source.is_whole(source_row)) or source.rewinds:
            state = Snapshot(int(source.lengths[source_row]) if length is None else length, {})
        else:
            state = next(x for x in source.snapshots[source_row] if x.length == length)
        self._become(row, source, source_row, state)

    def _become(self, row: int, source: Cache, source_row: int, state: Snapshot) -> None:
        """Copy a row's first tokens. The layers that `state` has come from there."""
        length, is_same = state.length, source is self and row == source_row
        tokens = source.tokens[source_row][:length]
        snapshots = [x for x in source.snapshots[source_row] if x.length <= length]
        is_whole = bool(state.layers) or source.is_whole(source_row)
        self.reserve(length)
        self._torn.add(row)
        self.uses += 1
        self.lengths[row], self.snapshots[row] = 0, []
        for index, layer in enumerate(source.layers):
            if index in state.layers:
                self._put(row, index, state.layers[index])
            elif not is_same:
                self._put(row, index, _row_of(layer, source_row, length))
        self.tokens[row], self.snapshots[row], self.lengths[row] = tokens, snapshots, length
        if is_whole:
            self._torn.discard(row)

    def _put(self, row: int, index: int, state: State) -> None:
        """Copy a state of one row into the leading corner of a layer's arrays."""
        if not _has_rows(state):
            self.layers[index] = copy.deepcopy(state)
            self.layers[index].reserve(self._capacity)
            return
        targets = cast(LayerCache, self.layers[index]).state_dict()
        for name, values in cast(LayerCache, state).state_dict().items():
            targets[name][row : row + 1][tuple(slice(size) for size in values.shape)] = values
