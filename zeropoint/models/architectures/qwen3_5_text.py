"""Qwen3.5: three layers of gated delta net to each one of attention, whose output is gated."""

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.functional.gates import gated
from zeropoint.models.architectures import Architecture, llama
from zeropoint.models.attention import ForwardContext
from zeropoint.models.cache import State
from zeropoint.models.decoder import Decoder, DecoderBlock
from zeropoint.models.layers import MOST_HEAD_WIDTH
from zeropoint.models.recurrent import MOST_TAPS, GatedDeltaNet
from zeropoint.models.rope import read_rope, rope_section
from zeropoint.models.weights import WeightNames
from zeropoint.nn import Module

DEFAULTS = llama.DEFAULTS | {
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
}
EXAMPLE = llama.EXAMPLE | {
    "full_attention_interval": 2,
    "linear_key_head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_value_head_dim": 32,
}

NAMES = WeightNames(renames={f"{x}_proj.": f"in_proj_{x}." for x in ("qkv", "z", "b", "a")})


class Parts(llama.Parts):
    norm_offset = 1.0


class GatedAttention(Module):
    """output(sigmoid(gate) * attention), where `q_proj` gives each head a query and a gate."""

    def __init__(self, parts: llama.Parts) -> None:
        width, head_dim, bias = parts.width, parts.head_dim, parts.config.flag("attention_bias")
        self.q_proj = parts.linear(width, 2 * parts.heads * head_dim, bias)
        self.k_proj = parts.linear(width, parts.kv_heads * head_dim, bias)
        self.v_proj = parts.linear(width, parts.kv_heads * head_dim, bias)
        self.q_norm, self.k_norm = parts.norm(head_dim), parts.norm(head_dim)
        self.mixer = parts.softmax_attention()
        self.o_proj = parts.linear(parts.heads * head_dim, width, bias)
        self.rope, self.head_dim = read_rope(parts.config, head_dim, fraction=0.25), head_dim

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        by_head, size = (*x.shape[:2], -1), self.head_dim
        both = self.q_proj(x).reshape(*by_head, 2 * size)
        q, gate = both[:, :, :, :size], both[:, :, :, size:].reshape(by_head)
        k, v = self.k_proj(x).reshape(*by_head, size), self.v_proj(x).reshape(*by_head, size)
        qk = context.rotate(F.concatenate([self.q_norm(q), self.k_norm(k)], axis=2), self.rope)
        mixed = self.mixer(F.concatenate([qk, v], axis=2), x, context, cache)
        return self.o_proj(gated(gate, mixed, "sigmoid"))


class Block(DecoderBlock):
    def __init__(self, parts: llama.Parts, index: int) -> None:
        kinds = "full_attention", "linear_attention"
        usual = kinds[(index + 1) % parts.config.integer("full_attention_interval", 4) > 0]
        self.attends = parts.layer_type(index, usual, kinds) == "full_attention"
        self.input_layernorm = parts.norm()
        if self.attends:
            self.self_attn = GatedAttention(parts)
        else:
            self.linear_attn = _delta_net(parts)
        self.post_attention_layernorm = parts.norm()
        self.mlp = parts.mlp()

    def new_cache(self, batch_size: int) -> State:
        new = super().new_cache if self.attends else self.linear_attn.new_cache
        return new(batch_size)

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        mix = self.self_attn if self.attends else self.linear_attn
        x = x + mix(self.input_layernorm(x), context, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


def _delta_net(parts: llama.Parts) -> GatedDeltaNet:
    config = parts.config
    key_heads, heads, key_dim, value_dim = (
        config.integer(f"linear_{key}", most=MOST_HEAD_WIDTH)
        for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    )
    if heads % key_heads:
        config.refuse("linear_num_key_heads", f"it must divide linear_num_value_heads, {heads}")
    taps, shape = (
        config.integer("linear_conv_kernel_dim", most=MOST_TAPS),
        (heads, key_dim, value_dim),
    )
    return GatedDeltaNet(parts.width, key_heads, shape, taps, parts.eps, parts.initializer)


def build(config: Settings) -> Decoder:
    config.only(attn_output_gate=True)
    # Text has one position on all three of an image's axes. The layer that drafts tokens isn't run.
    rope_section(config).ignore("mrope_section", "mrope_interleaved")
    config.ignore("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings")
    config.ignore("mamba_ssm_dtype", "mlp_only_layers")
    decoder = llama.build(config, Block, Parts)
    decoder.unused_weights = ("mtp.",)
    return decoder


ARCHITECTURE = Architecture("Qwen3_5ForCausalLM", DEFAULTS, build, EXAMPLE, NAMES)
