"""Gemma 3: mostly sliding windows, norms on both sides of each part, and a GELU gate."""

import math
from functools import partial

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.models.architectures import Architecture, llama
from zeropoint.models.attention import ForwardContext
from zeropoint.models.cache import State
from zeropoint.models.decoder import Decoder, DecoderBlock
from zeropoint.models.layers import GELU_TANH_NAMES, GegluMlp
from zeropoint.models.rope import Rope, read_rope

DEFAULTS = {
    "attention_dropout": 0.0,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 2304,
    "initializer_range": 0.02,
    "intermediate_size": 9216,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "vocab_size": 262208,
}
EXAMPLE = llama.EXAMPLE | {
    "query_pre_attn_scalar": 12,
    "sliding_window": 5,
    "sliding_window_pattern": 2,
    "tie_word_embeddings": False,
}


class Parts(llama.Parts):
    activation_key, activations, norm_offset = "hidden_activation", GELU_TANH_NAMES, 1.0


class Block(DecoderBlock):
    def __init__(self, parts: llama.Parts, index: int) -> None:
        config = parts.config
        slides = (index + 1) % config.integer("sliding_window_pattern", 6)
        kind = parts.layer_type(index, "sliding_attention" if slides else "full_attention")
        self.kind = kind
        scale = config.number("query_pre_attn_scalar", least=1e-6) ** -0.5
        mixer = parts.softmax_attention(parts.window(kind), scale)
        self.input_layernorm = parts.norm()
        self.self_attn = parts.attention(mixer, head_norms=True, rope=_ropes(parts)[kind])
        self.post_attention_layernorm = parts.norm()
        self.pre_feedforward_layernorm = parts.norm()
        self.mlp = GegluMlp(parts.width, parts.hidden_width(), parts.initializer)
        self.post_feedforward_layernorm = parts.norm()

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        attended = self.self_attn(self.input_layernorm(x), context, cache)
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


def _ropes(parts: llama.Parts) -> dict[str, Rope]:
    """One for each type of layer. In the old layout, `rope_scaling` is that of full attention."""
    config, by_type = parts.config, parts.config.section("rope_parameters")
    full, sliding = by_type.section("full_attention"), by_type.section("sliding_attention")
    if config.get("rope_scaling", None):
        full = config.section("rope_scaling")
    read = partial(read_rope, config, parts.head_dim)
    return {
        "full_attention": read(section=full, theta=config.number("rope_theta", 1e6)),
        "sliding_attention": read(
            section=sliding, theta=config.number("rope_local_base_freq", 1e4)
        ),
    }


class Gemma(Decoder):
    """Its embedding is scaled up, and its logits may be capped."""

    def __init__(self, parts: llama.Parts, layers: list[DecoderBlock]) -> None:
        config = parts.config
        config.ignore("cache_implementation")
        context = config.integer("max_position_embeddings")
        super().__init__(parts.embedding(), layers, parts.norm(), context)
        self.embedding_scale = np.array([math.sqrt(parts.width)], np.float32)
        if config.get("final_logit_softcapping", None) is not None:
            self.logit_cap = config.number("final_logit_softcapping", least=1e-6)

    def embed(self, ids: np.ndarray, context: ForwardContext) -> Tensor:
        return self.embed_tokens(ids) * self.embedding_scale


def build(config: Settings) -> Decoder:
    config.only(attn_logit_softcapping=None, use_bidirectional_attention=False)
    parts = Parts(config)
    return Gemma(parts, [Block(parts, index) for index in range(parts.depth)])


ARCHITECTURE = Architecture("Gemma3ForCausalLM", DEFAULTS, build, EXAMPLE)
