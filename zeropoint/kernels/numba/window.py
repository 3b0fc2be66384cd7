"""Making room in the cache of a sliding window, inside a recorded step."""

import numpy as np

from zeropoint.kernels.numba.jit import compiled
from zeropoint.kernels.numba.pool import launch


def slide(
    start: np.ndarray,
    count: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    dropped: np.ndarray,
    keep: int,
) -> np.ndarray:
    result = np.empty_like(start)
    launch(_slide, start, count, keys.view(np.int16), values.view(np.int16), dropped, keep, result)
    return result


@compiled
def _slide(
    start: np.ndarray,
    count: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    dropped: np.ndarray,
    keep: int,
    out: np.ndarray,
) -> None:
    for row in range(len(start)):
        held = start[row] - dropped[row]
        if held + count[row] > keys.shape[2]:
            for array in keys, values:
                for head in range(array.shape[1]):
                    for index in range(keep):
                        source, target = (
                            array[row, head, held - keep + index],
                            array[row, head, index],
                        )
                        for i in range(len(source)):
                            target[i] = source[i]
            dropped[row] = start[row] - keep
        out[row] = start[row] - dropped[row]
