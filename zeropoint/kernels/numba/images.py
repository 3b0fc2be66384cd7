"""Sliding windows in one pass over memory.

Images are flat here, and indices unsigned: a loop vectorises only if no index can be negative.
"""

import numpy as np
from numpy import float32, uint64

from zeropoint.kernels.numba.jit import compiled, helper
from zeropoint.kernels.numpy.images import Pair, window_counts


def patches(x: np.ndarray, window: Pair, strides: Pair) -> np.ndarray:
    corners, run = _corners(x.shape, window, strides), window[1] * x.shape[3]
    result = np.empty((len(corners), window[0] * run), float32)
    _gather(x.ravel(), corners, window[0], run, x.shape[2] * x.shape[3], result.ravel())
    return result


def add_patches(x: np.ndarray, rows: np.ndarray, window: Pair, strides: Pair) -> None:
    corners, run = _corners(x.shape, window, strides), window[1] * x.shape[3]
    _scatter(x.ravel(), corners, window[0], run, x.shape[2] * x.shape[3], rows.ravel())


def max_pool(x: np.ndarray, window: Pair, strides: Pair) -> np.ndarray:
    result = np.empty((len(x), *window_counts(x.shape, window, strides), x.shape[3]), float32)
    places = _corners(x.shape, window, strides), _offsets(x.shape, window)
    _max_pool(x.ravel(), *places, x.shape[3], result.ravel())
    return result


def max_pool_backward(
    gradient: np.ndarray, x: np.ndarray, largest: np.ndarray, window: Pair, strides: Pair
) -> np.ndarray:
    result = np.zeros(x.shape, float32)
    places = _corners(x.shape, window, strides), _offsets(x.shape, window)
    _unpool(gradient.ravel(), x.ravel(), largest.ravel(), *places, x.shape[3], result.ravel())
    return result


def _offsets(shape: tuple[int, ...], window: Pair) -> np.ndarray:
    """How far each pixel of a window lies from its corner."""
    return np.array([(top * shape[2] + left) * shape[3] for top, left in np.ndindex(window)])


@compiled
def _corners(shape: tuple[int, ...], window: Pair, strides: Pair) -> np.ndarray:
    """Where each window starts."""
    batch, height, width, channels = shape
    tops = range(0, height - window[0] + 1, strides[0])
    lefts = range(0, width - window[1] + 1, strides[1])
    result, count = np.empty(batch * len(tops) * len(lefts), np.int64), 0
    for image in range(batch):
        for top in tops:
            for left in lefts:
                result[count] = ((image * height + top) * width + left) * channels
                count += 1
    return result


@compiled
def _gather(
    x: np.ndarray, corners: np.ndarray, lines: int, run: int, pitch: int, rows: np.ndarray
) -> None:
    for place in range(len(corners)):
        for line in range(lines):
            pixel, cell = corners[place] + line * pitch, (place * lines + line) * run
            for i in range(run):
                rows[uint64(cell + i)] = x[uint64(pixel + i)]


@compiled
def _scatter(
    x: np.ndarray, corners: np.ndarray, lines: int, run: int, pitch: int, rows: np.ndarray
) -> None:
    for place in range(len(corners)):
        for line in range(lines):
            pixel, cell = corners[place] + line * pitch, (place * lines + line) * run
            for i in range(run):
                x[uint64(pixel + i)] += rows[uint64(cell + i)]


@helper
def _larger(a: float32, b: float32) -> float32:
    """Unlike `max`, keeps a NaN on either side."""
    return b if (b > a) | (b != b) else a


@compiled
def _max_pool(
    x: np.ndarray, corners: np.ndarray, offsets: np.ndarray, channels: int, out: np.ndarray
) -> None:
    out[:] = -np.inf
    for place in range(len(corners)):
        for offset in offsets:
            pixel, cell = corners[place] + offset, place * channels
            for i in range(channels):
                out[uint64(cell + i)] = _larger(out[uint64(cell + i)], x[uint64(pixel + i)])


@compiled
def _unpool(
    gradient: np.ndarray,
    x: np.ndarray,
    largest: np.ndarray,
    corners: np.ndarray,
    offsets: np.ndarray,
    channels: int,
    out: np.ndarray,
) -> None:
    unspent = np.empty(channels, float32)
    for place in range(len(corners)):
        cell = place * channels
        for i in range(channels):
            unspent[i] = gradient[uint64(cell + i)]
        for offset in offsets:
            pixel = corners[place] + offset
            for i in range(channels):
                share = unspent[i] * float32(x[uint64(pixel + i)] == largest[uint64(cell + i)])
                out[uint64(pixel + i)] += share
                unspent[i] -= share
