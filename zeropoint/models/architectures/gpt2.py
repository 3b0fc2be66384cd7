"""GPT-2: LayerNorm, learned positions, a GELU MLP, and biases throughout."""

import math

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.models.architectures import Architecture
from zeropoint.models.attention import Attention, ForwardContext, SoftmaxAttention
from zeropoint.models.cache import State
from zeropoint.models.decoder import Decoder, DecoderBlock
from zeropoint.models.layers import MOST_LAYERS, MOST_WIDTH, GeluMlp, LayerNorm, gelu_form
from zeropoint.models.weights import WeightNames
from zeropoint.nn import Dropout, Embedding
from zeropoint.nn.initializers import normal
from zeropoint.nn.linear import Linear

DEFAULTS = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "activation_function": "gelu_new",
    "attn_pdrop": 0.1,
    "embd_pdrop": 0.1,
    "resid_pdrop": 0.1,
    "initializer_range": 0.02,
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
}
EXAMPLE = {"vocab_size": 96, "n_positions": 256, "n_embd": 32, "n_layer": 2, "n_head": 2}

NAMES = WeightNames(
    prefix="transformer.",
    renames={
        "embed_tokens.": "wte.",
        "positions.": "wpe.",
        "layers.": "h.",
        "input_layernorm.": "ln_1.",
        "post_attention_layernorm.": "ln_2.",
        "norm.": "ln_f.",
        "self_attn.qkv_proj.": "attn.c_attn.",
        "self_attn.o_proj.": "attn.c_proj.",
        "up_proj.": "c_fc.",
        "down_proj.": "c_proj.",
    },
    transposed=(".c_attn.weight", ".c_proj.weight", ".c_fc.weight"),
    ignored=(".attn.bias", ".attn.masked_bias"),
)


class Block(DecoderBlock):
    def __init__(self, config: Settings, index: int) -> None:
        width, heads = config.integer("n_embd"), config.integer("n_head")
        if width % heads:
            config.refuse("n_head", f"it must divide n_embd, {width}")
        head_dim, hidden = width // heads, config.integer("n_inner", 4 * width, most=4 * MOST_WIDTH)
        scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
        scale /= index + 1 if config.flag("scale_attn_by_inverse_layer_idx") else 1
        # What is added to the residual stream starts smaller, the more layers add to it.
        std = config.number("initializer_range")
        inward, outward = normal(std), normal(std / math.sqrt(2 * config.integer("n_layer")))

        self.input_layernorm = _norm(config)
        self.self_attn = Attention(
            {"qkv_proj": Linear(width, 3 * width, True, inward)},
            SoftmaxAttention(heads, head_dim, config.number("attn_pdrop", below=1), scale),
            Linear(width, width, True, outward),
            head_dim,
        )
        self.post_attention_layernorm = _norm(config)
        self.mlp = GeluMlp(
            Linear(width, hidden, True, inward),
            gelu_form(config, "activation_function"),
            Linear(hidden, width, True, outward),
        )
        self.dropout = Dropout(config.number("resid_pdrop", below=1))

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), context, cache))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class Gpt2(Decoder):
    def __init__(self, config: Settings) -> None:
        config.only(add_cross_attention=False)
        width, context = config.integer("n_embd", most=MOST_WIDTH), config.integer("n_positions")
        initializer = normal(config.number("initializer_range"))
        # Both tables come before the layers, as in the stored order of an optimizer's state.
        self.embed_tokens = Embedding(config.integer("vocab_size"), width, initializer)
        self.positions = Embedding(context, width, initializer)
        self.positions.weight._quantizable = False
        self.dropout = Dropout(config.number("embd_pdrop", below=1))
        layers = [
            Block(config, index) for index in range(config.integer("n_layer", most=MOST_LAYERS))
        ]
        super().__init__(self.embed_tokens, layers, _norm(config), context)

    def embed(self, ids: np.ndarray, context: ForwardContext) -> Tensor:
        return self.dropout(self.embed_tokens(ids) + self.positions(context.positions))


def _norm(config: Settings) -> LayerNorm:
    return LayerNorm(config.integer("n_embd"), config.number("layer_norm_epsilon", below=1))


ARCHITECTURE = Architecture("GPT2LMHeadModel", DEFAULTS, Gpt2, EXAMPLE, NAMES)
