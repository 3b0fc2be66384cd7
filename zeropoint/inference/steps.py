"""Advancing a cache: a prefill of many tokens, or a decoding step of a few, which is replayed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from zeropoint.autograd import no_grad
from zeropoint.autograd.tensor import constant
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.threads import thread_count, using_threads
from zeropoint.functional.checks import as_indices
from zeropoint.inference.prefill import prefill
from zeropoint.kernels.arrays import on_device, to_host
from zeropoint.kernels.dispatch import backend
from zeropoint.kernels.replay import NotRecordable, Replay
from zeropoint.models.attention import ForwardContext
from zeropoint.models.cache import Cache
from zeropoint.models.decoder import Decoder
from zeropoint.nn.linear import Linear
from zeropoint.nn.module import in_mode
from zeropoint.nn.parameter import revision

PREFILL_CHUNK = 512  # A prompt is read this many tokens at a time, to bound the memory.
_MOST_REPLAYED = 32  # tokens, unless each is a row's. With more, Python's share is small.


class Feed(NamedTuple):
    """Tokens for a row to read, and for how many of the last ones the logits are wanted."""

    tokens: list[int]
    wanted: int


@dataclass
class _Recordings:
    """One decoder's steps on one cache, by their shapes. None stands for one that must be eager."""

    key: tuple[object, ...]  # all that they depend on, besides the cache
    replays: dict[tuple[int, ...], Replay | None] = field(default_factory=dict)
    seen: Counter[tuple[int, ...]] = field(default_factory=Counter)


@dataclass(frozen=True)
class Predictor:
    """A decoder and its output layer, run from a cache, with no gradient and no dropout."""

    decoder: Decoder
    head: Linear

    def checked(self, ids: Sequence[int]) -> Sequence[int]:
        """Ids that this model has, and not too many."""
        self.decoder.check_length(len(ids))
        as_indices(np.array(ids or [0]), len(self.head.weight), "Ids")
        return ids

    def logits(self, ids: np.ndarray, count: np.ndarray, cache: Cache) -> np.ndarray:
        """Add each row's first `count` ids to the cache, and return (batch, time, vocab) logits."""
        return self._project(self._padded(ids, count, cache))

    def next_logits(self, rows: Sequence[Sequence[int]], cache: Cache) -> np.ndarray:
        """Add each row's ids to the cache, and return (batch, vocab) logits for what follows."""
        count = np.array(list(map(len, rows)))
        hidden = self._padded(_side_by_side(rows), count, cache)
        return self._project(hidden[np.arange(len(rows)), count - 1])

    def read(self, feeds: Mapping[int, Feed], cache: Cache) -> dict[int, np.ndarray | Exception]:
        """Feed some rows of a cache. Give each the (wanted, vocab) logits, or else its error."""
        tokens = {row: feeds[row].tokens for row in sorted(feeds)}
        hidden = self._read_anew(tokens, cache)
        if others := {row: new for row, new in tokens.items() if row not in hidden}:
            hidden |= self._packed(others, cache) if cache.packs else self._by_rows(others, cache)
        chosen = [hidden[row][len(tokens[row]) - feeds[row].wanted :] for row in tokens]
        logits = np.concatenate(chosen)
        logits = to_host(self._project(logits) if len(logits) else logits)
        results: dict[int, np.ndarray | Exception] = {}
        for row in tokens:
            results[row], logits = logits[: feeds[row].wanted], logits[feeds[row].wanted :]
            try:
                cache.check_range(hidden[row])
            except ZeroPointError as error:
                results[row] = error
        return results

    def _project(self, hidden: np.ndarray) -> np.ndarray:
        with no_grad(), using_threads():
            return self.head(constant(hidden)).data

    def _padded(self, ids: np.ndarray, count: np.ndarray, cache: Cache) -> np.ndarray:
        """The hidden states of a caller's batch, which is checked first."""
        decoder = self.decoder
        decoder.check_cache(cache, len(ids))
        ids = as_indices(ids, len(decoder.embed_tokens.weight), "Ids").astype(np.int64, copy=False)
        decoder.check_length((cache.lengths + count).max())
        tokens = {row: ids[row, :new].tolist() for row, new in enumerate(count.tolist())}
        with cache.locked():
            anew, count = self._read_anew(tokens, cache), count.copy()
            for row in anew:
                tokens[row], count[row] = [], 0
            with cache.advancing(tokens):
                hidden = self._hidden(ids, count, cache, slice(0, len(ids)))
                for row, states in anew.items():
                    hidden[row, : len(states)] = states
                cache.check_range(hidden)
                return hidden

    def _read_anew(self, tokens: dict[int, list[int]], cache: Cache) -> dict[int, np.ndarray]:
        """The hidden states of the rows that grow into LongRoPE's long range, which start again."""
        hidden = {}
        for row, new in tokens.items() if cache.short_length else ():
            if not cache.changes_rope(cache.lengths[row], length := cache.lengths[row] + len(new)):
                continue
            ids, fresh = (
                np.array([[*cache.tokens[row], *new]]),
                self.decoder.new_cache(1, cache.dtype),
            )
            fresh.reserve(length)
            parts, last = [], np.array([length - 1])
            with no_grad(), using_threads(), in_mode(self.decoder, training=False):
                for part in np.split(ids, range(PREFILL_CHUNK, length, PREFILL_CHUNK), axis=1):
                    start, count = fresh.lengths, np.array([part.size])
                    with fresh.advancing({0: part[0].tolist()}):
                        parts.append(prefill(self.decoder, part, start, count, fresh.layers, last))
            cache.take(row, fresh, 0)
            hidden[row] = np.concatenate(parts, axis=1)[0, -len(new) :]
        return hidden

    def _packed(self, tokens: dict[int, list[int]], cache: Cache) -> dict[int, np.ndarray]:
        """One pass over all rows' tokens, laid end to end, so that matmuls see no padding."""
        ids: list[int] = []
        count, spans = np.zeros_like(cache.lengths), {}
        for row, new in tokens.items():
            spans[row], count[row] = slice(len(ids), len(ids) + len(new)), len(new)
            ids += new
        if len(ids) <= max(_MOST_REPLAYED, len(tokens)):
            ids += [0] * (_recorded_size(len(ids)) - len(ids))
        with cache.advancing(tokens):
            hidden = self._hidden(np.array([ids]), count, cache, slice(0, len(count)))[0]
        return {row: hidden[span] for row, span in spans.items()}

    def _by_rows(self, tokens: dict[int, list[int]], cache: Cache) -> dict[int, np.ndarray]:
        """A pass for each row with several tokens, and one for all that have a single token."""
        single = {row: new for row, new in tokens.items() if len(new) == 1}
        passes = [({row: new}, slice(row, row + 1)) for row, new in tokens.items() if new[1:]]
        if single:
            passes.append(
                (single, slice(0, min(_recorded_size(max(single) + 1), len(cache.tokens))))
            )
        hidden: dict[int, np.ndarray] = {}
        for fed, rows in passes:
            batch = [fed.get(row, []) for row in range(rows.start, rows.stop)]
            with cache.advancing(fed):
                count = np.array(list(map(len, batch)))
                result = self._hidden(_side_by_side(batch), count, cache, rows)
            hidden |= {row: result[row - rows.start] for row in fed}
        return hidden

    def _hidden(self, ids: np.ndarray, count: np.ndarray, cache: Cache, rows: slice) -> np.ndarray:
        """The forward pass on these rows of the cache. Ids of one row for several are packed."""
        start = cache.lengths[rows]
        with no_grad():
            if (hidden := self._replayed(ids, start, count, cache, rows)) is not None:
                return hidden
            with using_threads(), in_mode(self.decoder, training=False):
                return prefill(self.decoder, ids, start, count, cache.layers_of(rows))

    def _replayed(
        self, ids: np.ndarray, start: np.ndarray, count: np.ndarray, cache: Cache, rows: slice
    ) -> np.ndarray | None:
        """A step's hidden states, or None if the step must run eagerly.

        Recordings are kept with the cache, which drops them when its own arrays move. They are also
        dropped once any module has had an attribute set, or any parameter has been given new data.
        """
        is_decoding = ids.shape[1] == 1 or (cache.packs and count.max() == 1)
        if not is_decoding and not (cache.packs and ids.size <= _MOST_REPLAYED):
            return None
        if any(n == 1 or not (start[count > 0] % n).all() for n in cache.eager_every):
            return None
        key = revision(), backend(), thread_count(), *self.decoder.layers
        known = cache.recordings.get(self.decoder)
        if known is None or known.key != key:
            cache.recordings[self.decoder] = _Recordings(key)
            if known is not None:  # One eager step shows whether the model keeps changing.
                return None
        known, shape = cache.recordings[self.decoder], (*ids.shape, rows.start, rows.stop)
        context = ForwardContext.of(start, count, ids.shape)
        inputs = ids, context.start, context.count, context.positions
        if shape not in known.replays:
            known.seen[shape] += 1
            if not is_decoding and known.seen[shape] < 2:  # A prompt's size may never come again.
                return None
            known.replays[shape] = self._record(cache.layers_of(rows), inputs)
        replay = known.replays[shape]
        return None if replay is None else replay(*inputs)

    def _record(self, caches: list, inputs: Sequence[np.ndarray]) -> Replay | None:
        def step(ids: np.ndarray, *context: np.ndarray) -> np.ndarray:
            layers = zip(self.decoder.layers, caches, strict=True)
            return self.decoder.hidden_states(ids, ForwardContext(*context), layers).data

        if on_device(self.decoder.embed_tokens.weight.data):  # A replay's buffers are the host's.
            return None
        try:
            with in_mode(self.decoder, training=False):
                return Replay(step, *inputs)
        except NotRecordable:
            return None


def _recorded_size(size: int) -> int:
    """Larger steps are padded to a few sizes, as each size needs a recording of its own."""
    step = 1 if size <= 8 else 4 if size <= 16 else 8
    return -(-size // step) * step


def _side_by_side(rows: Sequence[Sequence[int]]) -> np.ndarray:
    time = max(map(len, rows))
    return np.array([[*row, *[0] * (time - len(row))] for row in rows], np.int64)
