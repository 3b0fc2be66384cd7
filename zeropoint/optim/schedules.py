"""Schedules: functions from the number of updates made so far to the next one's learning rate."""

import math
from abc import ABC, abstractmethod

from zeropoint.base import checks
from zeropoint.optim.configurable import Configurable


class Schedule(Configurable, ABC):
    """Rises in a line to `peak` over `warmup` updates, then falls to `final` after `steps`."""

    def __init__(self, peak: float, steps: int, warmup: int = 0, final: float = 0.0) -> None:
        self.peak, self.final = checks.number("peak", peak), checks.number("final", final)
        self.steps, self.warmup = (
            int(checks.number("steps", steps)),
            int(checks.number("warmup", warmup)),
        )

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return self.peak * (step + 1) / self.warmup
        progress = min((step - self.warmup) / max(self.steps - self.warmup, 1), 1)
        return self.final + (self.peak - self.final) * self._decay(progress)

    @abstractmethod
    def _decay(self, progress: float) -> float:
        """The shape of the fall: from 1 at no progress to 0 at the end."""


class WarmupCosine(Schedule):
    """A warm-up, then half a cosine wave."""

    def _decay(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class WarmupLinear(Schedule):
    """A warm-up, then a straight line."""

    def _decay(self, progress: float) -> float:
        return 1 - progress
