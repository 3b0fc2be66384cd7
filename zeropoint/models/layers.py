"""The layers that networks share, apart from attention: norms, MLPs and the output layer."""

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.functional.gates import gated, soft_cap
from zeropoint.functional.norms import offset_rms_norm
from zeropoint.nn import Module
from zeropoint.nn.initializers import Initializer
from zeropoint.nn.linear import FusedLinear, Linear

# Limits far above any real model, so that a damaged config is refused before it uses memory.
MOST_LAYERS = 1024
MOST_WIDTH = 1 << 20
MOST_HEAD_WIDTH = 1 << 14

GELU_TANH_NAMES = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")
_GELU_FORMS = dict.fromkeys(GELU_TANH_NAMES, "tanh") | {"gelu": "none"}


class RMSNorm(Module):
    """x / sqrt(mean(x^2) + eps) * (offset + weight). Gemma 3 and Qwen3.5 have an offset of 1."""

    def __init__(self, width: int, eps: float = 1e-6, offset: float = 0.0) -> None:
        self.weight = self.add_weight("weight", (width,), "zeros" if offset else "ones")
        self.eps, self.offset = eps, offset

    def forward(self, x: Tensor) -> Tensor:
        return offset_rms_norm(x, self.weight, self.eps, self.offset)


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


class GegluMlp(Module):
    """down(gelu(gate(x)) * up(x))."""

    def __init__(self, width: int, hidden: int, initializer: Initializer) -> None:
        self.gate_proj = Linear(width, hidden, False, initializer)
        self.up_proj = Linear(width, hidden, False, initializer)
        self.down_proj = Linear(hidden, width, False, initializer)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(gated(self.gate_proj(x), self.up_proj(x), "gelu"))


class GeluMlp(Module):
    """down(gelu(up(x)))."""

    def __init__(self, up: Linear, approximate: str, down: Linear) -> None:
        self.up_proj, self.approximate, self.down_proj = up, approximate, down

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.gelu(self.up_proj(x), self.approximate))


class OutputLayer(Linear):
    """Hidden states to logits. With a `cap`, these are cap * tanh(logits / cap)."""

    def __init__(
        self,
        width: int,
        vocab_size: int,
        cap: float | None,
        initializer: "str | Initializer" = "normal",
    ) -> None:
        super().__init__(width, vocab_size, False, initializer)
        self.cap = cap

    def forward(self, x: Tensor) -> Tensor:
        logits = super().forward(x)
        return logits if self.cap is None else soft_cap(logits, self.cap)


def gelu_form(config: Settings, key: str) -> str:
    """The `approximate` of the activation that a config names under `key`."""
    return _GELU_FORMS[config.choice(key, _GELU_FORMS)]
