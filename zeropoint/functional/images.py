"""Operations on images of shape (batch, height, width, channels).

Padding is "valid" (none) or "same" (enough that the size is divided by the stride, rounding up).
"""

from typing import Any

import numpy as np

from zeropoint.autograd import Tensor, TensorLike, as_tensor, record
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.functional.checks import shape_error
from zeropoint.kernels.arrays import asarray
from zeropoint.kernels.numpy import images as kernels
from zeropoint.kernels.numpy.images import Pair

Size = int | Pair


def conv2d(
    x: TensorLike,
    weight: Tensor,
    bias: Tensor | None = None,
    strides: Size = 1,
    padding: str = "valid",
) -> Tensor:
    """The cross-correlation of x with a weight of shape (height, width, channels, filters)."""
    x, kernel, steps = as_tensor(x), weight.data, as_pair("strides", strides)
    offset = None if bias is None else bias.data
    if (
        kernel.ndim != 4
        or x.shape[3:] != kernel.shape[2:3]
        or (offset is not None and offset.shape != kernel.shape[3:])
    ):
        raise shape_error("conv2d", x=x, weight=weight, bias=bias)
    padded, inside = _pad(x.data, kernel.shape[:2], steps, padding, 0)
    padded, needs_x = padded.astype(np.result_type(padded, kernel), copy=False), x.requires_grad

    def backward(gradient: np.ndarray) -> tuple[np.ndarray | None, ...]:
        grad_x, *others = kernels.convolve_backward(gradient, padded, kernel, steps, needs_x)
        return None if grad_x is None else grad_x[inside], *others

    return record(kernels.convolve(padded, kernel, offset, steps), (x, weight, bias), backward)


def conv2d_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None, strides: Pair, padding: str
) -> Tensor:
    """The transpose of `conv2d`, for a weight of shape (height, width, filters, channels).

    With "same" padding, it multiplies the size by the stride.
    """
    kernel, window = weight.data, (weight.shape[0], weight.shape[1])
    if x.shape[3:] != kernel.shape[3:]:
        raise shape_error("conv2d_transpose", x=x, weight=weight)
    values = x.data.astype(np.result_type(x.data, kernel), copy=False)
    sizes = [
        size * stride + max(extent - stride, 0) * (padding == "valid")
        for size, extent, stride in zip(x.shape[1:3], window, strides, strict=True)
    ]
    blank = np.zeros((len(x), *sizes, kernel.shape[2]), values.dtype, like=values)
    image, inside = _pad(blank, window, strides, padding, 0)
    kernels.add_transposed(image, values, kernel, strides)

    def backward(gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        padded, _ = _pad(gradient, window, strides, padding, 0)
        _, grad_kernel, _ = kernels.convolve_backward(values, padded, kernel, strides, False)
        return kernels.convolve(padded, kernel, None, strides), grad_kernel

    result = record(image[inside], (x, weight), backward)
    return result if bias is None else result + bias


def max_pool2d(
    x: TensorLike, size: Size = 2, strides: Size | None = None, padding: str = "valid"
) -> Tensor:
    """The largest value in each window. `strides` defaults to `size`."""
    x, (window, steps) = as_tensor(x), _pooling(size, strides)
    padded, inside = _pad(x.data, window, steps, padding, -np.inf)
    largest = kernels.max_pool(padded, window, steps)

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (kernels.max_pool_backward(gradient, padded, largest, window, steps)[inside],)

    return record(largest, (x,), backward)


def average_pool2d(
    x: TensorLike, size: Size = 2, strides: Size | None = None, padding: str = "valid"
) -> Tensor:
    """The mean of each window. Padding doesn't count towards it."""
    x, (window, steps) = as_tensor(x), _pooling(size, strides)
    padded, inside = _pad(x.data, window, steps, padding, 0)
    ones = np.ones_like(padded, shape=(1, *x.shape[1:3], 1))
    mask, _ = _pad(ones, window, steps, padding, 0)
    counts, shape = sum(kernels.shifted(mask, window, steps)), padded.shape

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        result, per_pixel = np.zeros(shape, gradient.dtype, like=gradient), gradient / counts
        for view in kernels.shifted(result, window, steps):
            view += per_pixel
        return (result[inside],)

    totals = sum(kernels.shifted(padded, window, steps))
    return record(asarray(totals / counts), (x,), backward)


def upsample2d(x: TensorLike, size: Size = 2) -> Tensor:
    """Repeat each pixel `size` times down and across."""
    x, window = as_tensor(x), as_pair("size", size)
    if x.ndim != 4:
        raise shape_error("upsample2d", x=x)

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (asarray(sum(kernels.shifted(gradient, window, window))),)

    return record(x.data.repeat(window[1], axis=2).repeat(window[0], axis=1), (x,), backward)


def as_pair(name: str, size: Any) -> Pair:
    """(height, width), from one number for both or from two."""
    pair = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(pair) != 2:
        raise ZeroPointError(f"{name} must be a whole number, or two, not {size!r:.80}.")
    return checks.integer(name, pair[0]), checks.integer(name, pair[1])


def check_padding(padding: str) -> str:
    """`padding`, if it is one of the two kinds."""
    return checks.choice("padding", padding, {"valid": "valid", "same": "same"})


def _pooling(size: Size, strides: Size | None) -> tuple[Pair, Pair]:
    return as_pair("size", size), as_pair("strides", size if strides is None else strides)


def _pad(
    x: np.ndarray, window: Pair, strides: Pair, padding: str, value: float
) -> tuple[np.ndarray, tuple[slice, ...]]:
    """x padded with `value`, and the index that crops it again. The end gets any odd pixel."""
    is_same = check_padding(padding) == "same"
    least = (1, 1) if is_same else window
    if x.ndim != 4 or x.shape[1] < least[0] or x.shape[2] < least[1]:
        raise ZeroPointError(
            f"A window of shape {window} doesn't fit images of shape {x.shape}, read as (batch, "
            'height, width, channels). For small images, use padding="same".'
        )
    if not is_same:
        return x, ()
    shape, inside = list(x.shape), [slice(None)]
    for axis, extent, stride in zip((1, 2), window, strides, strict=True):
        extra = max(extent - (x.shape[axis] % stride or stride), 0)
        shape[axis] += extra
        inside.append(slice(extra // 2, extra // 2 + x.shape[axis]))
    padded = np.full_like(x, value, order="C", shape=shape)
    padded[tuple(inside)] = x
    return padded, tuple(inside)
