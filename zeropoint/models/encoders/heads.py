"""The layers that sit on an encoder."""

from collections.abc import Callable

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.functional.packed import row_starts
from zeropoint.models.encoders.encoder import Encoder, Parts
from zeropoint.nn import Dropout, Module
from zeropoint.nn.linear import Linear


class Pooler(Module):
    """activation(dense(x)) of each text's first token, [CLS]."""

    def __init__(
        self, parts: Parts, activation: Callable[[Tensor], Tensor] = F.tanh, dropout: float = 0.0
    ) -> None:
        self.dense_proj, self.activation, self.dropout = (
            parts.linear(),
            activation,
            Dropout(dropout),
        )

    def forward(self, hidden: Tensor, mask: np.ndarray) -> Tensor:
        return self.activation(self.dense_proj(self.dropout(hidden[row_starts(mask)])))


class Transform(Module):
    """norm(gelu(dense(x)))."""

    def __init__(self, parts: Parts, approximate: str, bias: bool = True) -> None:
        self.dense_proj, self.transform_norm = parts.linear(bias=bias), parts.norm()
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return self.transform_norm(F.gelu(self.dense_proj(x), self.approximate))


class WordHead(Module):
    """States (tokens, width) to logits (tokens, vocab), through the table of word embeddings."""

    def __init__(self, encoder: Encoder) -> None:
        self.transform, shape = encoder.new_transform(), (encoder.parts.vocab_size,)
        self.bias = self.add_weight("bias", shape, "zeros") if encoder.has_word_bias else None

    def forward(self, hidden: Tensor, words: Tensor) -> Tensor:
        return F.linear(self.transform(hidden), words, self.bias)


class Tagger(Module):
    """States (tokens, width) to logits (tokens, labels)."""

    def __init__(self, encoder: Encoder, labels: int, transform: Module | None) -> None:
        self.transform = encoder.new_tag_transform(transform)
        self.dropout = Dropout(encoder.parts.classifier_dropout)
        self.classifier: Linear = encoder.parts.linear(outputs=labels)

    def forward(self, hidden: Tensor) -> Tensor:
        states = hidden if self.transform is None else self.transform(hidden)
        return self.classifier(self.dropout(states))
