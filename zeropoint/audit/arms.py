"""The arms of the comparison: token mixers, each put into the same backbone."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from zeropoint.api.language_model import ZeroPoint
from zeropoint.audit.corpus import digest
from zeropoint.base.errors import ZeroPointError
from zeropoint.conversion import equal_window, with_settings
from zeropoint.kernels.numpy.slots import ALL_PAIRS_UP_TO, Layout
from zeropoint.models.attention import Mixer, SoftmaxAttention
from zeropoint.models.slots import Shifted, Slots, Window
from zeropoint.nn import Module, seeded

FULL, WINDOW, SLOTS, FIXED = "full attention", "window", "slots", "slots, gate fixed"
_NAME = re.compile(r"[^\W_]([^\W_]|[ ,-]){,39}")  # It goes into Markdown, so it holds no markup.


@dataclass(frozen=True)
class Arm:
    """A slot model with these changes to its `config`, or with a mixer of your own.

    `mixer(config, kv_heads, head_dim)` makes the `Mixer` of each layer.
    """

    name: str
    config: Mapping[str, Any] = field(default_factory=dict)
    mixer: Callable[[Mapping[str, Any], int, int], Mixer] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise ZeroPointError(
                f"An arm's name is up to 40 letters, digits, spaces, commas and hyphens, "
                f"and not {self.name!r}."
            )


STANDARD = (
    Arm(FULL, {"mixer": "full"}),
    Arm(WINDOW, {"mixer": "window", "num_sinks": 1}),
    Arm(SLOTS),
    Arm(FIXED, {"slot_gate": False}),
)


def describe(arm: Arm) -> dict[str, Any]:
    """The arm as plain data."""
    maker = getattr(arm.mixer, "__qualname__", type(arm.mixer).__name__) if arm.mixer else None
    return {"config": dict(arm.config), "mixer": maker}


def build(arm: Arm, config: Mapping[str, Any], seed: int) -> ZeroPoint:
    """A new model. For one seed, all arms start with the same weights outside their mixers."""
    model = ZeroPoint.from_config({**config, **arm.config}, seed=seed)
    if arm.mixer is not None:
        with seeded(seed):
            for layer in model.model.layers:
                attention = layer.self_attn
                own = arm.mixer(model.config, attention.kv_heads, attention.head_dim)
                if not isinstance(own, Mixer):
                    raise ZeroPointError(f"The mixer of {arm.name} is no zeropoint.audit.Mixer.")
                if not isinstance(attention.mixer, Shifted):
                    raise ZeroPointError(f"{arm.name} has its own mixer, so it needs token_shift.")
                attention.mixer.inner = own
    elif model.config["mixer"] == "window":
        model = equal_window(model)
    shared = _backbone(ZeroPoint.from_config({**config, "mixer": "full"}, seed=seed))
    for name, parameter in model.named_parameters():
        if name in shared and shared[name].shape == parameter.shape:
            parameter.data[...] = shared[name]
    return model


def backbone_digest(model: ZeroPoint) -> str:
    """A hash of the settings and weights that all arms should have in common."""
    own = ("mixer", "num_slots", "num_sinks", "block_size", "slot_")
    settings = sorted(item for item in model.config.items() if not item[0].startswith(own))
    return digest(repr(settings), *_backbone(model).values())


def _backbone(model: Module) -> dict[str, np.ndarray]:
    """The weights that every arm has."""
    return {name: p.data for name, p in model.named_parameters() if ".mixer." not in name}


def mixers(model: ZeroPoint) -> list[Mixer]:
    """Each layer's mixer, without the token shift around it."""
    outer = [layer.self_attn.mixer for layer in model.model.layers]
    return [mixer.inner if isinstance(mixer, Shifted) else mixer for mixer in outer]


def entries(config: Mapping[str, Any]) -> int:
    """The entries in a head's cache, on average: the slots, and the two blocks of the window."""
    return int(config["num_slots"] + 2 * config["block_size"])


def without_limit(model: ZeroPoint) -> ZeroPoint:
    """A Transformer with a sliding window as long as its context. Any other model as it is."""
    if model.context is None:
        return model
    slots = model.context - 2 * model.config["block_size"]
    sliding = {"mixer": "window", "num_sinks": 0, "slot_horizon": 2 * model.context}
    return with_settings(model, num_slots=slots, **sliding)


def state_bytes(model: ZeroPoint, length: int) -> int:
    """The size of the cache for one sequence of `length` tokens."""
    cache = model.new_cache()
    cache.reserve(length)
    return cache.nbytes


def budgets(model: ZeroPoint) -> list[int]:
    """The slots of each key/value head, layer after layer. Full attention has none."""
    fixed = [mixer for mixer in mixers(model) if isinstance(mixer, Slots | Window)]
    return [slots for mixer in fixed for slots in mixer.layout.slots_by_head(mixer.kv_heads)]


def flops(model: ZeroPoint, length: int) -> int | None:
    """The matmul FLOPs of a forward pass, per token. None for an unknown mixer."""
    attention, mixer = model.model.layers[0].self_attn, mixers(model)[0]
    if type(mixer) is SoftmaxAttention:
        read, routing = (length + 1) / 2, 0.0
    elif type(mixer) in (Slots, Window):
        layout: Layout = cast(Slots, mixer).layout
        block, positions = layout.block_size, np.arange(length)
        slots = np.array(budgets(model))[:, None]
        read = np.minimum(positions, slots + block + positions % block).mean() + 1
        merges = layout.merges & (positions % block == 0) & (positions >= slots + 2 * block)
        is_linear = bool(layout.budgets) & (slots > ALL_PAIRS_UP_TO)
        routing = np.mean(merges * np.where(is_linear, block * slots, (slots + block) ** 2))
    else:
        return None
    mixing = 4 * attention.head_dim * (attention.heads * read + attention.kv_heads * routing)
    layers = [p for layer in model.model.layers for p in layer.parameters() if p.requires_grad]
    weights = sum(p.size for p in layers if p.ndim > 1) + model.lm_head.weight.size
    return math.ceil(2 * weights + len(model.model.layers) * mixing)
