"""The slot model's mixers: memory slots, the window with sinks that they are compared with, and a
token shift in front of either. docs/slots.md has the maths.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.functional.slots import (
    cached_slot_attention,
    cached_token_shift,
    slot_attention,
    token_shift,
)
from zeropoint.kernels.numpy.slot_attention import Memory
from zeropoint.kernels.numpy.slots import Layout
from zeropoint.models.attention import ForwardContext, Mixer
from zeropoint.models.cache import LayerCache, State, eager_every
from zeropoint.nn import initializers


def budget_floor(mean: int, sinks: int) -> int:
    """The fewest slots that a head is left with, when budgets are fitted or rescaled to `mean`."""
    return min(mean, max(mean // 8 + 8, sinks + 1))


def rescale_budgets(budgets: Sequence[Sequence[float]], mean: int, floor: int) -> list[list[int]]:
    """Whole numbers in the proportions of `budgets`, but at least `floor`, with exactly this mean.

    `budgets` has a number for each layer and key/value head, none negative and not all zero.
    """
    shares, floor = np.array(budgets, np.float64), min(floor, mean)
    largest, total = np.sort(shares[shares > 0])[::-1], mean * shares.size
    # With the k largest above the floor and the rest on it, each k gives a factor. The least holds.
    on_floor = shares.size - np.arange(1, len(largest) + 1)
    exact = np.maximum(shares * ((total - floor * on_floor) / largest.cumsum()).min(), floor)
    result = exact.astype(np.int64)
    rounded_up = np.argsort(result - exact, axis=None, kind="stable")[: total - result.sum()]
    result.flat[rounded_up] += 1
    return result.tolist()


class SlotCache(LayerCache):
    """Room for each head's slots and two blocks, however long the sequences become."""

    def __init__(self, batch_size: int, kv_heads: int, head_dim: int, layout: Layout) -> None:
        shape = batch_size, sum(layout.slots_by_head(kv_heads)) + kv_heads * 2 * layout.block_size
        self.keys, self.values = np.zeros((2, *shape, head_dim), np.float32)
        self.stats = np.zeros((*shape, 4), np.float32)
        self.eager_every = layout.block_size  # when a block is written to the slots


class _FixedState(Mixer):
    """Attention over slots and a window. The gate, terms and metric are zero unless replaced."""

    def __init__(self, width: int, kv_heads: int, head_dim: int, layout: Layout) -> None:
        self.kv_heads, self.head_dim, self.layout = kv_heads, head_dim, layout
        self.gate_weight = Tensor(np.zeros((kv_heads, width), np.float32))
        zeros = Tensor(np.zeros(kv_heads, np.float32))
        self.gate_bias = self.count_bias = self.spread_bias = self.spread_scale = zeros
        self.metric = Tensor(np.zeros((kv_heads, 2 * head_dim), np.float32))

    def new_state(self, batch_size: int) -> SlotCache:
        return SlotCache(batch_size, self.kv_heads, self.head_dim, self.layout)

    def gates(self, x: Tensor) -> Tensor:
        """The logarithm of each token's mass, before it is bounded: (batch, time, kv_heads)."""
        return F.linear(x, self.gate_weight, self.gate_bias)

    def forward(
        self, qkv: Tensor, x: Tensor, span: ForwardContext, state: SlotCache | None
    ) -> Tensor:
        terms = self.count_bias, self.spread_bias, self.spread_scale
        inputs = qkv, self.gates(x), terms, self.metric.data, self.layout
        if state is None:
            return slot_attention(*inputs)
        memory = Memory(state.keys, state.values, state.stats)
        return cached_slot_attention(*inputs, memory, span.start, span.count)


class Slots(_FixedState):
    """Tokens that leave the window are merged into slots. Unless it is `gated`, all weigh 1."""

    def __init__(
        self, width: int, kv_heads: int, head_dim: int, layout: Layout, gated: bool
    ) -> None:
        super().__init__(width, kv_heads, head_dim, layout)
        if gated:  # Not a Linear: these few numbers should be neither quantized nor adapted.
            self.add_weight("gate_weight", (kv_heads, width), "zeros")
            self.add_weight("gate_bias", (kv_heads,), "zeros")
        # At 1, a new model's attention would be spread over the whole past, and learn more slowly.
        self.add_weight("count_bias", (kv_heads,), "zeros")
        self.add_weight("spread_bias", (kv_heads,), "zeros")
        self.add_weight("spread_scale", (kv_heads,), "zeros")
        self.add_weight("metric", (kv_heads, 2 * head_dim), initializers.constant(head_dim**-0.5))
        self.metric.requires_grad = False  # It is measured by a conversion, and never trained.


class Window(_FixedState):
    """The first tokens and the latest, as many in all as `Slots` has entries."""

    def __init__(self, width: int, kv_heads: int, head_dim: int, layout: Layout) -> None:
        exact = dataclasses.replace(layout, merges=False, decay=0.0, keeps_positions=True)
        super().__init__(width, kv_heads, head_dim, exact)


class ShiftCache(LayerCache):
    """The inner mixer's cache, and each row's latest keys and values."""

    def __init__(self, inner: State, latest: np.ndarray) -> None:
        self.inner, self.latest, self.eager_every = inner, latest, eager_every(inner)

    def reserve(self, length: int) -> None:
        self.inner.reserve(length)


class Shifted(Mixer):
    """Blends each head's key and value with the previous token's, then runs `inner`.

    A key that tells of the previous token lets one layer find what followed something, for which a
    plain Transformer needs two.
    """

    def __init__(self, inner: Mixer, kv_heads: int, head_dim: int) -> None:
        self.inner, self.shape = inner, (2 * kv_heads, head_dim)
        # Keys start half way to the previous token's, and values as they are.
        start = np.repeat([0.5, 0], kv_heads)
        self.shift = self.add_weight("shift", start.shape, lambda *_: start)

    def new_state(self, batch_size: int) -> ShiftCache:
        latest = np.zeros((batch_size, *self.shape), np.float32)
        return ShiftCache(self.inner.new_state(batch_size), latest)

    def forward(
        self, qkv: Tensor, x: Tensor, span: ForwardContext, state: ShiftCache | None
    ) -> Tensor:
        if state is None:
            return self.inner(token_shift(qkv, self.shift), x, span, None)
        shifted = cached_token_shift(qkv, self.shift, state.latest, span.count)
        return self.inner(shifted, x, span, state.inner)
