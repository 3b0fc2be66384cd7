"""The operations of a slot model. They trust their callers, the mixers, with the shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zeropoint.autograd import Tensor, record
from zeropoint.autograd.graph import grad_enabled
from zeropoint.autograd.tensor import constant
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


def cached_slot_attention(
    qkv: Tensor, gates: Tensor, terms: Sequence[Tensor], *rest: Any
) -> Tensor:
    """The same from a memory, which is advanced, with no gradient. The kernel names the `rest`."""
    values = kernels.Terms(*(term.data for term in terms))
    return constant(kernels.cached_slot_attention(qkv.data, gates.data, values, *rest))


def cached_token_shift(
    qkv: Tensor, shares: Tensor, latest: np.ndarray, count: np.ndarray
) -> Tensor:
    """`token_shift` after the keys and values `latest`, which are advanced, with no gradient."""
    return constant(kernels.cached_token_shift(qkv.data, shares.data, latest, count))


def token_shift(qkv: Tensor, shares: Tensor) -> Tensor:
    """Move each head's key and value towards the previous token's, by `shares` (2 * kv_heads,)."""
    share, shifted = shares.data[:, None], np.s_[:, :, -shares.size :]
    result, step = kernels.token_shift(
        qkv.data, shares.data, np.zeros_like(qkv.data[shifted][:, 0])
    )

    def backward(gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        grad_qkv, moved = gradient.copy(), share * gradient[shifted]
        grad_qkv[shifted] -= moved
        grad_qkv[shifted][:, :-1] += moved[:, 1:]
        return grad_qkv, np.einsum("bthd,bthd->h", gradient[shifted], step)

    return record(result, (qkv, shares), backward)
