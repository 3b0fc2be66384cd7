"""The short causal convolution, in one pass over memory."""

import numpy as np
from numpy import float32

from zeropoint.base.threads import thread_count
from zeropoint.kernels.numba.jit import NOTHING, compiled, helper
from zeropoint.kernels.numba.pool import launch_parts


def causal_conv(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, past: np.ndarray, count: np.ndarray
) -> np.ndarray:
    result, parts = np.empty(x.shape, float32), thread_count()
    scratch = np.empty((weight.shape[2], len(weight)), float32)
    inputs = *map(np.ascontiguousarray, (x, weight)), NOTHING if bias is None else bias
    launch_parts(_causal_conv, parts, *inputs, past, count, scratch, result)
    return result


@compiled
def _causal_conv(
    part: int,
    parts: int,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    past: np.ndarray,
    count: np.ndarray,
    taps: np.ndarray,
    out: np.ndarray,
) -> None:
    """Each part takes some channels. It first turns their weights, so that loops run along them."""
    first, last, kept = (
        len(weight) * part // parts,
        len(weight) * (part + 1) // parts,
        len(taps) - 1,
    )
    for tap in range(len(taps)):
        turned, stored = taps[tap, first:last], weight[first:last]
        for i in range(len(turned)):
            turned[i] = stored[i, 0, tap]
    for row in range(len(x)):
        for time in range(x.shape[1]):
            result, offset = out[row, time, first:last], bias[first:last]
            for i in range(len(result)):
                result[i] = offset[i] if len(bias) else float32(0)
            for tap in range(len(taps)):
                inputs = _input_at(past[row], x[row], time + tap)[first:last]
                factors = taps[tap, first:last]
                for i in range(len(result)):
                    result[i] += factors[i] * inputs[i]
        for index in range(kept):
            inputs = _input_at(past[row], x[row], count[row] + index)[first:last]
            result = past[row, index, first:last]
            for i in range(len(result)):
                result[i] = inputs[i]


@helper
def _input_at(past: np.ndarray, x: np.ndarray, index: int) -> np.ndarray:
    """A row of `past` and `x` laid end to end."""
    return past[index] if index < len(past) else x[index - len(past)]
