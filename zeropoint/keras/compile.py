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
from zeropoint.functional.losses import IGNORED
from zeropoint.keras.data import Batch, Dataloader, first_rows, row_count, take_rows
from zeropoint.nn import Module, losses, metrics
from zeropoint.nn.module import watching
from zeropoint.nn.symbols import common_shape, trial
from zeropoint.nn.trees import is_array, leaves
from zeropoint.training.workers import LossOutput

# A micro-batch's size, in activations. With fewer, threads mostly wait for the GIL. With more, it
# no longer fits the CPU's cache.
SMALLEST_MICRO_BATCH = 1 << 17
LARGEST_MICRO_BATCH = 1 << 21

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


class Head(NamedTuple):
    """An output that has a loss. `metrics` are by their key in the history."""

    name: str
    loss: losses.Loss
    weight: float
    metrics: dict[str, metrics.Metric]


class CompiledLoss:
    """The losses and metrics of a batch. Making one checks all the labels in `data`."""

    def __init__(self, model: Module, forward: Forward, config: CompileConfig, data: Batch) -> None:
        if data[1] is None:
            raise ZeroPointError("There are no labels. Pass y, or data that gives (x, y) pairs.")
        self.forward, shapes = forward, _output_shapes(model, forward, data)
        self.names = list(shapes)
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

    @property
    def per_example(self) -> bool:
        """Whether micro-batches can be scored apart, with the same result."""
        parts = [part for head in self.heads for part in (head.loss, *head.metrics.values())]
        return all(part.per_example for part in parts)

    def __call__(self, batch: Batch) -> LossOutput:
        outputs = self.forward(batch[0])
        rows = weight = row_count(batch)
        terms, results = [], {}
        for head, labels in zip(self.heads, self._targets(batch[1]), strict=True):
            pred = outputs[head.name]
            target = _aligned(head.loss, labels, pred.shape)
            loss = head.loss(pred, target)
            terms.append(loss if head.weight == 1 else loss * head.weight)
            if len(self.heads) > 1:
                results[f"{head.name}_loss"] = loss.item()
            elif head.loss._sparse:
                weight = int(np.count_nonzero(target != IGNORED))
            results |= {key: metric(pred.data, target) for key, metric in head.metrics.items()}
        sums = {key: value * weight for key, value in results.items()}
        return LossOutput(functools.reduce(operator.add, terms) * weight, weight, sums, rows)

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
                if key == given == "accuracy":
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
    ) -> None:
        self.loader, self.seed, self._ranks = loader, seed, ranks
        data = first_rows(loader)
        self.loss = CompiledLoss(model, forward, config, data)
        parts = [part for _, part in model.named_modules()]
        self.can_split = self.loss.per_example and all(part.per_example for part in parts)
        self._row_size = _activations_per_row(model, data) if self.can_split else 0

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


def _activations_per_row(model: Module, data: Batch) -> int:
    """The numbers that the layers give out for one example: a measure of its work."""
    sizes: list[int] = []
    parts = {id(part) for _, part in model.named_modules()}

    def note(layer: Module, inputs: Any, result: Any) -> Any:
        if id(layer) in parts:
            sizes.extend(leaf.size for leaf in leaves(result) if is_array(leaf))
        return result

    with trial(model), watching(note):
        model(take_rows(data, np.zeros(2, int))[0])
    return sum(sizes) // 2


def _output_shapes(model: Module, forward: Forward, data: Batch) -> dict[str, tuple[int, ...]]:
    """The shape that each output would have for all of `data`."""
    with trial(model):
        two, three = (forward(take_rows(data, np.zeros(n, int))[0]) for n in (2, 3))
    for name, output in two.items():
        if not isinstance(output, Tensor) or output.shape[:1] != (2,):
            raise ZeroPointError(
                f"For 2 examples, the output {name!r} is {output!r:.60}. It must be a Tensor "
                "with a row for each example."
            )
    shapes = {name: common_shape(two[name], three[name]) for name in two}
    return {name: tuple(n or row_count(data) for n in shape) for name, shape in shapes.items()}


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
