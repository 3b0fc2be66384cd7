"""A short causal convolution over time, with a filter for each channel.

x is (batch, time, channels), and the weight is (channels, 1, taps), as on the Hub. The last tap
reads the token itself.
"""

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.replay import recordable


@recordable()
@dispatched
def causal_conv(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, past: np.ndarray, count: np.ndarray
) -> np.ndarray:
    """`past` has the taps - 1 inputs before x, and moves on by each row's `count`."""
    time, taps = x.shape[1], weight[:, 0].T.copy()
    inputs = np.concatenate([past, x], axis=1)
    result = x * taps[-1]
    for index, tap in enumerate(taps[:-1]):
        result += inputs[:, index : index + time] * tap
    if bias is not None:
        result += bias
    past[...] = inputs[np.arange(len(x))[:, None], count[:, None] + np.arange(len(taps) - 1)]
    return result


def causal_conv_backward(
    gradient: np.ndarray, x: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of x and of the weight, for sequences with nothing before them."""
    time, taps = x.shape[1], weight[:, 0].T.copy()
    grad_x, grad_weight = np.zeros_like(x), np.zeros_like(weight)
    for lag in range(min(len(taps), time)):
        later = gradient[:, lag:]
        grad_x[:, : time - lag] += later * taps[-1 - lag]
        grad_weight[:, 0, -1 - lag] = np.einsum("btc,btc->c", later, x[:, : time - lag])
    return grad_x, grad_weight
