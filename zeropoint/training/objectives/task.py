"""The part of a training task that is the same for every `Pretrained` model."""

from __future__ import annotations

import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic

from zeropoint.api import adapters, checkpoint
from zeropoint.api.checkpoint import Model
from zeropoint.api.pretrained import Pretrained
from zeropoint.api.provenance import fingerprint
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.data import Data, Examples
from zeropoint.hub.layout import FORMAT_KEY
from zeropoint.hub.source import Source
from zeropoint.nn import Module, Parameter, lora
from zeropoint.nn.linear import Linear
from zeropoint.training.batches import RowBatches
from zeropoint.training.config import TrainConfig
from zeropoint.training.loop import evaluate
from zeropoint.training.memory import Footprint, piece_length
from zeropoint.training.run import Rows
from zeropoint.training.workers import Objective


class ModelTask(ABC, Generic[Model]):
    """A `Task` of training/run.py. A subclass says what an example and its loss are."""

    usual_steps = 100

    def __init__(self, model: Model, data: Data, val_data: Data | None = None) -> None:
        self.model: Module = model
        self.loaded_from = model._provenance.loaded
        self._model, self._data, self._val_data = model, data, val_data
        layers = [m for _, m in model.model.named_modules() if isinstance(m, Linear)]
        self.token_bytes = 4 * sum(sum(layer.weight.shape) for layer in layers)
        self._width = layers[0].weight.shape[1]

    @abstractmethod
    def defaults(self, given: TrainConfig) -> TrainConfig:
        """The settings for those that `given` leaves open."""

    @abstractmethod
    def examples(self, data: Data, recipe: TrainConfig) -> Examples:
        """`data` as tokens. The training data is read before the validation data."""

    @abstractmethod
    def objective(self, examples: Examples) -> Objective:
        """The summed loss on an array of the numbers of these examples."""

    @abstractmethod
    def scores(self, means: Mapping[str, float], examples: Examples) -> dict[str, float]:
        """What `zeropoint eval` prints, given the objective's means on `examples`."""

    def prepare_head(self, recipe: TrainConfig, is_resumed: bool) -> None:
        """Give the model the head that this task trains, if it lacks one."""

    def check_scorable(self) -> None:
        """Refuse a model that can be trained on this task, and can't be scored on it yet."""

    def thread_bytes(self, trained: Sequence[Parameter]) -> int:
        """The memory that a thread needs besides that of its tokens."""
        return 0

    def adapter_rank(self, given: TrainConfig) -> int | None:
        """The rank of the adapter that the model has, which `given` must not contradict."""
        adapter = next(iter(lora.adapters(self.model).values()), None)
        rank = adapter.settings.rank if adapter else None
        if rank and given.lora not in (None, rank):
            raise ZeroPointError(
                f"This model has an adapter of rank {rank}, not {given.lora}. Leave out --lora to "
                "train that one further, or merge it first."
            )
        return rank

    def read(self, recipe: TrainConfig) -> tuple[Rows, Rows | None]:
        self.training, held_out = self._split(recipe)
        return self._rows(self.training), None if held_out is None else self._rows(held_out)

    def _split(self, recipe: TrainConfig) -> tuple[Examples, Examples | None]:
        examples = self.examples(self._data, recipe)
        if self._val_data is not None:
            if recipe.val_fraction:
                raise ZeroPointError("Give --val-data or --val-fraction, not both.")
            return examples, self.examples(self._val_data, recipe)
        fraction = recipe.val_fraction
        if fraction is None:  # Enough to see a trend, and too few to take long or be missed.
            fraction = min(0.05, 200 / len(examples)) if len(examples) >= 20 else 0
        kept, held_out = examples.split(fraction, recipe.seed or 0)
        if not len(held_out):
            if recipe.val_fraction != 0:
                notice("There is too little data to hold any out, so there is no validation.")
            return kept, None
        notice(f"Holding out {len(held_out):,} of {len(examples):,} examples for validation.")
        return kept, held_out

    def settings(self) -> dict[str, Any]:
        """The config that a resumed run must have too."""
        config = checkpoint.config_to_write(self._model, "")
        del config[FORMAT_KEY]  # A release with a later format must still resume this run.
        return config

    def identity(self, recipe: TrainConfig) -> str:
        frozen = fingerprint(self._model._backbone) if recipe.lora else ""
        config = json.dumps(self.settings(), sort_keys=True, default=str)
        return hashlib.sha256((config + frozen).encode()).hexdigest()

    def footprint(self, recipe: TrainConfig) -> Footprint:
        model, token_bytes, new_weights = self._model, self.token_bytes, 0
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if recipe.lora and not lora.adapters(model):
            layers = adapters.projections(model, model._backbone).values()
            new_weights = recipe.lora * sum(sum(layer.weight.shape) for layer in layers)
            trained = [p for head in model._heads().values() for p in head.parameters()]
        if recipe.recompute:  # Every layer's input, and one layer's activations and gradients.
            depth = len(model.model.layers)
            token_bytes = 4 * self._width * depth + 3 * token_bytes // depth
        return Footprint(trained, new_weights, token_bytes, self.thread_bytes(trained))

    def start(self, recipe: TrainConfig, resumed: Source | None, out: Path | None) -> None:
        model = self._model
        if recipe.lora and out is not None:
            if Path(model._provenance.address(model._backbone).name) == out.resolve():
                raise ZeroPointError(f"{out} holds the adapter's base model. Use another folder.")
        elif not recipe.lora and any(p.dtype == "int8" for p in model.parameters()):
            raise ZeroPointError(
                "Training all weights would keep int8's rounding in them, and save no memory. "
                "Leave out --dtype int8, or use --lora."
            )
        model.model.recompute = bool(recipe.recompute)
        self.prepare_head(recipe, resumed is not None)
        if resumed is not None:
            checkpoint.restore(model, resumed)
        elif recipe.lora and not lora.adapters(model):
            model.add_adapter(recipe.lora, seed=recipe.seed or 0)

    def write(self, staging: Path, folder: Path) -> None:
        checkpoint.write(self._model, staging, folder)

    def describe(self, settings: Mapping[str, Any], evaluation: Mapping[str, float]) -> None:
        provenance = self._model._provenance
        provenance.training, provenance.evaluation = settings, dict(evaluation)

    def merge(self) -> None:
        self._model.merge_adapter()

    def _rows(self, examples: Examples) -> Rows:
        return Rows(self.objective(examples), examples.lengths, examples.fingerprint)


def score_data(model: Pretrained, data: Data, given: TrainConfig) -> dict[str, float]:
    """How well `model` does on `data`, by the measures of its task."""
    task = model._task(data, None, given)
    recipe = given.over(task.defaults(given))
    task.check_scorable()
    examples = task.examples(data, recipe)
    batches = RowBatches(
        examples.lengths, recipe.batch_size or 1, None, piece_length(task.token_bytes)
    )
    return task.scores(evaluate(model, task.objective(examples), batches, True), examples)


def perplexity(loss: float) -> float:
    """exp(loss), without overflow."""
    return math.exp(min(loss, 700))
