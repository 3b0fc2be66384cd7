"""What the layers whose sizes are inferred have in common."""

from typing import Any

import numpy as np

from zeropoint.autograd import Tensor, as_tensor
from zeropoint.nn import initializers
from zeropoint.nn.initializers import Initializer, Shape
from zeropoint.nn.module import Module
from zeropoint.nn.parameter import Parameter
from zeropoint.nn.symbols import OpenShape, ShapeError, fits, title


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
