"""Normalisation over the last axis, and over any axes for the batch and group norms."""

import numpy as np

from zeropoint.autograd import Tensor, TensorLike, as_tensor, record
from zeropoint.functional.checks import shape_error
from zeropoint.kernels.numpy import norms as kernels


def rms_norm(x: TensorLike, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight."""
    return _normalize(as_tensor(x), weight, None, eps, False)


def offset_rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (offset + weight)."""
    return _normalize(x, weight, None, eps, False, offset)


def layer_norm(
    x: TensorLike, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""
    return _normalize(as_tensor(x), weight, bias, eps, True)


def _normalize(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float = 0.0
) -> Tensor:
    values, scale, shift = x.data, weight.data, None if bias is None else bias.data
    if values.shape[-1:] != scale.shape or (shift is not None and shift.shape != scale.shape):
        raise shape_error("a norm", x=x, weight=weight, bias=bias)

    def backward(gradient: np.ndarray) -> tuple[np.ndarray, ...]:
        return *kernels.normalize_backward(gradient, values, offset + scale, eps, centre), gradient

    result = kernels.normalize(values, scale, shift, eps, centre, offset)
    return record(result, (x, weight, bias), backward)


def standardize(x: TensorLike, axes: tuple[int, ...], eps: float = 1e-5) -> Tensor:
    """(x - mean) / sqrt(variance + eps), with both taken over `axes`."""
    x = as_tensor(x)
    result = x.data - x.data.mean(axes, keepdims=True)
    spread = np.sqrt((result * result).mean(axes, keepdims=True) + eps)
    result /= spread

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        grad_x = gradient - gradient.mean(axes, keepdims=True)
        grad_x -= result * (gradient * result).mean(axes, keepdims=True)
        grad_x /= spread
        return (grad_x,)

    return record(result, (x,), backward)
