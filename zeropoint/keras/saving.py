"""A Model to and from the files of a checkpoint."""

from __future__ import annotations

import math
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings, write_json
from zeropoint.hub.cards import Card, write_card
from zeropoint.hub.layout import CONFIG, FORMAT, FORMAT_KEY, LOADERS, STATE
from zeropoint.hub.source import Source
from zeropoint.hub.tensors import TensorFiles, write_tensors
from zeropoint.keras.description import MissingCode, Names, describe, rebuild, rebuilding
from zeropoint.keras.history import Progress
from zeropoint.keras.scoring import Choices
from zeropoint.nn.parameter import allowing_weights
from zeropoint.nn.symbols import fill, symbols_in, trial
from zeropoint.training.saving import load_state, load_updater, read_state, write_state

if TYPE_CHECKING:
    from zeropoint.keras.model import Model

_BEST = "best"  # the stem of the weights that EarlyStopping may go back to
# A description may make twice the weights that are stored, and these: a constructor can make some
# and drop them, and a small mismatch is better explained by name.
_SPARE_WEIGHTS = 20_000_000


def describe_model(model: Model) -> dict[str, Any]:
    """The content of config.json."""
    custom: dict[str, Any] = {}
    return {
        FORMAT_KEY: FORMAT,
        "model_type": model._model_type,
        "model": describe([model, model._known_inputs()], custom),
        "frozen": [name for name, weight in model.named_parameters() if not weight.requires_grad],
        "compile": model._choices and describe(list(model._choices), custom),
    }


def write(
    model: Model,
    staging: Path,
    folder: str | PathLike[str],
    with_optimizer: bool = True,
    with_best: bool = False,
) -> None:
    """Write into `staging` the checkpoint that is to become `folder`."""
    progress = model._progress
    write_json(staging / CONFIG, describe_model(model))
    write_tensors(staging, model.state_dict())
    if with_optimizer and model._updater is not None:
        write_state(staging, model, model.updater, progress.to_json())
    if with_best and progress.best_weights:
        write_tensors(staging, progress.best_weights, stem=_BEST)
    card = Card(
        architecture=type(model).__name__,
        parameters=sum(weight.size for weight in model.parameters()),
        training={
            "epochs": progress.position.epoch or None,
            "batch_size": progress.settings.get("batch size"),
            "optimizer": model._updater and type(model._updater.optimizer).__name__,
        },
        pipeline_tag=model._pipeline_tag,
        usage=model._usage,
    )
    write_card(staging, card, existing=folder)


def load(source: Source, model_type: str, custom: Names, with_optimizer: bool) -> Model:
    """The model in `source`, compiled as it was, if it can be."""
    config = _read_config(source, model_type)
    if not isinstance(frozen := config.get("frozen", []), list):
        config.refuse("frozen", "it must be a list of the names of weights")
    files = TensorFiles(source)
    stored = sum(map(math.prod, files.shapes.values()))
    refusal = f"{config.where} describes far more weights than the {stored:,} that are stored."
    with allowing_weights(2 * stored + _SPARE_WEIGHTS, refusal), rebuilding(config.where):
        model, inputs = rebuild(config.get("model"), 2, custom, config.where)
        with trial(model):
            model(*fill(inputs, {symbol: symbol.samples[0] for symbol in symbols_in(inputs)}))
    model._inputs = inputs
    model.load_state_dict(_read_all(files))
    for name, weight in model.named_parameters():
        weight.requires_grad = name not in frozen
    try:
        if compiled := config.get("compile", None):
            where = f"The loss or metric in {source.name}"
            model._choices = Choices(*rebuild(compiled, len(Choices._fields), custom, where))
    except MissingCode as error:
        notice(f"The model can predict, but needs compile for more. {error}")
    if with_optimizer and source.has(STATE):
        model._updater = load_updater(source, model)
        _read_progress(model, source)
    return model.eval()


def restore(model: Model, source: Source) -> None:
    """Give a compiled model the weights, optimizer state and progress in `source`."""
    compiled = _read_config(source, model._model_type).get("compile", None)
    if compiled != describe_model(model).get("compile"):
        raise ZeroPointError(
            f"Can't resume {source.name}: it had another loss or other metrics. Compile with "
            "those, or start a new run in another folder."
        )
    stored = read_state(source).section("updater").values
    if changed := [key for key, x in model.updater.get_config().items() if x != stored.get(key)]:
        raise ZeroPointError(
            f"Can't resume {source.name}: its {changed[0]} was {stored.get(changed[0])}. Compile "
            "with that, or start a new run in another folder."
        )
    model.load_state_dict(_read_all(TensorFiles(source)))
    load_state(source, model, model.updater)
    _read_progress(model, source)


def _read_config(source: Source, model_type: str) -> Settings:
    if (values := source.read_json(CONFIG)) is None:
        raise ZeroPointError(f"{source.name} has no {CONFIG}. Found there: {source.contents()}.")
    config = Settings(values, f"{CONFIG} in {source.name}")
    if (found := values.get("model_type")) != model_type:
        config.refuse(
            "model_type",
            f"{LOADERS[model_type]} opens only what ZeroPoint saved as {model_type}. Use "
            + LOADERS.get(str(found), "ZeroPoint.from_pretrained if this is a language model"),
        )
    return config


def _read_progress(model: Model, source: Source) -> None:
    model._progress = Progress.from_json(read_state(source).section("run"))
    if source.has(f"{_BEST}.safetensors"):
        model._progress.best_weights = _read_all(TensorFiles(source, _BEST))


def _read_all(files: TensorFiles) -> dict[str, np.ndarray]:
    return {name: files.read(name) for name in files.shapes}
