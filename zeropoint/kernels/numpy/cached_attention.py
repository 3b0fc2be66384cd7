"""Attention of new tokens to a KV cache. They arrive packed as attention.py describes."""

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.numpy.attention import blocks, mixed_shape, ungroup, unpack
from zeropoint.kernels.numpy.float16 import stored_like, widened
from zeropoint.kernels.replay import recordable


@recordable(lambda qkv, keys, *_: mixed_shape(qkv, keys.shape[1]))
@dispatched
def cached_attention(
    qkv: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    start: np.ndarray,
    count: np.ndarray,
    scale: float,
    window: int,
) -> np.ndarray:
    """Append each row's first `count` keys and values at `start`, then attend.

    `keys` and `values` are (batch, kv_heads, capacity, head_dim). Padding gets zeros. If qkv has
    one row and the cache several, it is packed: the first row's tokens, then the second's, and on.
    """
    result, offset = np.zeros(mixed_shape(qkv, keys.shape[1]), qkv.dtype, like=qkv), 0
    for row, (first, new) in enumerate(zip(start.tolist(), count.tolist(), strict=True)):
        own = np.s_[row, :new] if len(qkv) == len(keys) else np.s_[0, offset : offset + new]
        offset += new
        if new == 1:
            visible = np.s_[row, :, max(first + 1 - window, 0) : first + 1]
            _one_token(qkv[own][0], keys[visible], values[visible], scale, result[own][0])
        elif new:
            queries, *added = unpack(qkv[own][None], keys.shape[1], scale)
            own_keys, own_values = (x[row : row + 1, :, : first + new] for x in (keys, values))
            own_keys[:, :, first:], own_values[:, :, first:] = (stored_like(x, keys) for x in added)
            own_keys, own_values = widened(own_keys), widened(own_values)
            mixed = np.empty_like(queries)
            for rows, seen, weights, _ in blocks(queries, own_keys, new, window):
                np.matmul(weights, own_values[seen], out=mixed[rows])
            result[own] = ungroup(mixed, new).reshape(new, -1)
    return result


def _one_token(
    qkv: np.ndarray, keys: np.ndarray, values: np.ndarray, scale: float, out: np.ndarray
) -> None:
    """The same in as few calls as can be, since their number bounds decoding in NumPy."""
    kv_heads, _, head_dim = keys.shape
    added = stored_like(qkv[-2 * kv_heads :], keys)
    keys[:, -1], values[:, -1] = added[:kv_heads], added[kv_heads:]
    weights = qkv[: -2 * kv_heads].reshape(kv_heads, -1, head_dim) @ widened(keys).mT
    weights *= scale
    weights -= weights.max(-1, keepdims=True)
    np.exp(weights, out=weights)
    weights /= np.add.reduce(weights, -1, keepdims=True)
    np.matmul(weights, widened(values), out=out.reshape(kv_heads, -1, head_dim))
