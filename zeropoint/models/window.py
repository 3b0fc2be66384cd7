"""The cache of a sliding window, which stops growing a little past the window's length."""

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.functional import concatenate
from zeropoint.functional.attention import cached_attention
from zeropoint.kernels.numpy.window import slide
from zeropoint.models.cache import KVCache


class WindowCache(KVCache):
    """The keys and values of each row's tokens from number `dropped` on.

    Past the window it has `spare` places for new tokens, so that old ones are seldom moved.
    """

    rewinds = False

    def __init__(self, batch_size: int, kv_heads: int, head_dim: int, window: int) -> None:
        super().__init__(batch_size, kv_heads, head_dim)
        self.dropped = np.zeros(batch_size, np.int64)
        self.window, self.spare = window, max(window // 4, 16)

    def reserve(self, length: int) -> None:
        super().reserve(min(length, self.window + self.spare))

    def attend(
        self, qkv: Tensor, start: np.ndarray, count: np.ndarray, scale: float | None
    ) -> Tensor:
        """Take in each row's first `count` tokens, `spare` at a time, and give their attention."""
        keys, values, spare, time = self.keys, self.values, self.spare, qkv.shape[1]
        if time <= spare:
            place = slide(start, count, keys, values, self.dropped, self.window)
            return cached_attention(qkv, keys, values, place, count, scale, self.window)
        parts = []
        for first in range(0, time, spare):
            before, after = np.minimum(count, first), np.minimum(count, first + spare)
            chunk = qkv[:, first : first + spare]
            parts.append(self.attend(chunk, start + before, after - before, scale))
        return concatenate(parts, axis=1)
