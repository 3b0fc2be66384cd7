"""Phi-3, Phi-3.5 and Phi-4-mini: Llama with joined projections, partial RoPE and LongRoPE."""

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.models.architectures import Architecture, llama
from zeropoint.models.attention import Attention, ForwardContext
from zeropoint.models.cache import State
from zeropoint.models.decoder import Decoder, DecoderBlock
from zeropoint.models.rope import read_rope, rope_section
from zeropoint.nn import Dropout, Module

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "pad_token_id": None,  # transformers' default may lie past a small vocabulary
    "resid_pdrop": 0.0,
    "rms_norm_eps": 1e-5,
}
EXAMPLE = llama.EXAMPLE | {"partial_rotary_factor": 0.75}


class Mlp(Module):
    def __init__(self, parts: llama.Parts) -> None:
        self.gate_up_proj = parts.linear(parts.width, 2 * parts.hidden_width())
        self.down_proj = parts.linear(parts.hidden_width(), parts.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.swiglu(self.gate_up_proj(x)))


class Block(DecoderBlock):
    def __init__(self, parts: llama.Parts, index: int) -> None:
        config, width, head_dim = parts.config, parts.width, parts.head_dim
        window = config.integer("sliding_window") if config.get("sliding_window", 0) else None
        self.input_layernorm = parts.norm()
        self.self_attn = Attention(
            {"qkv_proj": parts.linear(width, (parts.heads + 2 * parts.kv_heads) * head_dim)},
            parts.softmax_attention(window),
            parts.linear(parts.heads * head_dim, width),
            head_dim,
            read_rope(config, head_dim, fraction=1, kinds=("default", "longrope")),
        )
        self.post_attention_layernorm = parts.norm()
        self.mlp = Mlp(parts)
        self.dropout = Dropout(config.number("resid_pdrop", below=1))

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), context, cache))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


def build(config: Settings) -> Decoder:
    config.only(attention_bias=False, mlp_bias=False, lm_head_bias=False)
    config.ignore("embd_pdrop", "full_attn_mod", "interpolate_factor")
    rope = rope_section(config)
    if rope.get("rope_type", rope.get("type", None)) in ("su", "yarn"):  # its early names
        rope.values["rope_type"] = "longrope"
    return llama.build(config, Block)


ARCHITECTURE = Architecture("Phi3ForCausalLM", DEFAULTS, build, EXAMPLE)
