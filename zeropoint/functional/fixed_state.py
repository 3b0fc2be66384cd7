"""Operations that read earlier tokens through a state of fixed size.

Given a state and each row's count of real tokens, they advance it, and there is no gradient.
Without, the sequences start here.
"""

import numpy as np

from zeropoint.autograd import Tensor, record
from zeropoint.autograd.tensor import constant
from zeropoint.kernels.numpy import convolution
from zeropoint.kernels.numpy import delta_rule as delta


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, past: np.ndarray | None, count: np.ndarray
) -> Tensor:
    """Filter each channel of (batch, time, channels) over time, by a weight (channels, 1, taps)."""
    arguments = inputs, taps, _ = x.data, weight.data, None if bias is None else bias.data
    if past is not None:
        return constant(convolution.causal_conv(*arguments, past, count))

    def backward(gradient: np.ndarray) -> tuple[np.ndarray, ...]:
        return *convolution.causal_conv_backward(gradient, inputs, taps), gradient

    past = np.zeros((len(inputs), taps.shape[2] - 1, len(taps)), x.dtype, like=inputs)
    return record(convolution.causal_conv(*arguments, past, count), (x, weight, bias), backward)


def gated_delta_rule(
    qkv: Tensor,
    gates: Tensor,
    log_rate: Tensor,
    bias: Tensor,
    shape: tuple[int, int, int],
    state: np.ndarray | None,
    count: np.ndarray,
) -> Tensor:
    """See kernels/numpy/delta_rule.py. `shape` is one row's state: (heads, key_dim, value_dim)."""
    arrays = qkv.data, gates.data, log_rate.data, bias.data
    if state is not None:
        return constant(delta.delta_rule(*arrays, state, count))

    def backward(gradient: np.ndarray) -> tuple[np.ndarray, ...]:
        return delta.delta_rule_backward(gradient, *arrays, shape[1])

    state = np.zeros((len(qkv), *shape), qkv.dtype, like=qkv.data)
    whole = np.full(len(qkv), qkv.shape[1])
    return record(delta.delta_rule(*arrays, state, whole), (qkv, gates, log_rate, bias), backward)
