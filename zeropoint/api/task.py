"""A pretrained model, its objective and a user's data, as the `Task` that a run trains."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zeropoint.api import adapters, checkpoint
from zeropoint.api.spec import CheckpointSpec
from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.data import Data, Examples
from zeropoint.data.files import Dataset, select_data, training_data
from zeropoint.hub.layout import FORMAT_KEY
from zeropoint.hub.source import Source
from zeropoint.models.weights import fingerprint, quantized_as
from zeropoint.nn import Module, lora
from zeropoint.training.batches import Footprint, RowBatches, micro_batch_tokens
from zeropoint.training.config import TrainConfig
from zeropoint.training.finetune import Rows
from zeropoint.training.loop import evaluate
from zeropoint.training.objectives.base import TrainingObjective, token_bytes


@dataclass
class ModelTask:
    """The objective knows the examples and the loss. This adds validation, LoRA and checkpoints."""

    model: Module
    spec: Callable[[], CheckpointSpec]  # asked each time, as a run may give the model a new head
    restore: Callable[[Source], None]  # loads a checkpoint of this run into the model
    keep_format: Callable[[Examples], None]  # has the model generate as these examples teach it to
    objective_for: Callable[[TrainConfig, Dataset], TrainingObjective]
    data: Data
    val_data: Data | None
    preset: TrainConfig = field(default_factory=TrainConfig)  # overrides the objective's defaults

    def __post_init__(self) -> None:
        self.loaded_from = self.spec().provenance.loaded

    def find_data(self, given: TrainConfig) -> None:
        fraction = given.val_fraction
        if self.val_data is not None and fraction:
            raise ZeroPointError(
                f"Give {option('val_data')} or {option('val_fraction')}, not both."
            )
        self._data, self._val_data = training_data(
            self.data, self.val_data, given.encoding, use_validation_files=fraction is None
        )
        self._choose_objective(given)

    def _choose_objective(self, given: TrainConfig) -> None:
        self.objective = self.objective_for(given, self._data)
        self.usual_steps = self.objective.usual_steps
        self._stack = self.objective.network.model

    def defaults(self, given: TrainConfig) -> TrainConfig:
        """A model that has an adapter goes on training it."""
        adapter = next(iter(lora.adapters(self.model).values()), None)
        rank = adapter.settings.rank if adapter else None
        if rank and given.lora not in (None, rank):
            raise ZeroPointError(
                f"This model has an adapter of rank {rank}, not {given.lora}. Leave out "
                f"{option('lora')} to train that one further, or merge it first."
            )
        usual = self.objective.defaults(dataclasses.replace(given, lora=rank or given.lora))
        return self.preset.over(dataclasses.replace(usual, lora=rank))

    def read(self, config: TrainConfig) -> tuple[Rows, Rows | None]:
        self._training, held_out = self._split(config)
        return self._rows(self._training), None if held_out is None else self._rows(held_out)

    def _split(self, config: TrainConfig) -> tuple[Examples, Examples | None]:
        examples, fraction = self.objective.examples(self._data, config), config.val_fraction
        if self._val_data is not None:
            return examples, self.objective.examples(self._val_data, config)
        if fraction is None:  # Enough to see a trend, and too few to take long or be missed.
            fraction = min(0.05, 200 / len(examples)) if len(examples) >= 20 else 0
        kept, held_out = examples.split(fraction, config.seed or 0)
        if not len(held_out):
            if config.val_fraction != 0:
                notice("There is too little data to hold any out, so there is no validation.")
            return kept, None
        notice(f"Holding out {len(held_out):,} of {len(examples):,} examples for validation.")
        return kept, held_out

    def _rows(self, examples: Examples) -> Rows:
        objective = self.objective
        reference = functools.partial(objective.reference, examples)
        return Rows(
            objective.bound(examples),
            examples.lengths,
            examples.fingerprint,
            reference if objective.has_reference else None,
            objective.has_dropout,
            objective.scoring_seed,
        )

    def show(self, count: int, each_kind: bool = False) -> dict[int, str]:
        examples = self._training
        rows = {
            *range(min(count, len(examples))),
            *(examples.one_of_each_kind() if each_kind else ()),
        }
        return {row: self.objective.show(examples, row) for row in sorted(rows)}

    def fingerprint(self) -> str:
        return fingerprint(self.spec().backbone)

    def identity(self, config: TrainConfig) -> str:
        settings = self.spec().stored_config("")
        settings.pop(FORMAT_KEY, None)  # A release with a later format must still resume this run.
        text = json.dumps(self.objective.identity(settings), sort_keys=True, default=str)
        frozen = self.fingerprint() if config.lora else ""
        return hashlib.sha256((text + frozen).encode()).hexdigest()

    def footprint(self, config: TrainConfig) -> Footprint:
        model, spec, per_token, new_weights = self.model, self.spec(), token_bytes(self._stack), 0
        layers = adapters.projections(model, spec.names, self._stack).values()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if config.lora and not lora.adapters(model):
            new_weights = config.lora * sum(sum(layer.weight.shape) for layer in layers)
            trained = [p for head in spec.heads.values() for p in head.parameters()]
        if config.recompute:  # Every layer's input, and one layer's activations and gradients.
            depth, width = len(self._stack.layers), next(iter(layers)).weight.shape[1]
            per_token = 4 * width * depth + 3 * per_token // depth
        return Footprint(trained, new_weights, per_token, self.objective.thread_bytes(trained))

    def check(self, config: TrainConfig, out: Path | None) -> None:
        model, spec = self.model, self.spec()
        if config.lora and out is not None:
            if Path(spec.provenance.address(spec.backbone).name) == out.resolve():
                raise ZeroPointError(f"{out} holds the adapter's base model. Use another folder.")
        elif not config.lora and (dtype := quantized_as(model)):
            raise ZeroPointError(
                f"Training all weights would keep {dtype}'s rounding in them, and save no memory. "
                f"Load the original without {option('dtype', dtype)}, or use {option('lora')}."
            )

    def start(self, config: TrainConfig, resumed: Source | None) -> None:
        model = self.model
        self._stack.recompute = bool(config.recompute)
        self.objective.start(config, self._training, resumed is not None)
        self.keep_format(self._training)
        if resumed is not None:
            self.restore(resumed)
        elif config.lora and not lora.adapters(model):
            adapters.add(model, self.spec(), config.lora, seed=config.seed or 0)

    def write(self, staging: Path, folder: Path) -> None:
        checkpoint.write(self.model, self.spec(), staging, folder)

    def describe(self, settings: Mapping[str, Any], evaluation: Mapping[str, float]) -> None:
        scores = self.objective.card_scores(evaluation) if evaluation else {}
        datasets = {"datasets": repos} if (repos := self._data.repos) else {}
        self.spec().provenance.describe(self.model, {**settings, **datasets}, scores)

    def merge(self) -> None:
        adapters.merge(self.model, self.spec())

    def score(self, given: TrainConfig) -> dict[str, float]:
        """How well the model does on the data, with no training."""
        self._data = select_data(self.data, "test", given.encoding)
        self._choose_objective(given)
        objective, config = self.objective, given.over(self.defaults(given))
        objective.check_scorable()
        examples = objective.examples(self._data, config)
        most_tokens = micro_batch_tokens(token_bytes(self._stack))
        rows = self._rows(examples)
        batches = RowBatches(rows.lengths, config.batch_size or 1, rows.scoring_seed, most_tokens)
        means = evaluate(self.model, rows.objective, batches, True)
        return objective.scores(means, examples)
