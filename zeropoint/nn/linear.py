"""Projections, with weights laid out as on the Hub."""

from itertools import accumulate
from typing import Any

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.autograd.graph import grad_enabled
from zeropoint.autograd.tensor import constant
from zeropoint.functional.shapes import record_joined
from zeropoint.kernels.formats import stack_rows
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
    array, so the fused matrix costs no memory and sees every update.
    """

    def __init__(self, *layers: Linear) -> None:
        self.layers = layers
        starts = accumulate((len(layer.weight) for layer in layers), initial=0)
        self._starts = list(zip(layers, starts, strict=False))
        self._weights = _Stack([layer.weight for layer in layers])
        biases = [layer.bias for layer in layers if layer.bias is not None]
        self._biases = _Stack(biases) if biases else None

    def __call__(self, x: Tensor) -> Tensor:
        bias = self._biases.tensor() if self._biases else None
        result = F.linear(x, self._weights.tensor(), bias)
        for layer, start in self._starts:
            if layer.adapter is not None:
                result = layer.adapter(x, result, start)
        return result

    def join(self) -> None:
        """Put the weights into one array now, and not in the first call."""
        self._weights.tensor()


class _Stack:
    """Parameters as the rows of one array, which is made anew if any was given other data."""

    def __init__(self, parts: list[Parameter]) -> None:
        self._parts = parts
        self._made: tuple[Tensor, list[tuple[Parameter, Any]]] = parts[0], [(parts[0], None)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stack, (self._parts,)  # The copies of slices would no longer share memory.

    def tensor(self) -> Tensor:
        whole, slices = self._made
        for part, data in slices:
            if part.data is not data:
                whole, _ = self._made = self._stack()
                break
        return record_joined(whole.data, self._parts) if grad_enabled.get() else whole

    def _stack(self) -> tuple[Tensor, list[tuple[Parameter, Any]]]:
        if len({part.dtype for part in self._parts}) > 1:
            for part in self._parts:
                part._dequantize()
        whole: Any = stack_rows([part.data for part in self._parts])
        slices, start = [], 0
        for part in self._parts:
            part.data = data = whole[start : start + part.shape[0]]
            slices.append((part, data))
            start += len(data)
        return constant(whole), slices


def joined_groups(model: Module) -> list[FusedLinear]:
    """Every FusedLinear that a module in `model` holds."""
    attributes = (value for _, module in model.named_modules() for value in vars(module).values())
    return [value for value in attributes if isinstance(value, FusedLinear)]
