"""Causal self-attention: the projections, and the mixer between them that reads earlier tokens."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.functional.attention import cached_attention, rope_tables
from zeropoint.kernels.arrays import beside
from zeropoint.kernels.numpy.rope import by_length
from zeropoint.models.cache import KVCache, State
from zeropoint.models.rope import Rope
from zeropoint.models.window import WindowCache
from zeropoint.nn import Module
from zeropoint.nn.linear import FusedLinear, Linear


@dataclass(frozen=True)
class ForwardContext:
    """Where the tokens of one forward pass stand in their sequences.

    Row b has `start[b]` earlier tokens, and the first `count[b]` of this pass are real. Padding is
    always on the right, so causality alone hides it from them. `positions` is (batch, time).
    Only LongRoPE reads `last`, the position at which a row's sequence ends. Without it, each token
    counts as the last one.
    """

    start: np.ndarray
    count: np.ndarray
    positions: np.ndarray
    last: np.ndarray | None = None
    _rope_tables: dict[object, tuple[np.ndarray, ...]] = field(default_factory=dict, init=False)

    @classmethod
    def after(cls, start: np.ndarray, count: np.ndarray, time: int) -> "ForwardContext":
        """Padding gets position 0, which every model has."""
        offsets = np.arange(time)
        return cls(start, count, (start[:, None] + offsets) * (offsets < count[:, None]))

    @classmethod
    def of(cls, start: np.ndarray, count: np.ndarray, shape: tuple[int, ...]) -> "ForwardContext":
        """For ids of this shape. One row of ids for several has their tokens packed end to end."""
        if shape[0] == len(start):
            return cls.after(start, count, shape[1])
        positions = np.zeros(shape, np.int64)
        shifts = np.repeat(start + count - count.cumsum(), count)
        positions[0, : len(shifts)] = shifts + np.arange(len(shifts))
        return cls(start, count, positions)

    def rotate(self, x: Tensor, rope: Rope, heads: int | None = None) -> Tensor:
        """Give the first `heads` heads of x, or all, their positions. Layers share the tables."""
        if rope.key not in self._rope_tables:
            tables = self._cos_and_sin(rope, x.dtype)
            self._rope_tables[rope.key] = tuple(beside(table, x.data) for table in tables)
        cos, sin = self._rope_tables[rope.key]
        return F.rope(x, cos, sin, heads)

    def _cos_and_sin(self, rope: Rope, dtype: np.dtype) -> tuple[np.ndarray, ...]:
        tables = rope_tables(self.positions, rope.frequencies, dtype, rope.magnitude)
        if rope.long_frequencies is None:
            return tables
        last = self.positions
        if self.last is not None:
            last = np.broadcast_to(self.last[:, None], last.shape)
        long = rope_tables(self.positions, rope.long_frequencies, dtype, rope.magnitude)
        pairs = zip(tables, long, strict=True)
        return tuple(by_length(*pair, last, rope.short_length or 0) for pair in pairs)


class Mixer(Module, ABC):
    """The part of attention through which a token reads earlier tokens."""

    @abstractmethod
    def new_state(self, batch_size: int) -> State:
        """The cache before any token."""

    @abstractmethod
    def forward(self, qkv: Tensor, x: Tensor, span: ForwardContext, state: Any) -> Tensor:
        """Mix (batch, time, heads + 2 * kv_heads, head_dim) into (batch, time, heads * head_dim).

        Queries and keys have their positions already. x is the layer's normalised input. With a
        state, which is advanced, no gradient is needed. Without, the sequences start here.
        """


class SoftmaxAttention(Mixer):
    """softmax(scale * q k^T) v, over all earlier tokens or the last `window`, itself included."""

    def __init__(
        self,
        kv_heads: int,
        head_dim: int,
        dropout: float = 0.0,
        scale: float | None = None,
        window: int | None = None,
    ) -> None:
        self.kv_heads, self.head_dim, self.dropout = kv_heads, head_dim, dropout
        self.scale, self.window = scale, window

    def new_state(self, batch_size: int) -> KVCache:
        if self.window is not None:
            return WindowCache(batch_size, self.kv_heads, self.head_dim, self.window)
        return KVCache(batch_size, self.kv_heads, self.head_dim)

    def forward(
        self, qkv: Tensor, x: Tensor, span: ForwardContext, state: KVCache | None
    ) -> Tensor:
        scale, window = self.scale, self.window
        if state is None:
            rate = self.dropout * self.training
            return F.causal_attention(qkv, self.kv_heads, rate, scale=scale, window=window)
        if isinstance(state, WindowCache):
            return state.attend(qkv, span.start, span.count, scale)
        return cached_attention(qkv, state.keys, state.values, span.start, span.count, scale, None)


class Attention(Module):
    """output(mixer(rope(inputs(x)))).

    `inputs` are the projections, by name, whose results side by side are q, k and v. `head_norms`
    apply to each head of q and of k before `rope`.
    """

    def __init__(
        self,
        inputs: Mapping[str, Linear],
        mixer: Mixer,
        output: Linear,
        head_dim: int,
        rope: Rope | None = None,
        head_norms: tuple[Module, Module] | None = None,
    ) -> None:
        vars(self).update(inputs)
        self.mixer = mixer
        self.o_proj = output
        self.q_norm = head_norms[0] if head_norms else None
        self.k_norm = head_norms[1] if head_norms else None
        self.rope, self.head_dim = rope, head_dim
        self.heads = output.weight.shape[1] // head_dim
        packed = sum(len(layer.weight) for layer in inputs.values()) // head_dim
        self.kv_heads = (packed - self.heads) // 2
        self._qkv_proj = FusedLinear(*inputs.values())

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        k_start, v_start = self.heads, self.heads + self.kv_heads
        qkv = self._qkv_proj(x).reshape(*x.shape[:2], -1, self.head_dim)
        if self.q_norm is not None and self.k_norm is not None:
            q, k, v = qkv[:, :, :k_start], qkv[:, :, k_start:v_start], qkv[:, :, v_start:]
            qkv = F.concatenate([self.q_norm(q), self.k_norm(k), v], axis=2)
        if self.rope is not None:
            qkv = context.rotate(qkv, self.rope, heads=v_start)
        return self.o_proj(self.mixer(qkv, x, context, cache))
