"""Advancing a cache: a prefill of many tokens, or a decoding step of one, which is replayed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zeropoint.autograd import no_grad
from zeropoint.autograd.tensor import constant
from zeropoint.base.threads import thread_count, using_threads
from zeropoint.functional.checks import as_indices
from zeropoint.inference.prefill import prefill
from zeropoint.kernels.dispatch import backend
from zeropoint.kernels.replay import NotRecordable, Replay
from zeropoint.models.attention import ForwardContext
from zeropoint.models.cache import Cache
from zeropoint.models.decoder import Decoder
from zeropoint.models.weights import fingerprint
from zeropoint.nn.linear import Linear
from zeropoint.nn.module import in_mode
from zeropoint.nn.parameter import revision


@dataclass
class _Recorded:
    key: tuple[object, ...]  # all that the recording depends on, besides its cache
    replay: Replay | None = None
    is_tried: bool = False


@dataclass(frozen=True)
class Predictor:
    """A decoder and its output layer, run from a cache, with no gradient and no dropout."""

    decoder: Decoder
    head: Linear

    def next_logits(self, rows: Sequence[Sequence[int]], cache: Cache) -> np.ndarray:
        """Add each row's ids to the cache, and return (batch, vocab) logits for what follows."""
        time = max(count := list(map(len, rows)))
        ids = np.array([[*row, *[0] * (time - len(row))] for row in rows], np.int64)
        return self.logits(ids, np.array(count), cache, only_last=True)[:, 0]

    def logits(
        self, ids: np.ndarray, count: np.ndarray, cache: Cache, only_last: bool = False
    ) -> np.ndarray:
        """Add each row's first `count` ids to the cache, and return (batch, time, vocab) logits."""
        decoder = self.decoder
        decoder.check_cache(cache, len(ids))
        ids = as_indices(ids, len(decoder.embed_tokens.weight), "Ids").astype(np.int64, copy=False)
        decoder.check_length((cache.lengths + count).max())
        with cache.locked(), cache.advancing(ids, count), no_grad():
            if ids.shape[1] == 1 and (logits := self._replayed(ids, count, cache)) is not None:
                cache.check_range(logits)
                return logits
            with using_threads(), in_mode(decoder, training=False):
                hidden = prefill(decoder, ids, count, cache)
                cache.check_range(hidden)
                if only_last:
                    hidden = hidden[np.arange(len(ids)), count - 1, None]
                return self.head(constant(hidden)).data

    def _replayed(self, ids: np.ndarray, count: np.ndarray, cache: Cache) -> np.ndarray | None:
        """A decoding step's logits, or None if the step must run eagerly.

        The recording is kept with the cache, which drops it when its own arrays move. It is also
        dropped once any module has had an attribute set, or any parameter has been given new data.
        """
        if any(n == 1 or not (cache.lengths[count > 0] % n).all() for n in cache.eager_every):
            return None
        context = ForwardContext.after(cache.lengths, count, 1)
        inputs = ids, context.start, context.count, context.positions
        key = revision(), backend(), thread_count(), self.decoder, self.head, *self.decoder.layers
        if cache.recorded is None or cache.recorded.key != key:
            # After a change, one eager step shows whether the model keeps changing.
            has_changed, cache.recorded = cache.recorded is not None, _Recorded(key)
            if has_changed:
                return None
        recorded = cache.recorded
        if not recorded.is_tried:
            recorded.replay, recorded.is_tried = self._record(cache, inputs), True
        return None if recorded.replay is None else recorded.replay(*inputs)

    def _record(self, cache: Cache, inputs: Sequence[np.ndarray]) -> Replay | None:
        def step(ids: np.ndarray, *context: np.ndarray) -> np.ndarray:
            layers = zip(self.decoder.layers, cache.layers, strict=True)
            return self.head(self.decoder.hidden_states(ids, ForwardContext(*context), layers)).data

        try:
            with in_mode(self.decoder, training=False):
                return Replay(step, *inputs)
        except NotRecordable:
            return None

    def keep_prefix(self, tokens: Sequence[int], cache: Cache) -> int:
        """Keep what a cache of one row has in common with the start of `tokens`, and count it.

        It starts again if it can't forget the rest, was interrupted, or came from other weights.
        """
        known, weights = (
            cache.tokens[0][: cache.lengths[0]],
            fingerprint(self.decoder, with_adapters=True),
        )
        pairs = enumerate(zip(known, tokens, strict=False))
        kept = next((index for index, (a, b) in pairs if a != b), min(len(known), len(tokens)))
        if weights != cache.weights or not cache.trim(kept):
            cache.restart(self.decoder.new_cache(1, cache.dtype).layers)
        cache.weights = weights
        return int(cache.lengths[0])
