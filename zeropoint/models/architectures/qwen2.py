"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and perhaps a sliding window."""

from functools import partial

from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.models.architectures import Architecture, llama
from zeropoint.models.attention import ForwardContext
from zeropoint.models.cache import State
from zeropoint.models.decoder import DecoderBlock
from zeropoint.models.layers import MOST_LAYERS

DEFAULTS = llama.DEFAULTS | {"max_position_embeddings": 32768, "num_key_value_heads": 32}


class Block(DecoderBlock):
    def __init__(self, parts: llama.Parts, index: int) -> None:
        mixer = parts.softmax_attention(sliding_window(parts.config, index))
        self.input_layernorm = parts.norm()
        self.self_attn = parts.attention(mixer, biases=(True, False))
        self.post_attention_layernorm = parts.norm()
        self.mlp = parts.mlp()

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


def sliding_window(config: Settings, index: int) -> int | None:
    """The window of the layer `index`, or None if it sees all earlier tokens."""
    window, first = config.get("sliding_window", None), config.get("max_window_layers", 28)
    is_null = window is None and "sliding_window" in config.values  # An absent one is 4,096.
    is_on = config.flag("use_sliding_window") and not is_null
    first = config.integer("max_window_layers", first, least=0) if is_on else MOST_LAYERS
    allowed = llama.ATTENTION_TYPES[: 1 + is_on]
    kind = llama.for_layer(config, "layer_types", index, allowed, allowed[index >= first])
    return None if kind == "full_attention" else config.integer("sliding_window", 4096)


ARCHITECTURE = Architecture(
    "Qwen2ForCausalLM", DEFAULTS, partial(llama.build, block=Block), llama.EXAMPLE
)
