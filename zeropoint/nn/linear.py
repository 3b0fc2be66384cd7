"""Projections, with weights laid out as on the Hub."""

from itertools import accumulate
from typing import Any

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.functional.shapes import concatenate, record_joined
from zeropoint.kernels.formats import format_of, stack_rows
from zeropoint.nn.initializers import Initializer
from zeropoint.nn.module import Module
from zeropoint.nn.parameter import Parameter


class Linear(Module):
    """x @ weight.T + bias, with a weight of shape (outputs, inputs).

    An `adapter`, such as LoRA's, is a module that adds its own term: `adapter(x, result, start)`,
    where `start` is the first channel of `result` that is this layer's.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = True,
        initializer: "str | Initializer" = "normal",
    ) -> None:
        self.weight = self.add_weight("weight", (outputs, inputs), initializer)
        self.weight._quantizable = True
        self.bias = self.add_weight("bias", (outputs,), "zeros") if bias else None
        self.adapter: Module | None = None

    def forward(self, x: Tensor) -> Tensor:
        result = F.linear(x, self.weight, self.bias)
        return result if self.adapter is None else self.adapter(x, result, 0)


class FusedLinear:
    """Runs Linear layers that read the same input as one matmul, with their results side by side.

    The layers keep their own parameters, names and adapters. Their weights become slices of one
    array, so the fused matrix costs no memory and sees every update. Weights of different formats
    are multiplied one by one.
    """

    def __init__(self, *layers: Linear) -> None:
        self.layers = layers
        starts = accumulate((len(layer.weight) for layer in layers), initial=0)
        self._starts = list(zip(layers, starts, strict=False))
        self._weights, self._biases = _Stack(), _Stack()

    def __call__(self, x: Tensor) -> Tensor:
        if (weight := self.weight()) is None:
            return concatenate([layer(x) for layer in self.layers], -1)
        biases = [layer.bias for layer in self.layers if layer.bias is not None]
        result = F.linear(x, weight, self._biases.of(biases) if biases else None)
        for layer, start in self._starts:
            if layer.adapter is not None:
                result = layer.adapter(x, result, start)
        return result

    def weight(self) -> Tensor | None:
        """The layers' weights, which from now on lie in one array, if they have one format."""
        return self._weights.of([layer.weight for layer in self.layers])


class _Stack:
    """Parameters as the rows of one array, which is made anew if any has other data."""

    _made: tuple[Any, list[Any]] = None, [None]  # the array, and its slices

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stack, ()  # The copies of slices would no longer share memory.

    def of(self, parts: list[Parameter]) -> Tensor | None:
        whole, slices = self._made
        if any(part.data is not data for part, data in zip(parts, slices, strict=False)):
            whole, _ = self._made = self._stack(parts)
        return None if whole is None else record_joined(whole, parts)

    def _stack(self, parts: list[Parameter]) -> tuple[Any, list[Any]]:
        if len({format_of(part.data) for part in parts}) > 1:
            return None, [part.data for part in parts]
        whole: Any = stack_rows([part.data for part in parts])
        slices, start = [], 0
        for part in parts:
            part.data = data = whole[start : start + part.shape[0]]
            slices.append(data)
            start += len(data)
        return whole, slices


def fused_groups(model: Module) -> list[FusedLinear]:
    """Every FusedLinear that a module in `model` holds."""
    attributes = (value for _, module in model.named_modules() for value in vars(module).values())
    return [value for value in attributes if isinstance(value, FusedLinear)]
