"""Normalisation, a row at a time."""

import numpy as np
from numpy import float32

from zeropoint.kernels.numba.jit import NOTHING, as_rows, compiled, helper
from zeropoint.kernels.numba.pool import launch


def normalize(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    eps: float,
    centre: bool,
    offset: float = 0.0,
) -> np.ndarray:
    result = np.empty(x.shape, float32)
    bias = NOTHING if bias is None else bias
    launch(_normalize, x.ravel(), weight, bias, eps, centre, offset, result.ravel())
    return result


def normalize_backward(
    gradient: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float, centre: bool
) -> tuple[np.ndarray, np.ndarray]:
    grad_x, grad_weight = np.empty(x.shape, float32), np.zeros(len(weight), float32)
    _backward(as_rows(gradient), as_rows(x), weight, eps, centre, as_rows(grad_x), grad_weight)
    return grad_x, grad_weight


@helper
def _mean_and_scale(row: np.ndarray, eps: float, centre: bool) -> tuple[float32, float32]:
    mean = squares = float32(0)
    if centre:
        for i in range(len(row)):
            mean += row[i]
        mean /= float32(len(row))
    for i in range(len(row)):
        squares += (row[i] - mean) * (row[i] - mean)
    return mean, float32(1 / np.sqrt(squares / len(row) + eps))


@compiled
def _normalize(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    eps: float,
    centre: bool,
    offset: float,
    out: np.ndarray,
) -> None:
    width = len(weight)
    for start in range(0, len(x), width):
        row, result = x[start : start + width], out[start : start + width]
        mean, scale = _mean_and_scale(row, eps, centre)
        for i in range(width):
            result[i] = (row[i] - mean) * scale * (float32(offset) + weight[i])
        for i in range(len(bias)):
            result[i] += bias[i]


@compiled
def _backward(
    gradient: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    eps: float,
    centre: bool,
    grad_x: np.ndarray,
    grad_weight: np.ndarray,
) -> None:
    width = len(weight)
    for row in range(len(x)):
        mean, scale = _mean_and_scale(x[row], eps, centre)
        along = level = float32(0)
        for i in range(width):
            unit = (x[row, i] - mean) * scale
            grad_weight[i] += gradient[row, i] * unit
            along += gradient[row, i] * weight[i] * unit
            level += gradient[row, i] * weight[i]
        along /= float32(width)
        level = level / float32(width) if centre else float32(0)
        for i in range(width):
            unit = (x[row, i] - mean) * scale
            grad_x[row, i] = (gradient[row, i] * weight[i] - unit * along - level) * scale
