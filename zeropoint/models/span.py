"""Where one call's tokens stand in their sequences."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

Rotation: TypeAlias = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class ForwardContext:
    """Row b has `start[b]` earlier tokens, and the first `count[b]` of this call's are real.

    Padding is always on the right here, so causality alone hides it from the real tokens.
    `rotation` is RoPE's cos and sin, each (batch, time, pairs), if the model uses RoPE.
    """

    start: np.ndarray
    count: np.ndarray
    rotation: Rotation | None
    training: bool
