"""The callbacks that only `fit` has."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, cast

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.keras.history import FitState
from zeropoint.nn.keywords import keras_keywords
from zeropoint.nn.metrics import FunctionMetric, Metric
from zeropoint.training.loop import Callback, Loop

__all__ = ["EarlyStopping"]


@dataclass
class FitLoop(Loop):
    """The loop of a `fit`, whose callbacks find the history in `state`."""

    state: FitState = field(default_factory=FitState)


class EarlyStopping(Callback):
    """Stops once `monitor` has not improved by more than `min_delta` for `patience` epochs.

    By default an accuracy, a similarity, precision, recall and AUC should rise, and anything else
    should fall.
    """

    _neutral_keywords: ClassVar = {"start_from_epoch": (0,)}

    @keras_keywords
    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 0,
        min_delta: float = 0.0,
        mode: str = "auto",
        restore_best_weights: bool = False,
        *,
        verbose: bool | int = True,
    ) -> None:
        self.monitor, self.patience = monitor, checks.integer("patience", patience, least=0)
        self.min_delta = checks.number("min_delta", min_delta)
        self.restore_best_weights, self.verbose = restore_best_weights, verbose
        self._sign = self._given_sign = checks.choice(
            "mode", mode, {"auto": 0, "min": 1, "max": -1}
        )

    def _check(self, results: Mapping[str, Metric | None]) -> None:
        """Find `monitor` among the `results` of an epoch, and see which way is better."""
        if self.monitor not in results:
            raise ZeroPointError(
                f"EarlyStopping watches {self.monitor}, and this fit gives {listing(results, 20)}. "
                "Set monitor= to one of those, or pass validation_data."
            )
        is_score = not isinstance(results[self.monitor], FunctionMetric | None)
        should_rise = is_score or "accuracy" in self.monitor or "similarity" in self.monitor
        self._sign = self._given_sign or (-1 if should_rise else 1)

    @contextmanager
    def during(self, loop: Loop) -> Iterator[None]:
        state = cast(FitLoop, loop).state
        loop.stop |= self._has_stalled(state)  # A resumed run may have stopped already.
        yield
        has_stalled = self._has_stalled(state) and not loop.finished
        if has_stalled and self.verbose:
            best = loop.position.epoch - self._since_best(state)
            notice(f"Stopped early: {self.monitor} was best in epoch {best}.")
        if (has_stalled or loop.finished) and self.restore_best_weights and state.best_weights:
            loop.model.load_state_dict(state.best_weights)

    def on_epoch(self, loop: Loop) -> None:
        state = cast(FitLoop, loop).state
        if self.restore_best_weights and self._since_best(state) == 0:
            state.best_weights = loop.model.state_dict()
        loop.stop |= self._has_stalled(state)

    def _has_stalled(self, state: FitState) -> bool:
        return self._since_best(state) >= max(self.patience, 1)

    def _since_best(self, state: FitState) -> int:
        """Read from the history, so that a resumed run needs no state of this callback's."""
        best, waited = math.inf, 0
        for row in state.epochs[state.first_epoch :]:
            value = self._sign * row.get(self.monitor, math.nan)
            best, waited = (value, 0) if value < best - self.min_delta else (best, waited + 1)
        return waited
