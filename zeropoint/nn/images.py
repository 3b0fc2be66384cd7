"""Convolution and pooling, for images of shape (batch, height, width, channels).

The 1D layers take (batch, time, features), and treat it as an image of height 1.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.functional.images import Size, as_pair, check_padding, conv2d_transpose
from zeropoint.kernels.numpy.images import Pair
from zeropoint.nn import initializers
from zeropoint.nn.activations import Function, get_activation
from zeropoint.nn.initializers import Initializer, Shape
from zeropoint.nn.layer import IMAGE_AXES, SEQUENCE_AXES, Layer
from zeropoint.nn.masks import step_mask
from zeropoint.nn.regularizers import PenaltyLike
from zeropoint.nn.symbols import ShapeError, title


class _Window(Layer):
    """Slides a window over an image, or if its `_axes` say so, along a sequence."""

    _axes: tuple[str, ...] = IMAGE_AXES
    padding: str

    def _pair(self, name: str, size: Any) -> Pair:
        if self._axes == IMAGE_AXES:
            return as_pair(name, size)
        is_wrapped = isinstance(size, tuple | list) and len(size) == 1
        return 1, checks.integer(name, size[0] if is_wrapped else size)

    def _slide(self, operation: Function, x: Tensor, window: Pair) -> Tensor:
        if self._axes == IMAGE_AXES:
            return operation(x)
        if self.padding == "valid" and x.shape[1] < window[1]:
            raise ShapeError(
                f"{title(self)} takes at least {window[1]} steps, and got shape {x.shape}. For "
                'short sequences, use padding="same".'
            )
        result = operation(x.reshape(len(x), 1, *x.shape[1:]))
        return result.reshape(len(x), *result.shape[2:])


class _Convolution(_Window):
    _paddings: tuple[str, ...] = ("valid", "same")

    def __init__(
        self,
        filters: int,
        kernel_size: Size,
        strides: Size = 1,
        padding: str = "valid",
        activation: str | Function | None = None,
        use_bias: bool = True,
        kernel_initializer: "str | Initializer" = "glorot_uniform",
        bias_initializer: "str | Initializer" = "zeros",
        name: str | None = None,
        *,
        kernel_regularizer: PenaltyLike = None,
        bias_regularizer: PenaltyLike = None,
    ) -> None:
        super().__init__(name)
        self.filters = checks.integer("filters", filters)
        self.activation = get_activation(activation)
        self.kernel_size = self._pair("kernel_size", kernel_size)
        self.strides = self._pair("strides", strides)
        self.padding = checks.choice("padding", padding, {kind: kind for kind in self._paddings})
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.bias_initializer = initializers.get(bias_initializer) if use_bias else None
        self._regularize({"weight": kernel_regularizer, "bias": bias_regularizer})

    def build(self, input_shape: Shape) -> None:
        shape = self._weight_shape(self._width_of(input_shape))
        self.weight = self.add_weight("weight", shape, self.kernel_initializer)
        draw = self.bias_initializer
        self.bias = self.add_weight("bias", (self.filters,), draw) if draw else None

    def _weight_shape(self, channels: int) -> Shape:
        return *self.kernel_size, channels, self.filters


class Conv2D(_Convolution):
    """A 2D convolution with `filters` kernels of `kernel_size`, each giving an output channel."""

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x, self.weight.shape[2])
        return self.activation(F.conv2d(x, self.weight, self.bias, self.strides, self.padding))


class Conv2DTranspose(_Convolution):
    """The transpose of `Conv2D`: each pixel adds a patch, so `strides` make the image larger."""

    def _weight_shape(self, channels: int) -> Shape:
        return *self.kernel_size, self.filters, channels

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x, self.weight.shape[3])
        result = conv2d_transpose(x, self.weight, self.bias, self.strides, self.padding)
        return self.activation(result)


class Conv1D(_Convolution):
    """A convolution over time. With "causal" padding, no step sees a later one."""

    _axes, _paddings = SEQUENCE_AXES, ("valid", "same", "causal")

    def _weight_shape(self, channels: int) -> Shape:
        return super()._weight_shape(channels)[1:]

    def forward(self, x: Tensor) -> Tensor:
        extent, width, _ = self.weight.shape
        x, padding = self._checked(x, width), self.padding
        if padding == "causal":
            before = np.zeros((len(x), extent - 1, width), x.dtype, like=x.data)
            x, padding = F.concatenate([before, x], axis=1), "valid"

        def convolve(image: Tensor) -> Tensor:
            weight = self.weight.reshape(1, *self.weight.shape)
            return F.conv2d(image, weight, self.bias, self.strides, padding)

        return self.activation(self._slide(convolve, x, self.kernel_size))


class _Pooling(_Window):
    _pool: Callable[..., Tensor]

    def __init__(
        self,
        pool_size: Size = 2,
        strides: Size | None = None,
        padding: str = "valid",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.pool_size, self.padding = self._pair("pool_size", pool_size), check_padding(padding)
        self.strides = self._pair("strides", pool_size if strides is None else strides)

    def forward(self, x: Tensor) -> Tensor:
        def pool(image: Tensor) -> Tensor:
            return self._pool(image, self.pool_size, self.strides, self.padding)

        return self._slide(pool, self._checked(x), self.pool_size)


class MaxPool2D(_Pooling):
    """The largest value in each window. `strides` defaults to `pool_size`."""

    _pool = staticmethod(F.max_pool2d)


class AveragePooling2D(_Pooling):
    """The mean of each window. `strides` defaults to `pool_size`."""

    _pool = staticmethod(F.average_pool2d)


class MaxPooling1D(_Pooling):
    """The largest value in each window of steps. `strides` defaults to `pool_size`."""

    _axes, _pool = SEQUENCE_AXES, staticmethod(F.max_pool2d)


class AveragePooling1D(_Pooling):
    """The mean of each window of steps. `strides` defaults to `pool_size`."""

    _axes, _pool = SEQUENCE_AXES, staticmethod(F.average_pool2d)


class _GlobalPooling(Layer):
    _pool: Callable[..., Tensor]

    def __init__(self, *, keepdims: bool = False, name: str | None = None) -> None:
        super().__init__(name)
        self.keepdims = keepdims

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        return self._pool(x, tuple(range(1, x.ndim - 1)), self.keepdims)


class GlobalMaxPooling2D(_GlobalPooling):
    """The largest value of each channel."""

    _axes, _pool = IMAGE_AXES, staticmethod(Tensor.max)


class GlobalAveragePooling2D(_GlobalPooling):
    """The mean of each channel."""

    _axes, _pool = IMAGE_AXES, staticmethod(Tensor.mean)


class GlobalMaxPooling1D(_GlobalPooling):
    """The largest value of each feature, over all steps."""

    _axes, _pool = SEQUENCE_AXES, staticmethod(Tensor.max)


class GlobalAveragePooling1D(_GlobalPooling):
    """The mean of each feature over the steps that are not masked, or 0 if all are."""

    _axes, _pool, _masking = SEQUENCE_AXES, staticmethod(Tensor.mean), "reads"

    def forward(self, x: Tensor, mask: ArrayLike | None = None) -> Tensor:
        x = self._checked(x)
        if (real := step_mask(x, mask)) is None:
            return super().forward(x)
        shares = real / np.maximum(real.sum(axis=1, keepdims=True), 1)
        means = Tensor(shares[:, None].astype(x.dtype)) @ x
        return means if self.keepdims else means.reshape(len(x), -1)


class UpSampling2D(Layer):
    """Repeats each pixel `size` times down and across."""

    _axes = IMAGE_AXES

    def __init__(self, size: Size = 2, name: str | None = None) -> None:
        super().__init__(name)
        self.size = as_pair("size", size)

    def forward(self, x: Tensor) -> Tensor:
        return F.upsample2d(self._checked(x), self.size)
