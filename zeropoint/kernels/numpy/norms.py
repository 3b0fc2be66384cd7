"""Normalisation over the last axis. RMSNorm is LayerNorm without the centring."""

import numpy as np

from zeropoint.kernels.dispatch import dispatched


@dispatched
def normalize(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, eps: float, centre: bool
) -> np.ndarray:
    """c / sqrt(mean(c^2) + eps) * weight + bias, where c is x, less its mean if `centre`."""
    result, _ = _standardize(x, eps, centre)
    result *= weight
    if bias is not None:
        result += bias
    return result


@dispatched
def normalize_backward(
    gradient: np.ndarray, x: np.ndarray, weight: np.ndarray, eps: float, centre: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of x and of the weight."""
    unit, spread = _standardize(x, eps, centre)
    to_weight = (gradient * unit).reshape(-1, len(weight)).sum(axis=0)
    to_x = gradient * weight
    to_x -= unit * (np.vecdot(to_x, unit)[..., None] / len(weight))
    if centre:
        to_x -= to_x.mean(axis=-1, keepdims=True)
    to_x /= spread
    return to_x, to_weight


def _standardize(x: np.ndarray, eps: float, centre: bool) -> tuple[np.ndarray, np.ndarray]:
    if centre:
        x = x - x.mean(axis=-1, keepdims=True)
    spread = np.sqrt(np.vecdot(x, x) / x.shape[-1] + eps)[..., None]
    return x / spread, spread
