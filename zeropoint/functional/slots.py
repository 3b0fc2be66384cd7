"""The operations of a slot model. They trust their callers, the mixers, with the shapes."""

from collections.abc import Sequence

import numpy as np

from zeropoint.autograd import Tensor, record
from zeropoint.autograd.graph import grad_enabled
from zeropoint.kernels.numpy import slot_attention as kernels
from zeropoint.kernels.numpy.slots import Layout


def slot_attention(
    qkv: Tensor, gates: Tensor, terms: Sequence[Tensor], metric: np.ndarray, layout: Layout
) -> Tensor:
    """Causal attention over slots and a window: (batch, time, heads * head_dim).

    qkv is (batch, time, heads + 2 * kv_heads, head_dim), and `gates` (batch, time, kv_heads) is
    each token's log mass before it is bounded. `terms` are those of `kernels.Terms`.
    """
    inputs = (qkv, gates, *terms)
    arrays = qkv.data, gates.data, kernels.Terms(*(term.data for term in terms)), metric, layout
    trace: kernels.Trace = []

    def backward(gradient: np.ndarray) -> tuple[np.ndarray, ...]:
        return kernels.slot_attention_backward(gradient, *arrays, trace)

    needed = grad_enabled.get() and any(tensor.requires_grad for tensor in inputs)
    return record(kernels.slot_attention(*arrays, trace if needed else None), inputs, backward)


def token_shift(qkv: Tensor, shares: Tensor, before: np.ndarray) -> Tensor:
    """Move each head's key and value towards the previous token's, by `shares` (2 * kv_heads,).

    `before` (batch, 2 * kv_heads, head_dim) stands for the token before the first.
    """
    share, shifted = shares.data[:, None], np.s_[:, :, -shares.size :]
    current = qkv.data[shifted]
    step = np.concatenate([before[:, None], current[:, :-1]], axis=1) - current
    result = qkv.data.copy()
    result[shifted] += share * step

    def backward(gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        to_qkv, moved = gradient.copy(), share * gradient[shifted]
        to_qkv[shifted] -= moved
        to_qkv[shifted][:, :-1] += moved[:, 1:]
        return to_qkv, np.einsum("bthd,bthd->h", gradient[shifted], step)

    return record(result, (qkv, shares), backward)
