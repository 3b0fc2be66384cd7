"""Llama, and so SmolLM2 and TinyLlama: RMSNorm, RoPE, grouped queries and a gated MLP."""

from collections.abc import Callable

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.models.architectures import Architecture
from zeropoint.models.attention import Attention, ForwardContext, Mixer, SoftmaxAttention
from zeropoint.models.cache import State
from zeropoint.models.decoder import Decoder, DecoderBlock
from zeropoint.models.layers import (
    MOST_HEAD_WIDTH,
    MOST_LAYERS,
    MOST_WIDTH,
    GatedMlp,
    RMSNorm,
    rope_frequencies,
)
from zeropoint.nn import Embedding
from zeropoint.nn.initializers import normal
from zeropoint.nn.linear import Linear

DEFAULTS = {
    "attention_dropout": 0.0,
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
EXAMPLE = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


class Block(DecoderBlock):
    def __init__(self, parts: "Parts", index: int) -> None:
        self.input_layernorm = parts.norm()
        self.self_attn = parts.attention(parts.softmax_attention())
        self.post_attention_layernorm = parts.norm()
        self.mlp = parts.mlp()

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Parts:
    """Makes layers of the sizes in a config with Llama's keys. Its relatives use this too."""

    def __init__(self, config: Settings) -> None:
        config.only(partial_rotary_factor=1)
        config.choice("hidden_act", ("silu", "swish"))
        width = config.integer("hidden_size", most=MOST_WIDTH)
        heads = config.integer("num_attention_heads", most=MOST_WIDTH)
        kv_heads = config.integer("num_key_value_heads", heads)
        head_dim = config.integer("head_dim", width // heads or 1, most=MOST_HEAD_WIDTH)
        if heads * head_dim > MOST_WIDTH:
            config.refuse("num_attention_heads", f"together they may be at most {MOST_WIDTH} wide")
        if heads % kv_heads:
            config.refuse("num_key_value_heads", f"it must divide num_attention_heads, {heads}")
        if head_dim % 2:
            config.refuse("num_attention_heads", f"RoPE needs heads of even size, not {head_dim}")
        self.config, self.initializer = config, normal(config.number("initializer_range"))
        self.width, self.heads, self.kv_heads, self.head_dim = width, heads, kv_heads, head_dim

    def norm(self, width: int | None = None) -> RMSNorm:
        return RMSNorm(width or self.width, self.config.number("rms_norm_eps", below=1))

    def mlp(self) -> GatedMlp:
        hidden = self.config.integer("intermediate_size", most=MOST_WIDTH)
        return GatedMlp(self.width, hidden, self.config.flag("mlp_bias"), self.initializer)

    def softmax_attention(self, window: int | None = None) -> SoftmaxAttention:
        dropout = self.config.number("attention_dropout", below=1)
        return SoftmaxAttention(self.kv_heads, self.head_dim, dropout, window=window)

    def attention(
        self,
        mixer: Mixer,
        *,
        biases: tuple[bool, bool] | None = None,
        head_norms: bool = False,
        rope: np.ndarray | None = None,
    ) -> Attention:
        """`biases` says whether q, k and v have one, and whether the output has."""
        width, head_dim, initializer = self.width, self.head_dim, self.initializer
        qkv_bias, output_bias = biases or (self.config.flag("attention_bias"),) * 2
        heads = {"q_proj": self.heads, "k_proj": self.kv_heads, "v_proj": self.kv_heads}
        return Attention(
            {name: Linear(width, n * head_dim, qkv_bias, initializer) for name, n in heads.items()},
            mixer,
            Linear(self.heads * head_dim, width, output_bias, initializer),
            head_dim,
            rope_frequencies(self.config, head_dim) if rope is None else rope,
            (self.norm(head_dim), self.norm(head_dim)) if head_norms else None,
        )


def build(config: Settings, block: Callable[[Parts, int], DecoderBlock] = Block) -> Decoder:
    """An embedding, a `block` for each layer, and a last norm."""
    parts, depth = Parts(config), config.integer("num_hidden_layers", most=MOST_LAYERS)
    return Decoder(
        Embedding(config.integer("vocab_size"), parts.width, parts.initializer),
        [block(parts, index) for index in range(depth)],
        parts.norm(),
        config.integer("max_position_embeddings"),
    )


ARCHITECTURE = Architecture("LlamaForCausalLM", DEFAULTS, build, EXAMPLE)
