"""The settings of a run, which a resumed run must repeat."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from zeropoint import optim
from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError
from zeropoint.hub.layout import MOST_RANK
from zeropoint.hub.source import Source
from zeropoint.training.saving import read_state

SCHEDULES = {"cosine": optim.WarmupCosine, "linear": optim.WarmupLinear}

# These don't change the steps that have been made, so a resumed run may give others.
_MAY_CHANGE = ("steps", "epochs", "save_every", "recompute", "merge", "encoding")
# The first release refuses a "recipe" that has these, so they are stored beside it.
_LATER = ("encoding", "pair_column", "beta")


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, Real) or value not in (0, 1):
        raise ZeroPointError(f"{name} must be True or False, not {value!r:.80}.")


_count = functools.partial(checks.integer, most=2**31 - 1)
_CHECKS: dict[str, Callable[[str, Any], object]] = {
    **dict.fromkeys(("steps", "epochs", "batch_size", "accumulate", "save_every"), _count),
    **dict.fromkeys(("lr", "weight_decay"), checks.number),
    **dict.fromkeys(("merge", "recompute", "new_head", "dry_run"), _check_flag),
    "lora": functools.partial(checks.integer, most=MOST_RANK),
    "beta": checks.positive,
    "seq_len": functools.partial(_count, least=2),
    "seed": functools.partial(checks.integer, least=0, most=2**63),
    "val_fraction": functools.partial(checks.number, below=1),
}


@dataclass(frozen=True)
class TrainConfig:
    """None leaves a setting to the checkpoint that is resumed, or else to the task's default."""

    steps: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    accumulate: int | None = None
    seq_len: int | None = None
    lr: float | None = None
    optimizer: str | None = None
    weight_decay: float | None = None
    schedule: str | None = None
    seed: int | None = None
    val_fraction: float | None = None
    save_every: int | None = None
    lora: int | None = None
    merge: bool | None = None
    recompute: bool | None = None
    text_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    label_column: str | None = None
    pair_column: str | None = None
    new_head: bool | None = None
    encoding: str | None = None
    dry_run: bool | None = None
    beta: float | None = None

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> TrainConfig:
        """A config of these values, or an error that names the one that can't be used."""
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in values if name not in known]:
            raise ZeroPointError(
                f"Training has no setting {unknown[0]}. It has {', '.join(known)}."
            )
        given = {k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()}
        for name, value in given.items():
            if value is not None and name in _CHECKS:
                _CHECKS[name](option(name), value)
        if (schedule := given.get("schedule")) is not None:
            checks.choice("schedule", schedule, SCHEDULES)
            given["schedule"] = schedule.lower()
        config = cls(**given)
        if not _has_decay(config.optimizer or "adamw") and config.weight_decay:
            raise ZeroPointError(
                f"{option('weight_decay')} is {config.weight_decay}, but {config.optimizer} has "
                "none."
            )
        if config.steps and config.epochs:
            raise ZeroPointError("Give the length of a run in steps or in epochs, not both.")
        return config

    @classmethod
    def stored_in(cls, checkpoint: Source | None) -> TrainConfig:
        """The config of the run that wrote `checkpoint`. With none, nothing is set."""
        if checkpoint is None:
            return cls()
        run = read_state(checkpoint).section("run")
        values = run.section("recipe").values | run.section("later_settings").values
        try:
            return cls.checked(values)
        except ZeroPointError as error:
            raise ZeroPointError(f"The settings of the {run.where} are unusable. {error}") from None

    def to_json(self) -> dict[str, Any]:
        """The keys of a stored run that `stored_in` reads."""
        recipe = self.given()
        later = {name: recipe.pop(name) for name in _LATER if name in recipe}
        return {"recipe": recipe} | ({"later_settings": later} if later else {})

    def given(self) -> dict[str, Any]:
        """The run's settings that are not None. Whether it is a dry run is not one of them."""
        return {k: v for k, v in vars(self).items() if v is not None and k != "dry_run"}

    def fixed(self) -> dict[str, Any]:
        """The given settings that a resumed run can't change."""
        return {name: value for name, value in self.given().items() if name not in _MAY_CHANGE}

    def over(self, defaults: TrainConfig) -> TrainConfig:
        """These settings, and where one is left open, that of `defaults`."""
        if self.steps or self.epochs:
            defaults = dataclasses.replace(defaults, steps=None, epochs=None)
        return dataclasses.replace(defaults, **self.given())

    def completed(self) -> TrainConfig:
        """With the defaults that all tasks share, for the settings that are still open."""
        config = self.over(_USUAL)
        if config.merge and not config.lora:
            raise ZeroPointError(
                f"{option('merge')} is for a run with {option('lora')}, which was not given."
            )
        has_decay = _has_decay(config.optimizer)  # If not, a task's default decay is dropped.
        return config if has_decay else dataclasses.replace(config, weight_decay=0.0)

    def with_steps(self, rows: int, usual_steps: int) -> TrainConfig:
        """With the run's length in steps. By default, a small file is read several times."""
        per_epoch = math.ceil(math.ceil(rows / (self.batch_size or 1)) / (self.accumulate or 1))
        epochs = self.epochs or min(math.ceil(usual_steps / per_epoch), 10)
        return dataclasses.replace(self, steps=self.steps or epochs * per_epoch, epochs=None)


_USUAL = TrainConfig(accumulate=1, optimizer="adamw", weight_decay=0.0, schedule="cosine", seed=0)


def _has_decay(optimizer: str | None) -> bool:
    """Whether the optimizer of that name, which must exist, has a weight decay."""
    return "weight_decay" in optim.from_config({"name": optimizer}).get_config()


def make_updater(config: TrainConfig, params: Iterable[Tensor]) -> optim.Updater:
    """The optimizer of a completed config. The rate warms up, and ends at a tenth of its peak."""
    lr, steps = float(config.lr or 0), config.steps or 1
    options = optim.from_config({"name": config.optimizer}).get_config() | {"lr": lr}
    if config.weight_decay:
        options["weight_decay"] = float(config.weight_decay)
    if "decay_vectors" in options:
        options |= {"decay_vectors": False, "betas": (0.9, 0.99)}
    schedule = SCHEDULES[config.schedule or "cosine"](lr, steps, min(steps // 20, 100), lr / 10)
    return optim.Updater(optim.from_config(options, params), schedule=schedule, clip_norm=1.0)
