"""Metrics. Each is called as `metric(pred, target)` and gives a number, with no gradient."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.functional.losses import IGNORED
from zeropoint.nn import losses
from zeropoint.nn.confusion import Confusion
from zeropoint.nn.keywords import keras_keywords
from zeropoint.nn.losses import Criterion

__all__ = [
    "AUC",
    "Accuracy",
    "BinaryAccuracy",
    "CategoricalAccuracy",
    "CosineSimilarity",
    "Precision",
    "Recall",
    "SparseCategoricalAccuracy",
    "SparseTopKCategoricalAccuracy",
    "TopKCategoricalAccuracy",
]


class Metric(Criterion):
    """A subclass defines `_scores`. `name` is its key in a history."""

    _name: str | None = None

    @keras_keywords
    def __init__(self, *, name: str | None = None) -> None:
        checks.instance("A metric's name", name, str | None, "a string")
        self._name = name

    @property
    def name(self) -> str:
        return self._name or snake_case(type(self).__name__)

    def __call__(self, pred: ArrayLike, target: ArrayLike) -> float:
        pred = np.asarray(pred)
        target = self._checked(np.asarray(target), pred.shape)
        if self._sparse:
            pred, target = pred[target != IGNORED], target[target != IGNORED]
        return float(np.mean(self._scores(pred, target)))

    def _total(self, pred: np.ndarray, target: np.ndarray, weight: float) -> Any:
        """What a batch adds to a sum, which is later divided by the sum of the weights."""
        return self(pred, target) * weight

    def _scores(self, pred: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The numbers to average."""
        raise NotImplementedError(f"{type(self).__name__} must define _scores().")


class Accuracy(Metric):
    """How often a prediction equals its label."""

    def _scores(self, pred: np.ndarray, target: np.ndarray) -> np.ndarray:
        return pred == target


class BinaryAccuracy(Metric):
    """How often `pred > threshold` agrees with `label > 0.5`."""

    @keras_keywords
    def __init__(self, threshold: float = 0.5, *, name: str | None = None) -> None:
        super().__init__(name=name)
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

    @keras_keywords
    def __init__(self, k: int = 5, *, name: str | None = None) -> None:
        super().__init__(name=name)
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


class _Counted(Metric):
    """A score of binary predictions that follows from their `Confusion` over all the data."""

    def __call__(self, pred: ArrayLike, target: ArrayLike) -> float:
        pred = np.asarray(pred)
        return self._total(pred, self._checked(np.asarray(target), pred.shape), 1) / 1

    def _check(self, target: np.ndarray) -> None:
        self._require((target == 0) | (target == 1), target, "of 0 or 1")

    def _hint(self, found: tuple[int, ...], shape: tuple[int, ...]) -> str:
        return " It scores yes-or-no predictions, so several classes need one-hot labels."

    def _require_probabilities(self, pred: np.ndarray, remedy: str) -> None:
        if (pred < 0).any() or (pred > 1).any():
            kind = type(self).__name__
            raise ZeroPointError(
                f"{kind} got predictions outside 0 to 1. For logits, use {kind}({remedy})."
            )


class _AtThreshold(_Counted):
    _kind: str

    @keras_keywords
    def __init__(
        self,
        thresholds: float | None = None,
        *,
        class_id: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if thresholds is not None:
            checks.number("thresholds", thresholds, least=-1e300)
        self.thresholds = thresholds
        self.class_id = None if class_id is None else checks.integer("class_id", class_id, least=0)

    def _total(self, pred: np.ndarray, target: np.ndarray, weight: float) -> Confusion:
        if self.thresholds is None:
            self._require_probabilities(pred, "thresholds=0")
        if self.class_id is not None:
            checks.integer("class_id", self.class_id, 0, pred.shape[-1] - 1)
            pred, target = pred[..., self.class_id], target[..., self.class_id]
        threshold = np.array([0.5 if self.thresholds is None else self.thresholds], np.float32)
        return Confusion.count(self._kind, pred, target == 1, threshold)


class Precision(_AtThreshold):
    """Of the predictions above `thresholds` (one number, 0.5 by default), the share labelled 1."""

    _kind = "precision"


class Recall(_AtThreshold):
    """Of the labels of 1, the share predicted above `thresholds` (one number, 0.5 by default)."""

    _kind = "recall"


class AUC(_Counted):
    """The area under the "ROC" or the precision-recall ("PR") curve, from even thresholds."""

    _neutral_keywords: ClassVar[dict[str, tuple]] = {
        "summation_method": ("interpolation",),
        "multi_label": (False,),
    }

    @keras_keywords
    def __init__(
        self,
        num_thresholds: int = 200,
        curve: str = "ROC",
        *,
        from_logits: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        count = checks.integer("num_thresholds", num_thresholds, least=2, most=100_000)
        self._thresholds = np.linspace(0, 1, count)[1:-1].astype(np.float32)
        self._kind = checks.choice("curve", curve, {"roc": "roc", "pr": "pr"})
        self.from_logits = from_logits

    def _total(self, pred: np.ndarray, target: np.ndarray, weight: float) -> Confusion:
        chances = F.sigmoid(pred).data if self.from_logits else pred
        self._require_probabilities(chances, "from_logits=True")
        return Confusion.count(self._kind, chances, target == 1, self._thresholds)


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
        is_swapped = losses.is_written_for_keras(self.function)
        result = self.function(target, pred) if is_swapped else self.function(pred, target)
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
        Precision,
        Recall,
        AUC,
    )
} | {"acc": Accuracy}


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
