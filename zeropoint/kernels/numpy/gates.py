"""Gates, which let one signal through as far as another says, and the soft cap on logits."""

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.numpy.activations import CUBIC, LINEAR, sigmoid
from zeropoint.kernels.replay import recordable

# Each activation is g^power * sigmoid(linear * g + cubic * g^3), with these three numbers.
ACTIVATIONS = {"sigmoid": (0, 1.0, 0.0), "silu": (1, 1.0, 0.0), "gelu": (1, LINEAR, CUBIC)}


@recordable()
@dispatched
def gated(gate: np.ndarray, values: np.ndarray, activation: str) -> np.ndarray:
    """activation(gate) * values."""
    power, linear, cubic = ACTIVATIONS[activation]
    opening = sigmoid(gate * (linear + cubic * gate * gate) if cubic else gate)
    return opening * gate * values if power else opening * values


@dispatched
def gated_backward(
    gradient: np.ndarray, gate: np.ndarray, values: np.ndarray, activation: str
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the gate and of the values."""
    power, linear, cubic = ACTIVATIONS[activation]
    opening = sigmoid(gate * (linear + cubic * gate * gate))
    slope = opening * (1 - opening) * (linear + 3 * cubic * gate * gate)
    if power:
        opening, slope = opening * gate, slope * gate + opening
    return gradient * values * slope, gradient * opening


@recordable()
def soft_cap(x: np.ndarray, cap: float) -> np.ndarray:
    """cap * tanh(x / cap)."""
    return cap * np.tanh(x / cap)
