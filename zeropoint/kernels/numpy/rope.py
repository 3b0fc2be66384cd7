"""Rotary position embedding."""

import numpy as np

from zeropoint.kernels.dispatch import dispatched


@dispatched
def rotate(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, heads: int) -> np.ndarray:
    """Turn channels i and i + pairs of the first `heads` heads by angle i. The rest is copied.

    x is (batch, time, all heads, head_dim), and cos and sin are (batch, time, pairs).
    """
    pairs = cos.shape[-1]
    cos, sin = cos[:, :, None], sin[:, :, None]
    first, second = x[:, :, :heads, :pairs], x[:, :, :heads, pairs : 2 * pairs]
    result = x.copy()
    result[:, :, :heads, :pairs] = first * cos - second * sin
    result[:, :, :heads, pairs : 2 * pairs] = second * cos + first * sin
    return result
