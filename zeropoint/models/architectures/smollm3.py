"""SmolLM3: Llama where every fourth layer has no positions, and perhaps a sliding window."""

from functools import partial

from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.models.architectures import Architecture, llama
from zeropoint.models.attention import ForwardContext
from zeropoint.models.cache import State
from zeropoint.models.decoder import DecoderBlock
from zeropoint.models.rope import read_rope

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 32768,
    "no_rope_layer_interval": 4,
    "num_key_value_heads": 4,
    "pad_token_id": None,  # transformers' default may lie past a small vocabulary
    "tie_word_embeddings": True,
}
EXAMPLE = llama.EXAMPLE | {"no_rope_layer_interval": 2}


class Block(DecoderBlock):
    def __init__(self, parts: llama.Parts, index: int) -> None:
        config, has_rope = parts.config, _has_rope(parts.config, index)
        can_slide = config.flag("use_sliding_window") and config.get("sliding_window", None)
        usual = "sliding_attention" if can_slide and not has_rope else "full_attention"
        mixer = parts.softmax_attention(parts.window(parts.layer_type(index, usual)))
        rope = read_rope(config, parts.head_dim, theta=2e6)
        self.input_layernorm = parts.norm()
        self.self_attn = parts.attention(mixer, rope=rope if has_rope else False)
        self.post_attention_layernorm = parts.norm()
        self.mlp = parts.mlp()

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


def _has_rope(config: Settings, index: int) -> bool:
    """In spite of its name, `no_rope_layers` has a 1 for a layer with RoPE."""
    usual = int((index + 1) % config.integer("no_rope_layer_interval") > 0)
    return bool(llama.for_layer(config, "no_rope_layers", index, (0, 1), usual))


ARCHITECTURE = Architecture(
    "SmolLM3ForCausalLM", DEFAULTS, partial(llama.build, block=Block), EXAMPLE
)
