"""Sums, products, slices and joins inside a recorded step. Outside one, NumPy does these."""

import math

import numpy as np

from zeropoint.kernels.numba.jit import compiled
from zeropoint.kernels.numba.pool import launch


def add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    result = np.empty_like(a)
    launch(_add, a.ravel(), b.ravel(), result.ravel())
    return result


def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    result = np.empty_like(a)
    launch(_multiply, a.ravel(), b.ravel(), result.ravel())
    return result


def narrow(x: np.ndarray, axis: int, first: int, last: int) -> np.ndarray:
    result = np.empty((*x.shape[:axis], last - first, *x.shape[axis + 1 :]), x.dtype)
    launch(_copy, _around(x, axis), first, _around(result, axis), 0, last - first)
    return result


def concatenate(a: np.ndarray, b: np.ndarray, axis: int) -> np.ndarray:
    result = np.concatenate([a, b], axis)  # for its shape, as a and b may have no values yet
    for part, start in (a, 0), (b, a.shape[axis]):
        launch(_copy, _around(part, axis), 0, _around(result, axis), start, part.shape[axis])
    return result


def _around(x: np.ndarray, axis: int) -> np.ndarray:
    """`x` with three axes: all before `axis`, that one, and all after it."""
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


@compiled
def _add(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = a[i] + b[i]


@compiled
def _multiply(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    if len(b) == 1:
        for i in range(len(out)):
            out[i] = a[i] * b[0]
    else:
        for i in range(len(out)):
            out[i] = a[i] * b[i]


@compiled
def _copy(source: np.ndarray, first: int, target: np.ndarray, start: int, count: int) -> None:
    for row in range(len(source)):
        for index in range(count):
            read, written = source[row, first + index], target[row, start + index]
            for i in range(len(read)):
                written[i] = read[i]
