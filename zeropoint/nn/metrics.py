"""Metrics. Each is called as `metric(pred, target)` and gives a mean, with no gradient."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.functional.losses import IGNORED
from zeropoint.nn import losses
from zeropoint.nn.losses import Criterion

__all__ = [
    "Accuracy",
    "BinaryAccuracy",
    "CategoricalAccuracy",
    "CosineSimilarity",
    "SparseCategoricalAccuracy",
    "SparseTopKCategoricalAccuracy",
    "TopKCategoricalAccuracy",
]


class Metric(Criterion):
    """A subclass defines `_scores`. `name` is its key in a history."""

    @property
    def name(self) -> str:
        return snake_case(type(self).__name__)

    def __call__(self, pred: ArrayLike, target: ArrayLike) -> float:
        pred = np.asarray(pred)
        target = self._checked(np.asarray(target), pred.shape)
        if self._sparse:
            pred, target = pred[target != IGNORED], target[target != IGNORED]
        return float(np.mean(self._scores(pred, target)))

    def _scores(self, pred: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The numbers to average."""
        raise NotImplementedError(f"{type(self).__name__} must define _scores().")


class Accuracy(Metric):
    """How often a prediction equals its label."""

    def _scores(self, pred: np.ndarray, target: np.ndarray) -> np.ndarray:
        return pred == target


class BinaryAccuracy(Metric):
    """How often `pred > threshold` agrees with `label > 0.5`."""

    def __init__(self, threshold: float = 0.5) -> None:
        self.threshold = threshold

    def _scores(self, pred: np.ndarray, target: np.ndarray) -> np.ndarray:
        return (pred > self.threshold) == (target > 0.5)


class CategoricalAccuracy(Metric):
    """How often the highest prediction is that of the one-hot label."""

    def _scores(self, pred: np.ndarray, target: np.ndarray) -> np.ndarray:
        return pred.argmax(axis=-1) == (target if self._sparse else target.argmax(axis=-1))


class SparseCategoricalAccuracy(CategoricalAccuracy):
    """The same, for labels that are class ids."""

    _sparse = True


class TopKCategoricalAccuracy(Metric):
    """How often the one-hot label is among the `k` highest predictions. Ties go to the first."""

    def __init__(self, k: int = 5) -> None:
        self.k = checks.integer("k", k)

    def _scores(self, pred: np.ndarray, target: np.ndarray) -> np.ndarray:
        classes = target if self._sparse else target.argmax(axis=-1)
        best = np.argsort(-pred, axis=-1, kind="stable")[..., : self.k]
        return (best == classes[..., None]).any(axis=-1)


class SparseTopKCategoricalAccuracy(TopKCategoricalAccuracy):
    """The same, for labels that are class ids."""

    _sparse = True


class CosineSimilarity(Metric):
    """The cosine between prediction and label along the last axis. A zero vector gives 0."""

    def _scores(self, pred: np.ndarray, target: np.ndarray) -> np.ndarray:
        lengths = np.linalg.norm(pred, axis=-1) * np.linalg.norm(target, axis=-1)
        return (pred * target).sum(axis=-1) / np.maximum(lengths, 1e-30)


class FunctionMetric(Metric):
    """A loss, or a user's `function(pred, target)` of arrays, reported as a metric."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._sparse = isinstance(function, losses.Loss) and function._sparse
        self.per_example = isinstance(function, losses.Loss) and function.per_example

    @property
    def name(self) -> str:
        return snake_case(getattr(self.function, "__name__", type(self.function).__name__))

    def _checked(self, target: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return (
            self.function._checked(target, shape)
            if isinstance(self.function, Criterion)
            else target
        )

    def _scores(self, pred: np.ndarray, target: np.ndarray) -> np.ndarray:
        result = self.function(pred, target)
        return result.data if isinstance(result, Tensor) else result


def snake_case(name: str) -> str:
    """TopKAccuracy becomes top_k_accuracy, and Conv2D conv2d."""
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=\w)(?=[A-Z][a-z])", "_", name).strip("<>").lower()


BY_NAME: dict[str, type[Metric]] = {
    snake_case(kind.__name__): kind
    for kind in (
        Accuracy,
        BinaryAccuracy,
        CategoricalAccuracy,
        SparseCategoricalAccuracy,
        TopKCategoricalAccuracy,
        SparseTopKCategoricalAccuracy,
        CosineSimilarity,
    )
}


def get(metric: Any) -> Metric:
    """The metric or loss of that name, or the object or function itself, as a metric."""
    if isinstance(metric, str) or not callable(metric):
        metric = checks.choice("metric", metric, {**BY_NAME, **losses.BY_NAME})
    metric = metric() if isinstance(metric, type) else metric
    return metric if isinstance(metric, Metric) else FunctionMetric(metric)


def accuracy_for(loss: losses.Loss, pred: tuple[int, ...], target: tuple[int, ...]) -> Metric:
    """What "accuracy" means beside this loss, for predictions and labels of these shapes."""
    if len(target) < len(pred):
        return SparseCategoricalAccuracy()
    is_binary = isinstance(loss, losses.BinaryCrossentropy)
    if not is_binary and len(pred) > 1 and pred[-1] > 1:
        return CategoricalAccuracy()
    takes_scores = isinstance(loss, losses.Hinge) or getattr(loss, "from_logits", False)
    return BinaryAccuracy(0.0 if takes_scores else 0.5)
