"""Layer, the base of the Keras-style layers, with Dense, the activations and other plain ones."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from operator import attrgetter
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from zeropoint import functional as F
from zeropoint.autograd import Tensor, as_tensor
from zeropoint.base import checks
from zeropoint.base.notices import notice
from zeropoint.functional.random import check_rate, generator, scope, seeded
from zeropoint.kernels.arrays import beside, to_host
from zeropoint.kernels.replay import as_array
from zeropoint.nn import initializers, regularizers
from zeropoint.nn.calls import Call
from zeropoint.nn.initializers import Initializer, Shape
from zeropoint.nn.keywords import translated
from zeropoint.nn.masks import mask_of, with_mask
from zeropoint.nn.module import Module
from zeropoint.nn.parameter import Parameter, deferring
from zeropoint.nn.regularizers import Penalty, PenaltyLike
from zeropoint.nn.symbols import OpenShape, ShapeError, fits, title
from zeropoint.nn.trees import leaves
from zeropoint.nn.weight_lists import Read, WeightLists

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


SEQUENCE_AXES = ("batch", "time", "features")
IMAGE_AXES = ("batch", "height", "width", "channels")


def _with_layer_keywords(init: Callable[..., None]) -> Callable[..., None]:
    """A constructor that also takes the keywords that Keras gives to any layer."""

    @wraps(init)
    def construct(self: "Layer", /, *args: Any, **kwargs: Any) -> None:
        trainable, weights = kwargs.pop("trainable", True), kwargs.pop("weights", None)
        shape = kwargs.pop("input_shape", None)
        if self._size_keyword in kwargs:
            shape = (kwargs.pop(self._size_keyword),)
        kwargs = translated(self, init, kwargs)
        if type(self).__init__ is construct:  # What was taken out is saved in other ways.
            self._made_by = Call(type(self), args, kwargs)
        init(self, *args, **kwargs)
        if shape is not None:
            self._input_shape = shape
        if weights is not None:
            self.set_weights(weights)
        if not trainable:
            self.trainable = False

    return construct


class Layer(WeightLists):
    """A Module with a name, which checks the shape of its input.

    `_axes` names the axes that the input must have, if their number is fixed. `_masking` says
    whether the result "keeps" the input's mask, or `forward` "reads" it, or the layer "drops" it.
    """

    per_example = True
    _axes: tuple[str, ...] = ()
    _masking = "drops"
    _input_shape: Any = None  # for a Sequential that starts with this layer
    _size_keyword = ""  # stands for an `input_shape` with one axis
    _regularizers: Mapping[str, Penalty] = MappingProxyType({})  # by the path of their weight

    @_with_layer_keywords
    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def __init_subclass__(cls) -> None:
        if "__init__" in vars(cls) and cls.__module__.startswith("zeropoint."):
            cls.__init__ = _with_layer_keywords(cls.__init__)  # type: ignore[method-assign]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        if (mask := mask_of(args[0] if args else next(iter(kwargs.values()), None))) is not None:
            if self._masking == "keeps":
                with_mask(result, mask)
            elif self._masking == "drops" and mask_of(result) is None:
                self._mention_dropped_mask()
        return result

    def _mention_dropped_mask(self) -> None:
        if not vars(self).get("_has_dropped_mask"):
            vars(self)["_has_dropped_mask"] = True
            notice(f"{title(self)} drops its input's mask, so padding counts from there on.")

    def _regularize(self, given: Mapping[str, PenaltyLike]) -> None:
        found = {path: regularizers.get(regularizer) for path, regularizer in given.items()}
        self._regularizers = {path: penalty for path, penalty in found.items() if penalty}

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


def penalties(parts: Iterable[Module]) -> list[Tensor]:
    """What the regularizers of these layers add to the loss. A frozen weight adds nothing."""
    return [
        penalty(weight)
        for part in parts
        if isinstance(part, Layer) and part.built
        for path, penalty in part._regularizers.items()
        if (weight := attrgetter(path)(part)) is not None and weight.requires_grad
    ]


def get_activation(activation: str | Function | None) -> Function:
    """The activation of that name, or the function itself. None changes nothing."""
    if callable(activation):
        return activation
    return checks.choice("activation", "linear" if activation is None else activation, ACTIVATIONS)


class Activation(Layer):
    """Applies an activation, given by name or as a function."""

    _masking = "keeps"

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
