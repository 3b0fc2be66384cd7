"""Penalties on the size of weights. They add to the gradients, and not to the reported loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.kernels.formats import dequantize
from zeropoint.optim.configurable import Configurable


class Regularizer(Configurable, ABC):
    """`rate` times a sum over the weights."""

    def __init__(self, rate: float) -> None:
        self.rate = checks.number("rate", rate)

    @abstractmethod
    def _slope(self, values: np.ndarray) -> np.ndarray:
        """The gradient of that sum."""

    def _add_gradients(self, params: Iterable[Tensor]) -> None:
        """Add the penalty's gradient to each parameter that has a gradient."""
        for parameter in params:
            if parameter.grad is not None:
                penalty = self.rate * self._slope(dequantize(parameter.data))
                parameter.grad = np.asarray(parameter.grad + penalty)


class L1(Regularizer):
    """rate * sum(|p|)."""

    def _slope(self, values: np.ndarray) -> np.ndarray:
        return np.sign(values)


class L2(Regularizer):
    """rate * sum(p^2)."""

    def _slope(self, values: np.ndarray) -> np.ndarray:
        return 2 * values
