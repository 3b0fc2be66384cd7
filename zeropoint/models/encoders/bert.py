"""BERT (Devlin et al., 2018): post-norm layers, with learned positions and segments."""

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.functional.packed import bidirectional_attention
from zeropoint.models.encoders.encoder import Encoder, Parts
from zeropoint.models.encoders.heads import Pooler, Transform
from zeropoint.models.layers import GeluMlp
from zeropoint.nn import Dropout, Module
from zeropoint.nn.linear import FusedLinear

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
RENAMES = {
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
}
_HEADS = {
    "pooler.dense_proj": "bert.pooler.dense",
    "word_head.transform.dense_proj": "cls.predictions.transform.dense",
    "word_head.transform.transform_norm": "cls.predictions.transform.LayerNorm",
    "word_head.decoder": "cls.predictions.decoder",
    "word_head.bias": "cls.predictions.bias",
}
_CARRIED = {"pooler": "bert.pooler", "word_head.transform": "cls.predictions.transform"}


class Layer(Module):
    """A post-norm transformer block. Every token attends to all of its text."""

    def __init__(self, parts: Parts) -> None:
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (parts.linear() for _ in range(4))
        self._qkv = FusedLinear(self.q_proj, self.k_proj, self.v_proj)
        self.attention_norm = parts.norm()
        self.mlp = GeluMlp(
            parts.linear(outputs=parts.hidden), parts.gelu, parts.linear(parts.hidden)
        )
        self.mlp_norm = parts.norm()
        self.dropout, self.attention_output_dropout = Dropout(parts.dropout), Dropout(parts.dropout)
        self.heads, self.attention_dropout = parts.heads, parts.attention_dropout

    def forward(self, x: Tensor, mask: np.ndarray, bias: Tensor | None = None) -> Tensor:
        x = self.attention_norm(x + self.attention_output_dropout(self.attention(x, mask, bias)))
        return self.mlp_norm(x + self.dropout(self.mlp(x)))

    def attention(self, x: Tensor, mask: np.ndarray, bias: Tensor | None) -> Tensor:
        qkv = self._qkv(x).reshape(len(x), 3 * self.heads, -1)
        dropout = self.attention_dropout * self.training
        return self.o_proj(bidirectional_attention(qkv, mask, bias, dropout=dropout))


class BertEncoder(Encoder):
    CLASS, PREFIX, OWNS_POOLER = "Bert", "bert.", True
    DEFAULTS, RENAMES, HEADS, CARRIED = DEFAULTS, RENAMES, _HEADS, _CARRIED

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        parts = self.parts
        kinds = config.integer("type_vocab_size") if "type_vocab_size" in self.DEFAULTS else 0
        self.words = parts.embedding(parts.vocab_size)
        self.positions = parts.embedding(parts.positions)
        self.segments = parts.embedding(kinds) if kinds else None
        self.embedding_norm = parts.norm()
        self.layers = [Layer(parts) for _ in range(parts.depth)]
        self.dropout = Dropout(parts.dropout)
        self.marks_pairs = kinds > 1

    def forward(
        self, ids: np.ndarray, mask: np.ndarray, segments: np.ndarray | None = None
    ) -> Tensor:
        return self.through_layers(self.embedded(ids, mask, segments), mask)

    def embedded(self, ids: np.ndarray, mask: np.ndarray, segments: np.ndarray | None) -> Tensor:
        x = self.words(ids[mask])
        if self.segments is not None:
            x = x + self.segments([0] if segments is None else segments[mask])
        return self.dropout(self.embedding_norm(x + self.positions(self.places(ids, mask))))

    def places(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Each token's row in the table of positions."""
        return np.nonzero(mask)[1]

    def new_pooler(self, transform: Module | None = None) -> Module:
        return Pooler(self.parts)

    def new_transform(self) -> Module:
        return Transform(self.parts, self.parts.gelu)
