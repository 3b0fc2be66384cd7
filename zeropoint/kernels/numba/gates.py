"""Gates and the soft cap, in one pass over memory."""

import numpy as np
from numpy import float32

from zeropoint.kernels.numba.jit import compiled
from zeropoint.kernels.numba.pool import launch
from zeropoint.kernels.numba.simd import sigmoid
from zeropoint.kernels.numpy.gates import ACTIVATIONS

_ONE = float32(1)


def gated(gate: np.ndarray, values: np.ndarray, activation: str) -> np.ndarray:
    result = np.empty(gate.shape, float32)
    launch(_gated, gate.ravel(), values.ravel(), *ACTIVATIONS[activation], result.ravel())
    return result


def gated_backward(
    gradient: np.ndarray, gate: np.ndarray, values: np.ndarray, activation: str
) -> tuple[np.ndarray, np.ndarray]:
    grad_gate, grad_values = (np.empty(gate.shape, float32) for _ in range(2))
    arrays = (x.ravel() for x in (gradient, gate, values, grad_gate, grad_values))
    _gated_backward(*arrays, *ACTIVATIONS[activation])
    return grad_gate, grad_values


def soft_cap(x: np.ndarray, cap: float) -> np.ndarray:
    result = np.empty(x.shape, float32)
    launch(_soft_cap, x.ravel(), float(cap), result.ravel())
    return result


@compiled
def _gated(
    gate: np.ndarray, values: np.ndarray, power: int, linear: float, cubic: float, out: np.ndarray
) -> None:
    for i in range(len(out)):
        g = gate[i]
        opening = sigmoid(g * (float32(linear) + float32(cubic) * g * g))
        out[i] = opening * (g if power else _ONE) * values[i]


@compiled
def _gated_backward(
    gradient: np.ndarray,
    gate: np.ndarray,
    values: np.ndarray,
    grad_gate: np.ndarray,
    grad_values: np.ndarray,
    power: int,
    linear: float,
    cubic: float,
) -> None:
    for i in range(len(gate)):
        g = gate[i]
        opening = sigmoid(g * (float32(linear) + float32(cubic) * g * g))
        slope = opening * (_ONE - opening) * (float32(linear) + float32(3 * cubic) * g * g)
        grad_gate[i] = gradient[i] * values[i] * (slope * g + opening if power else slope)
        grad_values[i] = gradient[i] * opening * (g if power else _ONE)


@compiled
def _soft_cap(x: np.ndarray, cap: float, out: np.ndarray) -> None:
    for i in range(len(x)):
        out[i] = float32(2 * cap) * sigmoid(float32(2 / cap) * x[i]) - float32(cap)
