"""RoPE's settings as GGUF's keys, and back."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings
from zeropoint.models.rope import Rope, first_length, stretch_factor

FACTORS = "rope_freqs.weight"  # Each pair's frequency is divided by its factor.
_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"
_FACTOR, _MAGNITUDE = "rope.scaling.factor", "rope.scaling.attn_factor"
FIRST_LENGTH = "rope.scaling.original_context_length"
_STILL = 1e30  # the factor of a pair that doesn't turn
_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}  # llama.cpp has these built in


def rope_metadata(
    rope: Rope, section: Settings, config: Settings, kinds: Collection[str], family: str
) -> dict[str, Any]:
    """The keys for a `rope` that was read from `section`, if it is plain or one of `kinds`.

    The kind "factors" is any that only has a fixed factor for each pair.
    """
    cannot = f"llama.cpp's {family} can't compute that, so it has no GGUF"
    keys: dict[str, Any] = {
        "rope.dimension_count": 2 * len(rope.frequencies),
        "rope.freq_base": rope.theta,
    }
    long = rope.frequencies if rope.long_frequencies is None else rope.long_frequencies
    if rope.kind == "default":
        return keys
    if rope.kind not in kinds:
        if "factors" not in kinds or rope.magnitude != 1 or (long != rope.frequencies).any():
            section.refuse("rope_type" if "rope_type" in section.values else "type", cannot)
        return keys | {FACTORS: factors(rope)}
    if rope.kind == "linear":
        return keys | {"rope.scaling.type": "linear", _FACTOR: section.number("factor")}
    if rope.kind == "yarn":
        for key, value in _YARN.items():
            if section.get(key, value) != value:
                section.refuse(key, cannot)
        factor = stretch_factor(section, config)
        return keys | {
            "rope.scaling.type": "yarn",
            _FACTOR: factor,
            FIRST_LENGTH: first_length(section, config),
            _MAGNITUDE: rope.magnitude / _sharpening(factor),
        }
    keys[_MAGNITUDE] = rope.magnitude
    if (long == rope.frequencies).all() and "factors" in kinds:
        return keys | {FACTORS: factors(rope)}
    notice(
        "llama.cpp picks LongRoPE's factors by the size of its context, not by the text's length. "
        f"For texts of up to {rope.short_length:,} tokens, give it a context no longer than that."
    )
    return keys | {
        "rope.scaling.type": "longrope",
        FIRST_LENGTH: rope.short_length,
        _SHORT: factors(rope),
        _LONG: factors(rope) * rope.frequencies / long,
    }


def factors(rope: Rope) -> np.ndarray:
    """How many times slower than in plain RoPE each pair turns."""
    plain = rope.theta ** -np.linspace(0, 1, len(rope.frequencies), endpoint=False)
    still = np.full(len(plain), _STILL)
    return np.divide(plain, rope.frequencies, out=still, where=rope.frequencies > 0)


def _sharpening(factor: float) -> float:
    """The magnitude that YaRN has unless it is told another."""
    return 1 + 0.1 * math.log(max(factor, 1))


def rope_config(metadata: Settings) -> dict[str, Any]:
    """The inverse of `rope_metadata`, but for the number of channels."""
    rope: dict[str, Any] = {
        "rope_type": "default",
        "rope_theta": metadata.number("rope.freq_base", 10000),
    }
    kind = metadata.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    factor = metadata.number(_FACTOR, metadata.get("rope.scale_linear", 0))
    factor = factor if factor and kind != "none" else 1
    magnitude = metadata.number(_MAGNITUDE, 1)
    length = metadata.integer(FIRST_LENGTH, metadata.get("context_length"))
    stretched = {"original_max_position_embeddings": length, "factor": factor}
    fixed = metadata.get(FACTORS, None)
    if short := fixed or metadata.get(_SHORT, None):
        if factor != 1:
            metadata.refuse(_FACTOR, "ZeroPoint can't join that with a factor for each pair")
        turning = sum(x < _STILL / 2 for x in short)
        if fixed and magnitude == 1 and set(short[:turning]) == {1}:
            share = share_of(2 * turning, 2 * len(short))
            return rope | {"rope_type": "proportional", "partial_rotary_factor": share}
        sets = {"short_factor": short, "long_factor": fixed or metadata.get(_LONG)}
        return rope | stretched | sets | {"rope_type": "longrope", "attention_factor": magnitude}
    if kind == "yarn":
        own = {key: metadata.get(f"rope.scaling.yarn_{key}", x) for key, x in _YARN.items()}
        magnitude *= metadata.number("rope.scaling.yarn_attn_factor", _sharpening(factor))
        return rope | stretched | own | {"rope_type": "yarn", "attention_factor": magnitude}
    metadata.only(**{_MAGNITUDE: 1})
    return rope | {"rope_type": "linear", "factor": factor} if factor != 1 else rope


def share_of(part: int, whole: int) -> float:
    """The fraction that gives back `part` when its product with `whole` is rounded down."""
    share = part / whole
    return share if int(share * whole) == part else math.nextafter(share, 2)
