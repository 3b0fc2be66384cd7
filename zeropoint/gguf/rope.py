"""RoPE's settings as GGUF's keys, and back."""

from collections.abc import Collection
from typing import Any

import numpy as np

from zeropoint.base.settings import Settings
from zeropoint.models.rope import rope_frequencies


def rope_metadata(
    config: Settings, width: int, kinds: Collection[str], family: str
) -> dict[str, Any]:
    rope = config.section("rope_scaling" if config.get("rope_scaling", None) else "rope_parameters")
    theta = rope.number("rope_theta", config.number("rope_theta", 10000))
    metadata: dict[str, Any] = {"rope.dimension_count": width, "rope.freq_base": theta}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return metadata
    if kind not in kinds:
        rope.refuse("rope_type", f"llama.cpp's {family} can't compute that, so it has no GGUF")
    if kind == "linear":
        return metadata | {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    plain = theta ** -(np.arange(0, width, 2) / width)
    return metadata | {"rope_freqs.weight": plain / rope_frequencies(config, width)}


def rope_config(metadata: Settings, width: int) -> dict[str, Any]:
    metadata.only(**{"rope.dimension_count": width})
    rope = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base", 10000)}
    kind = metadata.choice("rope.scaling.type", ("none", "linear"), "linear")
    factor = metadata.number("rope.scaling.factor", metadata.get("rope.scale_linear", 0))
    if kind == "linear" and factor not in (0, 1):
        rope |= {"rope_type": kind, "factor": factor}
    if factors := metadata.get("rope_freqs.weight", None):  # LongRoPE has a factor for each pair.
        rope |= {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}
    return rope
