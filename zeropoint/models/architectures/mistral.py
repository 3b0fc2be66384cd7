"""Mistral: Llama with a sliding window, which later versions turn off."""

from functools import partial

from zeropoint.autograd import Tensor
from zeropoint.models.architectures import Architecture, llama
from zeropoint.models.attention import ForwardContext
from zeropoint.models.cache import State
from zeropoint.models.decoder import DecoderBlock

DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
EXAMPLE = llama.EXAMPLE | {"sliding_window": 5}


class Block(DecoderBlock):
    def __init__(self, parts: llama.Parts, index: int) -> None:
        usual = "sliding_attention" if parts.config.get("sliding_window", 0) else "full_attention"
        window = parts.window(parts.layer_type(index, usual))
        self.input_layernorm = parts.norm()
        self.self_attn = parts.attention(parts.softmax_attention(window))
        self.post_attention_layernorm = parts.norm()
        self.mlp = parts.mlp()

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


ARCHITECTURE = Architecture(
    "MistralForCausalLM", DEFAULTS, partial(llama.build, block=Block), EXAMPLE
)
