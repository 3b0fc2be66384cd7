"""Gates, and the soft cap on logits."""

import numpy as np

from zeropoint.autograd import Tensor, record
from zeropoint.functional.checks import shape_error
from zeropoint.kernels.numpy import gates as kernels


def gated(gate: Tensor, values: Tensor, activation: str) -> Tensor:
    """activation(gate) * values, with "sigmoid", "silu", or "gelu" in its tanh form."""
    if gate.shape != values.shape:
        raise shape_error("a gate", gate=gate, values=values)
    arguments = gate.data, values.data, activation

    def backward(gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return kernels.gated_backward(gradient, *arguments)

    return record(kernels.gated(*arguments), (gate, values), backward)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """cap * tanh(x / cap)."""
    result = kernels.soft_cap(x.data, cap)
    return record(result, (x,), lambda gradient: (gradient * (1 - (result / cap) ** 2),))
