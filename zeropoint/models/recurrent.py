"""Layers that keep a state of fixed size in place of attention's keys and values."""

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.functional.fixed_state import causal_conv, gated_delta_rule
from zeropoint.functional.gates import gated
from zeropoint.models.attention import ForwardContext
from zeropoint.models.cache import LayerCache
from zeropoint.models.layers import RMSNorm
from zeropoint.nn import Module
from zeropoint.nn.initializers import Initializer
from zeropoint.nn.linear import FusedLinear, Linear

MOST_TAPS = 1024


class ConvCache(LayerCache):
    """A convolution's last inputs: (batch, taps - 1, channels)."""

    def __init__(self, batch_size: int, taps: int, channels: int) -> None:
        self.past = np.zeros((batch_size, taps - 1, channels), np.float32)


class CausalConv(Module):
    """For each channel, a weighted sum of this token and the `taps` - 1 before it."""

    def __init__(self, channels: int, taps: int, bias: bool, initializer: Initializer) -> None:
        self.weight = self.add_weight("weight", (channels, 1, taps), initializer)
        self.bias = self.add_weight("bias", (channels,), "zeros") if bias else None

    def new_cache(self, batch_size: int) -> ConvCache:
        channels, _, taps = self.weight.shape
        return ConvCache(batch_size, taps, channels)

    def forward(self, x: Tensor, context: ForwardContext, cache: ConvCache | None) -> Tensor:
        past = None if cache is None else cache.past
        return causal_conv(x, self.weight, self.bias, past, context.count)


class DeltaCache(LayerCache):
    """The convolution's cache, and each head's matrix: (batch, heads, key_dim, value_dim)."""

    def __init__(self, conv: ConvCache, shape: tuple[int, int, int]) -> None:
        self.conv, self.state = conv, np.zeros((len(conv.past), *shape), np.float32)


class GatedDeltaNet(Module):
    """Linear attention that overwrites what a key finds, and forgets (Yang et al., 2024).

    `shape` is (heads, key_dim, value_dim). The heads share `key_heads` queries and keys.
    """

    def __init__(
        self,
        width: int,
        key_heads: int,
        shape: tuple[int, int, int],
        taps: int,
        eps: float,
        initializer: Initializer,
    ) -> None:
        heads, key_dim, value_dim = self.shape = shape
        channels = 2 * key_heads * key_dim + heads * value_dim
        self.qkv_proj = Linear(width, channels, False, initializer)
        self.z_proj = Linear(width, heads * value_dim, False, initializer)
        self.b_proj = Linear(width, heads, False, initializer)
        self.a_proj = Linear(width, heads, False, initializer)
        self.conv1d = CausalConv(channels, taps, False, initializer)
        self.A_log = self.add_weight(
            "A_log", (heads,), lambda shape, rng: np.log(rng.uniform(0.01, 16, shape))
        )
        self.dt_bias = self.add_weight("dt_bias", (heads,), "ones")
        self.norm = RMSNorm(value_dim, eps)
        self.out_proj = Linear(heads * value_dim, width, False, initializer)
        self._b_and_a = FusedLinear(self.b_proj, self.a_proj)

    def new_cache(self, batch_size: int) -> DeltaCache:
        return DeltaCache(self.conv1d.new_cache(batch_size), self.shape)

    def forward(self, x: Tensor, context: ForwardContext, cache: DeltaCache | None) -> Tensor:
        conv, state = (None, None) if cache is None else (cache.conv, cache.state)
        qkv = self.conv1d(self.qkv_proj(x), context, conv)
        qkv, gates, z = gated(qkv, qkv, "sigmoid"), self._b_and_a(x), self.z_proj(x)
        read = gated_delta_rule(
            qkv, gates, self.A_log, self.dt_bias, self.shape, state, context.count
        )
        return self.out_proj(gated(z, self.norm(read).reshape(z.shape), "silu"))
