"""Rotary position embedding."""

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.replay import recordable


@recordable(lambda positions, frequencies, *_: (*positions.shape, len(frequencies)))
def sinusoid(
    positions: np.ndarray,
    frequencies: np.ndarray,
    is_sine: bool,
    dtype: np.dtype,
    magnitude: float = 1.0,
) -> np.ndarray:
    """`magnitude` * the sine or cosine of each position * each frequency: (batch, time, pairs)."""
    angles = positions[..., None] * frequencies  # float64, to stay exact far into a text
    return (magnitude * (np.sin if is_sine else np.cos)(angles)).astype(dtype)


@recordable()
def by_length(short: np.ndarray, long: np.ndarray, last: np.ndarray, limit: int) -> np.ndarray:
    """Of two tables, `short` for the tokens whose sequence's `last` position is below `limit`."""
    return np.where(last[..., None] < limit, short, long)


@recordable()
@dispatched
def rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, heads: int) -> np.ndarray:
    """Rotate channels i and i + pairs of the first `heads` heads by angle i; copy the rest.

    x is (batch, time, all heads, head_dim), and cos and sin are (batch, time, pairs).
    """
    pairs = cos.shape[-1]
    cos, sin = cos[:, :, None], sin[:, :, None]
    first, second = x[:, :, :heads, :pairs], x[:, :, :heads, pairs : 2 * pairs]
    result = x.copy()
    result[:, :, :heads, :pairs] = first * cos - second * sin
    result[:, :, :heads, pairs : 2 * pairs] = second * cos + first * sin
    return result
