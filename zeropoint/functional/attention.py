"""Attention: causal on packed queries, keys and values, or under any mask."""

import math

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.autograd import Tensor, TensorLike, as_tensor, record
from zeropoint.autograd.tensor import constant
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.functional.checks import shape_error
from zeropoint.functional.random import check_rate, generator
from zeropoint.kernels.arrays import asarray, beside
from zeropoint.kernels.numpy import attention as kernels
from zeropoint.kernels.numpy import cached_attention as cached
from zeropoint.kernels.numpy.attention import softmax_backward_in_place
from zeropoint.kernels.numpy.rope import rope as rope_kernel
from zeropoint.kernels.numpy.rope import sinusoid


def rope_tables(
    positions: np.ndarray, frequencies: np.ndarray, dtype: np.dtype, magnitude: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """The cos and sin that `rope` takes, for (batch, time) positions."""
    cos, sin = (sinusoid(positions, frequencies, sine, dtype, magnitude) for sine in (False, True))
    return cos, sin


def rope(x: TensorLike, cos: np.ndarray, sin: np.ndarray, heads: int | None = None) -> Tensor:
    """Rotary positions: in the first `heads` heads, rotate channels i and i + pairs by angle i.

    x is (batch, time, all heads, head_dim). cos and sin are (batch, time, pairs), where pairs is
    at most half of head_dim. By default every head is rotated.
    """
    x = as_tensor(x)
    shape = x.data.shape
    if (
        len(shape) != 4
        or not cos.shape[:-1] == sin.shape[:-1] == shape[:2]
        or not cos.shape[2] == sin.shape[2] <= shape[3] // 2
    ):
        raise shape_error("rope", x=x, cos=cos, sin=sin)
    cos, sin = beside(cos, x.data), beside(sin, x.data)
    rotated = shape[2] if heads is None else min(heads, shape[2])

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (rope_kernel(gradient, cos, -sin, rotated),)

    return record(rope_kernel(x.data, cos, sin, rotated), (x,), backward)


def causal_attention(
    qkv: TensorLike,
    kv_heads: int | None = None,
    dropout: float = 0.0,
    rng: np.random.Generator | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
) -> Tensor:
    """softmax(scale * q k^T) v, where each position sees itself and those before it.

    `scale` is 1 / sqrt(head_dim) by default. With `window`, a position sees only that many.

    qkv is (batch, time, heads + 2 * kv_heads, head_dim): queries, then keys, then values. By
    default each is a third. The result is (batch, time, heads * head_dim).
    """
    qkv = as_tensor(qkv)
    packed = qkv.data
    count = packed.shape[2] if packed.ndim == 4 else 0
    shared = count // 3 if kv_heads is None else kv_heads
    if not 0 < 3 * shared <= count or count % shared:
        raise ZeroPointError(
            "causal_attention needs shape (batch, time, heads + 2 * kv_heads, head_dim), with "
            f"heads a multiple of kv_heads. It got {packed.shape} and kv_heads={shared}."
        )
    seed = int(generator(rng).integers(2**63)) if check_rate(dropout) else 0
    settings = shared, *_scale_and_window(packed, scale, window), dropout, seed

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (kernels.attention_backward(gradient, packed, *settings),)

    return record(kernels.attention(packed, *settings), (qkv,), backward)


def cached_attention(
    qkv: Tensor,
    keys: np.ndarray,
    values: np.ndarray,
    start: np.ndarray,
    count: np.ndarray,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """The same after the tokens of a KV cache, which is advanced. There is no gradient."""
    settings = _scale_and_window(qkv.data, scale, window)
    return constant(cached.cached_attention(qkv.data, keys, values, start, count, *settings))


def _scale_and_window(
    qkv: np.ndarray, scale: float | None, window: int | None
) -> tuple[float, int]:
    return (
        qkv.shape[-1] ** -0.5 if scale is None else checks.number("scale", scale),
        kernels.NO_WINDOW if window is None else checks.integer("window", window),
    )


def masked_attention(
    queries: TensorLike,
    keys: TensorLike,
    values: TensorLike,
    mask: ArrayLike | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """softmax(q k^T / sqrt(head_dim)) v, for arguments of shape (batch, time, heads, head_dim).

    `mask` is (batch, queries, keys), where the first two may be 1, and true where a query may
    look. A query that may look nowhere gets zeros.
    """
    inputs = [as_tensor(x) for x in (queries, keys, values)]
    allowed = None if mask is None else asarray(mask, bool)
    if not _fit([x.shape for x in inputs], allowed):
        raise shape_error("attention", queries=queries, keys=keys, values=values, mask=allowed)
    q, k, v = (x.data.swapaxes(1, 2) for x in inputs)
    scale = 1 / math.sqrt(q.shape[-1])
    weights = np.matmul(q * scale, k.mT, order="C")
    if allowed is not None and not allowed.all():
        np.copyto(weights, -np.inf, where=beside(~allowed[:, None], weights))
    if weights.size:
        weights -= np.maximum(weights.max(axis=-1, keepdims=True), np.finfo(weights.dtype).min)
    np.exp(weights, out=weights)
    weights /= np.maximum(weights.sum(axis=-1, keepdims=True), 1)  # Below 1 only if all is masked.
    kept = None
    if check_rate(dropout):
        draws = generator().random(weights.shape, np.float32)
        kept = beside(draws >= dropout, weights) / weights.dtype.type(1 - dropout)
    used = weights if kept is None else weights * kept

    def backward(gradient: np.ndarray) -> list[np.ndarray]:
        gradient = gradient.swapaxes(1, 2)
        grad_scores = np.matmul(gradient, v.mT, order="C", dtype=weights.dtype)
        if kept is not None:
            grad_scores *= kept
        softmax_backward_in_place(grad_scores, weights)
        shares = grad_scores @ k * scale, grad_scores.mT @ q * scale, used.mT @ gradient
        return [share.swapaxes(1, 2) for share in shares]

    return record((used @ v).swapaxes(1, 2), inputs, backward)


def _fit(shapes: list[tuple[int, ...]], mask: np.ndarray | None) -> bool:
    q, k, v = shapes
    if not len(q) == len(k) == len(v) == 4 or k[:3] != v[:3] or (q[0], q[2:]) != (k[0], k[2:]):
        return False
    return mask is None or (
        mask.shape[2:] == (k[1],) and mask.shape[0] in (1, q[0]) and mask.shape[1] in (1, q[1])
    )
