"""ZeroPoint: Llama with memory slots in place of a growing cache. See docs/slots.md.

The defaults suit training from scratch. A conversion sets the keys that keep a Llama's maths.
"""

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.kernels.numpy.slots import Layout
from zeropoint.models.architectures import Architecture, llama
from zeropoint.models.attention import Attention, ForwardContext, Mixer
from zeropoint.models.cache import State
from zeropoint.models.decoder import Decoder, DecoderBlock
from zeropoint.models.layers import rope_frequencies
from zeropoint.models.slots import Shifted, Slots, Window
from zeropoint.nn.parameter import deferring

MOST_ENTRIES = 16384  # A write compares all pairs of entries.

DEFAULTS = llama.DEFAULTS | {
    "mixer": "slots",
    "num_slots": 128,
    "block_size": 64,
    "num_sinks": 0,
    "slot_gate": True,
    "slot_decay": 0.25,
    "slot_positions": False,
    "rotary_fraction": 0.5,
    "token_shift": True,
}
EXAMPLE = llama.EXAMPLE | {"num_slots": 6, "block_size": 3, "num_sinks": 1}


class Block(DecoderBlock):
    def __init__(self, parts: llama.Parts, index: int) -> None:
        config, bias = parts.config, parts.config.flag("attention_bias")
        self.input_layernorm = parts.norm()
        self.self_attn = parts.attention(
            _mixer(parts),
            biases=(config.flag("qkv_bias") or bias, bias),
            head_norms=config.flag("head_norms"),
            rope=_frequencies(config, parts.head_dim),
        )
        self.post_attention_layernorm = parts.norm()
        self.mlp = parts.mlp()

    def forward(self, x: Tensor, context: ForwardContext, cache: State | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


def build(config: Settings) -> Decoder:
    decoder = llama.build(config, Block)
    if config.get("mixer") != "full":
        decoder.context = None
    if config.flag("copy_init", config.flag("token_shift")) and not deferring.get():
        for layer in decoder.layers:
            _start_as_copier(layer.self_attn)
    return decoder


def _start_as_copier(attention: Attention) -> None:
    """Give the first head of each group keys like its queries, and an output like its values.

    With shifted keys, that head looks for what followed the current token before, and repeats it.
    From random weights a model finds this late or never, and until then distant text is only noise.
    """
    weights = {name: parameter.data for name, parameter in attention.named_parameters()}
    groups, width = (attention.kv_heads, -1, attention.head_dim), len(weights["o_proj.weight"])
    queries, values = weights["q_proj.weight"], weights["v_proj.weight"]
    weights["k_proj.weight"][:] = queries.reshape(*groups, width)[:, 0].reshape(-1, width)
    weights["o_proj.weight"].reshape(width, *groups)[:, :, 0] = values.T.reshape(
        width, attention.kv_heads, -1
    )


def _mixer(parts: llama.Parts) -> Mixer:
    config, kv_heads, head_dim = parts.config, parts.kv_heads, parts.head_dim
    kind = config.choice("mixer", ("slots", "window", "full"))
    mixer: Mixer
    if kind == "full":
        mixer = parts.softmax_attention()
    elif kind == "window":
        mixer = Window(parts.width, kv_heads, head_dim, _layout(config, head_dim))
    else:
        layout, gated = _layout(config, head_dim), config.flag("slot_gate")
        mixer = Slots(parts.width, kv_heads, head_dim, layout, gated)
    return Shifted(mixer, kv_heads, head_dim) if config.flag("token_shift") else mixer


def _layout(config: Settings, head_dim: int) -> Layout:
    config.only(attention_dropout=0)
    slots, sinks = (
        config.integer("num_slots", most=MOST_ENTRIES),
        config.integer("num_sinks", least=0),
    )
    if slots <= sinks:
        config.refuse("num_slots", f"it must be above num_sinks, which is {sinks}")
    return Layout(
        num_slots=slots,
        block_size=config.integer("block_size", most=MOST_ENTRIES),
        num_sinks=sinks,
        horizon=config.integer("slot_horizon", config.get("max_position_embeddings")),
        frequencies=_frequencies(config, head_dim),
        decay=config.number("slot_decay", below=10),
        keeps_positions=config.flag("slot_positions"),
    )


def _frequencies(config: Settings, head_dim: int) -> np.ndarray:
    fraction = config.number("rotary_fraction")
    pairs = int(fraction * head_dim) // 2
    if not pairs or fraction > 1:
        config.refuse("rotary_fraction", f"it must be from {2 / head_dim:g} to 1")
    if (
        2 * pairs == head_dim
        and config.get("mixer") == "slots"
        and not config.flag("slot_positions")
    ):
        config.refuse("slot_positions", "slots would then have no keys: lower rotary_fraction")
    return rope_frequencies(config, 2 * pairs)


ARCHITECTURE = Architecture("ZeroPointForCausalLM", DEFAULTS, build, EXAMPLE)
