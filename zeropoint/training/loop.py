"""The one training loop."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from zeropoint.autograd import Tensor
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import Settings
from zeropoint.base.threads import using_threads
from zeropoint.distributed.data_parallel import DataParallel, RunningStatistics
from zeropoint.distributed.group import ALONE, ProcessGroup
from zeropoint.distributed.shard import shard_optimizer
from zeropoint.kernels.formats import dequantize
from zeropoint.nn import Module
from zeropoint.nn.module import in_mode
from zeropoint.optim import Updater
from zeropoint.optim.updater import NotFinite
from zeropoint.training.batches import Batches
from zeropoint.training.coupled import by_micro_batch
from zeropoint.training.saving import Snapshot
from zeropoint.training.workers import LossOutput, Objective, Workers, means

Row = dict[str, float]


@dataclass
class Position:
    """How far a run is. With the seed, this fixes every later batch and random number."""

    step: int = 0
    epoch: int = 0
    batch: int = 0  # the next one of this epoch

    @classmethod
    def stored_in(cls, run: Settings) -> Position:
        """That of the `run` in a trainer_state.json."""
        place = run.section("position")
        return cls(*(place.integer(key, least=0) for key in ("step", "epoch", "batch")))


class Callback:
    """Watches a run, and may add to its rows or set `loop.stop`."""

    @contextmanager
    def during(self, loop: Loop) -> Iterator[None]:
        """Wraps the whole run."""
        yield

    def on_step(self, loop: Loop, row: Row) -> None:
        """After each update. The row has `step`, `loss`, the metrics, `lr` and `grad_norm`."""

    def on_epoch(self, loop: Loop) -> None:
        """After `on_step`, if that step was the last of an epoch."""


@dataclass
class Loop:
    """Trains until `steps` updates or `epochs` epochs are done, whichever is given and comes first.

    An update takes `accumulate` batches, or what is left of the epoch. Its gradient is that of the
    objective's summed loss over the summed weight, however the examples were grouped.

    The `ranks` are data parallel: each has the same loop and batches, and takes some of the
    micro-batches. All have the same rows and weights after a step. The optimizer's state stays
    sharded across them after `run`.
    """

    model: Module
    objective: Objective
    batches: Batches
    updater: Updater
    steps: int | None = None
    epochs: int | None = None
    accumulate: int = 1
    seed: int = 0
    position: Position = field(default_factory=Position)
    stop: bool = False  # asks to stop after this step, and may be set on one rank only
    outputs: Sequence[LossOutput] = ()  # of the latest step, on all ranks
    ranks: ProcessGroup = ALONE
    stopped: bool = False  # whether the latest `run` ended because any rank asked to
    snapshot: Callable[[Loop], Snapshot] | None = None  # what a Checkpoint callback saves
    training: bool = True  # the model's mode during the steps; False turns dropout off
    _last_micro_batch: Any = None

    @property
    def finished(self) -> bool:
        """Whether the run has reached its planned end."""
        return (self.steps is not None and self.position.step >= self.steps) or (
            self.epochs is not None and self.position.epoch >= self.epochs
        )

    def run(self, callbacks: Sequence[Callback] = ()) -> None:
        """Train from `position` on."""
        if not any(parameter.requires_grad for parameter in self.updater.optimizer.params):
            raise ZeroPointError("There is nothing to train: every parameter is frozen.")
        with ExitStack() as stack:
            stack.enter_context(self.ranks.together())
            stack.enter_context(using_threads())
            workers = stack.enter_context(Workers())
            parallel = DataParallel(self.ranks, workers.threads)
            statistics = RunningStatistics(self.model, self.ranks)
            self._trained()
            stack.enter_context(in_mode(self.model, training=self.training))
            for callback in callbacks:
                stack.enter_context(callback.during(self))
            groups = self._groups()
            while self._goes_on():
                group, ends_epoch = next(groups)
                micro_batches = self.batches.divide(group, parallel.threads)
                # With a micro-batch's number this makes four, so it is no epoch's shuffling seed.
                seed = [self.seed, self.position.step, 1]
                local = parallel.local(micro_batches)
                shares = by_micro_batch(
                    self.objective, micro_batches, local, workers, parallel, seed
                )
                outputs = workers.differentiate(shares, local, self._trained(), seed)
                what = f"at step {self.position.step + 1}, in {len(micro_batches)} micro-batch(es)"
                self.outputs = parallel.gather(what + ", ending an epoch" * ends_epoch, outputs)
                statistics.average(sum(output.weight for output in outputs.values()))
                row = self._update(len(group), ends_epoch)
                self._last_micro_batch = micro_batches[-1]
                for callback in callbacks:
                    callback.on_step(self, row)
                for callback in callbacks if ends_epoch else ():
                    callback.on_epoch(self)

    def check_weights(self) -> None:
        """Raise if the latest update ruined the model, which would show only in the next step."""
        if (micro_batch := self._last_micro_batch) is not None:
            with Workers() as workers, in_mode(self.model, training=False):
                _check_loss(means(workers.evaluate(self.objective, [micro_batch])), self)

    def _trained(self) -> list[Tensor]:
        """The weights to train, as floats and sharded. A callback may freeze or unfreeze some."""
        params = [p for p in self.updater.optimizer.params if p.requires_grad]
        for parameter in params:
            parameter.data = dequantize(parameter.data)
        shard_optimizer(self.updater.optimizer, self.ranks)
        return params

    def _goes_on(self) -> bool:
        self.stopped = any(self.ranks.gather("between two steps", self.stop))
        self.stop |= self.stopped
        return not (self.finished or self.stopped)

    def _update(self, batches: int, ends_epoch: bool) -> Row:
        optimizer = self.updater.optimizer
        try:
            results = _check_loss(means(self.outputs), self)
            optimizer._share.reduce(optimizer.params, sum(x.weight for x in self.outputs))
            self.updater.update()
        finally:
            optimizer.zero_grad()
        step, epoch, batch = self.position.step + 1, self.position.epoch, self.position.batch
        self.position = Position(
            step, *((epoch + 1, 0) if ends_epoch else (epoch, batch + batches))
        )
        update = {"lr": self.updater.lr, "grad_norm": self.updater.grad_norm}
        return {"step": step, **results, **update}

    def _groups(self) -> Iterator[tuple[list[Any], bool]]:
        """The batches of each update, and whether they end an epoch."""
        while True:
            batches = self.batches.epoch(self.position.epoch, self.position.batch)
            group = list(itertools.islice(batches, self.accumulate))
            if not group:
                raise ZeroPointError(f"The data gave no batch in epoch {self.position.epoch + 1}.")
            while group:
                following = list(itertools.islice(batches, self.accumulate))
                yield group, not following
                group = following


def evaluate(
    model: Module,
    objective: Objective,
    batches: Batches,
    progress: bool = False,
    ranks: ProcessGroup = ALONE,
) -> Row:
    """The mean loss and metrics over one epoch, in evaluation mode. The `ranks` share the work."""
    outputs: dict[int, LossOutput] = {}
    with Workers() as workers, in_mode(model, training=False):
        parallel, count = DataParallel(ranks, workers.threads), 0
        for batch in _counted(batches) if progress else batches.epoch(0):
            micro_batches = batches.divide([batch], parallel.threads)
            local = parallel.local(micro_batches, count)
            shares = by_micro_batch(objective, micro_batches, local, workers, parallel)
            outputs.update(zip(local, workers.evaluate(shares, [*local.values()]), strict=True))
            count += len(micro_batches)
    return means(parallel.gather(f"validating on {count} micro-batch(es)", outputs))


def _counted(batches: Batches) -> Iterator[Any]:
    """The first epoch, with a progress bar if standard error is a terminal."""
    from tqdm import tqdm

    total = len(batches) if isinstance(batches, Sized) else None
    return iter(tqdm(batches.epoch(0), total=total, unit="batch", leave=False, disable=None))


def _check_loss(results: Row, loop: Loop) -> Row:
    if not math.isfinite(results["loss"]):
        raise NotFinite(
            f"The loss is {results['loss']} after {loop.position.step} steps, so training has "
            "stopped. Try a lower learning rate."
        )
    return results
