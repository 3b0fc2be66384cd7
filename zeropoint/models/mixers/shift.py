"""A learned token shift in front of any mixer.

A key that tells of the previous token lets one layer find what followed something, for which a
plain Transformer needs two.
"""

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.functional.slots import token_shift
from zeropoint.models.mixers import Mixer, State
from zeropoint.models.span import ForwardContext


class ShiftedState:
    """The inner mixer's state, and each row's latest keys and values."""

    rewinds = False

    def __init__(self, inner: State, latest: np.ndarray) -> None:
        self.inner, self.latest = inner, latest

    @property
    def nbytes(self) -> int:
        return self.inner.nbytes + self.latest.nbytes

    def reserve(self, length: int) -> None:
        self.inner.reserve(length)


class Shifted(Mixer):
    """Blends each head's key and value with the previous token's, then runs `inner`."""

    def __init__(self, inner: Mixer, kv_heads: int, head_dim: int) -> None:
        self.inner, self.shape = inner, (2 * kv_heads, head_dim)
        # Keys start half way to the previous token's, and values as they are.
        self.shift = self.add_weight(
            "shift", (2 * kv_heads,), lambda *_: np.repeat([0.5, 0], kv_heads)
        )

    def new_state(self, batch_size: int) -> ShiftedState:
        latest = np.zeros((batch_size, *self.shape), np.float32)
        return ShiftedState(self.inner.new_state(batch_size), latest)

    def forward(
        self, qkv: Tensor, x: Tensor, span: ForwardContext, state: ShiftedState | None
    ) -> Tensor:
        if state is None:
            nothing = np.zeros((len(qkv), *self.shape), qkv.dtype)
            return self.inner(token_shift(qkv, self.shift, nothing), x, span, None)
        shifted = token_shift(qkv, self.shift, state.latest)
        rows = np.flatnonzero(span.count)
        state.latest[rows] = qkv.data[rows, span.count[rows] - 1, -self.shift.size :]
        return self.inner(shifted, x, span, state.inner)
