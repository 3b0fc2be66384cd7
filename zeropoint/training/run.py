"""A whole run on a user's data: resume or start, train, save, and push."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.machine import free_memory
from zeropoint.base.notices import notice, size_text
from zeropoint.base.optional import is_installed
from zeropoint.base.settings import Settings
from zeropoint.base.threads import thread_count
from zeropoint.distributed import world
from zeropoint.distributed.data_parallel import broadcast_checkpoint, weight_checksum
from zeropoint.distributed.group import ProcessGroup
from zeropoint.hub.folders import staged
from zeropoint.hub.source import Source
from zeropoint.kernels.dispatch import backend
from zeropoint.nn import Module
from zeropoint.optim import Updater
from zeropoint.plots.curves import plot_curves
from zeropoint.training.batches import RowBatches
from zeropoint.training.callbacks import (
    HistoryFile,
    Interruption,
    ProgressBar,
    SaveEvery,
    Saver,
    Validation,
)
from zeropoint.training.config import TrainConfig, has_decay, make_updater
from zeropoint.training.loop import Loop, Position, Row, evaluate
from zeropoint.training.memory import Footprint, check_memory, piece_length
from zeropoint.training.output import Output, claim_output, find_checkpoint, push_output
from zeropoint.training.run_folder import RunFolder
from zeropoint.training.saving import load_state, read_state, write_state
from zeropoint.training.workers import Objective

_USUAL = TrainConfig(accumulate=1, optimizer="adamw", weight_decay=0.0, schedule="cosine", seed=0)


@dataclass(frozen=True)
class Rows:
    """Examples of these lengths, and the objective on an array of their numbers."""

    objective: Objective
    lengths: np.ndarray
    fingerprint: str
    show: Callable[[int], str] | None = None  # that example as text, with what is learned marked


class Task(Protocol):
    """What a kind of model supplies to a run. Only `start` and `merge` change the model."""

    model: Module
    loaded_from: Source | None
    usual_steps: int  # by default, the data is read until there are this many, or ten times

    def defaults(self, given: TrainConfig) -> TrainConfig: ...

    def read(self, recipe: TrainConfig) -> tuple[Rows, Rows | None]:
        """The rows to train on, and those to validate on."""

    def identity(self, recipe: TrainConfig) -> str:
        """A hash of what the run needs of the model and doesn't store in its checkpoints."""

    def footprint(self, recipe: TrainConfig) -> Footprint:
        """What the model will take in training, once `start` has made it ready."""

    def start(self, recipe: TrainConfig, checkpoint: Source | None, out: Path | None) -> None:
        """Make the model ready to train, with the weights of `checkpoint` if there is one."""

    def write(self, staging: Path, folder: Path) -> None:
        """Write the model into `staging`, which is to become `folder`."""

    def describe(self, settings: Mapping[str, Any], evaluation: Mapping[str, float]) -> None:
        """Take note of the run so far, for the model's card."""

    def merge(self) -> None: ...


def run_training(task: Task, recipe: TrainConfig, output: Output) -> list[Row]:
    """Train the model of `task`, and return a row for each step.

    Under an MPI launcher every rank calls this, and only the lead touches the folder and the Hub.
    """
    ranks = world()
    folder = None if output.out is None else RunFolder(output.out)
    with ranks.together(), ExitStack() as stack:
        ranks.check_same(lambda: {"having an output folder": bool(folder), **recipe.given()})
        ranks.on_rank_0("checking the output", lambda: claim_output(output, folder, stack))
        with broadcast_checkpoint(
            ranks, lambda: find_checkpoint(output, folder, task.loaded_from)
        ) as found:
            run = _Run(task, recipe, folder, found, ranks)
            run.start()
        history = run.train()
        ranks.on_rank_0("pushing", lambda: push_output(folder.path, output) if folder else None)
    return history


class _Run:
    """Making one checks everything, and changes neither the model nor the folder."""

    _loss_before = math.inf

    def __init__(
        self,
        task: Task,
        given: TrainConfig,
        folder: RunFolder | None,
        checkpoint: Source | None,
        ranks: ProcessGroup,
    ) -> None:
        self.task, self.folder, self.checkpoint, self.ranks = task, folder, checkpoint, ranks
        self.stored = self.checkpoint and read_state(self.checkpoint).section("run")
        earlier = TrainConfig.stored_in(self.checkpoint)
        self._refuse(given.differences(earlier))
        recipe = given.over(earlier)
        recipe = recipe.over(task.defaults(recipe)).over(_USUAL)
        if not has_decay(recipe.optimizer):  # A default may have one.
            recipe = dataclasses.replace(recipe, weight_decay=0.0)
        if recipe.merge and not recipe.lora:
            raise ZeroPointError("--merge is for a run with --lora, which was not given.")
        self.rows, self.held_out = task.read(recipe)
        self.recipe = _with_length(recipe, len(self.rows.lengths), task.usual_steps)
        self.settings = Settings(self.recipe.given(), "The run")
        self.inputs = {
            "the training data": self.rows.fingerprint,
            "the validation data": self.held_out and self.held_out.fingerprint,
            "the model (or its dtype)": task.identity(recipe),
        }
        ranks.check_same(lambda: self.inputs | {"the weights": weight_checksum(task.model)})
        threads = sum(ranks.gather("counting threads", thread_count()))
        self.machine = f"{backend()} on {threads} thread{'s' * (threads > 1)}"
        self.machine += f" of {ranks.size} ranks" * (ranks.size > 1)
        self.position = self._compare(self.stored, earlier) if self.stored else Position()
        self.evaluation: Row = self.stored.section("evaluation").values if self.stored else {}
        self.footprint = task.footprint(recipe)
        step_rows = self.settings.get("batch_size") * self.settings.get("accumulate")
        longest = np.sort(self.rows.lengths)[-step_rows:]
        optimizer = make_updater(self.settings, []).optimizer
        self.memory = check_memory(task.model, self.footprint, optimizer, longest, ranks)

    def start(self) -> None:
        """Make the model and the loop ready. The checkpoint is not read after this."""
        task, folder, settings, ranks = self.task, self.folder, self.settings, self.ranks
        task.start(
            self.recipe, self.checkpoint, folder.path if folder and ranks.rank == 0 else None
        )
        updater = make_updater(settings, [p for p in task.model.parameters() if p.requires_grad])
        batches = self._batches(self.rows, settings.get("seed"))
        self._announce(updater)
        if self.checkpoint and ranks.rank == 0:  # The loop sends each rank its share.
            load_state(self.checkpoint, task.model, updater)
        self.loop = loop = Loop(task.model, self.rows.objective, batches, updater, ranks=ranks)
        loop.steps, loop.accumulate = settings.get("steps"), settings.get("accumulate")
        loop.seed, loop.position = settings.get("seed"), self.position

    def train(self) -> list[Row]:
        loop, folder, ranks = self.loop, self.folder, self.ranks
        if self.held_out and not self.checkpoint:
            self._loss_before = self._validate()["loss"]
            notice(f"Validation loss before training: {_results_text(self.evaluation)}")
        ranks.gather("ready to train", None)  # An earlier run is kept until all have come so far.
        if folder and not self.checkpoint:
            ranks.on_rank_0("clearing the folder", folder.clear)
        history = HistoryFile(folder, self.position.step, ranks)
        every = self.settings.get("save_every")
        saver = Saver(folder, self._write, self.position.step) if folder else None
        saving = saver and SaveEvery(saver, every)
        validation = self.held_out and Validation(self._validate, every)
        callbacks = [Interruption(), validation, history, saving, ProgressBar(loop.steps, "tokens")]
        loop.run([callback for callback in callbacks if callback])
        self._finish(saver)
        if folder and ranks.rank == 0 and history.rows and is_installed("matplotlib"):
            _plot(folder.plot, history.rows)
        return history.rows

    def _compare(self, stored: Settings, earlier: TrainConfig) -> Position:
        """Where to resume, if this is the run that was stored."""
        inputs = stored.section("inputs").values
        self._refuse([f"{k} is not the same" for k, v in self.inputs.items() if inputs.get(k) != v])
        position = Position.stored_in(stored)
        if self.settings.get("steps") < position.step:
            self._refuse([f"steps is {self.recipe.steps}, and {position.step} have been made"])
        if self.recipe.steps != earlier.steps:
            notice(f"steps is {self.recipe.steps} and was {earlier.steps}, so the rates change.")
        if (before := stored.get("machine", None)) != self.machine:
            notice(f"This is {self.machine}, and the run was {before}: rounding will differ.")
        return position

    def _refuse(self, differences: list[str]) -> None:
        if differences and self.checkpoint:
            raise ZeroPointError(
                f"Can't resume {self.checkpoint.name}: {'; '.join(differences)}. Give what that "
                "run was given, or start a new run without --resume."
            )

    def _batches(self, rows: Rows, seed: int | None) -> RowBatches:
        size = self.settings.get("batch_size")
        return RowBatches(rows.lengths, size, seed, piece_length(self.footprint.token_bytes))

    def _announce(self, updater: Updater) -> None:
        """Say what will be done, and the memory that it needs."""
        recipe, parameters, free = self.recipe, self.task.model.parameters(), free_memory()
        trained = sum(p.size for p in updater.optimizer.params)
        notice(
            f"Training {trained:,} of {sum(p.size for p in parameters):,} parameters on "
            f"{len(self.rows.lengths):,} examples: {recipe.steps} steps, "
            f"batch {recipe.batch_size}, learning rate {recipe.lr:g}, {self.machine}.\n"
            f"Memory: about {size_text(self.memory)} expected"
            + " for each rank" * (self.ranks.size > 1)
            + ("." if free is None else f", {size_text(free)} free.")
        )
        if self.checkpoint:
            notice(f"Resuming from step {self.position.step}, in {self.checkpoint.name}.")

    def _validate(self) -> Row:
        assert self.held_out is not None
        batches = self._batches(self.held_out, None)
        results = evaluate(self.task.model, self.held_out.objective, batches, ranks=self.ranks)
        self.evaluation = results
        return results

    def _describe(self) -> None:
        settings = self.recipe.given() | {"examples": len(self.rows.lengths)}
        evaluation = self.evaluation
        if not self.loop.finished:
            settings["steps_done"] = self.loop.position.step
            # Results from an earlier step are not those of these weights.
            evaluation = {} if self.loop.position.step % settings["save_every"] else evaluation
        self.task.describe({k: v for k, v in settings.items() if k != "save_every"}, evaluation)

    def _write(self, staging: Path, folder: Path) -> None:
        self._describe()
        self.task.write(staging, folder)
        run = {
            "recipe": self.recipe.given(),
            "inputs": self.inputs,
            "machine": self.machine,
            "position": dataclasses.asdict(self.loop.position),
            "evaluation": self.evaluation,
        }
        write_state(staging, self.task.model, self.loop.updater, run)

    def _finish(self, saver: Saver | None) -> None:
        self.loop.check_weights()
        self._describe()
        if self.evaluation:
            notice(f"Validation loss after training: {_results_text(self.evaluation)}")
            if self.evaluation["loss"] > self._loss_before:
                notice("That is worse than before. Try a lower --lr, or fewer steps.")
        if self.recipe.merge:
            if saver:  # A merged model can't be resumed, so the last adapter is kept as well.
                saver.save(self.loop)
            self.task.merge()
        if folder := self.folder:
            self.loop.save(lambda: self._write_result(folder.path))

    def _write_result(self, folder: Path) -> None:
        with staged(folder) as staging:
            (self.task.write if self.recipe.merge else self._write)(staging, folder)
        notice(f"Saved in {folder}.")


def _with_length(recipe: TrainConfig, rows: int, usual_steps: int) -> TrainConfig:
    """The recipe with its length in steps. A small file is read several times by default."""
    per_epoch = math.ceil(math.ceil(rows / (recipe.batch_size or 1)) / (recipe.accumulate or 1))
    epochs = recipe.epochs or min(math.ceil(usual_steps / per_epoch), 10)
    return dataclasses.replace(recipe, steps=recipe.steps or epochs * per_epoch, epochs=None)


def _results_text(results: Row) -> str:
    others = (f", {name} {value:.4f}" for name, value in results.items() if name != "loss")
    return f"{results['loss']:.4f}{''.join(others)}"


def _plot(path: Path, rows: list[Row]) -> None:
    curves = {
        name: [(row["step"], row[key]) for row in rows if key in row]
        for name, key in (("training", "loss"), ("validation", "val_loss"))
    }
    try:
        plot_curves(path, curves, "step", "loss")
    except ZeroPointError as error:  # The model is saved, and may yet have to be pushed.
        notice(str(error))
