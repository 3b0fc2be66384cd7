"""The decoder that each family fills with its own blocks, for training and decoding alike."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.autograd import Tensor
from zeropoint.base.errors import ZeroPointError
from zeropoint.models.attention import ForwardContext
from zeropoint.models.cache import Cache, State, placed, set_dtype
from zeropoint.models.rope import Rope
from zeropoint.nn import Embedding, Module
from zeropoint.nn.recompute import recomputed_layer


class DecoderBlock(Module):
    """One layer. A family defines `forward(x, context, cache)`, from x to the next x."""

    self_attn: Any  # an `Attention`, or a family's own module with a `mixer`

    def new_cache(self, batch_size: int) -> State:
        return self.self_attn.mixer.new_state(batch_size)


class Decoder(Module):
    """Token ids (batch, time) to normalised hidden states (batch, time, width).

    `context` is the most tokens that a sequence may have, or None for no limit. With `recompute`,
    the backward pass runs each layer again, and so holds one layer's activations at a time.
    With LongRoPE, all of a sequence gets other keys once it is longer than `short_length`.
    """

    logit_cap: float | None = None  # for the output layer
    unused_weights: tuple[str, ...] = ()  # how the names start of those that a file may also hold

    def __init__(
        self,
        embedding: Embedding,
        layers: Iterable[DecoderBlock],
        norm: Module,
        context: int | None,
    ) -> None:
        self.embed_tokens = embedding
        self.layers = list(layers)
        self.norm = norm
        self.context = context
        self.recompute = False
        ropes = (getattr(module, "rope", None) for _, module in self.named_modules())
        self.short_length = next((x.short_length for x in ropes if isinstance(x, Rope)), None)
        self._identity = os.urandom(8)  # Its caches carry this, and so do copies of either.

    def embed(self, ids: np.ndarray, context: ForwardContext) -> Tensor:
        return self.embed_tokens(ids)

    def hidden_states(
        self, ids: np.ndarray, context: ForwardContext, layers: Iterable[tuple[Callable, Any]]
    ) -> Tensor:
        """The one forward pass, given each layer with its cache, or with None."""
        x = self.embed(ids, context)
        for layer, cache in layers:
            x = layer(x, context, cache)
        return self.norm(x)

    def forward(self, ids: ArrayLike, attention_mask: ArrayLike | None = None) -> Tensor:
        """Whole sequences. inference/ calls `hidden_states` to go on from a cache."""

        def run(ids: np.ndarray, count: np.ndarray) -> Tensor:
            self.check_length(count.max())
            context = ForwardContext.after(np.zeros_like(count), count, ids.shape[1])
            context = replace(context, last=count - 1)
            layers = [partial(recomputed_layer, x) if self.recompute else x for x in self.layers]
            return self.hidden_states(ids, context, [(layer, None) for layer in layers])

        return with_right_padding(run, *as_batch(ids, attention_mask))

    def new_cache(self, batch_size: int, dtype: str = "float32") -> Cache:
        layers = [layer.new_cache(batch_size) for layer in self.layers]
        if dtype != "float32":
            for layer in layers:
                set_dtype(layer, dtype)
        layers = [placed(layer, self.embed_tokens.weight.data) for layer in layers]
        return Cache(layers, batch_size, self._identity, dtype, self.short_length)

    def check_cache(self, cache: Cache, batch_size: int) -> None:
        if not isinstance(cache, Cache) or cache.owner != self._identity:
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


def with_right_padding(
    run: Callable[[np.ndarray, np.ndarray], Tensor], ids: np.ndarray, mask: np.ndarray
) -> Tensor:
    """`run(ids, count)` with each row's padding moved to its end, and its result moved back.

    There padding can't shift the real tokens' positions, and causality hides it from them.
    """
    ids, count = np.where(mask, ids, 0), mask.sum(axis=1)
    if (mask[:, :-1] >= mask[:, 1:]).all():
        return run(ids, count)
    rows, order = np.arange(len(ids))[:, None], np.argsort(~mask, axis=1, kind="stable")
    return run(ids[rows, order], count)[rows, np.argsort(order, axis=1)]


def as_batch(ids: ArrayLike, attention_mask: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
    """The ids as a (batch, time) array, and a mask that is false for padding."""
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
