"""ZeroPoint: Llama with memory slots in place of a growing cache. See docs/slots.md.

The defaults suit training from scratch. A conversion sets the keys that keep a Llama's maths.
"""

from typing import Any

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.settings import Settings
from zeropoint.kernels.numpy.slots import Layout
from zeropoint.models.architectures import Architecture, llama
from zeropoint.models.attention import Attention, ForwardContext, Mixer
from zeropoint.models.cache import State
from zeropoint.models.decoder import Decoder, DecoderBlock
from zeropoint.models.rope import Rope, rope_frequencies
from zeropoint.models.slots import Shifted, Slots, Window, budget_floor, rescale_budgets
from zeropoint.nn.parameter import deferring

MOST_ENTRIES = 16384  # A write compares all pairs of entries.
_ONE_FOR_EACH = "it must have a list for each layer, with a number for each key/value head"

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
            _mixer(parts, index),
            biases=(config.flag("qkv_bias") or bias, bias),
            head_norms=config.flag("head_norms"),
            rope=Rope(_frequencies(config, parts.head_dim)),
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


def _mixer(parts: llama.Parts, index: int) -> Mixer:
    config, kv_heads, head_dim = parts.config, parts.kv_heads, parts.head_dim
    kind = config.choice("mixer", ("slots", "window", "full"))
    budgets = _layer_budgets(config, index, kv_heads)
    mixer: Mixer
    if kind == "full":
        mixer = parts.softmax_attention()
    elif kind == "window":
        mixer = Window(parts.width, kv_heads, head_dim, _layout(config, head_dim, budgets))
    else:
        layout, gated = _layout(config, head_dim, budgets), config.flag("slot_gate")
        mixer = Slots(parts.width, kv_heads, head_dim, layout, gated)
    return Shifted(mixer, kv_heads, head_dim) if config.flag("token_shift") else mixer


def resized(config: Settings, num_slots: int) -> dict[str, Any]:
    """The keys to change in `config`, for a mean of `num_slots` slots a head."""
    num_slots = checks.integer("num_slots", num_slots, most=MOST_ENTRIES)
    if not (budgets := _budgets(config)) or num_slots == config.get("num_slots", None):
        return {"num_slots": num_slots}
    floor = budget_floor(num_slots, config.integer("num_sinks", 0, least=0))
    return {"num_slots": num_slots, "slot_budgets": rescale_budgets(budgets, num_slots, floor)}


def _budgets(config: Settings) -> list[list[int]]:
    """The table under `slot_budgets`, which is empty if the key is absent."""
    if (budgets := config.get("slot_budgets", None)) is None:
        return []
    rows = budgets if isinstance(budgets, list) else []
    widths = {len(row) if isinstance(row, list) else 0 for row in rows}
    if len(widths) != 1 or 0 in widths or len(rows) != config.get("num_hidden_layers", len(rows)):
        config.refuse("slot_budgets", _ONE_FOR_EACH)
    if not all(type(slots) is int and 0 < slots < 2**31 for row in rows for slots in row):
        config.refuse("slot_budgets", "each must be a whole number above 0 and below 2^31")
    return rows


def _layer_budgets(config: Settings, index: int, kv_heads: int) -> tuple[int, ...]:
    if index == 0 and (budgets := _budgets(config)):  # The table is checked once.
        slots, sinks = config.integer("num_slots"), config.integer("num_sinks", least=0)
        if len(budgets[0]) != kv_heads:
            config.refuse("slot_budgets", _ONE_FOR_EACH)
        if abs((mean := np.mean(budgets)) - slots) >= 1:
            config.refuse("num_slots", f"it must be the mean of slot_budgets, which is {mean:.0f}")
        if np.min(budgets) <= sinks < slots:
            config.refuse("slot_budgets", f"each must be above num_sinks, which is {sinks}")
    table = config.get("slot_budgets", None)
    return tuple(table[index]) if table else ()


def _layout(config: Settings, head_dim: int, budgets: tuple[int, ...]) -> Layout:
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
        budgets=budgets,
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
