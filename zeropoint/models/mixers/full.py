"""Full attention: every token reads every earlier one, from a cache that grows."""

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.autograd.tensor import constant
from zeropoint.kernels.numpy.attention import cached_attention
from zeropoint.models.mixers import Mixer
from zeropoint.models.span import ForwardContext


class KVCache:
    """Keys and values, each (batch, kv_heads, capacity, head_dim)."""

    rewinds = True

    def __init__(self, batch_size: int, kv_heads: int, head_dim: int) -> None:
        self.keys, self.values = np.empty((2, batch_size, kv_heads, 0, head_dim), np.float32)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def reserve(self, length: int) -> None:
        batch_size, kv_heads, capacity, head_dim = self.keys.shape
        if length <= capacity:
            return
        # Growing by a factor keeps the copying linear in the length.
        shape = (2, batch_size, kv_heads, max(length, capacity * 3 // 2), head_dim)
        keys, values = np.zeros(shape, np.float32)
        keys[:, :, :capacity], values[:, :, :capacity] = self.keys, self.values
        self.keys, self.values = keys, values


class FullAttention(Mixer):
    def __init__(self, kv_heads: int, head_dim: int, dropout: float = 0.0) -> None:
        self.kv_heads, self.head_dim, self.dropout = kv_heads, head_dim, dropout

    def new_state(self, batch_size: int) -> KVCache:
        return KVCache(batch_size, self.kv_heads, self.head_dim)

    def forward(
        self, qkv: Tensor, x: Tensor, span: ForwardContext, state: KVCache | None
    ) -> Tensor:
        if state is None:
            return F.causal_attention(qkv, self.kv_heads, self.dropout if span.training else 0.0)
        return constant(
            cached_attention(qkv.data, state.keys, state.values, span.start, span.count)
        )
