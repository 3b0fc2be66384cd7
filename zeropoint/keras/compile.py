"""A compiled model as the training loop sees it: an objective, and batches to give it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.functional.activations import masked_rows
from zeropoint.functional.losses import IGNORED
from zeropoint.keras.data import Batch, Dataloader, first_rows, row_count, take_rows
from zeropoint.kernels.arrays import to_host
from zeropoint.nn import Module, losses, metrics
from zeropoint.nn.layer import penalties
from zeropoint.nn.masks import mask_of
from zeropoint.nn.module import watching
from zeropoint.nn.symbols import common_shape, trial
from zeropoint.nn.trees import is_array, leaves
from zeropoint.training.workers import LossOutput

# A micro-batch's size, in activations. With fewer, threads mostly wait for the GIL. With more, it
# no longer fits the CPU's cache.
SMALLEST_MICRO_BATCH = 1 << 17
LARGEST_MICRO_BATCH = 1 << 21

_NEXT_TO_NOTHING = 1e-9  # the weight of a batch that is all padding, which is divided by

Forward = Callable[[Any], dict[str, Tensor]]  # from `x` to a model's outputs, by name


class CompileConfig(NamedTuple):
    """The arguments of `compile`, as they were given."""

    loss: Any
    metrics: Any
    loss_weights: Any

    def check(self) -> None:
        """Raise now for an unknown name, though the outputs may not be known yet."""
        for loss in leaves(self.loss):
            losses.get(loss)
        for metric in leaves(self.metrics):
            metrics.get(metric)
        for weight in leaves(self.loss_weights):
            checks.number("A loss weight", weight)


class ClassWeights:
    """The `class_weight` of `fit`. A class that it doesn't name has weight 1."""

    def __init__(self, given: Any) -> None:
        checks.instance("class_weight", given, Mapping, "a dict such as {0: 1.0, 1: 5.0}")
        self.weights = {
            checks.integer("A class in class_weight", _whole(label), least=0): checks.number(
                f"class_weight[{label}]", weight
            )
            for label, weight in given.items()
        }

    def check(self, classes: int) -> None:
        """Raise if a class is not among the model's."""
        if (last := max(self.weights, default=0)) >= classes:
            raise ZeroPointError(
                f"class_weight names class {last}, and the model's are 0 to {classes - 1}."
            )

    def of(self, target: np.ndarray, is_sparse: bool) -> np.ndarray:
        """The weight of each label: a class number, a one-hot row, or a 0 or a 1."""
        if not is_sparse and target.ndim > 1:
            if target.shape[-1] > 1 and (np.abs(target.sum(axis=-1) - 1) > 1e-2).any():
                raise ZeroPointError("class_weight needs one class for each label, as in one-hot.")
            target = target.argmax(axis=-1) if target.shape[-1] > 1 else target[..., 0]
        classes, places = np.unique(np.round(target.astype(float)), return_inverse=True)
        return np.array([self.weights.get(int(label), 1) for label in classes], np.float32)[places]


def _whole(label: Any) -> Any:
    """Classes that come from np.unique have the dtype of the labels, which may be any."""
    is_number = isinstance(label, float | bool | np.floating | np.bool_)
    return int(label) if is_number and float(label).is_integer() else label


class Head(NamedTuple):
    """An output that has a loss. `metrics` are by their key in the history."""

    name: str
    loss: losses.Loss
    weight: float
    metrics: dict[str, metrics.Metric]


class CompiledLoss:
    """The losses and metrics of a batch. Making one checks all the labels in `data`.

    Weights and penalties count in the loss alone. Masked steps count in neither.
    """

    def __init__(
        self,
        model: Module,
        forward: Forward,
        config: CompileConfig,
        data: Batch,
        class_weight: ClassWeights | None = None,
    ) -> None:
        if data[1] is None:
            raise ZeroPointError("There are no labels. Pass y, or data that gives (x, y) pairs.")
        shapes, self._masked = _output_shapes(model, forward, data)
        self.forward, self.names, self.class_weight = forward, list(shapes), class_weight
        self._parts = [part for _, part in model.named_modules()]
        chosen = _by_output(config.loss, self.names, "loss")
        weights = _by_output(config.loss_weights, self.names, "loss_weights")
        asked = config.metrics if isinstance(config.metrics, dict) else leaves(config.metrics)
        asked = _by_output(asked if isinstance(asked, dict) else [asked] * len(shapes), self.names)
        self.heads = [
            Head(name, losses.get(chosen[name]), weights.get(name, 1.0), {})
            for name in self.names
            if name in chosen
        ]
        if not self.heads:
            raise ZeroPointError("compile needs a loss for at least one output.")
        for head, target in zip(self.heads, self._targets(data[1]), strict=True):
            self._check(head, target, shapes[head.name], leaves(asked.get(head.name, [])))
        if class_weight is not None:
            self._check_class_weight(class_weight, data, shapes[self.heads[0].name])

    @property
    def per_example(self) -> bool:
        """Whether micro-batches can be scored apart, with the same result."""
        parts = [part for head in self.heads for part in (head.loss, *head.metrics.values())]
        # Each masked output is a mean over its own number of steps, and a batch has one weight.
        is_uneven = len(self.heads) > 1 and any(head.name in self._masked for head in self.heads)
        return not is_uneven and all(part.per_example for part in parts)

    def __call__(self, batch: Batch) -> LossOutput:
        outputs = self.forward(batch[0])
        rows = row_count(batch)
        weight: float = rows
        terms, results = penalties(self._parts), dict[str, Any]()
        given = zip(self.heads, self._targets(batch[1]), self._sample_weights(batch), strict=True)
        for head, labels, weights in given:
            pred = outputs[head.name]
            target = _aligned(head.loss, labels, pred.shape)
            if self.class_weight is not None:
                weights = self.class_weight.of(target, head.loss._sparse)
            if (mask := mask_of(pred)) is not None:
                pred, target, weights = _real_steps(head.loss, mask, pred, target, weights)
            if len(self.heads) == 1:
                count = np.count_nonzero(target != IGNORED) if head.loss._sparse else len(target)
                weight = int(count) or _NEXT_TO_NOTHING
            if not len(target):
                loss = pred.sum()
            elif weights is None:
                loss = head.loss(pred, target)
            else:
                loss = head.loss._weighted(pred, target, weights)
            terms.append(loss if head.weight == 1 else loss * head.weight)
            if len(self.heads) > 1:
                results[f"{head.name}_loss"] = loss.item() * weight
            for key, metric in head.metrics.items():
                results[key] = (
                    metric._total(to_host(pred.data), target, weight) if len(target) else 0.0
                )
        return LossOutput(functools.reduce(operator.add, terms) * weight, weight, results, rows)

    def _sample_weights(self, batch: Batch) -> list[np.ndarray | None]:
        """Those for each head."""
        scored = [head.name for head in self.heads]
        by_name = _by_output(batch[2], scored, "sample_weight") if len(batch) > 2 else {}
        return [by_name.get(name) for name in scored]

    def _check_class_weight(self, given: ClassWeights, data: Batch, shape: tuple[int, ...]) -> None:
        if len(self.heads) > 1 or len(data) > 2:
            raise ZeroPointError(
                "class_weight needs a model with one loss, and no sample_weight. Put the classes' "
                "weights into sample_weight."
            )
        given.check(max(shape[-1], 2) if len(shape) > 1 else 2)
        loss = self.heads[0].loss
        given.of(_aligned(loss, self._targets(data[1])[0], shape), loss._sparse)

    def _targets(self, y: Any) -> list[np.ndarray]:
        scored = [head.name for head in self.heads]
        if isinstance(y, dict) and set(scored) <= set(y) <= set(self.names):
            return [y[name] for name in scored]
        if not isinstance(y, dict) and len(arrays := leaves(y)) == len(scored):
            return arrays
        found = listing(y, 20) if isinstance(y, dict) else f"{len(leaves(y))} array(s)"
        raise ZeroPointError(
            f"The outputs that have a loss are {listing(scored, 20)}, and y has {found}. Give an "
            "array of labels for each, in a dict with those keys."
        )

    def _check(self, head: Head, labels: np.ndarray, shape: tuple[int, ...], asked: list) -> None:
        """Check the labels of one output, and fill in its metrics."""
        try:
            target = head.loss._checked(_aligned(head.loss, labels, shape), shape)
            if head.loss._sparse:
                self._check_ignored(target)
            for given in asked:
                metric = metrics.get(given)
                key = given if isinstance(given, str) else metric.name
                if isinstance(given, str) and given in ("accuracy", "acc"):
                    metric = metrics.accuracy_for(head.loss, shape, target.shape)
                metric._checked(target, shape)
                key = f"{head.name}_{key}" if len(self.heads) > 1 else key
                head.metrics[_unused(key, ["loss", "step", "lr", *head.metrics])] = metric
        except ZeroPointError as error:
            which = f"the output {head.name!r}" if len(self.names) > 1 else "the model's output"
            raise ZeroPointError(f"y doesn't fit {which}. {error}") from None

    def _check_ignored(self, target: np.ndarray) -> None:
        is_ignored = (target == IGNORED).reshape(len(target), -1)
        if is_ignored.any() and len(self.heads) > 1:
            raise ZeroPointError("Labels of -100 can be left out only in a model with one loss.")
        if (empty := np.flatnonzero(is_ignored.all(axis=1))).size:
            raise ZeroPointError(f"Row {empty[0]} has no label but -100. Remove such rows.")


class DataAdapter:
    """The batches of `loader`, shuffled if there is a `seed`, and the `loss` on them.

    Threads share a batch only if it `can_split` with no change in the result. `ranks` always do.
    """

    def __init__(
        self,
        model: Module,
        forward: Forward,
        config: CompileConfig,
        loader: Dataloader,
        seed: int | None = None,
        ranks: int = 1,
        class_weight: ClassWeights | None = None,
    ) -> None:
        self.loader, self.seed, self._ranks = loader, seed, ranks
        data = first_rows(loader)
        self.loss = CompiledLoss(model, forward, config, data, class_weight)
        parts = [part for _, part in model.named_modules()]
        self.can_split = self.loss.per_example and all(part.per_example for part in parts)
        self._row_size = _activations_per_row(model, forward, data) if self.can_split else 0

    def epoch(self, number: int, start: int = 0) -> Iterator[Batch]:
        return self.loader._epoch(number, start, self.seed)

    def divide(self, batches: Sequence[Batch], threads: int) -> list[Batch]:
        return [part for batch in batches for part in self._micro_batches(batch, threads)]

    def _micro_batches(self, batch: Batch, threads: int) -> list[Batch]:
        rows = row_count(batch)
        size = rows * self._row_size
        count = threads * -(-size // (threads * LARGEST_MICRO_BATCH))
        count = min(count, size // SMALLEST_MICRO_BATCH, rows)
        # A layer that looks across the batch needs two rows to look at.
        least = min(self._ranks, rows if self.can_split else rows // 2)
        count = max(count - count % self._ranks, least)
        if count <= 1:
            return [batch]
        cuts = [rows * index // count for index in range(count + 1)]
        return [take_rows(batch, slice(*ends)) for ends in itertools.pairwise(cuts)]


def _activations_per_row(model: Module, forward: Forward, data: Batch) -> int:
    """The numbers that the layers give out for one example: a measure of its work."""
    sizes: list[int] = []
    parts = {id(part) for _, part in model.named_modules()}

    def note(layer: Module, inputs: Any, result: Any) -> Any:
        if id(layer) in parts:
            sizes.extend(leaf.size for leaf in leaves(result) if is_array(leaf))
        return result

    with trial(model), watching(note):
        forward(take_rows(data, np.zeros(2, int))[0])
    return sum(sizes) // 2


def _output_shapes(
    model: Module, forward: Forward, data: Batch
) -> tuple[dict[str, tuple[int, ...]], list[str]]:
    """The shape that each output would have for all of `data`, and the names of those masked."""
    with trial(model):
        two, three = (forward(take_rows(data, np.zeros(n, int))[0]) for n in (2, 3))
    for name, output in two.items():
        if not isinstance(output, Tensor) or output.shape[:1] != (2,):
            raise ZeroPointError(
                f"For 2 examples, the output {name!r} is {output!r:.60}. It must be a Tensor "
                "with a row for each example."
            )
    shapes = {name: common_shape(two[name], three[name]) for name in two}
    whole = {name: tuple(n or row_count(data) for n in shape) for name, shape in shapes.items()}
    return whole, [name for name in two if mask_of(two[name]) is not None]


def _real_steps(
    loss: losses.Loss, mask: np.ndarray, pred: Tensor, target: np.ndarray, weights: Any
) -> tuple[Tensor, np.ndarray, np.ndarray | None]:
    """The predictions, labels and weights of the steps that count, with one row for each."""
    for what, shape in ("labels", target.shape[: mask.ndim]), ("sample_weight", np.shape(weights)):
        if shape != mask.shape[: len(shape)] or (what == "labels" and shape != mask.shape):
            raise ZeroPointError(f"An output with a mask of shape {mask.shape} has {what} {shape}.")
    if loss._sparse and target.shape == mask.shape:
        mask = mask & (target != IGNORED)
    if weights is not None:
        weights = np.broadcast_to(weights.T, mask.T.shape).T[mask]
    return masked_rows(pred, mask), target[mask], weights


def _aligned(loss: losses.Loss, labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Add or drop a last axis of size 1, where that is all that is wrong."""
    if loss._sparse and labels.shape == (*shape[:-1], 1):
        return labels[..., 0]
    if not loss._sparse and shape == (*labels.shape, 1):
        return labels[..., None]
    return labels


def _by_output(given: Any, names: Sequence[str], what: str = "metrics") -> dict[str, Any]:
    """From a dict by name, a list in order, or one for all."""
    if isinstance(given, Mapping):
        if set(given) <= set(names):
            return dict(given)
        found = f"names {listing(name for name in given if name not in names)}"
    elif not isinstance(given, list | tuple):
        return dict.fromkeys(names, given)
    elif len(given) == len(names):
        return dict(zip(names, given, strict=True))
    else:
        found = f"is a list of {len(given)}"
    raise ZeroPointError(f"The model's outputs are {listing(names, 20)}, but {what} {found}.")


def _unused(key: str, taken: Sequence[str]) -> str:
    numbered = (f"{key}_{number}" for number in range(1, len(taken) + 1))
    return next(name for name in (key, *numbered) if name not in taken)
