"""The settings of a run, which a resumed run must repeat."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from zeropoint import optim
from zeropoint.autograd import Tensor
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import Settings
from zeropoint.hub.source import Source
from zeropoint.training.saving import read_state

SCHEDULES = {"cosine": optim.WarmupCosine, "linear": optim.WarmupLinear}

# These don't change the steps that have been made, so a resumed run may give others.
_MAY_CHANGE = ("steps", "epochs", "save_every", "recompute", "merge", "encoding")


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
    new_head: bool | None = None
    encoding: str | None = None
    dry_run: bool | None = None

    @classmethod
    def checked(cls, values: Mapping[str, Any], where: str) -> TrainConfig:
        """A recipe of these values, or an error that names the one that can't be used."""
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in values if name not in known]:
            raise ZeroPointError(
                f"Training has no setting {unknown[0]}. It has {', '.join(known)}."
            )
        given = Settings(values, where)
        for name in ("steps", "epochs", "batch_size", "accumulate", "save_every", "lora"):
            given.integer(name, 1)
        given.integer("seq_len", 2, least=2)
        given.integer("seed", 0, least=0, most=2**63)
        given.number("lr", 0)
        given.number("weight_decay", 0)
        given.number("val_fraction", 0, below=1)
        given.flag("recompute")
        given.flag("merge")
        given.flag("new_head")
        given.choice("schedule", SCHEDULES, "cosine")
        if not has_decay(given.get("optimizer", "adamw")) and given.get("weight_decay", 0):
            given.refuse("weight_decay", f"{given.get('optimizer')} has none")
        if given.get("steps", None) and given.get("epochs", None):
            raise ZeroPointError("Give the length of a run in steps or in epochs, not both.")
        return cls(**{k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()})

    @classmethod
    def stored_in(cls, checkpoint: Source | None) -> TrainConfig:
        """The recipe of the run that wrote `checkpoint`. With none, nothing is set."""
        if checkpoint is None:
            return cls()
        stored = read_state(checkpoint).section("run").section("recipe")
        return cls.checked(stored.values, stored.where)

    def given(self) -> dict[str, Any]:
        """The settings that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, defaults: TrainConfig) -> TrainConfig:
        """These settings, and where one is left open, that of `defaults`."""
        if self.steps or self.epochs:
            defaults = dataclasses.replace(defaults, steps=None, epochs=None)
        return dataclasses.replace(defaults, **self.given())

    def differences(self, stored: TrainConfig) -> list[str]:
        """In words, each given setting that contradicts the run to be resumed."""
        return [
            f"{name} is {value} and was {getattr(stored, name) or 'off or 0'}"
            for name, value in self.given().items()
            if name not in _MAY_CHANGE and value != getattr(stored, name)
        ]


def has_decay(optimizer: str | None) -> bool:
    """Whether the optimizer of that name, which must exist, has a weight decay."""
    return "weight_decay" in optim.from_config({"name": optimizer}).get_config()


def make_updater(recipe: Settings, params: list[Tensor]) -> optim.Updater:
    """The optimizer of a settled recipe. The rate warms up, and ends at a tenth of its peak."""
    lr, steps = recipe.number("lr"), recipe.integer("steps")
    config = optim.from_config({"name": recipe.get("optimizer")}).get_config() | {"lr": lr}
    if decay := recipe.number("weight_decay"):
        config["weight_decay"] = decay
    if "decay_vectors" in config:
        config |= {"decay_vectors": False, "betas": (0.9, 0.99)}
    schedule = SCHEDULES[recipe.get("schedule")](lr, steps, min(steps // 20, 100), lr / 10)
    return optim.Updater(optim.from_config(config, params), schedule=schedule, clip_norm=1.0)
