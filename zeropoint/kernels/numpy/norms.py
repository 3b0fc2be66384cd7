"""Normalisation over the last axis. RMSNorm is LayerNorm without the centring."""

import numpy as np

from zeropoint.kernels.arrays import vecdot
from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.replay import recordable


@recordable()
@dispatched
def normalize(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    eps: float,
    centre: bool,
    offset: float = 0.0,
) -> np.ndarray:
    """c / sqrt(mean(c^2) + eps) * (offset + weight) + bias. c is x, less its mean if `centre`."""
    result, _ = _standardize(x, eps, centre)
    result *= offset + weight if offset else weight
    if bias is not None:
        result += bias
    return result


@dispatched
def normalize_backward(
    gradient: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float, centre: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of x and of the weight."""
    unit, std = _standardize(x, eps, centre)
    grad_weight = (gradient * unit).reshape(-1, len(weight)).sum(axis=0)
    grad_x = gradient * weight
    grad_x -= unit * (vecdot(grad_x, unit)[..., None] / len(weight))
    if centre:
        grad_x -= grad_x.mean(axis=-1, keepdims=True)
    grad_x /= std
    return grad_x, grad_weight


def _standardize(x: np.ndarray, eps: float, centre: bool) -> tuple[np.ndarray, np.ndarray]:
    if centre:
        x = x - x.mean(axis=-1, keepdims=True)
    std = np.sqrt(vecdot(x, x) / x.shape[-1] + eps)[..., None]
    return x / std, std
