"""`finetune` and `train`: a run on a user's data, for any model that supplies a `Task`."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import shlex
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from zeropoint.base.checks import command_line, option
from zeropoint.base.errors import ZeroPointError, printable
from zeropoint.base.machine import free_memory
from zeropoint.base.notices import notice, size_text
from zeropoint.base.settings import Settings
from zeropoint.base.threads import thread_count
from zeropoint.distributed.data_parallel import weight_checksum
from zeropoint.hub.cards import read_card
from zeropoint.hub.folders import check_config_is_a_models
from zeropoint.hub.layout import FORMAT, REFERENCE, STATE
from zeropoint.hub.source import Source
from zeropoint.kernels.dispatch import backend
from zeropoint.nn import Module
from zeropoint.text.chat_template import fixed_date
from zeropoint.training.batches import (
    Footprint,
    Memory,
    RowBatches,
    micro_batch_tokens,
    step_memory,
)
from zeropoint.training.callbacks import HistoryFile, ProgressBar, StepCheckpoint, Validation
from zeropoint.training.config import TrainConfig, make_updater
from zeropoint.training.coupled import CoupledLoss
from zeropoint.training.loop import Callback, Loop, Position, Row
from zeropoint.training.reference import Measure, Reference
from zeropoint.training.run import Run, differences
from zeropoint.training.saving import Snapshot, load_state, read_state
from zeropoint.training.workers import Objective

_SHOWN_IN_A_DRY_RUN = 5  # examples
_MARKS = "[[ ]] marks what is learned"
_DATA, _VALIDATION = "the training data", "the validation data"  # keys of a stored run's inputs

# For a model that was trained in this process, the base weights and inputs of its latest run.
_latest_runs: weakref.WeakKeyDictionary[Module, tuple[Any, Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Rows:
    """Examples of these lengths, and the objective on an array of their numbers."""

    objective: Objective
    lengths: np.ndarray
    fingerprint: str
    reference: Measure | None = None  # if the objective takes its values, as a keyword
    has_dropout: bool = True
    scoring_seed: int | None = None


class Task(Protocol):
    """What a kind of model supplies to a run. Only `start` and `merge` change the model."""

    model: Module
    loaded_from: Source | None
    usual_steps: int  # by default, the data is read until there are this many, or ten times

    def find_data(self, given: TrainConfig) -> None:
        """Choose the files, and the objective that their rows call for. This comes first."""

    def defaults(self, given: TrainConfig) -> TrainConfig:
        """The settings for those that `given` leaves open."""

    def read(self, config: TrainConfig) -> tuple[Rows, Rows | None]:
        """The rows to train on, and those to validate on."""

    def show(self, count: int, each_kind: bool = False) -> dict[int, str]:
        """The first `count` training examples by position, as text with what is learned marked.

        With `each_kind`, also the first of every other kind of row.
        """

    def identity(self, config: TrainConfig) -> str:
        """A hash of what the run needs of the model and doesn't store in its checkpoints."""

    def fingerprint(self) -> str:
        """A hash of the model's present weights, without its heads and adapter."""

    def footprint(self, config: TrainConfig) -> Footprint:
        """What the model will take in training, once `start` has made it ready."""

    def check(self, config: TrainConfig, out: Path | None) -> None:
        """Raise if the model can't be trained with these settings, or saved in `out`."""

    def start(self, config: TrainConfig, checkpoint: Source | None) -> None:
        """Make the model ready to train, with the weights of `checkpoint` if there is one."""

    def write(self, staging: Path, folder: Path) -> None:
        """Write the model into `staging`, which is to become `folder`."""

    def describe(self, settings: Mapping[str, Any], evaluation: Mapping[str, float]) -> None:
        """Take note of the run so far, for the model's card."""

    def merge(self) -> None:
        """Fold the adapter into the weights."""


@dataclass(frozen=True)
class Output:
    """Where a run's results go."""

    out: str | PathLike[str] | None = None
    resume: bool = False
    overwrite: bool = False
    push: str | None = None
    private: bool | None = None

    def check(self) -> None:
        """Raise now what the push at the end would raise."""
        if self.out is None and self.push:
            raise ZeroPointError(
                "A run that pushes needs an output folder, in case the push fails."
            )
        if self.private and not self.push:
            raise ZeroPointError(
                f"{option('private')} is for the repo of {option('push')}, which was not given."
            )
        if self.push:
            from zeropoint.hub.push import check_push  # The Hub's client is slow to import.

            check_push(self.push, private=self.private)


def finetune(task: Task, given: TrainConfig, output: Output) -> list[Row]:
    """Train the model of `task`, and return a row for each step."""
    if given.dry_run:
        _dry_run(task, given, output)
        return []
    with Run(task.model, [], output.resume) as run:
        ranks, has_folder = run.ranks, output.out is not None
        ranks.check_same(lambda: {"having an output folder": has_folder, **given.given()})
        ranks.on_rank_0("checking the output", output.check)
        saver = None if output.out is None else StepCheckpoint(output.out, None, output.overwrite)
        run.checkpoints = [saver] if saver else []
        with run.open(task.loaded_from):
            job = _Job(task, given, run)
            if ranks.rank == 0:
                notice(f"The first example, where {_MARKS}:\n{task.show(1)[0]}")
            loop = job.start(saver, job.plan())
        history = job.train(loop, saver)
        if saver and (repo_id := output.push):
            ranks.on_rank_0("pushing", lambda: _push(saver.folder.path, repo_id, output.private))
    return history


def _dry_run(task: Task, given: TrainConfig, output: Output) -> None:
    """Print some examples and the plan. The output folder is checked, and not changed."""
    savers = [] if output.out is None else [StepCheckpoint(output.out, None, output.overwrite)]
    with Run(task.model, savers, output.resume) as run, run.open(task.loaded_from, claim=False):
        out = savers[0].folder.path if savers and run.ranks.rank == 0 else None
        if out:
            _check_writable(out)
        job = _Job(task, given, run)
        task.check(job.config, out)
        if run.ranks.rank == 0:
            print(f"The first examples, and one of each other kind, where {_MARKS}.")
            for position, text in task.show(_SHOWN_IN_A_DRY_RUN, each_kind=True).items():
                print(
                    f"\nExample {position + 1:,} of {len(job.rows.lengths):,}:\n{printable(text)}",
                    flush=True,
                )
        notice(f"A dry run: nothing was trained or written. It would train {job.plan()}")


def _check_writable(folder: Path) -> None:
    """Raise what claiming `folder` would, without making or locking it."""
    nearest = next(filter(os.path.lexists, (folder, *folder.absolute().parents)))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ZeroPointError(f"Can't write in {folder}: {nearest} is not a writable folder.")
    check_config_is_a_models(folder)


class _Job:
    """A task's settings and data for one run. Making one changes neither model nor folder."""

    def __init__(self, task: Task, given: TrainConfig, run: Run) -> None:
        self.task, self.run, ranks = task, run, run.ranks
        stored = read_state(run.resumed).section("run") if run.resumed else Settings({}, "")
        earlier = TrainConfig.stored_in(run.resumed)
        if run.resumed:
            run.refuse(differences(given.fixed(), earlier.given()))
        elif run.resume:
            notice("There is no checkpoint to resume, so the run starts from the beginning.")
        config = given.over(earlier)
        # A run that began without DPO goes on without it, whatever columns its rows have.
        is_settled = run.resumed and earlier.beta is None
        task.find_data(dataclasses.replace(config, beta=0) if is_settled else config)
        config = config.over(task.defaults(config)).completed()

        # A template may write the date into every example, so a run keeps its first one.
        date = _stored_date(stored) or ranks.gather("reading the clock", datetime.now())[0]
        with fixed_date(date.replace(microsecond=0)) as clock:
            self.rows, self.held_out = task.read(config)
        self.date = {"date": date.isoformat(timespec="seconds")} if clock.was_read else {}

        self.config = config.with_steps(len(self.rows.lengths), task.usual_steps)
        if config.recompute is None and not run.resumed:
            self._recompute_if_needed()
        self.settings = self.config.given()
        self.inputs = {
            _DATA: self.rows.fingerprint,
            _VALIDATION: self.held_out and self.held_out.fingerprint,
            "the model (or its dtype)": task.identity(config),
        }
        ranks.check_same(lambda: self.inputs | {"the weights": weight_checksum(task.model)})
        threads = sum(ranks.gather("counting threads", thread_count()))
        self.machine = f"{backend()} on {threads} thread{'s' * (threads > 1)}"
        self.machine += f" of {ranks.size} ranks" * (ranks.size > 1)
        self.footprint = task.footprint(self.config)
        self.position = Position()
        self.reference: Reference | None = None
        self.base_weights: str | None = task.fingerprint()  # None if a resumed run lacks it
        self.evaluation: Row = {}  # the latest results on the validation data
        if run.resumed:
            self._take_up(stored, earlier)

    def _recompute_if_needed(self) -> None:
        ranks, lean = self.run.ranks, dataclasses.replace(self.config, recompute=True)
        usual = self._memory(self.config)
        is_needed = not usual.fits(ranks) and self._memory(lean).total < usual.total
        if any(ranks.gather("checking memory", is_needed)):
            self.config = lean
            notice(
                f"The run would need about {size_text(usual.total)}, which is more than is free. "
                f"So it uses {option('recompute', True)}, and is slower."
            )

    def _memory(self, config: TrainConfig) -> Memory:
        """For a step on the longest rows."""
        longest = np.sort(self.rows.lengths)[-(config.batch_size or 1) * (config.accumulate or 1) :]
        optimizer, footprint = make_updater(config, []).optimizer, self.task.footprint(config)
        return step_memory(self.task.model, footprint, optimizer, longest, self.run.ranks)

    def _take_up(self, stored: Settings, earlier: TrainConfig) -> None:
        """Go on from the `stored` run, if this is the same one."""
        self.position, steps = Position.stored_in(stored), self.settings["steps"]
        self.evaluation = stored.section("evaluation").values
        was, weights = stored.section("inputs").values, stored.section("weights").values
        inputs = dict(self.inputs)
        # A run without "weights" is from the first release, which made some examples wrongly.
        remade = [] if weights else [k for k in (_DATA, _VALIDATION) if inputs.pop(k) != was.get(k)]
        faults = differences(inputs, was, hashed=inputs)
        if not self.config.lora and not self._has_base_weights(weights, was):
            faults.append("the base model's weights are not the same")
        if steps < self.position.step:
            faults.append(f"steps is {steps}, and {self.position.step} have been made")
        self.run.refuse(faults)
        self.base_weights = weights.get("base")
        if remade:
            self._take_corrected_examples(remade)
        if steps != earlier.steps:
            notice(f"steps is {steps} and was {earlier.steps}, so the rates change.")
        if (before := stored.get("machine", None)) != self.machine:
            notice(f"This is {self.machine}, and the run was {before}: rounding will differ.")

    def _take_corrected_examples(self, changed: list[str]) -> None:
        assert self.run.resumed is not None
        position, count = self.position, read_card(self.run.resumed).training.get("examples")
        counts = f" It trained on {count}, and now has {len(self.rows.lengths)}." if count else ""
        notice(
            f"An earlier release began this run, and the examples of {' and '.join(changed)} have "
            f"changed.{counts} It goes on with the new ones, as this release corrects how some "
            "data is read. Its checkpoint holds only a hash, which can't tell a correction from "
            "other data: if these are not the run's files, stop it now, and delete any checkpoint "
            f"after step {position.step}."
        )
        self.evaluation = {}
        if position.batch >= len(self._batches(self.rows, None)):  # The epoch is shorter now.
            self.position = Position(position.step, position.epoch + 1)

    def _has_base_weights(self, weights: Mapping[str, Any], inputs: Mapping[str, Any]) -> bool:
        """Whether the model is the stored run's base, or else what that run made of it."""
        if not (base := weights.get("base")) or self.base_weights in (base, weights.get("saved")):
            return True
        origin, source = _latest_runs.get(self.task.model), self.task.loaded_from
        if origin is None and source and source.has(STATE):
            own = read_state(source).section("run")
            origin = own.section("weights").get("base", None), own.section("inputs").values
        return origin == (base, inputs)

    def plan(self) -> str:
        """What will be done, and the memory that it needs. Refuse a run that can't fit."""
        config, ranks = self.config, self.run.ranks
        memory = self._memory(config)
        memory.require(ranks)
        free, count = free_memory(), len(self.rows.lengths)
        return (
            f"on {count:,} example{'s' * (count > 1)}: {config.steps} steps, "
            f"batch {config.batch_size}, learning rate {config.lr:g}, {self.machine}.\n"
            f"Memory: about {size_text(memory.total)} expected"
            + " for each rank" * (ranks.size > 1)
            + ("." if free is None else f", {size_text(free)} free.")
        )

    def start(self, saver: StepCheckpoint | None, plan: str) -> Loop:
        """Make the model and the loop ready. The checkpoint is not read after this."""
        task, run, settings = self.task, self.run, self.settings
        is_rank_0 = run.ranks.rank == 0
        task.check(self.config, saver.folder.path if saver and is_rank_0 else None)
        batches = self._batches(self.rows, settings["seed"])
        self._take_reference(batches)
        task.start(self.config, run.resumed)
        _latest_runs[task.model] = self.base_weights, self.inputs
        parameters = task.model.parameters()
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        count, total = (sum(p.size for p in group) for group in (trained, parameters))
        notice(f"Training {count:,} of {total:,} parameters {plan}")
        updater = make_updater(self.config, trained)
        if run.resumed and is_rank_0:  # The loop sends each rank its shard.
            load_state(run.resumed, task.model, updater)
        loop = Loop(task.model, self.rows.objective, batches, updater, ranks=run.ranks)
        loop.training = self.rows.has_dropout
        loop.steps, loop.accumulate = settings["steps"], settings["accumulate"]
        loop.seed, loop.position, loop.snapshot = settings["seed"], self.position, self._snapshot
        return loop

    def _take_reference(self, batches: RowBatches) -> None:
        """Give the objective what it needs of the model as it was before the first step."""
        if self.rows.reference is None:
            return
        self.reference = reference = Reference(self.task.model, self.run.ranks, self.run.resumed)

        def given(rows: Rows, name: str, batches: RowBatches, used: int | None = None) -> Rows:
            assert rows.reference is not None
            values = reference.values(name, rows.reference, batches, used)
            objective: Any = rows.objective
            return dataclasses.replace(
                rows, objective=functools.partial(objective, reference=values)
            )

        used = self.settings["steps"] * self.settings["accumulate"]
        self.rows = given(self.rows, "training", batches, used)
        if self.held_out:
            self.held_out = given(self.held_out, "validation", self._batches(self.held_out, None))

    def train(self, loop: Loop, saver: StepCheckpoint | None) -> list[Row]:
        """Train to the end, validating with each checkpoint, and save the result."""
        run, every, loss_before = self.run, self.settings["save_every"], math.inf
        callbacks: list[Callback] = [history := HistoryFile(saver.folder if saver else None)]
        if self.held_out:
            batches = self._batches(self.held_out, self.held_out.scoring_seed)
            validation = Validation(self.held_out.objective, batches, every, self._validated)
            callbacks = [validation, history]
            if not run.resumed:
                loss_before = validation.measure(loop)["loss"]
                notice(f"Validation loss before training: {_results_text(self.evaluation)}")
        if saver:
            saver.every = every
        run.train(loop, callbacks, ProgressBar(loop.steps, "tokens"))

        result = self._snapshot(loop)
        if self.evaluation:
            notice(f"Validation loss after training: {_results_text(self.evaluation)}")
            if self.evaluation["loss"] > loss_before:
                notice(f"That is worse than before. Try a lower {option('lr')}, or fewer steps.")
        if self.config.merge:
            if saver:  # A merged model can't be resumed, so the last adapter is kept as well.
                saver._save(loop)
            self.task.merge()
            result = Snapshot(self.task.model, self.task.write)
        run.save_result(result)
        if saver:
            notice(f"Saved in {saver.folder.path}.")
        history.plot()
        return history.rows

    def _batches(self, rows: Rows, seed: int | None) -> RowBatches:
        tokens = micro_batch_tokens(self.footprint.token_bytes)
        return RowBatches(rows.lengths, self.settings["batch_size"], seed, tokens)

    def _validated(self, results: Row) -> None:
        self.evaluation = results

    def _snapshot(self, loop: Loop) -> Snapshot:
        """The run as it stands, for a checkpoint and for the model's card."""
        card, evaluation = self.settings | {"examples": len(self.rows.lengths)}, self.evaluation
        every = card.pop("save_every")
        if not loop.finished:
            card["steps_done"] = loop.position.step
            # Results from an earlier step are not those of these weights.
            evaluation = {} if loop.position.step % every else evaluation
        self.task.describe(card, evaluation)
        run = {
            **self.config.to_json(),
            **self.date,
            "inputs": self.inputs,
            "weights": {"base": self.base_weights, "saved": self.task.fingerprint()},
            "machine": self.machine,
            "position": dataclasses.asdict(loop.position),
            "evaluation": self.evaluation,
            **({REFERENCE: self.reference.weights} if self.reference else {}),
        }
        return Snapshot(self.task.model, self._write, loop.updater, run, self._format())

    def _format(self) -> int:
        """The first release can't resume DPO, or a run on pairs of texts."""
        is_contrastive = isinstance(self.rows.objective, CoupledLoss)
        return 2 if self.reference or is_contrastive or self.config.pair_column else FORMAT

    def _write(self, staging: Path, folder: Path) -> None:
        self.task.write(staging, folder)
        if self.reference:
            self.reference.write(staging)


def _stored_date(run: Settings) -> datetime | None:
    try:
        return datetime.fromisoformat(date) if (date := run.get("date", None)) else None
    except (TypeError, ValueError):
        run.refuse("date", "it must be a date such as 2025-01-31T09:00:00")


def _results_text(results: Row) -> str:
    others = (f", {name} {value:.4f}" for name, value in results.items() if name != "loss")
    return f"{results['loss']:.4f}{''.join(others)}"


def _push(folder: Path, repo_id: str, private: bool | None) -> None:
    from zeropoint.hub.push import push_folder

    try:
        commit = push_folder(folder, repo_id, private=private)
    except ZeroPointError as error:
        with command_line():  # Only the command pushes a folder as it is.
            flags = [option("private")] * bool(private)
        retry = shlex.join(["zeropoint", "push", str(folder), repo_id, *flags])
        raise ZeroPointError(
            f"{error}\nThe result in {folder} is whole. To try again:\n  {retry}"
        ) from error
    notice(f"Pushed: {commit.commit_url}")
