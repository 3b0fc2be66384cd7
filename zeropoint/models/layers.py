"""The layers that networks share, apart from attention: norms, MLPs and RoPE's frequencies."""

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.nn import Module
from zeropoint.nn.initializers import Initializer
from zeropoint.nn.linear import FusedLinear, Linear

# Limits far above any real model, so that a damaged config is refused before it uses memory.
MOST_LAYERS = 1024
MOST_WIDTH = 1 << 20
MOST_HEAD_WIDTH = 1 << 14

_GELU_FORMS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "none"}


class RMSNorm(Module):
    """x / sqrt(mean(x^2) + eps) * weight."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        self.weight = self.add_weight("weight", (width,), "ones")
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight, self.eps)


class LayerNorm(Module):
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""

    def __init__(self, width: int, eps: float = 1e-5, bias: bool = True) -> None:
        self.weight = self.add_weight("weight", (width,), "ones")
        self.bias = self.add_weight("bias", (width,), "zeros") if bias else None
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight, self.bias, self.eps)


class GatedMlp(Module):
    """down(silu(gate(x)) * up(x))."""

    def __init__(self, width: int, hidden: int, bias: bool, initializer: Initializer) -> None:
        self.gate_proj = Linear(width, hidden, bias, initializer)
        self.up_proj = Linear(width, hidden, bias, initializer)
        self.down_proj = Linear(hidden, width, bias, initializer)
        self._gate_and_up = FusedLinear(self.gate_proj, self.up_proj)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.swiglu(self._gate_and_up(x)))


class GeluMlp(Module):
    """down(gelu(up(x)))."""

    def __init__(self, up: Linear, approximate: str, down: Linear) -> None:
        self.up_proj, self.approximate, self.down_proj = up, approximate, down

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.gelu(self.up_proj(x), self.approximate))


def gelu_form(config: Settings, key: str) -> str:
    """The `approximate` of the activation that a config names under `key`."""
    return _GELU_FORMS[config.choice(key, _GELU_FORMS)]


def rope_frequencies(config: Settings, channels: int) -> np.ndarray:
    """Radians a position, for each pair of `channels`. Reads the old and the new config layout."""
    rope = config.section("rope_scaling" if config.get("rope_scaling", None) else "rope_parameters")
    rope.only(partial_rotary_factor=1)
    theta = rope.number("rope_theta", config.number("rope_theta", 10000, least=1), least=1)
    frequencies = theta ** -(np.arange(0, channels, 2) / channels)
    type_key = "rope_type" if rope.get("rope_type", None) else "type"
    kind = rope.choice(type_key, ("default", "linear", "llama3"), "default")
    if kind == "default":
        return frequencies
    slowed = frequencies / rope.number("factor", least=1)
    if kind == "linear":
        return slowed
    # Llama 3 slows only the pairs that turned few times over the length it was first trained on.
    longest = config.integer("max_position_embeddings")
    turns = frequencies * rope.integer("original_max_position_embeddings", longest) / (2 * np.pi)
    few = rope.number("low_freq_factor")
    many = rope.number("high_freq_factor", least=few + 1e-6)
    return slowed + (frequencies - slowed) * np.clip((turns - few) / (many - few), 0, 1)
