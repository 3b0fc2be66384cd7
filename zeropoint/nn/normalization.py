"""Normalization layers whose sizes are inferred. Channels are the last axis.

All but the local response norm take the options `epsilon`, `scale`, `center` and `name`.
"""

from typing import Any, ClassVar

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.nn.core import ScaleOffset
from zeropoint.nn.initializers import Shape
from zeropoint.nn.layer import Layer
from zeropoint.nn.masks import mask_of
from zeropoint.nn.symbols import ShapeError, title


class _Normalization(ScaleOffset):
    """(x - mean) / sqrt(variance + epsilon), then a learned scale and offset for each channel."""

    _neutral_keywords: ClassVar = {"axis": (-1,)}

    def __init__(
        self,
        *,
        epsilon: float = 1e-3,
        scale: bool = True,
        center: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(scale, center, name)
        self.epsilon = checks.positive("epsilon", epsilon)


class LayerNormalization(_Normalization):
    """Standardises the channels at each position."""

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x, self.width)
        weight: Tensor | None = self.weight
        if weight is None:
            weight = Tensor(np.ones_like(x.data, shape=self.width))
        return F.layer_norm(x, weight, self.bias, self.epsilon)


class InstanceNormalization(_Normalization):
    """Standardises each channel of each example, over its positions."""

    _masking = "drops"

    def _normalize(self, x: Tensor) -> Tensor:
        if x.ndim < 3:
            raise ShapeError(
                f"{title(self)} takes shape (batch, positions..., channels), and got {x.shape}."
            )
        return F.standardize(x, tuple(range(1, x.ndim - 1)), self.epsilon)


class GroupNormalization(_Normalization):
    """Standardises each of `groups` groups of channels in each example, over its positions."""

    _masking = "drops"

    def __init__(self, groups: int = 32, **options: Any) -> None:
        super().__init__(**options)
        self.groups = checks.integer("groups", groups)

    def _normalize(self, x: Tensor) -> Tensor:
        if self.width % self.groups:
            raise ShapeError(
                f"{title(self)} takes shape (..., a multiple of {self.groups} channels), and got "
                f"{x.shape}. Change `groups`."
            )
        grouped = x.reshape(len(x), -1, self.groups, self.width // self.groups)
        return F.standardize(grouped, (1, 3), self.epsilon).reshape(x.shape)


class BatchNormalization(_Normalization):
    """Standardises each channel over the batch in training, and by running statistics after it.

    Each step sets statistic = momentum * statistic + (1 - momentum) * the batch's. A layer that is
    not `trainable`, or whose scale is frozen, uses them in training too, and leaves them alone.
    Masked steps don't count.
    """

    per_example = False

    def __init__(self, *, momentum: float = 0.9, **options: Any) -> None:
        super().__init__(**options)
        self.momentum = checks.fraction("momentum", momentum)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.moving_mean = self.add_weight("moving_mean", (self.width,), "zeros")
        self.moving_variance = self.add_weight("moving_variance", (self.width,), "ones")
        self.moving_mean.requires_grad = self.moving_variance.requires_grad = False

    def _normalize(self, x: Tensor) -> Tensor:
        mean, variance = self.moving_mean.data, self.moving_variance.data
        is_frozen = not self.trainable or not (self.weight is None or self.weight.requires_grad)
        real = x if (mask := mask_of(x)) is None else x[mask]
        # One value has no variance, and an epoch may well end on a batch of one.
        if not self.training or is_frozen or real.size <= self.width:
            return (x - mean) / np.sqrt(variance + self.epsilon)
        axes = tuple(range(real.ndim - 1))
        mean += (1 - self.momentum) * (real.data.mean(axes) - mean)
        variance += (1 - self.momentum) * (real.data.var(axes, ddof=1) - variance)
        if mask is not None:
            return (x - real.mean(axes)) / (real.var(axes) + self.epsilon).sqrt()
        return F.standardize(x, axes, self.epsilon)


class LocalResponseNormalization(Layer):
    """x / (bias + alpha * sum(x^2))^beta, summing over the channels within `depth_radius`."""

    _masking = "keeps"

    def __init__(
        self,
        depth_radius: int = 2,
        bias: float = 1.0,
        alpha: float = 1e-4,
        beta: float = 0.75,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.depth_radius = checks.integer("depth_radius", depth_radius, least=0)
        self.bias, self.alpha, self.beta = bias, alpha, beta

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        channels = np.arange(x.shape[-1], like=x.data)
        is_near = np.abs(channels - channels[:, None]) <= self.depth_radius
        energy = F.linear(x * x, Tensor(is_near.astype(x.dtype)))
        return x * (self.bias + self.alpha * energy) ** -self.beta
