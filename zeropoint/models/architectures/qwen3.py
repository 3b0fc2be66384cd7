"""Qwen3: Llama with an RMSNorm on each head of q and k, and perhaps a sliding window."""

from functools import partial

from zeropoint.autograd import Tensor
from zeropoint.models.architectures import Architecture, llama, qwen2
from zeropoint.models.attention import ForwardContext
from zeropoint.models.cache import State
from zeropoint.models.decoder import DecoderBlock

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


class Block(DecoderBlock):
    def __init__(self, parts: llama.Parts, index: int) -> None:
        mixer = parts.softmax_attention(qwen2.sliding_window(parts.config, index))
        self.input_layernorm = parts.norm()
        self.self_attn = parts.attention(mixer, head_norms=True)
        self.post_attention_layernorm = parts.norm()
        self.mlp = parts.mlp()

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


ARCHITECTURE = Architecture(
    "Qwen3ForCausalLM", DEFAULTS, partial(llama.build, block=Block), llama.EXAMPLE
)
