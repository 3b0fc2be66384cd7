"""Dense, and the small layers that go with it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeropoint import functional as F
from zeropoint.autograd import Tensor, as_tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.functional.random import check_rate, generator, scope, seeded
from zeropoint.nn import activations, initializers
from zeropoint.nn.activations import Function
from zeropoint.nn.initializers import Initializer, Shape
from zeropoint.nn.layer import Layer
from zeropoint.nn.parameter import deferring


class Dense(Layer):
    """activation(x @ weight.T + bias): (..., inputs) to (..., units)."""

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
        self.units, self.activation = checks.integer("units", units), activations.get(activation)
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
    """In training, zeroes a share `rate` of the values and scales up the rest."""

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
        """What comes before the scale and the offset. The norms fill this in."""
        return x


class Lambda(Layer):
    """Applies any function of tensors. Loading the model needs that function again."""

    per_example = False  # The function may look across the batch.

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        super().__init__(name)
        if not callable(function):
            raise ZeroPointError(f"Lambda takes a function, not {function!r:.80}.")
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
        # The table is made before any model can hand out a seed, so it has one of its own.
        with seeded(scope() or [*shape, *(name or "").encode()]):
            self.weight = self.add_weight("weight", shape, embeddings_initializer)
        self.weight._quantizable = True
        self._initializer = embeddings_initializer
        self._first = None if scope() or deferring.get() else self.weight.data.copy()

    def build(self, input_shape: Any) -> None:
        """Draw an untouched table again from the model's seed, or two alike would be equal."""
        first, self._first = self._first, None
        if first is not None and scope() and np.array_equal(first, self.weight.data):
            self.weight.data[...] = initializers.get(self._initializer)(first.shape, generator())

    def forward(self, ids: ArrayLike) -> Tensor:
        ids = np.asarray(ids)
        if ids.dtype.kind == "f" and (ids == np.trunc(ids)).all():  # as from a plain Input
            ids = ids.astype(np.int64)
        return F.embedding(ids, self.weight)
