"""ModernBERT (Warner et al., 2024): pre-norm layers with RoPE and GeGLU, most of them local."""

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.functional.attention import rope_tables
from zeropoint.functional.packed import bidirectional_attention, row_starts, row_sums
from zeropoint.models.encoders.encoder import Encoder, Parts
from zeropoint.models.encoders.heads import Transform
from zeropoint.models.layers import MOST_HEAD_WIDTH, gelu_form
from zeropoint.nn import Dropout, Module

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_THETAS = {_GLOBAL: ("global_rope_theta", 160_000), _LOCAL: ("local_rope_theta", 10_000)}
_DEFAULTS = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "intermediate_size": 1152,
    "max_position_embeddings": 8192,
    "local_attention": 128,
    "initializer_range": 0.02,
    "norm_eps": 1e-5,
    "classifier_pooling": "cls",
    "decoder_bias": True,
    **dict.fromkeys(("hidden_activation", "classifier_activation"), "gelu"),
    **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False),
    **{f"{part}_dropout": 0.0 for part in ("embedding", "attention", "mlp", "classifier")},
}
_KEYS = {
    "hidden_act": "hidden_activation",
    "hidden_dropout_prob": "mlp_dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "layer_norm_eps": "norm_eps",
    "norm_bias": "norm_bias",
}
_RENAMES = {
    "words.": "embeddings.tok_embeddings.",
    "embedding_norm.": "embeddings.norm.",
    "attention_norm.": "attn_norm.",
    "qkv_proj.": "attn.Wqkv.",
    "o_proj.": "attn.Wo.",
    "up_proj.": "mlp.Wi.",
    "down_proj.": "mlp.Wo.",
}
_CARRIED = {f"{head}.transform": "head" for head in ("pooler", "word_head", "tagger")}
_HEADS = {
    **{f"{transform}.dense_proj": "head.dense" for transform in _CARRIED},
    **{f"{transform}.transform_norm": "head.norm" for transform in _CARRIED},
    "word_head.decoder": "decoder",
    "word_head.bias": "decoder.bias",
}


class Layer(Module):
    """A pre-norm block. The first has no norm before its attention, as the embedding has one."""

    def __init__(self, parts: Parts, config: Settings, kind: str, is_first: bool) -> None:
        in_attention, in_mlp = config.flag("attention_bias"), config.flag("mlp_bias")
        self.attention_norm = None if is_first else parts.norm()
        self.qkv_proj = parts.linear(outputs=3 * parts.width, bias=in_attention)
        self.o_proj = parts.linear(bias=in_attention)
        self.mlp_norm = parts.norm()
        self.up_proj = parts.linear(outputs=2 * parts.hidden, bias=in_mlp)
        self.down_proj = parts.linear(parts.hidden, bias=in_mlp)
        self.attention_dropout = Dropout(parts.attention_dropout)
        self.mlp_dropout = Dropout(parts.dropout)
        self.parts, self.kind = parts, kind
        self.window = config.integer("local_attention") // 2 if kind == _LOCAL else None

    def forward(self, x: Tensor, mask: np.ndarray, angles: dict[str, tuple]) -> Tensor:
        normed = x if self.attention_norm is None else self.attention_norm(x)
        x = x + self.attention_dropout(self.attention(normed, mask, *angles[self.kind]))
        return x + self.mlp(self.mlp_norm(x))

    def attention(self, x: Tensor, mask: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> Tensor:
        heads, dropout = self.parts.heads, self.attention_dropout.rate * self.training
        qkv = F.rope(self.qkv_proj(x).reshape(1, len(x), 3 * heads, -1), cos, sin, 2 * heads)
        qkv = qkv.reshape(qkv.shape[1:])
        return self.o_proj(bidirectional_attention(qkv, mask, None, self.window, dropout))

    def mlp(self, x: Tensor) -> Tensor:
        both, half = self.up_proj(x), self.parts.hidden
        gated = F.gelu(both[:, :half], self.parts.gelu) * both[:, half:]
        return self.down_proj(self.mlp_dropout(gated))


class Pooler(Module):
    """The transform of each text's first token, or of the mean of its tokens."""

    def __init__(self, transform: Module, takes_mean: bool) -> None:
        self.transform, self.takes_mean = transform, takes_mean

    def forward(self, hidden: Tensor, mask: np.ndarray) -> Tensor:
        if self.takes_mean:
            return self.transform(row_sums(hidden, mask, mask / mask.sum(axis=1, keepdims=True)))
        return self.transform(hidden[row_starts(mask)])


class ModernBertEncoder(Encoder):
    CLASS, PREFIX = "ModernBert", "model."
    DEFAULTS, KEYS, RENAMES, HEADS, CARRIED = _DEFAULTS, _KEYS, _RENAMES, _HEADS, _CARRIED

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        parts, kinds = self.parts, _layer_kinds(config, self.parts.depth)
        self.words, self.embedding_norm = parts.embedding(parts.vocab_size), parts.norm()
        self.dropout = Dropout(config.number("embedding_dropout", below=1))
        self.layers = [Layer(parts, config, kind, not n) for n, kind in enumerate(kinds)]
        self.final_norm = parts.norm()
        self._frequencies = {kind: _frequencies(config, parts, kind) for kind in _THETAS}
        self._transform = gelu_form(config, "classifier_activation"), config.flag("classifier_bias")
        self._takes_mean = config.choice("classifier_pooling", ("cls", "mean")) == "mean"
        self.has_word_bias = config.flag("decoder_bias")
        config.get("layer_norm_eps", None)  # The first repos have it, and transformers ignores it.

    def forward(
        self, ids: np.ndarray, mask: np.ndarray, segments: np.ndarray | None = None
    ) -> Tensor:
        x, places = self.dropout(self.embedding_norm(self.words(ids[mask]))), np.nonzero(mask)[1]
        angles = {k: rope_tables(places[None], f, x.dtype) for k, f in self._frequencies.items()}
        return self.final_norm(self.through_layers(x, mask, angles))

    def new_pooler(self, transform: Module | None = None) -> Module:
        return Pooler(transform or self.new_transform(), self._takes_mean)

    def new_transform(self) -> Module:
        return Transform(self.parts, *self._transform)

    def new_tag_transform(self, transform: Module | None) -> Module:
        return transform or self.new_transform()


def _layer_kinds(config: Settings, depth: int) -> list[str]:
    every = config.integer("global_attn_every_n_layers", 3)
    kinds = config.get("layer_types", [_LOCAL if n % every else _GLOBAL for n in range(depth)])
    if not isinstance(kinds, list) or kinds.count(_GLOBAL) + kinds.count(_LOCAL) != len(kinds):
        config.refuse("layer_types", f'it must be a list of "{_GLOBAL}" and "{_LOCAL}"')
    if len(kinds) != depth:
        config.refuse("layer_types", f"it must have an entry for each of the {depth} layers")
    return kinds


def _frequencies(config: Settings, parts: Parts, kind: str) -> np.ndarray:
    """Radians a position, for each pair of a head's channels in a layer of this kind."""
    if (channels := parts.width // parts.heads) % 2 or channels > MOST_HEAD_WIDTH:
        reason = f"RoPE needs heads of an even width, {MOST_HEAD_WIDTH} at most"
        config.refuse("num_attention_heads", reason)
    config.only(rope_scaling=None)
    rope = config.section("rope_parameters").section(kind)
    rope.only(rope_type="default")
    theta = rope.number("rope_theta", config.number(*_THETAS[kind], least=1), least=1)
    return theta ** -(np.arange(0, channels, 2) / channels)
