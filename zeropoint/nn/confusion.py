"""Counts of right and wrong binary predictions, and the scores that follow from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Confusion:
    """Precision, recall and AUC are no means over examples, so batches add up these in their place.

    `counts[label, i]` has the predictions for that label which are above exactly i thresholds.
    """

    kind: str  # of the score
    counts: np.ndarray

    @classmethod
    def count(
        cls, kind: str, pred: np.ndarray, is_positive: np.ndarray, thresholds: np.ndarray
    ) -> Confusion:
        bins = len(thresholds) + 1
        places = np.searchsorted(thresholds, pred.ravel()) + bins * is_positive.ravel()
        return cls(kind, np.bincount(places, minlength=2 * bins).reshape(2, bins))

    def __add__(self, other: Confusion | float) -> Confusion:
        """A sum may start from 0."""
        return Confusion(self.kind, self.counts + getattr(other, "counts", 0))

    __radd__ = __add__

    def __truediv__(self, weight: float) -> float:
        """The score, in place of the mean. As a ratio of counts, it needs no weight."""
        # From the point where every prediction counts as positive, to that where none does.
        false, true = np.pad(self.counts[:, ::-1].cumsum(axis=1)[:, ::-1], ((0, 0), (0, 1)))
        return float(_SCORES[self.kind](true, false))

    def to_json(self) -> dict[str, Any]:
        return {"kind": self.kind, "counts": self.counts.tolist()}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Confusion:
        if values.get("kind") not in _SCORES:
            raise ValueError("an unknown score")
        return cls(values["kind"], np.array(values.get("counts"), np.int64).reshape(2, -1))


def _ratio(above: Any, below: Any, otherwise: float = 0) -> np.ndarray:
    return np.divide(above, below, out=np.full(np.shape(above), float(otherwise)), where=below > 0)


def _roc_area(true: np.ndarray, false: np.ndarray) -> np.ndarray:
    return np.trapezoid(_ratio(true, true[0])[::-1], _ratio(false, false[0])[::-1])


def _pr_area(true: np.ndarray, false: np.ndarray) -> np.ndarray:
    """Between two thresholds, it is the counts that change linearly, and not the precision."""
    predicted = true + false
    gained = -np.diff(true)
    slopes = _ratio(gained, -np.diff(predicted))
    intercepts = true[1:] - slopes * predicted[1:]
    growth = np.log(_ratio(predicted[:-1], predicted[1:], otherwise=1))
    return _ratio((slopes * (gained + intercepts * growth)).sum(), true[0])


_SCORES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "precision": lambda true, false: _ratio(true[1], true[1] + false[1]),
    "recall": lambda true, false: _ratio(true[1], true[0]),
    "roc": _roc_area,
    "pr": _pr_area,
}
