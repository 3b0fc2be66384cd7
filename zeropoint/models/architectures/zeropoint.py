"""ZeroPoint: Llama with memory slots in place of a growing cache. See docs/slots.md.

The defaults suit training from scratch. A conversion sets the keys that keep a Llama's maths.
"""

import numpy as np

from zeropoint.base.settings import Settings
from zeropoint.kernels.numpy.slots import Layout
from zeropoint.models.architectures import Architecture, llama
from zeropoint.models.attention import Attention
from zeropoint.models.decoder import Decoder
from zeropoint.models.mixers import Mixer
from zeropoint.models.mixers.shift import Shifted
from zeropoint.models.mixers.slots import Slots, Window
from zeropoint.models.positions import RotaryPositions, rope_frequencies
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


def build(config: Settings) -> Decoder:
    bias = config.flag("attention_bias")
    decoder = llama.build(
        config,
        mixer=_mixer,
        biases=(bias or config.flag("qkv_bias"), bias),
        head_norms=config.flag("head_norms"),
    )
    decoder.positions = RotaryPositions(_frequencies(config, decoder.layers[0].self_attn.head_dim))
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


def _mixer(config: Settings, kv_heads: int, head_dim: int) -> Mixer:
    kind = config.choice("mixer", ("slots", "window", "full"))
    mixer: Mixer
    if kind == "full":
        mixer = llama.full_attention(config, kv_heads, head_dim)
    elif kind == "window":
        mixer = Window(kv_heads, head_dim, _layout(config, head_dim))
    else:
        gate_width = config.integer("hidden_size") if config.flag("slot_gate") else 0
        mixer = Slots(kv_heads, head_dim, _layout(config, head_dim), gate_width)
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
