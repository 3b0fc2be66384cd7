"""How far a model's training has come, and what each epoch gave."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import Settings
from zeropoint.nn.confusion import Confusion
from zeropoint.plots import plot_curves
from zeropoint.training.loop import Position, Row


class History:
    """`history` has a list for `loss`, each metric and the same with `val_`, with an item an epoch.

    `epoch` has the numbers of those epochs, counting from 1 over all of the model's training.
    """

    def __init__(self, rows: list[Row], first: int = 0) -> None:
        self._rows = dict(enumerate(rows[first:], start=first + 1))
        self.epoch = list(self._rows)
        self.history: dict[str, list[float]] = {}
        for row in self._rows.values():
            for key, value in row.items():
                self.history.setdefault(key, []).append(value)

    def __repr__(self) -> str:
        return f"History({self.history})"

    def plot(self, path: str | PathLike[str], word: str) -> None:
        """Draw each measure that has `word` in its name against the epoch."""
        curves = {
            key: [(epoch, row[key]) for epoch, row in self._rows.items() if key in row]
            for key in self.history
            if word in key
        }
        if not curves:
            remedy = f'compile with metrics=["{word}"] and fit' if self.epoch else "call fit first"
            raise ZeroPointError(f"There is no {word} to plot: {remedy}.")
        plot_curves(path, curves, "epoch", word)


@dataclass
class FitState:
    """What `fit` needs, besides the weights and the optimizer, to continue exactly."""

    position: Position = field(default_factory=Position)
    epochs: list[Row] = field(default_factory=list)  # a row for each that has ended
    sums: dict[str, Any] = field(default_factory=dict)  # of the epoch under way
    weight: float = 0.0  # what `sums` are divided by
    first_epoch: int = 0  # of the latest fit, whose `settings` a resumed one must repeat
    settings: dict[str, Any] = field(default_factory=dict)
    best_weights: dict[str, np.ndarray] = field(default_factory=dict)  # for EarlyStopping

    def begin(self, settings: dict[str, Any]) -> None:
        """Start another fit. If the latest one stopped inside an epoch, that epoch starts over."""
        self.position = Position(self.position.step, self.position.epoch)
        self.sums, self.weight, self.best_weights = {}, 0.0, {}
        self.first_epoch, self.settings = self.position.epoch, settings

    def take_from(self, other: FitState) -> None:
        """Become a copy of `other`."""
        vars(self).update(vars(other))

    def to_json(self) -> dict[str, Any]:
        """All but the best weights. Rows are lists of pairs, to keep their order."""
        return {
            "position": dataclasses.asdict(self.position),
            "epochs": [list(row.items()) for row in self.epochs],
            "sums": [(key, _sum_to_json(value)) for key, value in self.sums.items()],
            "weight": self.weight,
            "first_epoch": self.first_epoch,
            "settings": self.settings,
        }

    @classmethod
    def from_json(cls, run: Settings) -> FitState:
        """The inverse of `to_json`."""
        try:
            sums = {str(key): _sum_from_json(value) for key, value in run.get("sums")}
            epochs = [{str(key): float(value) for key, value in row} for row in run.get("epochs")]
        except (TypeError, ValueError):
            run.refuse("epochs", "it and sums must hold pairs of a name and a number")
        return cls(
            Position.stored_in(run),
            epochs,
            sums,
            run.number("weight"),
            run.integer("first_epoch", least=0),
            run.section("settings").values,
        )


def _sum_to_json(value: float | Confusion) -> Any:
    return value.to_json() if isinstance(value, Confusion) else value


def _sum_from_json(value: Any) -> float | Confusion:
    return Confusion.from_json(value) if isinstance(value, dict) else float(value)
