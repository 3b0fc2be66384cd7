"""BERT's encoder and the heads that sit on it.

Hidden states are packed: (tokens, width), the real tokens of each row after those of the row
before. Only attention sees padding, so a batch of unequal texts costs no more than its tokens.
"""

import re

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor, record
from zeropoint.base.settings import Settings
from zeropoint.hub.tensors import TensorFiles
from zeropoint.models.architectures import MOST_LAYERS, MOST_WIDTH
from zeropoint.models.mlp import GeluMlp, gelu_form
from zeropoint.models.weights import WeightNames
from zeropoint.nn import Embedding, Module
from zeropoint.nn.initializers import normal
from zeropoint.nn.linear import Linear
from zeropoint.nn.norms import LayerNorm
from zeropoint.nn.recompute import recomputed_layer

DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "initializer_range": 0.02,
    "layer_norm_eps": 1e-12,
}


class Encoder(Module):
    """Ids (batch, time), of which `real` marks those that aren't padding, to packed states."""

    def __init__(self, config: Settings) -> None:
        config.only(position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
        self.width = config.integer("hidden_size", most=MOST_WIDTH)
        self.context = config.integer("max_position_embeddings", least=4)
        initializer = normal(config.number("initializer_range"))
        self.words = Embedding(config.integer("vocab_size"), self.width, initializer)
        self.positions = Embedding(self.context, self.width, initializer)
        self.segments = Embedding(config.integer("type_vocab_size"), self.width, initializer)
        self.embedding_norm = _norm(config)
        depth = config.integer("num_hidden_layers", most=MOST_LAYERS)
        self.layers = [Layer(config) for _ in range(depth)]
        self.dropout = config.number("hidden_dropout_prob", below=1)
        self.recompute = False  # Whether training keeps only each layer's input.

    def forward(
        self, ids: np.ndarray, real: np.ndarray, segments: np.ndarray | None = None
    ) -> Tensor:
        x = self.words(ids[real]) + self.segments([0] if segments is None else segments[real])
        x = self.embedding_norm(x + self.positions(np.nonzero(real)[1]))
        x = F.dropout(x, self.dropout, self.training)
        saves_memory = self.training and self.recompute
        for layer in self.layers:
            x = recomputed_layer(layer, x, real) if saves_memory else layer(x, real)
        return x


class Layer(Module):
    """norm(x + attention(x)), then norm(x + mlp(x)). Every token sees all of its text."""

    def __init__(self, config: Settings) -> None:
        width, self.heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        if width % self.heads:
            config.refuse("num_attention_heads", f"it must divide hidden_size, {width}")
        hidden = config.integer("intermediate_size", most=4 * MOST_WIDTH)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (_dense(config) for _ in range(4))
        self.attention_norm = _norm(config)
        initializer = normal(config.number("initializer_range"))
        self.mlp = GeluMlp(
            Linear(width, hidden, True, initializer),
            gelu_form(config, "hidden_act"),
            Linear(hidden, width, True, initializer),
        )
        self.mlp_norm = _norm(config)
        self.dropout = config.number("hidden_dropout_prob", below=1)
        self.attention_dropout = config.number("attention_probs_dropout_prob", below=1)

    def forward(self, x: Tensor, real: np.ndarray) -> Tensor:
        rate = self.dropout * self.training
        x = self.attention_norm(x + F.dropout(self.o_proj(self._attend(x, real)), rate))
        return self.mlp_norm(x + F.dropout(self.mlp(x), rate))

    def _attend(self, x: Tensor, real: np.ndarray) -> Tensor:
        q, k, v = (
            unpack(projection(x), real).reshape(*real.shape, self.heads, -1)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        mask = None if real.all() else real[:, None]
        mixed = F.masked_attention(q, k, v, mask, self.attention_dropout * self.training)
        return pack(mixed, real).reshape(x.shape)


class Pooler(Module):
    """tanh(dense(x)) of each row's first token, [CLS]: what a classifier reads."""

    def __init__(self, config: Settings) -> None:
        self.dense_proj = _dense(config)

    def forward(self, hidden: Tensor, real: np.ndarray) -> Tensor:
        return F.tanh(self.dense_proj(hidden[row_starts(real)]))


class WordHead(Module):
    """States (..., width) to logits (..., vocab), through the table of word embeddings."""

    def __init__(self, config: Settings) -> None:
        config.only(tie_word_embeddings=True)
        self.transform = Transform(config)
        self.bias = self.add_weight("bias", (config.integer("vocab_size"),), "zeros")

    def forward(self, hidden: Tensor, words: Tensor) -> Tensor:
        return F.linear(self.transform(hidden), words, self.bias)


class Transform(Module):
    """norm(gelu(dense(x)))."""

    def __init__(self, config: Settings) -> None:
        self.dense_proj, self.transform_norm = _dense(config), _norm(config)
        self.approximate = gelu_form(config, "hidden_act")

    def forward(self, x: Tensor) -> Tensor:
        return self.transform_norm(F.gelu(self.dense_proj(x), self.approximate))


def pack(x: Tensor, real: np.ndarray) -> Tensor:
    """(batch, time, ...) to (tokens, ...), without the padding."""

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (_padded(gradient, real),)

    return record(x.data[real], (x,), backward)


def unpack(x: Tensor, real: np.ndarray) -> Tensor:
    """(tokens, ...) to (batch, time, ...), with zeros for padding."""

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (gradient[real],)

    return record(_padded(x.data, real), (x,), backward)


def row_starts(real: np.ndarray) -> np.ndarray:
    """Where each row begins among the packed tokens."""
    lengths = real.sum(axis=1)
    return lengths.cumsum() - lengths


def _padded(packed: np.ndarray, real: np.ndarray) -> np.ndarray:
    shape = (*real.shape, *packed.shape[1:])
    if len(packed) == real.size:
        return packed.reshape(shape)
    result = np.zeros(shape, packed.dtype)
    result[real] = packed
    return result


def _dense(config: Settings) -> Linear:
    width = config.integer("hidden_size")
    return Linear(width, width, True, normal(config.number("initializer_range")))


def _norm(config: Settings) -> LayerNorm:
    return LayerNorm(config.integer("hidden_size"), config.number("layer_norm_eps", below=1))


PREFIX = "bert."

_RENAMES = {
    "words.": "embeddings.word_embeddings.",
    "positions.": "embeddings.position_embeddings.",
    "segments.": "embeddings.token_type_embeddings.",
    "embedding_norm.": "embeddings.LayerNorm.",
    "layers.": "encoder.layer.",
    "q_proj.": "attention.self.query.",
    "k_proj.": "attention.self.key.",
    "v_proj.": "attention.self.value.",
    "o_proj.": "attention.output.dense.",
    "attention_norm.": "attention.output.LayerNorm.",
    "mlp.up_proj.": "intermediate.dense.",
    "mlp.down_proj.": "output.dense.",
    "mlp_norm.": "output.LayerNorm.",
    "dense_proj.": "dense.",
    "transform_norm.": "LayerNorm.",
}
_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}


class BertNames(WeightNames):
    """transformers puts the encoder and the pooler under "bert." only in a model with a head."""

    def __init__(self, has_head: bool) -> None:
        super().__init__(PREFIX * has_head, _RENAMES, ignored=(".position_ids", ".token_type_ids"))

    def stored(self, name: str) -> str:
        name = re.sub(r"^pooler\.", "model.pooler.", name)
        return super().stored(re.sub(r"^word_head\.", "cls.predictions.", name))

    def found(self, files: TensorFiles) -> dict[str, str]:
        return {
            self._modern(name): name for name in files.shapes if not name.endswith(self.ignored)
        }

    def _modern(self, name: str) -> str:
        layer, _, ending = name.removeprefix(PREFIX).rpartition(".")
        is_inside = layer.startswith(("embeddings.", "encoder.", "pooler."))
        return f"{self.prefix * is_inside}{layer}.{_OLD_ENDINGS.get(ending, ending)}"
