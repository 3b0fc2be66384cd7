"""The projections on either side of a mixer."""

from collections.abc import Mapping

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.autograd.graph import grad_enabled
from zeropoint.autograd.tensor import constant
from zeropoint.kernels.numpy.chains import norm_project_rotate
from zeropoint.models.mixers import Mixer, State
from zeropoint.models.span import ForwardContext, Rotation
from zeropoint.nn import Module
from zeropoint.nn.linear import FusedLinear, Linear
from zeropoint.nn.norms import RMSNorm


class Attention(Module):
    """Projects to queries, keys and values, gives them positions, mixes, and projects back.

    `inputs` are the projections, by name, whose results side by side are q, k and v. `head_norms`
    are applied to each head of the queries and of the keys.
    """

    def __init__(
        self,
        inputs: Mapping[str, Linear],
        mixer: Mixer,
        output: Linear,
        head_dim: int,
        head_norms: tuple[Module, Module] | None = None,
    ) -> None:
        vars(self).update(inputs)
        self.mixer = mixer
        self.o_proj = output
        self.q_norm = head_norms[0] if head_norms else None
        self.k_norm = head_norms[1] if head_norms else None
        self.head_dim = head_dim
        self.heads = output.weight.shape[1] // head_dim
        packed = sum(len(layer.weight) for layer in inputs.values()) // head_dim
        self.kv_heads = (packed - self.heads) // 2
        self._project = FusedLinear(*inputs.values())

    def forward(
        self,
        x: Tensor,
        norm: Module,
        span: ForwardContext,
        state: State | None,
        residual: Tensor | None,
    ) -> Tensor:
        """The attention of norm(x), plus the residual."""
        normed, qkv = self._inputs(x, norm, span.rotation)
        return self.o_proj(self.mixer(qkv, normed, span, state), residual)

    def _inputs(self, x: Tensor, norm: Module, rotation: Rotation | None) -> tuple[Tensor, Tensor]:
        """norm(x), and from it the packed queries, keys and values, with their positions."""
        keys, values = self.heads, self.heads + self.kv_heads  # where each begins
        is_plain = not grad_enabled.get() and self.q_norm is None
        if is_plain and rotation and type(norm) is RMSNorm and (joined := self._project.arrays()):
            normed, packed = norm_project_rotate(
                x.data, norm.weight.data, norm.eps, *joined, rotation, values, self.head_dim
            )
            return constant(normed), constant(packed)
        x = norm(x)
        qkv = self._project(x).reshape(*x.shape[:2], -1, self.head_dim)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(qkv[:, :, :keys]), self.k_norm(qkv[:, :, keys:values])
            qkv = F.concatenate([q, k, qkv[:, :, values:]], axis=2)
        return x, qkv if rotation is None else F.rope(qkv, *rotation, heads=values)
