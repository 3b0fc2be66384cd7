"""Rotary positions: the angles that a config asks for, with the ways to stretch a context."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from zeropoint.base import checks
from zeropoint.base.settings import Settings


@dataclass(frozen=True, eq=False)
class Rope:
    """Pair i of a head's channels turns by `frequencies[i]` a position, and grows by `magnitude`.

    With LongRoPE, all of a sequence that is longer than `short_length` uses `long_frequencies`.
    `kind` and `theta` record the `rope_type` and the base that the frequencies came from.
    """

    frequencies: np.ndarray
    magnitude: float = 1.0
    long_frequencies: np.ndarray | None = None
    short_length: int | None = None
    kind: str = "default"
    theta: float = 10_000

    @cached_property
    def key(self) -> tuple[object, ...]:
        """The same for two that give the same angles."""
        long = None if self.long_frequencies is None else self.long_frequencies.tobytes()
        return self.frequencies.tobytes(), self.magnitude, long, self.short_length


def rope_section(config: Settings) -> Settings:
    """The object with RoPE's keys, in the old or the new config layout."""
    return config.section("rope_scaling" if config.get("rope_scaling", None) else "rope_parameters")


def read_rope(
    config: Settings,
    head_dim: int,
    *,
    section: Settings | None = None,
    theta: float = 10_000,
    fraction: float | None = None,
    kinds: Collection[str] | None = None,
) -> Rope:
    """The RoPE of `config`, or that of one type of layer, which has a `section` of its own.

    `theta` is the family's default. A family that can turn only a part of each head gives its
    default `fraction`. `kinds` narrows the values that `rope_type` may have.
    """
    if section is None:
        section, theta = rope_section(config), config.number("rope_theta", theta, least=1)
    theta = section.number("rope_theta", theta, least=1)
    type_key = "rope_type" if section.get("rope_type", None) else "type"
    kind = section.choice(type_key, kinds or [*_SCALINGS, "proportional"], "default")
    if kind == "proportional":  # The frequencies are a whole head's, and the slow ones are zero.
        frequencies = _frequencies(theta, head_dim) / section.number("factor", 1, least=1)
        frequencies[_channels(section, head_dim, 1) // 2 :] = 0
        return Rope(frequencies, kind=kind, theta=theta)
    if fraction is None:
        config.only(partial_rotary_factor=1)
        section.only(partial_rotary_factor=1)
    channels = _channels(section, head_dim, config.number("partial_rotary_factor", fraction or 1))
    if channels % 2:
        section.refuse("partial_rotary_factor", f"RoPE turns pairs, not {channels} channels")
    rope = _SCALINGS[kind](_frequencies(theta, channels), section, config)
    return replace(rope, kind=kind, theta=theta)


def rope_frequencies(config: Settings, channels: int) -> np.ndarray:
    """Radians a position for each pair of `channels`, for a layer that can use nothing more."""
    return read_rope(config, channels, kinds=("default", "linear", "llama3")).frequencies


def _frequencies(theta: float, channels: int) -> np.ndarray:
    return theta ** -(np.arange(0, channels, 2) / channels)


def _channels(rope: Settings, head_dim: int, default: float) -> int:
    fraction = rope.number("partial_rotary_factor", default)
    if not 2 / head_dim <= fraction <= 1:
        rope.refuse("partial_rotary_factor", f"it must be from {2 / head_dim:g} to 1")
    return int(head_dim * fraction)


def first_length(rope: Settings, config: Settings) -> int:
    """The context that the model was first trained on. The config's own key wins, as in Phi-3."""
    key = "original_max_position_embeddings"
    return config.integer(
        key, rope.integer(key, config.integer("max_position_embeddings")), least=2
    )


def stretch_factor(rope: Settings, config: Settings) -> float:
    """How many times as long as that the context is now."""
    ratio = config.integer("max_position_embeddings") / first_length(rope, config)
    return rope.number("factor", ratio, least=1e-6)


def _linear(frequencies: np.ndarray, rope: Settings, config: Settings) -> Rope:
    return Rope(frequencies / rope.number("factor", least=1))


def _llama3(frequencies: np.ndarray, rope: Settings, config: Settings) -> Rope:
    """Slows only the pairs that turned few times over the length that was first trained on."""
    slowed = frequencies / rope.number("factor", least=1)
    turns = frequencies * first_length(rope, config) / (2 * np.pi)
    few = rope.number("low_freq_factor")
    many = rope.number("high_freq_factor", least=few + 1e-6)
    return Rope(slowed + (frequencies - slowed) * np.clip((turns - few) / (many - few), 0, 1))


def _yarn(frequencies: np.ndarray, rope: Settings, config: Settings) -> Rope:
    """YaRN (Peng et al., 2023) does that by a ramp over the pairs, and sharpens attention."""
    factor, pairs = stretch_factor(rope, config), len(frequencies)
    if frequencies[-1] == 1:
        rope.refuse("rope_theta", "YaRN needs it above 1, and more than one pair of channels")

    def pair_that_turns(key: str, default: float) -> float:
        frequency = (
            2 * math.pi * (rope.number(key, default) or default) / first_length(rope, config)
        )
        return math.log(frequency) / math.log(frequencies[1])

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    magnitude = sharpening(above) / sharpening(below) if above and below else sharpening(1)
    return Rope(
        frequencies * (1 - ramp + ramp / factor), rope.number("attention_factor", magnitude)
    )


def _longrope(frequencies: np.ndarray, rope: Settings, config: Settings) -> Rope:
    """LongRoPE (Ding et al., 2024) has a factor for each pair, in a short and a long set."""

    def slowed(key: str) -> np.ndarray:
        factors = rope.get(key)
        is_list = isinstance(factors, list) and len(factors) == len(frequencies)
        if not is_list or any(checks.number_fault(x, 1e-6, math.inf) for x in factors):
            rope.refuse(key, f"it must be a list of {len(frequencies)} numbers above 0")
        return frequencies / np.array(factors, float)

    length = first_length(rope, config)
    usual = math.sqrt(1 + math.log(max(stretch_factor(rope, config), 1), length))
    magnitude = rope.number("attention_factor", usual)
    return Rope(slowed("short_factor"), magnitude, slowed("long_factor"), length)


_SCALINGS: dict[str, Callable[[np.ndarray, Settings, Settings], Rope]] = {
    "default": lambda frequencies, rope, config: Rope(frequencies),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
