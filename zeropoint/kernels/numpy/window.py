"""Making room in the cache of a sliding window."""

import numpy as np

from zeropoint.kernels.replay import recordable

_UNUSABLE = 1 << 60


@recordable()
def slide(
    start: np.ndarray,
    count: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    dropped: np.ndarray,
    keep: int,
) -> np.ndarray:
    """Where in the arrays each row's `count` new tokens go, which follow `start` earlier ones.

    A row's arrays begin with its token number `dropped`. If the new tokens wouldn't fit, its last
    `keep` are moved to the front.
    """
    for row in np.flatnonzero(start - dropped + count > keys.shape[2]):
        held, dropped[row] = start[row] - dropped[row], _UNUSABLE  # in case of Ctrl+C
        for array in keys, values:
            array[row, :, :keep] = array[row, :, held - keep : held]
        dropped[row] = start[row] - keep
    return start - dropped
