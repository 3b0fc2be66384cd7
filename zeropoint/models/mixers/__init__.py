"""Mixers: the part of a layer through which a token reads earlier tokens."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

from zeropoint.autograd import Tensor
from zeropoint.models.span import ForwardContext
from zeropoint.nn import Module


class State(Protocol):
    """What one mixer remembers between calls."""

    rewinds: (
        bool  # Whether a smaller `ForwardContext.start` is enough to forget the tokens after it.
    )

    @property
    def nbytes(self) -> int: ...

    def reserve(self, length: int) -> None:
        """Make room for sequences of `length` tokens."""


class Mixer(Module, ABC):
    """The interface between the decoder and a way of remembering."""

    @abstractmethod
    def new_state(self, batch_size: int) -> State:
        """The state before any token."""

    @abstractmethod
    def forward(self, qkv: Tensor, x: Tensor, span: ForwardContext, state: Any) -> Tensor:
        """Mix (batch, time, heads + 2 * kv_heads, head_dim) into (batch, time, heads * head_dim).

        Queries and keys have their positions already. x is the layer's normalised input. With a
        state, which is advanced, no gradient is needed. Without, the sequences start here.
        """
