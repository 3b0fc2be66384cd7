"""`fit`: check everything, then hand the model to the training loop."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.distributed import world
from zeropoint.distributed.data_parallel import weight_checksum
from zeropoint.keras.arrays import take_rows
from zeropoint.keras.callbacks import Checkpoint, EarlyStopping
from zeropoint.keras.dataloader import Dataloader
from zeropoint.keras.feed import Feed, as_loader, first_rows
from zeropoint.keras.history import History, Progress
from zeropoint.nn.symbols import trial
from zeropoint.training.callbacks import Interruption, ProgressBar
from zeropoint.training.loop import Callback, Loop, Row, evaluate

if TYPE_CHECKING:
    from zeropoint.keras.model import Model


def fit(
    model: Model,
    training: Feed,
    validation: Feed | None,
    epochs: int,
    callbacks: Sequence[Callback],
    resume: bool,
    verbose: bool,
) -> History:
    """Train for `epochs`. With `resume`, those of the latest fit count towards them."""
    _check_callbacks(callbacks, _keys(model, training), validation is not None)
    _mention_left_out(model)
    savers = [callback for callback in callbacks if isinstance(callback, Checkpoint)]
    loader, seed = training.loader, training.seed or 0
    settings = {"seed": seed, "batch size": loader.batch_size, "data": loader._fingerprint()}
    ranks, optimizer = world(), model.updater.optimizer
    ranks.check_same(
        lambda: {
            **{f"the {name}": value for name, value in settings.items()},
            "the validation data": validation and validation.loader._fingerprint(),
            "the epochs": (epochs, resume, model._progress.position),
            "the callbacks that save": [saver.every for saver in savers],
            "the optimizer": (type(optimizer).__name__, optimizer.lr, len(optimizer.params)),
            "the weights": weight_checksum(model),
        }
    )
    if ranks.size > 1 and not training.can_split:
        notice(
            "Each rank sees only its part of a batch. If a layer or loss looks across the batch, "
            "as BatchNormalization does, the results depend on the number of ranks."
        )
    with ExitStack() as stack:
        for saver in savers:
            stack.enter_context(saver._claimed(model, resume))
        progress = model._progress
        progress.begin(settings, resume)
        loop = Loop(model, training.objective, training, model.updater, seed=seed, ranks=ranks)
        loop.position, loop.epochs = progress.position, progress.first_epoch + epochs
        others = [callback for callback in callbacks if callback not in savers]
        bar = [ProgressBar(_last_step(loop, loader), "examples"), _Report(progress)]
        recorder = _Recorder(progress, validation)
        loop.run([Interruption(), recorder, *others, *savers, *(bar if verbose else [])])
        optimizer._share.join()
        loop.check_weights()
    return History(progress.epochs, progress.first_epoch)


def held_out(
    loader: Dataloader, data: Any, fraction: float
) -> tuple[Dataloader, Dataloader | None]:
    """The loaders for training and validation, given `validation_data` or `validation_split`."""
    if data is None:
        return loader.split(fraction) if fraction else (loader, None)
    if fraction:
        raise ZeroPointError("Give validation_data or validation_split, not both.")
    if not isinstance(data, tuple | list):
        return loader, as_loader(data, None, None)
    if len(data) != 2:
        raise ZeroPointError("validation_data must be a pair (x, y), or a Dataloader.")
    return loader, as_loader(data[0], data[1], loader.batch_size)


class _Recorder(Callback):
    """Keeps the model's progress up to date, and validates at the end of each epoch."""

    def __init__(self, progress: Progress, validation: Feed | None) -> None:
        self.progress, self.validation = progress, validation

    def on_step(self, loop: Loop, row: Row) -> None:
        progress = self.progress
        progress.position = loop.position
        for outcome in loop.outcomes:
            progress.weight += outcome.weight
            for key, value in {"loss": outcome.loss.item(), **outcome.metrics}.items():
                progress.sums[key] = progress.sums.get(key, 0.0) + value
        if loop.position.batch == 0:
            progress.epochs.append({key: x / progress.weight for key, x in progress.sums.items()})
            progress.sums, progress.weight = {}, 0.0
            if self.validation is not None:
                feed = self.validation
                results = evaluate(loop.model, feed.objective, feed, ranks=loop.ranks)
                for target in (row, progress.epochs[-1]):
                    target.update({f"val_{key}": value for key, value in results.items()})


class _Report(Callback):
    """A line for each epoch, above the progress bar."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def on_epoch(self, loop: Loop) -> None:
        from tqdm import tqdm

        results = ", ".join(f"{key} {value:.4g}" for key, value in self.progress.epochs[-1].items())
        with tqdm.external_write_mode(sys.stderr):
            notice(f"epoch {loop.position.epoch}/{loop.epochs}: {results}")


def _keys(model: Model, training: Feed) -> list[str]:
    """What an epoch will report. Scoring two rows also shows a loss that can't take the output."""
    with trial(model):
        outcome = training.objective(take_rows(first_rows(training.loader), slice(2)))
    return ["loss", *outcome.metrics]


def _check_callbacks(callbacks: Sequence[Any], keys: list[str], validates: bool) -> None:
    if not isinstance(callbacks, Sequence):
        raise ZeroPointError("callbacks must be a list, such as [EarlyStopping()].")
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ZeroPointError(
                f"{callback!r:.80} is not a callback. Use zeropoint.EarlyStopping(...), "
                "zeropoint.Checkpoint(...) or an object of a subclass of zeropoint.Callback."
            )
        if isinstance(callback, EarlyStopping):
            callback._check(keys + [f"val_{key}" for key in keys] * validates)


def _mention_left_out(model: Model) -> None:
    trained = set(model.updater.optimizer.params)
    weights = model.named_parameters()
    if left := [name for name, p in weights if p.requires_grad and p not in trained]:
        notice(f"The optimizer was not given {listing(left)}, which won't be trained.")


def _last_step(loop: Loop, loader: Dataloader) -> int | None:
    if loader._arrays is None or loop.epochs is None:
        return None
    position = loop.position
    return position.step - position.batch + max(loop.epochs - position.epoch, 0) * len(loader)
