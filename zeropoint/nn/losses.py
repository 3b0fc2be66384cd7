"""Losses. Each is called as `loss(pred, target)` and gives a mean. Nothing broadcasts."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor, TensorLike, as_tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.functional.activations import Probabilities
from zeropoint.functional.losses import IGNORED
from zeropoint.kernels.arrays import beside, to_host
from zeropoint.nn.calls import Remembered
from zeropoint.nn.keywords import keras_keywords

__all__ = [
    "BinaryCrossentropy",
    "CategoricalCrossentropy",
    "Hinge",
    "Huber",
    "KLDivergence",
    "L2Error",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "MeanSquaredLogarithmicError",
    "SparseCategoricalCrossentropy",
]

_EPSILON = 1e-7  # Keeps the log of a plain probability finite.


class Criterion(Remembered):
    """The base of losses and metrics. Targets are like predictions, or if `_sparse`, class ids."""

    _sparse = False
    per_example = True  # whether each example is scored apart from the rest of its batch
    _neutral_keywords: ClassVar[dict[str, tuple]] = {"axis": (-1,)}

    @keras_keywords
    def __init__(self) -> None:
        pass

    def _checked(self, target: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """`target`, if it suits predictions of this shape. Class numbers become integers."""
        wanted = shape[:-1] if self._sparse else shape
        if target.shape != wanted:
            raise ZeroPointError(
                f"{type(self).__name__} needs labels of shape {wanted} for predictions of shape "
                f"{shape}, and got {target.shape}.{self._hint(target.shape, shape)}"
            )
        if self._sparse:
            is_class = (target >= 0) & (target < shape[-1]) & (target == np.trunc(target))
            classes = f"that are whole numbers from 0 to {shape[-1] - 1}, one for each output"
            self._require(is_class | (target == IGNORED), target, classes)
            target = target.astype(np.int64, copy=False)
        self._check(target)
        return target

    def _check(self, target: np.ndarray) -> None:
        """Raise if a target has a value that makes no sense."""

    def _require(self, is_valid: np.ndarray, values: np.ndarray, wanted: str) -> None:
        """Raise an error that points to the first of `values` that is not valid."""
        if not is_valid.all():
            place = tuple(np.argwhere(~is_valid)[0])
            where = f"row {place[0]} has" if place else "got"
            raise ZeroPointError(
                f"{type(self).__name__} needs labels {wanted}, and {where} {values[place]:g}."
            )

    def _hint(self, found: tuple[int, ...], shape: tuple[int, ...]) -> str:
        if self._sparse and found == shape:
            return ' For one-hot labels, use the one without "sparse" in its name.'
        if not self._sparse and found == shape[:-1] and shape[-1] > 1:
            return ' For class numbers, use one with "sparse" in its name.'
        return ""


class Loss(Criterion):
    """A subclass defines `_each`, and `_check` if only some targets make sense."""

    def __call__(self, pred: TensorLike, target: TensorLike) -> Tensor:
        pred = as_tensor(pred)
        return self._compute(pred, self._labels(pred, target))

    def _weighted(self, pred: Tensor, target: np.ndarray, weights: np.ndarray) -> Tensor:
        """The mean of each loss times its weight. `weights` has the shape of the leading axes."""
        each = self._each(pred, labels := self._labels(pred, target))
        if weights.shape != each.shape[: weights.ndim]:
            raise ZeroPointError(
                f"{type(self).__name__} gives losses of shape {each.shape}, which sample weights "
                f"of shape {weights.shape} don't fit."
            )
        total = (each * weights.reshape(weights.shape + (1,) * (each.ndim - weights.ndim))).sum()
        return total / (np.count_nonzero(labels != IGNORED) if self._sparse else each.size)

    def _labels(self, pred: Tensor, target: TensorLike) -> Any:
        values = to_host(target.data if isinstance(target, Tensor) else target)
        labels = self._checked(np.asarray(values), pred.shape)
        if self._sparse:
            return labels
        is_learned = isinstance(target, Tensor) and target.requires_grad
        return target if is_learned else beside(labels.astype(pred.dtype, copy=False), pred.data)

    def _compute(self, pred: Tensor, target: Any) -> Tensor:
        """The mean, for which some losses have a fused operation."""
        return self._each(pred, target).mean()

    def _each(self, pred: Tensor, target: Any) -> Tensor:
        """The loss of each element, or of each row of classes."""
        raise NotImplementedError(f"{type(self).__name__} must define _each().")


class MeanSquaredError(Loss):
    """mean((pred - target)^2)."""

    def _compute(self, pred: Tensor, target: Any) -> Tensor:
        return F.mse_loss(pred, target)

    def _each(self, pred: Tensor, target: Any) -> Tensor:
        return (pred - target) ** 2


class MeanAbsoluteError(Loss):
    """mean(|pred - target|)."""

    def _each(self, pred: Tensor, target: Any) -> Tensor:
        return abs(pred - target)


class MeanSquaredLogarithmicError(Loss):
    """mean((log(1 + pred) - log(1 + target))^2). A negative `pred` counts as 0."""

    def _check(self, target: np.ndarray) -> None:
        self._require(target >= 0, target, "of at least 0")

    def _compute(self, pred: Tensor, target: Any) -> Tensor:
        return F.mse_loss(np.log1p(F.relu(pred)), np.log1p(target))

    def _each(self, pred: Tensor, target: Any) -> Tensor:
        return (np.log1p(F.relu(pred)) - np.log1p(target)) ** 2


class L2Error(Loss):
    """mean((pred - target)^2 / 2), whose gradient is the error itself."""

    def _compute(self, pred: Tensor, target: Any) -> Tensor:
        return F.mse_loss(pred, target) / 2

    def _each(self, pred: Tensor, target: Any) -> Tensor:
        return (pred - target) ** 2 / 2


class Huber(Loss):
    """Half the squared error up to `delta`, and a straight line beyond."""

    @keras_keywords
    def __init__(self, delta: float = 1.0) -> None:
        self.delta = checks.positive("delta", delta)

    def _each(self, pred: Tensor, target: Any) -> Tensor:
        error = abs(pred - target)
        near = np.minimum(error, self.delta)
        return near * (error - near / 2)


class Hinge(Loss):
    """mean(max(1 - pred * target, 0)), for targets of -1 and 1. A target of 0 counts as -1."""

    def _check(self, target: np.ndarray) -> None:
        self._require(np.isin(target, (-1, 0, 1)), target, "of -1 (or 0) and 1")

    def _each(self, pred: Tensor, target: Any) -> Tensor:
        return F.relu(1 - pred * np.where(target > 0, 1, -1))


class BinaryCrossentropy(Loss):
    """mean(-target * log(p) - (1 - target) * log(1 - p)), where `pred` is p or else its logit."""

    @keras_keywords
    def __init__(self, from_logits: bool = False) -> None:
        self.from_logits = from_logits

    def _check(self, target: np.ndarray) -> None:
        self._require((target >= 0) & (target <= 1), target, "from 0 to 1")

    def _each(self, pred: Tensor, target: Any) -> Tensor:
        if isinstance(pred, Probabilities) and not pred.is_softmax:
            logits = pred.logits
        elif isinstance(pred, Probabilities) and pred.shape[-1] == 1:
            raise ZeroPointError("A softmax of one output is always 1. Use a sigmoid.")
        elif self.from_logits:
            logits = pred
        elif (pred.data < 0).any() or (pred.data > 1).any():
            raise ZeroPointError(
                "BinaryCrossentropy got predictions outside 0 to 1. End the model with a sigmoid, "
                "or use nn.losses.BinaryCrossentropy(from_logits=True)."
            )
        else:
            logits = _log(pred) - _log(1 - pred)
        return F.softplus(logits) - logits * target


class _OverClasses(Loss):
    """Reads the last axis of `pred` as classes.

    By default it holds probabilities if they come from a softmax or add up to 1, else logits.
    """

    @keras_keywords
    def __init__(self, from_logits: bool | None = None) -> None:
        self.from_logits = from_logits

    def _check(self, target: np.ndarray) -> None:
        if not self._sparse:
            self._require(target >= 0, target, "of at least 0")
            totals = target.sum(axis=-1)
            self._require(np.abs(totals - 1) < 1e-2, totals, "that add up to 1 over the classes")

    def _logits(self, pred: Tensor) -> Tensor:
        if pred.shape[-1:] <= (1,):
            raise ZeroPointError(
                f"{type(self).__name__} needs an output for each class, and got shape "
                f'{pred.shape}. For one output, use "binary_crossentropy" and a sigmoid.'
            )
        if isinstance(pred, Probabilities):
            return pred.logits if pred.is_softmax else -F.softplus(-pred.logits)
        is_probs = not (pred.data < 0).any()
        if self.from_logits is None:
            is_probs = is_probs and bool((np.abs(pred.data.sum(axis=-1) - 1) < 1e-3).all())
        elif not (self.from_logits or is_probs):
            raise ZeroPointError(
                f"{type(self).__name__} got a negative probability. End the model with a "
                "softmax, or leave out from_logits=False."
            )
        return _log(pred) if is_probs and not self.from_logits else pred


class CategoricalCrossentropy(_OverClasses):
    """The mean of -sum(target * log(p)), for one-hot or soft targets."""

    def _each(self, pred: Tensor, target: Any) -> Tensor:
        return -(F.log_softmax(self._logits(pred)) * target).sum(axis=-1)


class SparseCategoricalCrossentropy(_OverClasses):
    """The mean of -log(p[target]), for targets that are class ids. -100 is ignored."""

    _sparse = True

    def _compute(self, pred: Tensor, target: Any) -> Tensor:
        return F.cross_entropy(self._logits(pred), target)

    def _each(self, pred: Tensor, target: Any) -> Tensor:
        is_label = target[..., None] == np.arange(pred.shape[-1])
        return -(F.log_softmax(self._logits(pred)) * is_label).sum(axis=-1)


class KLDivergence(_OverClasses):
    """The mean of sum(target * log(target / p))."""

    def _each(self, pred: Tensor, target: Any) -> Tensor:
        log_ratio = _log(as_tensor(target)) - F.log_softmax(self._logits(pred))
        return (log_ratio * target).sum(axis=-1)


class FunctionLoss(Loss):
    """A user's `function(pred, target)`. It gets the targets as they are, and gives the mean.

    One that is written for Keras, as `function(y_true, y_pred)`, may give a loss for each example.
    """

    per_example = False

    def __init__(self, function: Callable[[Tensor, Any], Tensor]) -> None:
        self.function = function

    def _checked(self, target: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if target.shape == shape[:-1] and shape[-1] == 1 and len(shape) > 1:
            return target[..., None]  # (n,) against (n, 1) would broadcast to (n, n).
        return target

    def __call__(self, pred: TensorLike, target: TensorLike) -> Tensor:
        if is_written_for_keras(self.function):
            return self._each(as_tensor(pred), target).mean()
        result = self.function(as_tensor(pred), target)
        if not isinstance(result, Tensor) or result.size != 1:
            raise ZeroPointError(
                f"A loss function must give a Tensor of one number, the mean, not {result!r:.80}."
            )
        return result.reshape(())

    def _each(self, pred: Tensor, target: Any) -> Tensor:
        if not is_written_for_keras(self.function):
            raise ZeroPointError(
                "A loss function that gives the mean can't be weighted. Write it as "
                "function(y_true, y_pred), and give a loss for each example."
            )
        result = self.function(target, pred)
        checks.instance("What a loss function gives", result, Tensor, "a Tensor")
        return result


def is_written_for_keras(function: Callable[..., Any]) -> bool:
    """Whether a function's first parameters are `y_true` and `y_pred`, in Keras's order."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_varnames[:2] == ("y_true", "y_pred")


BY_NAME: dict[str, type[Loss]] = {
    "binary_crossentropy": BinaryCrossentropy,
    "categorical_crossentropy": CategoricalCrossentropy,
    "sparse_categorical_crossentropy": SparseCategoricalCrossentropy,
    "mean_squared_error": MeanSquaredError,
    "mse": MeanSquaredError,
    "mean_absolute_error": MeanAbsoluteError,
    "mae": MeanAbsoluteError,
    "mean_squared_logarithmic_error": MeanSquaredLogarithmicError,
    "msle": MeanSquaredLogarithmicError,
    "hinge": Hinge,
    "kl_divergence": KLDivergence,
    "huber": Huber,
    "l2_error": L2Error,
}


def get(loss: Any) -> Loss:
    """The loss of that name, or the object or function itself."""
    if isinstance(loss, type) and issubclass(loss, Loss):
        return loss()
    if callable(loss):
        return loss if isinstance(loss, Loss) else FunctionLoss(loss)
    return checks.choice("loss", loss, BY_NAME)()


def _log(probabilities: Tensor) -> Tensor:
    return as_tensor(np.maximum(probabilities, _EPSILON)).log()
