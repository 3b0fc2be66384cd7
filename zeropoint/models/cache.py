"""What a model keeps of the tokens that it has read. It lies outside the model."""

from __future__ import annotations

import copy
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, Self, cast

import numpy as np

from zeropoint.base.errors import ZeroPointError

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

    A subclass sets them as attributes. Only `reserve` and `set_dtype` may replace one.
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
            inner = {"": part} if isinstance(part, np.ndarray) else part.state_dict()
            arrays |= {f"{name}.{key}".rstrip("."): value for key, value in inner.items()}
        return arrays

    def map(self, function: Callable[..., np.ndarray], *others: Self) -> Self:
        """A cache with `function` of each array, and of the `others`' arrays of that name."""
        result = copy.copy(self)
        for name, part in self._parts().items():
            theirs = [getattr(other, name) for other in others]
            is_array = isinstance(part, np.ndarray)
            setattr(
                result, name, function(part, *theirs) if is_array else part.map(function, *theirs)
            )
        return result

    def _parts(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if hasattr(value, "nbytes")}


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
        elif not isinstance(part, np.ndarray):
            set_dtype(part, dtype)


class KVCache(LayerCache):
    """Keys and values, each (batch, kv_heads, capacity, head_dim)."""

    rewinds = True

    def __init__(self, batch_size: int, kv_heads: int, head_dim: int) -> None:
        self.keys, self.values = np.empty((2, batch_size, kv_heads, 0, head_dim), np.float32)

    def reserve(self, length: int) -> None:
        batch_size, kv_heads, capacity, head_dim = self.keys.shape
        if length > capacity:
            keys, values = np.zeros((2, batch_size, kv_heads, length, head_dim), self.keys.dtype)
            keys[:, :, :capacity], values[:, :, :capacity] = self.keys, self.values
            self.keys, self.values = keys, values


class Cache:
    """A cache for each layer of the decoder `owner`, for a batch of sequences.

    `tokens` has the ids that each row has read, and `lengths` counts them. `nbytes` is the memory
    set aside, used or not. `dtype` is that of the keys and values.
    """

    def __init__(self, layers: list[State], batch_size: int, owner: object, dtype: str) -> None:
        self.dtype = dtype
        self.owner, self.lengths = owner, np.zeros(batch_size, np.int64)
        self.uses = 0  # counts every change, so that a reader can tell if another came between
        self.weights: str | None = None  # the fingerprint of the weights in its latest chat
        self._lock = threading.RLock()
        self.restart(layers)

    def restart(self, layers: list[State]) -> None:
        """Forget everything, and go on with these empty caches."""
        self.lengths, self.tokens = np.zeros_like(self.lengths), [array("i") for _ in self.lengths]
        self.layers, self.eager_every = layers, {eager_every(layer) for layer in layers} - {0}
        self.recorded: Any = None  # a decoding step that is bound to the arrays of `layers`
        self._capacity, self._is_torn = 0, False
        self.uses += 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recorded": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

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
            self._grow(max(length, self._capacity * 3 // 2))

    def _grow(self, capacity: int) -> None:
        self.recorded = None
        for layer in self.layers:
            layer.reserve(capacity)
        self._capacity = capacity

    @contextmanager
    def advancing(self, ids: np.ndarray, count: np.ndarray) -> Iterator[None]:
        """Wraps a forward pass of each row's first `count` ids, and notices an interruption."""
        if self._is_torn and not self._rewinds():
            raise ZeroPointError(
                "This cache was interrupted in the middle of a step. Make a new one."
            )
        lengths = self.lengths + count
        self.reserve(int(lengths.max()))
        self._is_torn = True
        self.uses += 1
        yield
        rows = zip(self.tokens, self.lengths.tolist(), ids.tolist(), count.tolist(), strict=True)
        for tokens, length, row, new in rows:
            tokens[length:] = array("i", row[:new])
        self.lengths, self._is_torn = lengths, False

    def check_range(self, results: np.ndarray) -> None:
        """Float16 holds NaN for what overflowed, and so do the `results` that come of it."""
        if self.dtype == "float16" and np.isnan(results[..., 0]).any():
            raise ZeroPointError(
                "A key or a value is NaN, or beyond the 65,504 that a float16 cache can hold. "
                "Use a float32 cache."
            )

    def trim(self, length: int) -> bool:
        """Keep only each row's first `length` tokens. Return False if the layers can't forget."""
        if (self._is_torn or length < self.lengths.max()) and not self._rewinds():
            return False
        self.lengths = np.minimum(self.lengths, length)
        self.uses += 1
        for tokens in self.tokens:
            del tokens[length:]
        return True

    def copy(self) -> Cache:
        """A cache that goes on from here by itself."""
        return copy.deepcopy(self)

    def select(self, rows: Sequence[int]) -> Cache:
        """A cache with copies of these rows."""
        return self._combined(lambda values: values[list(rows)], [self.tokens[row] for row in rows])

    def join(self, other: Cache) -> Cache:
        """A cache with copies of these rows, and then of `other`'s."""
        if other.owner != self.owner:
            raise ZeroPointError("Only caches of one model can be joined.")
        capacity = max(self._capacity, other._capacity)
        for cache in self, other:
            cache._grow(capacity)
        return self._combined(lambda *both: np.concatenate(both), self.tokens + other.tokens, other)

    def _combined(
        self, function: Callable[..., np.ndarray], tokens: list[array], *others: Cache
    ) -> Cache:
        caches = self, *others
        groups = zip(*(cast(list[LayerCache], cache.layers) for cache in caches), strict=True)
        dtype = np.result_type(*(cache.dtype for cache in caches)).name
        result = Cache(
            [first.map(function, *rest) for first, *rest in groups], 0, self.owner, dtype
        )
        result.lengths = function(*(cache.lengths for cache in caches))
        result.tokens, result._capacity = [row[:] for row in tokens], self._capacity
        result._is_torn = any(cache._is_torn for cache in caches)
        return result

    def _rewinds(self) -> bool:
        return all(layer.rewinds for layer in self.layers)
