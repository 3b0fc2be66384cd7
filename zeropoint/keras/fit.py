"""`fit`: check everything, resume if asked, and hand the model to a run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.distributed.data_parallel import weight_checksum
from zeropoint.hub.source import Source
from zeropoint.keras import saving
from zeropoint.keras.callbacks import EarlyStopping, FitLoop
from zeropoint.keras.compile import DataAdapter
from zeropoint.keras.data import Batch, Dataloader, as_loader, first_rows, take_rows
from zeropoint.keras.history import FitState, History
from zeropoint.keras.saving import ModelSpec
from zeropoint.kernels.arrays import to_host
from zeropoint.nn import Module, seeded
from zeropoint.nn.symbols import trial
from zeropoint.optim import Updater
from zeropoint.training.callbacks import Checkpoint, ProgressBar, Validation
from zeropoint.training.loop import Callback, Loop, Row
from zeropoint.training.run import Run, differences
from zeropoint.training.saving import read_state


def fit(
    model: Module,
    spec: ModelSpec,
    state: FitState,
    training: DataAdapter,
    validation: DataAdapter | None,
    epochs: int,
    callbacks: Sequence[Callback],
    resume: bool,
    verbose: bool | int | str,
) -> History:
    """Train for `epochs`, keeping `state` up to date. With `resume`, the latest fit's count."""
    loader, seed, updater = training.loader, training.seed or 0, cast(Updater, spec.updater)
    sample = take_rows(first_rows(loader), slice(2))
    with trial(model):  # This also shows a loss that can't take the output.
        keys = ["loss", *training.loss(sample).metrics]
    scores = {key: x for head in training.loss.heads for key, x in head.metrics.items()}
    prefixes = [""] if validation is None else ["", "val_"]
    _check_callbacks(callbacks, {p + key: scores.get(key) for p in prefixes for key in keys})
    _mention_left_out(model, updater)
    checkpoints = [callback for callback in callbacks if isinstance(callback, Checkpoint)]
    if checkpoints:  # What can't be saved shows now, not after an epoch.
        saving.model_config(model, spec)
        updater.get_config()
    settings = {"seed": seed, "batch size": loader.batch_size, "data": loader._fingerprint()}
    if (classes := training.loss.class_weight) is not None:
        settings["class_weight"] = [list(pair) for pair in sorted(classes.weights.items())]

    def outputs() -> list[float]:
        return _some_outputs(model, training, sample)

    with Run(model, checkpoints, resume) as run:
        optimizer = updater.optimizer
        run.ranks.check_same(
            lambda: {
                **{f"the {name}": value for name, value in settings.items()},
                "the validation data": validation and validation.loader._fingerprint(),
                "the epochs": (epochs, resume, state.position),
                "the callbacks that save": [checkpoint.every for checkpoint in checkpoints],
                "the optimizer": (type(optimizer).__name__, optimizer.lr, len(optimizer.params)),
                "the weights": weight_checksum(model),
            }
        )
        if run.ranks.size > 1 and not training.can_split:
            notice(
                "Each rank sees only its part of a batch. If a layer or loss looks across the "
                "batch, as BatchNormalization does, the results depend on the number of ranks."
            )
        with run.open(with_optimizer=True) as resumed:
            earlier = saving.read_fit_state(resumed) if resumed else state
            goes_on = resume and bool(earlier.settings)
            now, hashed = {"class_weight": None} | settings, ["data", "class_weight"]
            faults = [f"the {x}" for x in differences(now, earlier.settings, hashed) if goes_on]
            run.refuse(faults + (saving.mismatches(model, spec, resumed) if resumed else []))
            if resumed:
                saving.restore(model, updater, resumed)
                state.take_from(earlier)
                _mention_other_outputs(resumed, outputs)
        if not goes_on:
            state.begin(settings)

        loop = FitLoop(model, training.loss, training, updater, seed=seed, ranks=run.ranks)
        loop.state, loop.position, loop.epochs = state, state.position, state.first_epoch + epochs
        loop.snapshot = lambda _: saving.snapshot(model, spec, state, outputs(), in_fit=True)
        recorder = _Recorder(state, bool(verbose))
        ours: list[Callback] = [recorder]
        if validation is not None:
            ours.append(Validation(validation.loss, validation, None, recorder.add_validation))
        theirs = [callback for callback in callbacks if callback not in checkpoints]
        bar = (
            ProgressBar(_last_step(loop, loader), "examples") if verbose and verbose != 2 else None
        )
        run.train(loop, [*ours, *theirs], bar)
        optimizer._share.join()
        if checkpoints:
            run.save_result(saving.snapshot(model, spec, state, outputs()))
    return History(state.epochs, state.first_epoch)


def validation_loader(data: Any, batch_size: int | None) -> Dataloader:
    """The loader for the `validation_data` of `fit`."""
    if not isinstance(data, tuple | list):
        return as_loader(data, None, None)
    if len(data) not in (2, 3):
        raise ZeroPointError(
            "validation_data must be a pair (x, y), (x, y, sample_weight), or a Dataloader."
        )
    return as_loader(data[0], data[1], batch_size, False, *data[2:])


class _Recorder(Callback):
    """Keeps `state` up to date. If `verbose`, writes each epoch's results above the bar."""

    def __init__(self, state: FitState, verbose: bool) -> None:
        self.state, self.verbose = state, verbose

    def on_step(self, loop: Loop, row: Row) -> None:
        state = self.state
        state.position = loop.position
        for output in loop.outputs:
            state.weight += output.weight
            for key, value in {"loss": output.loss.item(), **output.metrics}.items():
                state.sums[key] = state.sums.get(key, 0.0) + value
        if loop.position.batch == 0:
            state.epochs.append({key: x / state.weight for key, x in state.sums.items()})
            state.sums, state.weight = {}, 0.0

    def add_validation(self, results: Row) -> None:
        self.state.epochs[-1].update({f"val_{key}": value for key, value in results.items()})

    def on_epoch(self, loop: Loop) -> None:
        if self.verbose:
            from tqdm import tqdm

            results = ", ".join(f"{key} {x:.4g}" for key, x in self.state.epochs[-1].items())
            with tqdm.external_write_mode(sys.stderr):
                notice(f"epoch {loop.position.epoch}/{loop.epochs}: {results}")


def _some_outputs(model: Module, data: DataAdapter, sample: Batch) -> list[float]:
    """A few of the model's outputs for `sample`, which a checkpoint keeps."""
    with trial(model), seeded(0):
        arrays = [np.ravel(to_host(x.data)) for x in data.loss.forward(sample[0]).values()]
    return [float(x) for array in arrays for x in np.nan_to_num(array[:: array.size // 8 + 1])]


def _mention_other_outputs(source: Source, outputs: Callable[[], list[float]]) -> None:
    """No code is saved, so a changed `forward` shows only in what it computes."""
    stored, now = read_state(source).section("run").get("outputs", None), np.array(outputs())
    if not isinstance(stored, list) or not all(isinstance(x, float) for x in stored):
        return
    if len(stored) != len(now) or np.abs(now - stored).max() > 1e-3 * np.abs(now).max() + 1e-5:
        notice(
            f"With the weights of {source.name}, the model gives other outputs than when they "
            "were saved. If its code or wiring has changed since, this is not the same run."
        )


def _check_callbacks(callbacks: Sequence[Any], results: dict[str, Any]) -> None:
    checks.instance("callbacks", callbacks, Sequence, "a list, such as [EarlyStopping()]")
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ZeroPointError(
                f"{callback!r:.80} is not a callback. Use zeropoint.EarlyStopping(...), "
                "zeropoint.Checkpoint(...) or an object of a subclass of zeropoint.Callback."
            )
        if isinstance(callback, EarlyStopping):
            callback._check(results)


def _mention_left_out(model: Module, updater: Updater) -> None:
    trained = set(updater.optimizer.params)
    weights = model.named_parameters()
    if left := [name for name, p in weights if p.requires_grad and p not in trained]:
        notice(f"The optimizer was not given {listing(left)}, which won't be trained.")


def _last_step(loop: Loop, loader: Dataloader) -> int | None:
    if loader._arrays is None or loop.epochs is None:
        return None
    position = loop.position
    return position.step - position.batch + max(loop.epochs - position.epoch, 0) * len(loader)
