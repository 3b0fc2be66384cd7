"""The core layers: Dense, Embedding, Dropout, and those that reshape or rescale."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeropoint import functional as F
from zeropoint.autograd import Tensor, as_tensor
from zeropoint.base import checks
from zeropoint.functional.random import check_rate, generator, scope, seeded
from zeropoint.kernels.arrays import beside, to_host
from zeropoint.kernels.replay import as_array
from zeropoint.nn import initializers
from zeropoint.nn.activations import Function, get_activation
from zeropoint.nn.initializers import Initializer, Shape
from zeropoint.nn.layer import Layer
from zeropoint.nn.masks import with_mask
from zeropoint.nn.parameter import deferring
from zeropoint.nn.regularizers import PenaltyLike
from zeropoint.nn.symbols import ShapeError, title
from zeropoint.nn.trees import leaves
from zeropoint.nn.weight_lists import Read


class Dense(Layer):
    """activation(x @ weight.T + bias): (..., inputs) to (..., units).

    The weight has `Linear`'s layout, but is made on the first call and drawn as in Keras.
    """

    _masking, _size_keyword = "keeps", "input_dim"

    def __init__(
        self,
        units: int,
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
        self._regularize({"weight": kernel_regularizer, "bias": bias_regularizer})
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

    def _keras_layout(self, read: Read) -> list[np.ndarray]:
        return [read(weight).T for weight in (self.weight, self.bias) if weight is not None]


class Flatten(Layer):
    """(batch, ...) to (batch, all the rest)."""

    def forward(self, x: Tensor) -> Tensor:
        x = as_tensor(x)
        return x.reshape(len(x), math.prod(x.shape[1:]))


class Reshape(Layer):
    """(batch, ...) to (batch, *target_shape), where one size may be -1."""

    def __init__(self, target_shape: Sequence[int], name: str | None = None) -> None:
        super().__init__(name)
        checks.instance("target_shape", target_shape, tuple | list, "a tuple such as (7, 7, 16)")
        self.target_shape = tuple(checks.integer("A size", size, least=-1) for size in target_shape)

    def forward(self, x: Tensor) -> Tensor:
        x = as_tensor(x)
        try:
            return x.reshape(len(x), *self.target_shape)
        except ValueError:
            raise ShapeError(
                f"{title(self)} can't give examples of shape {x.shape[1:]} the shape "
                f"{self.target_shape}."
            ) from None


class Rescaling(Layer):
    """x * scale + offset, where each is a number, or a list with one for each channel."""

    _masking = "keeps"

    def __init__(self, scale: ArrayLike, offset: ArrayLike = 0.0, name: str | None = None) -> None:
        super().__init__(name)
        self.scale, self.offset = np.asarray(scale).tolist(), np.asarray(offset).tolist()
        for value in leaves([self.scale, self.offset]):
            checks.number("Each scale and offset", value, least=-1e300)

    def forward(self, x: Tensor) -> Tensor:
        return as_tensor(x) * self.scale + self.offset


class Dropout(Layer):
    """In training, zeroes a fraction `rate` of the values and scales up the rest."""

    _masking = "keeps"

    def __init__(self, rate: float, name: str | None = None) -> None:
        super().__init__(name)
        self.rate = check_rate(rate)

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.rate, self.training)


class ScaleOffset(Layer):
    """x * weight + bias, with one of each per feature. Either can be left out."""

    _masking = "keeps"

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
    """Looks up whole numbers below `input_dim`: (...,) to (..., output_dim).

    With `mask_zero`, id 0 is padding, which later layers, losses and metrics leave out.
    """

    _size_keyword = "input_length"

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: "str | Initializer" = "normal",
        name: str | None = None,
        *,
        mask_zero: bool = False,
        embeddings_regularizer: PenaltyLike = None,
    ) -> None:
        super().__init__(name)
        self.mask_zero = mask_zero
        self._regularize({"weight": embeddings_regularizer})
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
        if first is not None and scope() and np.array_equal(first, to_host(self.weight.data)):
            table = initializers.get(self._initializer)(first.shape, generator())
            self.weight.data[...] = beside(table, self.weight.data)

    def forward(self, ids: ArrayLike) -> Tensor:
        ids = as_array(to_host(ids.data if isinstance(ids, Tensor) else ids))
        if ids.dtype.kind == "f" and (ids == np.trunc(ids)).all():  # as from a plain Input
            ids = ids.astype(np.int64)
        vectors = F.embedding(ids, self.weight)
        return with_mask(vectors, ids != 0) if self.mask_zero else vectors
