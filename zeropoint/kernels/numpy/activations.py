"""The activations of a Transformer's MLP, with their gradients."""

import math

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.replay import recordable

# GELU is x times the normal distribution's integral. The "tanh" form stands in for that integral
# with sigmoid(LINEAR * x + CUBIC * x^3).
LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR

# The exact form uses formula 26.2.17 of Abramowitz and Stegun, whose error is below 7.5e-8.
TAIL_STEP = 0.2316419
TAIL_TERMS = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)
DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)


def sigmoid(x: np.ndarray) -> np.ndarray:
    """1 / (1 + exp(-x)), with the exponent capped so that it can't overflow."""
    return 1 / (1 + np.exp(np.minimum(-x, 88.0)))


@recordable(lambda x: (*x.shape[:-1], x.shape[-1] // 2))
@dispatched
def swiglu(x: np.ndarray) -> np.ndarray:
    """silu(gate) * up, where gate and up are the two halves of the last axis."""
    half = x.shape[-1] // 2
    gate, up = x[..., :half], x[..., half:]
    result = sigmoid(gate)
    result *= gate
    result *= up
    return result


@dispatched
def swiglu_backward(gradient: np.ndarray, x: np.ndarray) -> np.ndarray:
    gate, up = np.split(x, 2, axis=-1)
    probability = sigmoid(gate)
    through = gradient * probability
    return np.concatenate([through * up * (1 + gate * (1 - probability)), through * gate], axis=-1)


@recordable()
@dispatched
def gelu(x: np.ndarray, exact: bool) -> np.ndarray:
    return x * (_normal_integral(x) if exact else sigmoid(x * (LINEAR + CUBIC * x * x)))


@dispatched
def gelu_backward(gradient: np.ndarray, x: np.ndarray, exact: bool) -> np.ndarray:
    if exact:
        return gradient * (_normal_integral(x) + x * _normal_density(x))
    probability = sigmoid(x * (LINEAR + CUBIC * x * x))
    return gradient * probability * (1 + x * (1 - probability) * (LINEAR + 3 * CUBIC * x * x))


def _normal_density(x: np.ndarray) -> np.ndarray:
    return DENSITY_AT_ZERO * np.exp(-0.5 * x * x)


def _normal_integral(x: np.ndarray) -> np.ndarray:
    if x.dtype == np.float64:  # Slow, and precise enough for gradient checks.
        return np.vectorize(math.erfc, otypes="d")(-x / math.sqrt(2)) / 2
    t = 1 / (1 + TAIL_STEP * np.abs(x))
    tail = np.zeros_like(x)
    for term in TAIL_TERMS:
        tail += term
        tail *= t
    tail *= _normal_density(x)
    return np.where(x < 0, tail, 1 - tail)
