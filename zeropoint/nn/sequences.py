"""A Transformer's layers, for sequences of shape (batch, time, features)."""

import numpy as np
from numpy.typing import ArrayLike

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.functional.random import check_rate
from zeropoint.kernels.arrays import to_host
from zeropoint.nn import initializers
from zeropoint.nn.activations import Function
from zeropoint.nn.core import Dense, Dropout
from zeropoint.nn.initializers import Initializer, Shape
from zeropoint.nn.layer import SEQUENCE_AXES, Layer
from zeropoint.nn.masks import mask_of
from zeropoint.nn.symbols import ShapeError, title
from zeropoint.nn.weight_lists import Read


class PositionEmbedding(Layer):
    """Adds a learned vector for each position, of which there may be `sequence_length`."""

    _axes, _masking = SEQUENCE_AXES, "keeps"

    def __init__(
        self,
        sequence_length: int,
        initializer: "str | Initializer" = "normal",
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.sequence_length = checks.integer("sequence_length", sequence_length)
        self.initializer = initializers.get(initializer)

    def build(self, input_shape: Shape) -> None:
        shape = self.sequence_length, self._width_of(input_shape)
        self.weight = self.add_weight("weight", shape, self.initializer)

    def forward(self, x: Tensor) -> Tensor:
        x = self._checked(x, self.weight.shape[1])
        if x.shape[1] > self.sequence_length:
            longest = (None, *self.weight.shape)
            raise ShapeError(f"{title(self)} takes up to shape {longest}, and got {x.shape}.")
        return x + self.weight[: x.shape[1]]


class MultiHeadAttention(Layer):
    """Attention from `query` to `value`, or self-attention if there is no `value`.

    Each head has `key_dim` channels, and the result has the shape of `query`. `attention_mask`
    is true where attention is allowed: (batch, keys) for padding, or (batch, queries, keys).
    Masks that the inputs carry apply too.
    """

    _axes, _masking = SEQUENCE_AXES, "keeps"

    def __init__(
        self,
        num_heads: int,
        key_dim: int,
        dropout: float = 0.0,
        use_bias: bool = True,
        use_causal_mask: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.num_heads = checks.integer("num_heads", num_heads)
        self.key_dim = checks.integer("key_dim", key_dim)
        self.dropout, self.use_bias = check_rate(dropout), use_bias
        self.use_causal_mask = use_causal_mask

    def build(self, input_shape: Shape) -> None:
        self.width, inner = self._width_of(input_shape), self.num_heads * self.key_dim
        self.query, self.key, self.value, self.output = (
            Dense(units, use_bias=self.use_bias) for units in (inner, inner, inner, self.width)
        )

    def forward(
        self,
        query: Tensor,
        value: Tensor | None = None,
        key: Tensor | None = None,
        attention_mask: ArrayLike | None = None,
        use_causal_mask: bool = False,
    ) -> Tensor:
        query = self._checked(query, self.width)
        value = query if value is None else self._checked(value)
        key = value if key is None else self._checked(key)
        mask = None if attention_mask is None else np.asarray(to_host(attention_mask), bool)
        if mask is not None and mask.ndim == 2:
            mask = mask[:, None]
        for x, across in (query, 2), (value, 1), (key, 1):
            if (real := mask_of(x)) is not None:
                real = np.expand_dims(real, across)
                mask = real if mask is None else mask & real
        if use_causal_mask or self.use_causal_mask:
            causal = np.tri(query.shape[1], key.shape[1], dtype=bool)[None]
            mask = causal if mask is None else mask & causal
        queries, keys, values = (
            projection(x).reshape(*x.shape[:2], self.num_heads, self.key_dim)
            for projection, x in ((self.query, query), (self.key, key), (self.value, value))
        )
        attended = F.masked_attention(queries, keys, values, mask, self.dropout * self.training)
        return self.output(attended.reshape(*query.shape[:2], -1))

    def _keras_layout(self, read: Read) -> list[np.ndarray]:
        """Keras has an axis for the heads."""
        heads = self.num_heads, self.key_dim
        inner = [x for p in (self.query, self.key, self.value) for x in p._keras_layout(read)]
        kernel, *bias = self.output._keras_layout(read)
        return [
            *(x.reshape(*x.shape[:-1], *heads) for x in inner),
            kernel.reshape(*heads, -1),
            *bias,
        ]


class FeedForward(Layer):
    """A Transformer's MLP: out to `hidden_units`, through the activation, and back again."""

    _masking = "keeps"

    def __init__(
        self,
        hidden_units: int,
        activation: str | Function = "gelu",
        dropout: float = 0.0,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.hidden = Dense(checks.integer("hidden_units", hidden_units), activation)
        self.dropout = Dropout(dropout)

    def build(self, input_shape: Shape) -> None:
        self.output = Dense(self._width_of(input_shape))

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.dropout(self.hidden(self._checked(x, self.output.units))))
