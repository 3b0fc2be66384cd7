"""Mixers with a fixed state: memory slots, and the window with sinks that they are to beat."""

import dataclasses

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.autograd.graph import grad_enabled
from zeropoint.autograd.tensor import constant
from zeropoint.functional.slots import slot_attention
from zeropoint.kernels.numpy.slot_attention import Terms, cached_slot_attention
from zeropoint.kernels.numpy.slots import Entries, Layout
from zeropoint.models.mixers import Mixer
from zeropoint.models.span import ForwardContext
from zeropoint.nn import initializers


class Memory:
    """Room for the slots and two blocks, however long the sequences become."""

    rewinds = False

    def __init__(self, batch_size: int, kv_heads: int, head_dim: int, layout: Layout) -> None:
        shape = batch_size, kv_heads, layout.num_slots + 2 * layout.block_size
        widths = head_dim, head_dim, 4
        self.entries = Entries(*(np.zeros((*shape, width), np.float32) for width in widths))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.entries)

    def reserve(self, length: int) -> None:
        """There is always room."""


class _FixedState(Mixer):
    """What both share. A subclass sets the `metric` and the terms, and may have a gate."""

    metric: Tensor
    count_bias: Tensor
    spread_bias: Tensor
    spread_scale: Tensor

    def __init__(self, kv_heads: int, head_dim: int, layout: Layout) -> None:
        self.kv_heads, self.head_dim, self.layout = kv_heads, head_dim, layout

    def new_state(self, batch_size: int) -> Memory:
        return Memory(batch_size, self.kv_heads, self.head_dim, self.layout)

    def gates(self, x: Tensor) -> Tensor:
        """The logarithm of each token's mass, before it is bounded: (batch, time, kv_heads)."""
        return Tensor(np.zeros((*x.shape[:2], self.kv_heads), x.dtype))

    def forward(self, qkv: Tensor, x: Tensor, span: ForwardContext, state: Memory | None) -> Tensor:
        gates, metric = self.gates(x), self.metric.data
        if state is None:
            learned = self.count_bias, self.spread_bias, self.spread_scale
            return slot_attention(qkv, gates, learned, metric, self.layout)
        terms = Terms(self.count_bias.data, self.spread_bias.data, self.spread_scale.data)
        where = state.entries, span.start, span.count
        return constant(
            cached_slot_attention(qkv.data, gates.data, terms, metric, self.layout, *where)
        )


class Slots(_FixedState):
    """Tokens that leave the window are merged into slots. Without a `gate_width`, all weigh 1."""

    def __init__(self, kv_heads: int, head_dim: int, layout: Layout, gate_width: int) -> None:
        super().__init__(kv_heads, head_dim, layout)
        self.gated = gate_width > 0
        if self.gated:
            # Not a Linear: these few numbers should be neither narrowed nor given an adapter.
            self.gate_weight = self.add_weight("gate_weight", (kv_heads, gate_width), "zeros")
            self.gate_bias = self.add_weight("gate_bias", (kv_heads,), "zeros")
        # At 1, a new model's attention would be spread over the whole past, and learn more slowly.
        self.add_weight("count_bias", (kv_heads,), "zeros")
        self.add_weight("spread_bias", (kv_heads,), "zeros")
        self.add_weight("spread_scale", (kv_heads,), "zeros")
        self.add_weight("metric", (kv_heads, 2 * head_dim), initializers.constant(head_dim**-0.5))
        self.metric.requires_grad = False  # It is measured by a conversion, and never trained.

    def gates(self, x: Tensor) -> Tensor:
        if not self.gated:
            return super().gates(x)
        if (
            x.data.shape[1] == 1 and not grad_enabled.get()
        ):  # Too small to be worth a kernel's launch.
            return constant(
                np.vecdot(x.data[:, :, None], self.gate_weight.data) + self.gate_bias.data
            )
        return F.linear(x, self.gate_weight, self.gate_bias)


class Window(_FixedState):
    """The first tokens and the latest, as many in all as `Slots` has entries."""

    def __init__(self, kv_heads: int, head_dim: int, layout: Layout) -> None:
        exact = dataclasses.replace(layout, merges=False, decay=0.0, keeps_positions=True)
        super().__init__(kv_heads, head_dim, exact)
        self.metric = Tensor(np.zeros((kv_heads, 2 * head_dim), np.float32))
        zeros = Tensor(np.zeros(kv_heads, np.float32))
        self.count_bias = self.spread_bias = self.spread_scale = zeros
