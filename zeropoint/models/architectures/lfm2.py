"""LFM2: most layers have a short gated convolution in place of attention."""

from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.models.architectures import Architecture, llama
from zeropoint.models.attention import Attention, ForwardContext, SoftmaxAttention
from zeropoint.models.cache import State
from zeropoint.models.decoder import Decoder, DecoderBlock
from zeropoint.models.layers import MOST_WIDTH
from zeropoint.models.recurrent import MOST_TAPS, CausalConv, ConvCache
from zeropoint.models.rope import read_rope
from zeropoint.models.weights import WeightNames
from zeropoint.nn import Module

DEFAULTS = {
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
    "conv_L_cache": 3,
    "conv_bias": False,
    "initializer_range": 0.02,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
EXAMPLE = llama.EXAMPLE | {
    "block_multiple_of": 32,
    "full_attn_idxs": [1, 3],
    "tie_word_embeddings": False,
}

NAMES = WeightNames(
    renames={
        "input_layernorm.": "operator_norm.",
        "post_attention_layernorm.": "ffn_norm.",
        "norm.": "embedding_norm.",
        "q_norm.": "q_layernorm.",
        "k_norm.": "k_layernorm.",
        "o_proj.": "out_proj.",
        "mlp.gate_proj.": "feed_forward.w1.",
        "mlp.up_proj.": "feed_forward.w3.",
        "mlp.down_proj.": "feed_forward.w2.",
    }
)


class Parts(llama.Parts):
    eps_key = "norm_eps"

    def hidden_width(self) -> int:
        """The config states it before it is cut to two thirds and rounded up."""
        config = self.config
        stated = config.get("intermediate_size", 12288)
        hidden = config.integer("block_ff_dim", stated, most=MOST_WIDTH)
        if not config.flag("block_auto_adjust_ff_dim"):
            return hidden
        hidden = 2 * hidden // 3
        if config.get("block_ffn_dim_multiplier", None) is not None:
            hidden = int(hidden * config.number("block_ffn_dim_multiplier", below=16))
            hidden += -hidden % config.integer("block_multiple_of", most=MOST_WIDTH)
        return max(hidden, 1)


class ShortConv(Module):
    """out(c * conv(b * u)), where b, c and u are projections of x."""

    def __init__(self, parts: llama.Parts) -> None:
        width, bias = parts.width, parts.config.flag("conv_bias")
        taps = parts.config.integer("conv_L_cache", most=MOST_TAPS)
        self.in_proj = parts.linear(width, 3 * width, bias)
        self.conv = CausalConv(width, taps, bias, parts.initializer)
        self.out_proj = parts.linear(width, width, bias)

    def forward(self, x: Tensor, context: ForwardContext, cache: ConvCache | None) -> Tensor:
        joined, width = self.in_proj(x), x.shape[2]
        b, c, u = (joined[:, :, at : at + width] for at in range(0, 3 * width, width))
        return self.out_proj(c * self.conv(b * u, context, cache))


class Block(DecoderBlock):
    def __init__(self, parts: llama.Parts, index: int) -> None:
        attending = parts.config.get("full_attn_idxs", [index])
        if not isinstance(attending, list):
            parts.config.refuse("full_attn_idxs", "it must be a list of layers' numbers")
        usual = "full_attention" if index in attending else "conv"
        self.attends = parts.layer_type(index, usual, ("full_attention", "conv")) != "conv"
        self.input_layernorm = parts.norm()
        if self.attends:
            self.self_attn = _attention(parts)
        else:
            self.conv = ShortConv(parts)
        self.post_attention_layernorm = parts.norm()
        self.mlp = parts.mlp()

    def new_cache(self, batch_size: int) -> State:
        new = super().new_cache if self.attends else self.conv.conv.new_cache
        return new(batch_size)

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        mix = self.self_attn if self.attends else self.conv
        x = x + mix(self.input_layernorm(x), context, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


def _attention(parts: llama.Parts) -> Attention:
    rope = read_rope(parts.config, parts.head_dim, theta=1e6)
    return parts.attention(
        SoftmaxAttention(parts.kv_heads, parts.head_dim), head_norms=True, rope=rope
    )


def build(config: Settings) -> Decoder:
    config.only(block_use_swiglu=True, use_pos_enc=True)
    # Published configs say again, in other words, what transformers reads from the keys above.
    config.ignore("block_dim", "block_norm_eps", "conv_dim", "conv_dim_out", "num_heads")
    config.ignore("block_mlp_init_scale", "block_out_init_scale")
    config.ignore("block_use_xavier_init", "conv_use_xavier_init")
    if "tie_embedding" in config.values:
        config.values["tie_word_embeddings"] = config.flag("tie_embedding")
        del config.values["tie_embedding"]
    return llama.build(config, Block, Parts)


ARCHITECTURE = Architecture("Lfm2ForCausalLM", DEFAULTS, build, EXAMPLE, NAMES)
