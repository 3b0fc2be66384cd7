"""Layer, the base of the Keras-style layers, with Dense, the activations and other plain ones."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from zeropoint import functional as F
from zeropoint.autograd import Tensor, as_tensor
from zeropoint.base import checks
from zeropoint.functional.random import check_rate, generator, scope, seeded
from zeropoint.kernels.replay import as_array
from zeropoint.nn import initializers
from zeropoint.nn.initializers import Initializer, Shape
from zeropoint.nn.module import Module
from zeropoint.nn.parameter import Parameter, deferring
from zeropoint.nn.symbols import OpenShape, ShapeError, fits, title

Function: TypeAlias = Callable[[Tensor], Tensor]
ACTIVATIONS: dict[str, Function] = {
    "linear": as_tensor,
    "softmax": F.softmax,
    "relu": F.relu,
    "sigmoid": F.sigmoid,
    "tanh": F.tanh,
    "elu": F.elu,
    "leaky_relu": F.leaky_relu,
    "gelu": partial(F.gelu, approximate="none"),
    "swish": F.swish,
    "silu": F.swish,
}


class Layer(Module):
    """A Module with a name, which checks the shape of its input.

    `_axes` names the axes that the input must have, if their number is fixed.
    """

    per_example = True
    _axes: tuple[str, ...] = ()

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def _width_of(self, shape: Shape | None) -> int:
        """The size of the last axis, for `build`, if the input has the right axes."""
        if shape is None or len(shape) < 2 or (self._axes and len(shape) != len(self._axes)):
            wanted = ", ".join(self._axes or ("batch", "...", "features"))
            found = "something that is not one array" if shape is None else shape
            raise ShapeError(f"{title(self)} takes shape ({wanted}), and got {found}.")
        return shape[-1]

    def _checked(self, x: Any, width: int | None = None) -> Tensor:
        """x as a Tensor, if it has the right axes, and the `width` that the layer was built for."""
        self._width_of(getattr(x, "shape", None))
        pattern: OpenShape = (*(None,) * (x.ndim - 1), width)
        if not fits(x.shape, pattern):
            raise ShapeError(f"{title(self)} was built for shape {pattern}, and got {x.shape}.")
        return as_tensor(x)

    def _add_matrix(
        self, name: str, inputs: int, outputs: int, initializer: "str | Initializer"
    ) -> Parameter:
        """A weight drawn as (inputs, outputs), and held as (outputs, inputs) for `F.linear`."""
        draw = initializers.get(initializer)
        return self.add_weight(
            name, (outputs, inputs), lambda shape, rng: np.asarray(draw(shape[::-1], rng)).T.copy()
        )


def get_activation(activation: str | Function | None) -> Function:
    """The activation of that name, or the function itself. None changes nothing."""
    if callable(activation):
        return activation
    return checks.choice("activation", "linear" if activation is None else activation, ACTIVATIONS)


class Activation(Layer):
    """Applies an activation, given by name or as a function."""

    def __init__(self, activation: str | Function, name: str | None = None) -> None:
        super().__init__(name)
        self.activation = get_activation(activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x)


class Softmax(Activation):
    """exp(x) / sum(exp(x)) along `axis`."""

    def __init__(self, axis: int = -1, name: str | None = None) -> None:
        super().__init__(partial(F.softmax, axis=axis), name)
        self.per_example = axis != 0


class ReLU(Activation):
    """max(x, 0)."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__("relu", name)


class Sigmoid(Activation):
    """1 / (1 + exp(-x))."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__("sigmoid", name)


class Tanh(Activation):
    """The hyperbolic tangent."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__("tanh", name)


class ELU(Activation):
    """x where it is positive, else alpha * (exp(x) - 1)."""

    def __init__(self, alpha: float = 1.0, name: str | None = None) -> None:
        super().__init__(partial(F.elu, alpha=alpha), name)


class LeakyReLU(Activation):
    """x where it is positive, else negative_slope * x."""

    def __init__(self, negative_slope: float = 0.2, name: str | None = None) -> None:
        super().__init__(partial(F.leaky_relu, negative_slope=negative_slope), name)


class GELU(Activation):
    """x * P(N(0, 1) < x), exact unless `approximate`."""

    def __init__(self, approximate: bool = False, name: str | None = None) -> None:
        super().__init__(partial(F.gelu, approximate="tanh" if approximate else "none"), name)


class Swish(Activation):
    """x * sigmoid(x)."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__("swish", name)


class Dense(Layer):
    """activation(x @ weight.T + bias): (..., inputs) to (..., units).

    The weight has `Linear`'s layout, but is made on the first call and drawn as in Keras.
    """

    def __init__(
        self,
        units: int,
        activation: str | Function | None = None,
        use_bias: bool = True,
        kernel_initializer: "str | Initializer" = "glorot_uniform",
        bias_initializer: "str | Initializer" = "zeros",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.units, self.activation = checks.integer("units", units), get_activation(activation)
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.bias_initializer = initializers.get(bias_initializer) if use_bias else None

    def build(self, input_shape: Shape) -> None:
        inputs, draw = self._width_of(input_shape), self.bias_initializer
        self.weight = self._add_matrix("weight", inputs, self.units, self.kernel_initializer)
        self.bias = self.add_weight("bias", (self.units,), draw) if draw else None

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x, self.weight.shape[1])
        return self.activation(F.linear(x, self.weight, self.bias))


class Flatten(Layer):
    """(batch, ...) to (batch, all the rest)."""

    def forward(self, x: Tensor) -> Tensor:
        x = as_tensor(x)
        return x.reshape(len(x), math.prod(x.shape[1:]))


class Dropout(Layer):
    """In training, zeroes a fraction `rate` of the values and scales up the rest."""

    def __init__(self, rate: float, name: str | None = None) -> None:
        super().__init__(name)
        self.rate = check_rate(rate)

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.rate, self.training)


class ScaleOffset(Layer):
    """x * weight + bias, with one of each per feature. Either can be left out."""

    def __init__(self, scale: bool = True, center: bool = True, name: str | None = None) -> None:
        super().__init__(name)
        self.scale, self.center = scale, center

    def build(self, input_shape: Shape) -> None:
        self.width = self._width_of(input_shape)
        self.weight = self.add_weight("weight", (self.width,), "ones") if self.scale else None
        self.bias = self.add_weight("bias", (self.width,), "zeros") if self.center else None

    def forward(self, x: Tensor) -> Tensor:
        x = self._normalize(self._checked(x, self.width))
        x = x if self.weight is None else x * self.weight
        return x if self.bias is None else x + self.bias

    def _normalize(self, x: Tensor) -> Tensor:
        """Runs before the scale and the offset. The normalization layers override it."""
        return x


class Lambda(Layer):
    """Applies any function of tensors. Loading the model needs that function again."""

    per_example = False  # The function may look across the batch.

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        super().__init__(name)
        checks.instance("Lambda's argument", function, Callable, "a function")
        self.function = function

    def forward(self, x: Any) -> Any:
        return self.function(x if isinstance(x, list | tuple | dict) else as_tensor(x))


class Embedding(Layer):
    """Looks up whole numbers below `input_dim`: (...,) to (..., output_dim)."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: "str | Initializer" = "normal",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        shape = checks.integer("input_dim", input_dim), checks.integer("output_dim", output_dim)
        # No model has supplied a seed yet, so the table is seeded by its shape and name.
        with seeded(scope() or [*shape, *(name or "").encode()]):
            self.weight = self.add_weight("weight", shape, embeddings_initializer)
        self.weight._quantizable = self.weight._sensitive = True
        self._initializer = embeddings_initializer
        self._first = None if scope() or deferring.get() else self.weight.data.copy()

    def build(self, input_shape: Any) -> None:
        """Redraw an unchanged table from the model's seed, so that two of one shape differ."""
        first, self._first = self._first, None
        if first is not None and scope() and np.array_equal(first, self.weight.data):
            self.weight.data[...] = initializers.get(self._initializer)(first.shape, generator())

    def forward(self, ids: ArrayLike) -> Tensor:
        ids = as_array(ids)
        if ids.dtype.kind == "f" and (ids == np.trunc(ids)).all():  # as from a plain Input
            ids = ids.astype(np.int64)
        return F.embedding(ids, self.weight)
