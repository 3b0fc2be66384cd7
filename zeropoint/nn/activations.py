"""Activations, by name and as layers."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from zeropoint import functional as F
from zeropoint.autograd import Tensor, as_tensor
from zeropoint.base import checks
from zeropoint.nn.layer import Layer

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
