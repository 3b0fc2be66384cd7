"""Module: the base of every layer and model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.functional.random import generator
from zeropoint.kernels.formats import dequantize
from zeropoint.nn import initializers
from zeropoint.nn.calls import Remembered
from zeropoint.nn.initializers import Initializer, Shape
from zeropoint.nn.parameter import Parameter, deferring, spend_weights
from zeropoint.nn.symbols import MAY_HOLD_SYMBOLS, connect, symbols_in


class Module(Remembered):
    """Owns parameters and other modules, as attributes or in lists, tuples and dicts.

    A subclass defines `forward`. If its weights depend on the input's size, it makes them in
    `build`, which runs before the first call. Attributes that start with "_" are not searched.
    `per_example` promises that no example's result depends on the rest of its batch.
    """

    training = True
    built = False
    per_example = False
    name: str | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward().")

    def build(self, input_shape: Any) -> None:
        """Make the weights that depend on the shape of the first argument."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) in MAY_HOLD_SYMBOLS and symbols_in(args[0]):
            return connect(self, args, kwargs)
        if not self.built:
            self.build(getattr(args[0], "shape", None) if args else None)
            self.built = True
        return self.forward(*args, **kwargs)

    def add_weight(
        self, name: str, shape: Shape, initializer: str | Initializer = "normal"
    ) -> Parameter:
        """Make a float32 parameter, store it as the attribute `name`, and return it."""
        if deferring.get():
            values = np.broadcast_to(np.float32(np.nan), shape)
        else:
            spend_weights(shape)
            values = np.asarray(initializers.get(initializer)(shape, generator()), np.float32)
        parameter = Parameter(values)
        setattr(self, name, parameter)
        return parameter

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, named "", and each one inside it, once."""
        return [(name, item) for name, item in _walk("", self, set()) if isinstance(item, Module)]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Every parameter, frozen or not, by its dotted path. A tied one comes once."""
        found = [(name, p) for name, p in _walk("", self, set()) if isinstance(p, Parameter)]
        for name, parameter in found:
            parameter.name = name
        return found

    def parameters(self) -> list[Parameter]:
        """Every parameter, in the order of `named_parameters`."""
        return [parameter for _, parameter in self.named_parameters()]

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of every parameter's values, by name."""
        return {name: np.array(dequantize(p.data)) for name, p in self.named_parameters()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Copy in a value for every parameter. If any doesn't fit, nothing changes."""
        parameters = dict(self.named_parameters())
        check_shapes(
            {name: parameter.shape for name, parameter in parameters.items()},
            {name: np.shape(value) for name, value in state.items()},
            f"The state doesn't fit this {type(self).__name__}",
        )
        for name, parameter in parameters.items():
            dtype = parameter.dtype if parameter.dtype.kind == "f" else np.float32
            parameter.data = np.array(state[name], dtype, order="C")

    def train(self, mode: bool = True) -> Self:
        """Turn on dropout and other training behaviour, here and in every module inside."""
        for _, module in self.named_modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Turn training behaviour off."""
        return self.train(False)


@contextmanager
def in_mode(model: Module, training: bool) -> Iterator[None]:
    """Put `model` in training or evaluation mode for this block."""
    before = model.training
    model.train(training)
    try:
        yield
    finally:
        model.train(before)


def check_shapes(expected: Mapping[str, Shape], found: Mapping[str, Shape], context: str) -> None:
    """Raise an error that names each missing, unexpected and misshapen weight."""
    faults = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "wrong shape": [
            f"{name} is {tuple(found[name])}, not {shape}"
            for name, shape in expected.items()
            if name in found and tuple(found[name]) != shape
        ],
    }
    if any(faults.values()):
        details = "; ".join(f"{kind}: {listing(names)}" for kind, names in faults.items() if names)
        raise ZeroPointError(f"{context} ({details}).")


def _walk(path: str, item: Any, seen: set[int]) -> Iterator[tuple[str, Module | Parameter]]:
    if isinstance(item, Module | Parameter):
        if id(item) in seen:
            return
        seen.add(id(item))
        yield path, item
    children: list[tuple[Any, Any]] = []
    if isinstance(item, Module):
        children = [pair for pair in vars(item).items() if not pair[0].startswith("_")]
    elif isinstance(item, dict):
        children = list(item.items())
    elif isinstance(item, list | tuple):
        children = list(enumerate(item))
    for key, child in children:
        yield from _walk(f"{path}.{key}" if path else str(key), child, seen)
