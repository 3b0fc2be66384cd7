"""Rotary position embedding in one pass."""

import numpy as np

from zeropoint.kernels.numba.jit import compiled


def rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, heads: int) -> np.ndarray:
    result = x.copy()
    rotate_in_place(result, cos, sin, heads)
    return result


@compiled
def rotate_in_place(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, heads: int) -> None:
    pairs = cos.shape[2]
    for row in range(x.shape[0]):
        for time in range(x.shape[1]):
            c, s = cos[row, time], sin[row, time]
            for head in range(heads):
                first, second = x[row, time, head, :pairs], x[row, time, head, pairs:]
                for i in range(pairs):
                    a, b = first[i], second[i]
                    first[i], second[i] = a * c[i] - b * s[i], b * c[i] + a * s[i]
