"""Rotary position embedding in one pass."""

import numpy as np

from zeropoint.kernels.numba.jit import as_rows, compiled
from zeropoint.kernels.numba.pool import launch


def sinusoid(
    positions: np.ndarray,
    frequencies: np.ndarray,
    is_sine: bool,
    dtype: np.dtype,
    magnitude: float = 1.0,
) -> np.ndarray:
    result = np.empty((*positions.shape, len(frequencies)), dtype)
    launch(_sinusoid, positions.ravel(), frequencies, is_sine, magnitude, as_rows(result))
    return result


def by_length(short: np.ndarray, long: np.ndarray, last: np.ndarray, limit: int) -> np.ndarray:
    result = np.empty_like(short)
    launch(_by_length, as_rows(short), as_rows(long), last.ravel(), limit, as_rows(result))
    return result


def rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, heads: int) -> np.ndarray:
    result = np.empty(x.shape, np.float32)
    tables = (table.ravel() for table in (cos, sin))
    launch(_rope, as_rows(x), *tables, cos.shape[2], heads, x.shape[2], as_rows(result))
    return result


@compiled
def _sinusoid(
    positions: np.ndarray, frequencies: np.ndarray, is_sine: bool, magnitude: float, out: np.ndarray
) -> None:
    for token in range(len(positions)):
        for i in range(len(frequencies)):
            angle = positions[token] * frequencies[i]
            out[token, i] = magnitude * (np.sin(angle) if is_sine else np.cos(angle))


@compiled
def _by_length(
    short: np.ndarray, long: np.ndarray, last: np.ndarray, limit: int, out: np.ndarray
) -> None:
    for token in range(len(out)):
        for i in range(out.shape[1]):
            out[token, i] = short[token, i] if last[token] < limit else long[token, i]


@compiled
def _rope(
    x: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    pairs: int,
    heads: int,
    all_heads: int,
    out: np.ndarray,
) -> None:
    """Each row of x is one head of one token."""
    for token in range(len(x) // all_heads):
        c, s = cos[token * pairs :], sin[token * pairs :]
        for head in range(all_heads):
            row, result = x[token * all_heads + head], out[token * all_heads + head]
            for i in range(len(row)):
                result[i] = row[i]
            first, second = result[:pairs], result[pairs:]
            for i in range(pairs if head < heads else 0):
                a, b = first[i], second[i]
                first[i], second[i] = a * c[i] - b * s[i], b * c[i] + a * s[i]
