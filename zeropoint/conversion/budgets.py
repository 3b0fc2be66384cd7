"""Sharing the slots among the heads: each slot goes where it keeps the token that is worth most."""

from collections.abc import Sequence

import numpy as np

from zeropoint.conversion.observer import Observation
from zeropoint.kernels.numpy.slots import Layout
from zeropoint.models.slots import budget_floor, rescale_budgets

_TOKENS_PER_SLOT = 16  # Budgets suit a text of this many times their mean, and none is larger.
_REPEAT_WEIGHT = 0.15  # of a token's worth in a text read twice, beside that in plain text
_POINTS = 128  # on a curve


def worth_curves(
    plain: Sequence[Observation], repeated: Sequence[Observation], layout: Layout
) -> np.ndarray:
    """(kv_heads, points): what a head's tokens are worth, from the most to the least."""
    return _curves(plain, layout) + _REPEAT_WEIGHT * _curves(repeated, layout)


def _curves(seen: Sequence[Observation], layout: Layout) -> np.ndarray:
    # All queries of the second half find these tokens beyond their window.
    judged = slice(layout.num_sinks, len(seen[0].x) // 2 - layout.block_size)
    worth = np.concatenate([one.worth[judged] for one in seen])
    return np.quantile(worth, 1 - (np.arange(_POINTS) + 0.5) / _POINTS, axis=0).T


def allocate(curves: np.ndarray, mean: int, sinks: int) -> list[list[int]]:
    """Budgets with this mean, from one threshold on all curves (layers, kv_heads, points).

    A head gets the share of a text's tokens that passes, or else the floor.
    """
    # What an early layer loses also spoils the look-ups of those after it.
    curves = curves * np.sqrt(np.arange(len(curves), 0, -1))[:, None, None]
    floor, step = budget_floor(mean, sinks), _TOKENS_PER_SLOT * mean / curves.shape[-1]
    for threshold in np.unique(curves)[::-1]:
        slots = np.maximum(step * (curves >= threshold).sum(axis=-1), floor)
        if slots.mean() >= mean:
            break
    return rescale_budgets(slots.tolist(), mean, floor)
