"""The one decoder. An architecture hands it its parts, and it serves training and decoding."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from zeropoint import functional as F
from zeropoint.autograd import Tensor, no_grad
from zeropoint.base.errors import ZeroPointError
from zeropoint.models import relay
from zeropoint.models.attention import Attention
from zeropoint.models.cache import Cache
from zeropoint.models.mixers import State
from zeropoint.models.mlp import Mlp
from zeropoint.models.span import ForwardContext
from zeropoint.nn import Embedding, Module
from zeropoint.nn.recompute import recomputed_layer


class Layer(Module):
    """x + attention(norm(x)), then x + mlp(norm(x)), with `dropout` on each added term."""

    def __init__(
        self, norm: Module, attention: Attention, mlp_norm: Module, mlp: Mlp, dropout: float = 0
    ) -> None:
        self.input_layernorm = norm
        self.self_attn = attention
        self.post_attention_layernorm = mlp_norm
        self.mlp = mlp
        self.dropout = dropout

    def forward(self, x: Tensor, span: ForwardContext, state: State | None) -> Tensor:
        if span.training and self.dropout:
            x = x + F.dropout(
                self.self_attn(x, self.input_layernorm, span, state, None), self.dropout
            )
            return x + F.dropout(self.mlp(self.post_attention_layernorm(x)), self.dropout)
        # With nothing in between, each part's last product adds x as it writes its result.
        x = self.self_attn(x, self.input_layernorm, span, state, x)
        return self.mlp.added_to(x, self.post_attention_layernorm)


class Decoder(Module):
    """Token ids (batch, time) to normalised hidden states (batch, time, width).

    `context` is the most tokens that a sequence may have, or None for no limit. With `recompute`,
    training holds one layer's activations at a time.
    """

    def __init__(
        self,
        embedding: Embedding,
        positions: Module,
        layers: Sequence[Layer],
        norm: Module,
        context: int | None,
        dropout: float = 0,
    ) -> None:
        self.embed_tokens = embedding
        self.positions = positions
        self.layers = list(layers)
        self.norm = norm
        self.context = context
        self.dropout = dropout
        self.recompute = False
        self._mixers = [layer.self_attn.mixer for layer in layers]

    def new_cache(self, batch_size: int) -> Cache:
        return Cache(self._mixers, batch_size)

    def forward(
        self, ids: ArrayLike, attention_mask: ArrayLike | None = None, cache: Cache | None = None
    ) -> Tensor:
        ids, real = as_batch(ids, attention_mask)
        if (real[:, :-1] >= real[:, 1:]).all():
            return self._run(np.where(real, ids, 0), real.sum(axis=1), cache)
        # Move each row's real tokens to its left, where padding can't shift or reach them.
        rows, order = np.arange(len(ids))[:, None], np.argsort(~real, axis=1, kind="stable")
        hidden = self._run(np.where(real, ids, 0)[rows, order], real.sum(axis=1), cache)
        return hidden[rows, np.argsort(order, axis=1)]

    def _run(self, ids: np.ndarray, count: np.ndarray, cache: Cache | None) -> Tensor:
        if cache is None:
            self.check_length(count.max())
            return self._layers(ids, np.zeros_like(count), count, None)
        self.check_cache(cache, len(ids))
        lengths = cache.lengths + count
        cache.reserve(self.check_length(lengths.max()))
        with no_grad():
            read = self._relayed if relay.suits(ids.shape[1], len(self.layers)) else self._layers
            hidden = read(ids, cache.lengths, count, cache.states)
        cache.lengths = lengths
        return hidden

    def _relayed(
        self, ids: np.ndarray, start: np.ndarray, count: np.ndarray, states: Sequence[State]
    ) -> Tensor:
        def read(stretch: slice, in_turn: Iterable[State]) -> np.ndarray:
            before, after = np.minimum(count, stretch.start), np.minimum(count, stretch.stop)
            return self._layers(ids[:, stretch], start + before, after - before, in_turn).data

        # Attending to about three widths of earlier tokens costs as much as a token's products.
        costs = 3 * self.embed_tokens.weight.shape[1] + start.max() + np.arange(ids.shape[1])
        return Tensor(relay.relay(read, states, costs))

    def _layers(
        self, ids: np.ndarray, start: np.ndarray, count: np.ndarray, states: Iterable[State] | None
    ) -> Tensor:
        training = self.training and states is None
        positions = start[:, None] + np.arange(ids.shape[1])
        x, rotation = self.positions(self.embed_tokens(ids), positions)
        x = F.dropout(x, self.dropout, training)
        span = ForwardContext(start, count, rotation, training)
        each: Iterable[State | None] = [None] * len(self.layers) if states is None else states
        for layer, state in zip(self.layers, each, strict=True):
            saves_memory = training and self.recompute
            x = recomputed_layer(layer, x, span, None) if saves_memory else layer(x, span, state)
        return self.norm(x)

    def check_cache(self, cache: Cache, batch_size: int) -> None:
        if not isinstance(cache, Cache) or cache.mixers is not self._mixers:
            raise ZeroPointError("The cache must come from this model's new_cache().")
        if len(cache.lengths) != batch_size:
            raise ZeroPointError(
                f"The cache is for a batch of {len(cache.lengths)}, and this is one of "
                f"{batch_size}. Make it with new_cache(batch_size={batch_size})."
            )

    def check_length(self, length: int) -> int:
        if self.context is not None and length > self.context:
            raise ZeroPointError(
                f"A sequence of {length} tokens is past this model's context of {self.context}. "
                "Shorten it."
            )
        return int(length)


def as_batch(ids: ArrayLike, attention_mask: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
    """The ids as a (batch, time) array, and which of them are real tokens and not padding."""
    try:
        batch = np.asarray(ids)
    except ValueError:
        raise ZeroPointError(
            "The rows of ids differ in length. Pad them, and give a mask."
        ) from None
    if batch.ndim != 2 or not batch.size or batch.dtype.kind not in "iu":
        raise ZeroPointError(
            f"The ids must be integers of shape (batch, time), not {batch.dtype} of shape "
            f"{batch.shape}. For one text, pass [model.tokenizer.encode(text)]."
        )
    if attention_mask is None:
        return batch, np.ones(batch.shape, bool)
    mask = np.asarray(attention_mask)
    if mask.shape != batch.shape or ((mask != 0) & (mask != 1)).any():
        raise ZeroPointError(
            f"attention_mask must hold a 0 or a 1 for each id, in shape {batch.shape}; its shape "
            f"is {mask.shape}. With a cache, it covers the new ids only."
        )
    return batch, mask.astype(bool)
