"""Windows that slide over images of shape (batch, height, width, channels). Nothing is padded."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from zeropoint.kernels.dispatch import dispatched

Pair = tuple[int, int]

# Patches are made for about this many numbers at a time, so that they stay in the CPU's cache.
_TILE = 1 << 18


def convolve(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, strides: Pair
) -> np.ndarray:
    """Each patch times a weight of shape (window height, window width, channels, filters)."""
    window, matrix = weight.shape[:2], weight.reshape(-1, weight.shape[-1])
    places = window_counts(x.shape, window, strides)
    result = np.empty((len(x), *places, weight.shape[-1]), x.dtype, like=x)
    # Adding whole images is faster than adding one short row of filters at a time.
    offset = None if bias is None else np.tile(bias, (*places, 1))
    for images in _tiles(result.shape, len(matrix)):
        rows = patches(x[images], window, strides)
        np.matmul(rows, matrix, out=result[images].reshape(len(rows), -1))
        if offset is not None:
            result[images] += offset
    return result


def convolve_backward(
    gradient: np.ndarray, x: np.ndarray, weight: np.ndarray, strides: Pair, needs_x: bool
) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """The gradients of x, the weight and the bias. Patches are made again, not stored."""
    window, matrix = weight.shape[:2], weight.reshape(-1, weight.shape[-1])
    grad_x = np.zeros(x.shape, gradient.dtype, like=gradient) if needs_x else None
    grad_matrix = np.zeros(matrix.shape, gradient.dtype, like=gradient)
    grad_bias = np.zeros(matrix.shape[1], gradient.dtype, like=gradient)
    for images in _tiles(gradient.shape, len(matrix)):
        upstream = gradient[images].reshape(-1, matrix.shape[1])
        grad_matrix += patches(x[images], window, strides).T @ upstream
        grad_bias += np.ones_like(upstream[:, 0]) @ upstream
        if grad_x is not None:
            add_transposed(grad_x[images], gradient[images], weight, strides)
    return grad_x, grad_matrix.reshape(weight.shape), grad_bias


def add_transposed(image: np.ndarray, x: np.ndarray, weight: np.ndarray, strides: Pair) -> None:
    """The transpose of `convolve`: each pixel of x adds a patch to the contiguous `image`."""
    window, matrix = weight.shape[:2], weight.reshape(-1, weight.shape[-1])
    for images in _tiles(x.shape, len(matrix)):
        add_patches(image[images], x[images].reshape(-1, x.shape[3]) @ matrix.T, window, strides)


@dispatched
def patches(x: np.ndarray, window: Pair, strides: Pair) -> np.ndarray:
    """One row for each place of the window in each image, holding all that it covers."""
    views = sliding_window_view(x, window, axis=(1, 2))[:, :: strides[0], :: strides[1]]
    return views.transpose(0, 1, 2, 4, 5, 3).reshape(-1, window[0] * window[1] * x.shape[3])


@dispatched
def add_patches(x: np.ndarray, rows: np.ndarray, window: Pair, strides: Pair) -> None:
    """Add each row into contiguous x, at the place where `patches` would read it."""
    parts = rows.reshape(len(x), *window_counts(x.shape, window, strides), -1, x.shape[3])
    for index, view in enumerate(shifted(x, window, strides)):
        view += parts[:, :, :, index]


@dispatched
def max_pool(x: np.ndarray, window: Pair, strides: Pair) -> np.ndarray:
    """The largest value under each window."""
    first, *others = shifted(x, window, strides)
    result = first.copy()
    for view in others:
        np.maximum(result, view, out=result)
    return result


@dispatched
def max_pool_backward(
    gradient: np.ndarray, x: np.ndarray, largest: np.ndarray, window: Pair, strides: Pair
) -> np.ndarray:
    """Each window's gradient goes to the first element that equals its `largest`."""
    result, unspent = np.zeros(x.shape, gradient.dtype, like=gradient), gradient.copy()
    views = zip(shifted(x, window, strides), shifted(result, window, strides), strict=True)
    for view, grad_view in views:
        share = unspent * (view == largest)
        grad_view += share
        unspent -= share
    return result


def shifted(x: np.ndarray, window: Pair, strides: Pair) -> Iterator[np.ndarray]:
    """For each element of the window, a view of what it covers as the window slides."""
    rows, columns = window_counts(x.shape, window, strides)
    for top, left in np.ndindex(window):
        yield x[:, top :: strides[0], left :: strides[1]][:, :rows, :columns]


def window_counts(shape: tuple[int, ...], window: Pair, strides: Pair) -> Pair:
    """How many places the window takes, down and across."""
    return (shape[1] - window[0]) // strides[0] + 1, (shape[2] - window[1]) // strides[1] + 1


def _tiles(shape: tuple[int, ...], patch_size: int) -> Iterator[slice]:
    count = max(_TILE // (shape[1] * shape[2] * max(patch_size, shape[3])), 1)
    return (slice(first, first + count) for first in range(0, shape[0], count))
