"""The part of a layer that works on each token alone."""

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.autograd.graph import grad_enabled
from zeropoint.autograd.tensor import constant
from zeropoint.base.settings import Settings
from zeropoint.kernels.numpy.chains import norm_mlp_add
from zeropoint.nn import Module
from zeropoint.nn.initializers import Initializer
from zeropoint.nn.linear import FusedLinear, Linear
from zeropoint.nn.norms import RMSNorm

_GELU_FORMS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh", "gelu": "none"}


class Mlp(Module):
    """`forward(x, residual=None)` gives the MLP of x, plus the residual."""

    def added_to(self, x: Tensor, norm: Module) -> Tensor:
        """x + mlp(norm(x))."""
        return self(norm(x), x)


class GatedMlp(Mlp):
    """down(silu(gate(x)) * up(x))."""

    def __init__(self, width: int, hidden: int, bias: bool, initializer: Initializer) -> None:
        self.gate_proj = Linear(width, hidden, bias, initializer)
        self.up_proj = Linear(width, hidden, bias, initializer)
        self.down_proj = Linear(hidden, width, bias, initializer)
        self._gate_and_up = FusedLinear(self.gate_proj, self.up_proj)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down_proj(F.swiglu(self._gate_and_up(x)), residual)

    def added_to(self, x: Tensor, norm: Module) -> Tensor:
        down = self.down_proj
        is_plain = not grad_enabled.get() and down.adapter is None and down.bias is None
        if is_plain and type(norm) is RMSNorm and (first := self._gate_and_up.arrays()):
            scale = norm.weight.data
            return constant(norm_mlp_add(x.data, scale, norm.eps, first[0], down.weight.data))
        return super().added_to(x, norm)


class GeluMlp(Mlp):
    """down(gelu(up(x)))."""

    def __init__(self, up: Linear, approximate: str, down: Linear) -> None:
        self.up_proj, self.approximate, self.down_proj = up, approximate, down

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down_proj(F.gelu(self.up_proj(x), self.approximate), residual)


def gelu_form(config: Settings, key: str) -> str:
    """The `approximate` of the activation that a config names under `key`."""
    return _GELU_FORMS[config.choice(key, _GELU_FORMS)]
