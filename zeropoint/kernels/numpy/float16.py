"""A cache's keys and values in float16. They are widened to float32 before any arithmetic.

A number that float16 can't hold is stored as NaN, which reaches the logits. Infinity would not do:
a score of minus infinity only hides its key.
"""

import numpy as np

from zeropoint.kernels.dispatch import dispatched

FLOAT16 = np.dtype(np.float16)


def stored_like(values: np.ndarray, cache: np.ndarray) -> np.ndarray:
    """`values`, ready to be assigned to a part of `cache`."""
    if cache.dtype != FLOAT16 or values.dtype == FLOAT16:
        return values
    with np.errstate(over="ignore"):
        result = values.astype(FLOAT16)
    result[np.isinf(result)] = np.nan
    return result


def widened(stored: np.ndarray) -> np.ndarray:
    """A float32 copy of a float16 array. Any other is returned as it is."""
    if stored.dtype != FLOAT16:
        return stored
    widen_into(result := np.empty(stored.shape, np.float32, like=stored), stored)
    return result


@dispatched
def widen_into(out: np.ndarray, stored: np.ndarray) -> None:
    out[...] = stored
