"""Activations in one pass over memory."""

import numpy as np
from numpy import float32

from zeropoint.kernels.numba.jit import compiled, helper
from zeropoint.kernels.numba.pool import launch
from zeropoint.kernels.numba.simd import exp, sigmoid
from zeropoint.kernels.numpy.activations import (
    CUBIC,
    DENSITY_AT_ZERO,
    LINEAR,
    TAIL_STEP,
    TAIL_TERMS,
)

_ONE = float32(1)


def swiglu(x: np.ndarray) -> np.ndarray:
    half = x.shape[-1] // 2
    result = np.empty((*x.shape[:-1], half), float32)
    launch(_swiglu, x.ravel(), half, result.ravel())
    return result


def swiglu_backward(gradient: np.ndarray, x: np.ndarray) -> np.ndarray:
    result = np.empty(x.shape, float32)
    _swiglu_backward(gradient.ravel(), x.ravel(), x.shape[-1] // 2, result.ravel())
    return result


def gelu(x: np.ndarray, exact: bool) -> np.ndarray:
    result = np.empty(x.shape, float32)
    launch(_gelu, x.ravel(), exact, result.ravel())
    return result


def gelu_backward(gradient: np.ndarray, x: np.ndarray, exact: bool) -> np.ndarray:
    result = np.empty(x.shape, float32)
    _gelu_backward(gradient.ravel(), x.ravel(), exact, result.ravel())
    return result


@compiled
def _swiglu(x: np.ndarray, half: int, out: np.ndarray) -> None:
    for start in range(0, len(out), half):
        gate, up, result = x[2 * start :], x[2 * start + half :], out[start:]
        for i in range(half):
            result[i] = gate[i] * sigmoid(gate[i]) * up[i]


@compiled
def _swiglu_backward(gradient: np.ndarray, x: np.ndarray, half: int, out: np.ndarray) -> None:
    for start in range(0, len(gradient), half):
        gate, up, upstream = x[2 * start :], x[2 * start + half :], gradient[start:]
        grad_gate, grad_up = out[2 * start :], out[2 * start + half :]
        for i in range(half):
            value = gate[i]
            probability = sigmoid(value)
            through = upstream[i] * probability
            grad_gate[i] = through * up[i] * (_ONE + value * (_ONE - probability))
            grad_up[i] = through * value


def _normal_integral_and_density(x: float32) -> tuple[float32, float32]:
    density = float32(DENSITY_AT_ZERO) * exp(float32(-0.5) * x * x)
    t, tail = _ONE / (_ONE + float32(TAIL_STEP) * abs(x)), float32(0)
    for term in TAIL_TERMS:
        tail = (tail + float32(term)) * t
    return (tail * density if x < 0 else _ONE - tail * density), density


_normal = helper(_normal_integral_and_density, forceinline=True)


@compiled
def _gelu(x: np.ndarray, exact: bool, out: np.ndarray) -> None:
    if exact:
        for i in range(len(x)):
            out[i] = x[i] * _normal(x[i])[0]
    else:
        for i in range(len(x)):
            out[i] = x[i] * sigmoid(x[i] * (float32(LINEAR) + float32(CUBIC) * x[i] * x[i]))


@compiled
def _gelu_backward(gradient: np.ndarray, x: np.ndarray, exact: bool, out: np.ndarray) -> None:
    if exact:
        for i in range(len(x)):
            integral, density = _normal(x[i])
            out[i] = gradient[i] * (integral + x[i] * density)
    else:
        for i in range(len(x)):
            cubic = float32(CUBIC) * x[i] * x[i]
            probability = sigmoid(x[i] * (float32(LINEAR) + cubic))
            slope = float32(LINEAR) + float32(3) * cubic
            out[i] = gradient[i] * probability * (_ONE + x[i] * (_ONE - probability) * slope)
