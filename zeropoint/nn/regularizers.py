"""Penalties on a layer's weight, which `fit` and `evaluate` add to the loss."""

from collections.abc import Callable
from typing import Any, TypeAlias

from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.nn.calls import Remembered, made_by

__all__ = ["L1", "L1L2", "L2", "l1", "l1_l2", "l2"]

Penalty: TypeAlias = Callable[[Tensor], Tensor]
PenaltyLike: TypeAlias = str | Penalty | None


class L1L2(Remembered):
    """l1 * sum(|w|) + l2 * sum(w^2)."""

    def __init__(self, l1: float = 0.0, l2: float = 0.0) -> None:
        self.l1, self.l2 = checks.number("l1", l1), checks.number("l2", l2)

    def __call__(self, weight: Tensor) -> Tensor:
        squares = self.l2 * (weight * weight).sum()
        return squares + self.l1 * abs(weight).sum() if self.l1 else squares


class L1(L1L2):
    """l1 * sum(|w|)."""

    def __init__(self, l1: float = 0.01) -> None:
        super().__init__(l1=l1)


class L2(L1L2):
    """l2 * sum(w^2)."""

    def __init__(self, l2: float = 0.01) -> None:
        super().__init__(l2=l2)


l1, l2, l1_l2 = L1, L2, L1L2


def get(regularizer: Any) -> Penalty | None:
    """The regularizer of that name, or the function itself. `optim.L1` and `L2` serve too."""
    if regularizer is None or callable(regularizer):
        return regularizer
    if (call := made_by(regularizer)) and call.maker in (L1, L2):
        return call.maker(*call.args)
    return checks.choice("regularizer", regularizer, {"l1": L1, "l2": L2})()
