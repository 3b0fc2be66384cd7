"""Layers for images of shape (batch, height, width, channels)."""

from collections.abc import Callable

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.functional.images import Size, as_pair, check_padding
from zeropoint.nn import initializers
from zeropoint.nn.initializers import Initializer, Shape
from zeropoint.nn.layers import Function, Layer, get_activation

_AXES = ("batch", "height", "width", "channels")


class Conv2D(Layer):
    """A 2D convolution with `filters` kernels of `kernel_size`, each giving an output channel."""

    _axes = _AXES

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
    ) -> None:
        super().__init__(name)
        self.filters = checks.integer("filters", filters)
        self.activation = get_activation(activation)
        self.kernel_size = as_pair("kernel_size", kernel_size)
        self.strides, self.padding = as_pair("strides", strides), check_padding(padding)
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.bias_initializer = initializers.get(bias_initializer) if use_bias else None

    def build(self, input_shape: Shape) -> None:
        shape = (*self.kernel_size, self._width_of(input_shape), self.filters)
        self.weight = self.add_weight("weight", shape, self.kernel_initializer)
        draw = self.bias_initializer
        self.bias = self.add_weight("bias", (self.filters,), draw) if draw else None

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x, self.weight.shape[2])
        return self.activation(F.conv2d(x, self.weight, self.bias, self.strides, self.padding))


class _Pooling(Layer):
    _axes = _AXES
    _pool: Callable[..., Tensor]

    def __init__(
        self,
        pool_size: Size = 2,
        strides: Size | None = None,
        padding: str = "valid",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.pool_size, self.padding = as_pair("pool_size", pool_size), check_padding(padding)
        self.strides = as_pair("strides", pool_size if strides is None else strides)

    def forward(self, x: Tensor) -> Tensor:
        return self._pool(self._checked(x), self.pool_size, self.strides, self.padding)


class MaxPool2D(_Pooling):
    """The largest value in each window. `strides` defaults to `pool_size`."""

    _pool = staticmethod(F.max_pool2d)


class AveragePooling2D(_Pooling):
    """The mean of each window. `strides` defaults to `pool_size`."""

    _pool = staticmethod(F.average_pool2d)


class UpSampling2D(Layer):
    """Repeats each pixel `size` times down and across."""

    _axes = _AXES

    def __init__(self, size: Size = 2, name: str | None = None) -> None:
        super().__init__(name)
        self.size = as_pair("size", size)

    def forward(self, x: Tensor) -> Tensor:
        return F.upsample2d(self._checked(x), self.size)
