"""An optimizer's step in one pass over memory."""

import numpy as np
from numpy import float32

from zeropoint.kernels.numba.jit import compiled
from zeropoint.kernels.numba.pool import in_numpy
from zeropoint.kernels.numpy import updates


def adam_update(
    values: np.ndarray, gradient: np.ndarray, m: np.ndarray, v: np.ndarray, *settings: float
) -> None:
    if not values.flags.c_contiguous or not values.shape == gradient.shape == m.shape == v.shape:
        return in_numpy(updates.adam_update, values, gradient, m, v, *settings)
    _adam(values.ravel(), gradient.ravel(), m.ravel(), v.ravel(), settings)


def sum_of_squares(x: np.ndarray) -> float:
    return _sum_of_squares(x.ravel())


@compiled
def _adam(
    values: np.ndarray, gradient: np.ndarray, m: np.ndarray, v: np.ndarray, settings: tuple
) -> None:
    first, second, eps, rate, keep = settings
    for i in range(len(values)):
        mean = m[i] + float32(1 - first) * (gradient[i] - m[i])
        square = v[i] + float32(1 - second) * (gradient[i] * gradient[i] - v[i])
        change = float32(rate) * mean / (np.sqrt(square) + float32(eps))
        m[i], v[i], values[i] = mean, square, float32(keep) * values[i] - change


@compiled
def _sum_of_squares(x: np.ndarray) -> float:
    total = 0.0
    for i in range(len(x)):
        total += np.float64(x[i]) * np.float64(x[i])
    return total
