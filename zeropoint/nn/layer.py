"""Layer, the base of the layers that have Keras's names."""

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from operator import attrgetter
from types import MappingProxyType
from typing import Any

import numpy as np

from zeropoint.autograd import Tensor, as_tensor
from zeropoint.base.notices import notice
from zeropoint.nn import initializers, regularizers
from zeropoint.nn.calls import Call
from zeropoint.nn.initializers import Initializer, Shape
from zeropoint.nn.keywords import translated
from zeropoint.nn.masks import mask_of, with_mask
from zeropoint.nn.module import Module
from zeropoint.nn.parameter import Parameter
from zeropoint.nn.regularizers import Penalty, PenaltyLike
from zeropoint.nn.symbols import OpenShape, ShapeError, fits, title
from zeropoint.nn.weight_lists import WeightLists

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
