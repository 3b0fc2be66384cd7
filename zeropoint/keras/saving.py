"""A Model to and from the files of a checkpoint."""

from __future__ import annotations

import math
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings, write_json
from zeropoint.hub.cards import Card, write_card
from zeropoint.hub.layout import CONFIG, FORMAT, FORMAT_KEY, LOADERS, STATE
from zeropoint.hub.source import Source
from zeropoint.hub.tensors import TensorFiles, write_tensors
from zeropoint.keras.compile import CompileConfig
from zeropoint.keras.description import (
    MissingCode,
    Names,
    describe,
    layer_settings,
    rebuild,
    rebuilding,
)
from zeropoint.keras.formats import model_format
from zeropoint.keras.history import FitState
from zeropoint.nn import Module, TextVectorization, seeded
from zeropoint.nn.module import check_shapes
from zeropoint.nn.parameter import allowing_weights
from zeropoint.nn.symbols import fill, symbols_in, trial
from zeropoint.optim import Updater
from zeropoint.training.run import differences
from zeropoint.training.saving import Snapshot, load_state, load_updater, read_state

_BEST = "best"  # the stem of the weights that EarlyStopping may go back to
# A description may make twice the weights that are stored, and these: a constructor can make some
# and drop them, and a small mismatch is better explained by name.
_SPARE_WEIGHTS = 20_000_000


class ModelKind(NamedTuple):
    """What config.json and the card say that a model is."""

    model_type: str
    pipeline_tag: str | None  # on the Hub
    usage: str  # the template of the card's example


class ModelSpec(NamedTuple):
    """What a checkpoint holds of a Model besides its layers, weights and fit state."""

    kind: ModelKind
    inputs: tuple[Any, ...]  # the arguments of a call, with an Input for each array
    compile_config: CompileConfig | None
    updater: Updater | None


def model_config(
    model: Module, spec: ModelSpec, custom: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The content of config.json. The user's code that it names is added to `custom`."""
    custom = {} if custom is None else custom
    frozen_layers = [path for path, part in model.named_modules() if part.trainable is False]
    made: list[Any] = []
    structure = describe([model, spec.inputs], custom, made)
    compiled = spec.compile_config and describe(list(spec.compile_config), custom, made)
    parts, described = dict(model.named_modules()), set(map(id, made))
    vocabularies = {  # those that no entry has, as a subclass's constructor made their layers
        path: part._learned()
        for path, part in parts.items()
        if isinstance(part, TextVectorization)
        and not (id(part) in described and "vocabulary" in part._made_by.kwargs)
    }
    return {
        FORMAT_KEY: model_format([*made, *parts.values()], spec.compile_config),
        "model_type": spec.kind.model_type,
        "model": structure,
        **({"vocabularies": vocabularies} if vocabularies else {}),
        "frozen": [name for name, weight in model.named_parameters() if not weight.requires_grad],
        **({"frozen_layers": frozen_layers} if frozen_layers else {}),
        "compile": compiled,
    }


def snapshot(
    model: Module,
    spec: ModelSpec,
    state: FitState,
    outputs: list[float] | None = None,
    with_optimizer: bool = True,
    in_fit: bool = False,
) -> Snapshot:
    """The model's checkpoint. A resumed fit compares its layers, and any `outputs`, with these.

    One that is made `in_fit` also holds the best weights so far.
    """

    def write(staging: Path, folder: str | PathLike[str]) -> None:
        write_json(staging / CONFIG, model_config(model, spec))
        write_tensors(staging, model.state_dict())
        if in_fit and state.best_weights:
            write_tensors(staging, state.best_weights, stem=_BEST)
        card = Card(
            architecture=type(model).__name__,
            parameters=sum(weight.size for weight in model.parameters()),
            training={
                "epochs": state.position.epoch or None,
                "batch_size": state.settings.get("batch size"),
                "optimizer": spec.updater and type(spec.updater.optimizer).__name__,
            },
            pipeline_tag=spec.kind.pipeline_tag,
            usage=spec.kind.usage,
        )
        write_card(staging, card, existing=folder)

    run = state.to_json() | {"layers": layer_settings(model), "outputs": outputs}
    # A reader of format 1 would finish the fit without its class weights.
    run_format = 2 if in_fit and "class_weight" in state.settings else FORMAT
    return Snapshot(model, write, spec.updater if with_optimizer else None, run, run_format)


def load(
    source: Source, kind: ModelKind, custom: Names, with_optimizer: bool
) -> tuple[Any, ModelSpec, FitState]:
    """The model in `source`, and its compile config if the code for that is at hand."""
    config = _read_config(source, kind.model_type)
    frozen, frozen_layers = (_names(config, key) for key in ("frozen", "frozen_layers"))
    files = TensorFiles(source)
    stored = sum(map(math.prod, files.shapes.values()))
    refusal = f"{config.where} describes far more weights than the {stored:,} that are stored."
    with allowing_weights(2 * stored + _SPARE_WEIGHTS, refusal), rebuilding(config.where):
        model, inputs = rebuild(config.get("model"), 2, custom, config.where)
        for path, learned in config.get("vocabularies", {}).items():
            dict(model.named_modules())[path].set_vocabulary(**learned)
        with trial(model):
            model(*fill(inputs, {symbol: symbol.samples[0] for symbol in symbols_in(inputs)}))
    model.load_state_dict(_read_all(files))
    for path, part in model.named_modules():  # Outermost first, as each sets all inside it.
        if part.trainable is (path in frozen_layers):
            part.trainable = path not in frozen_layers
    for name, weight in model.named_parameters():
        weight.requires_grad = name not in frozen
    compile_config = None
    try:
        if compiled := config.get("compile", None):
            where, count = f"The loss or metric in {source.name}", len(CompileConfig._fields)
            compile_config = CompileConfig(*rebuild(compiled, count, custom, where))
    except MissingCode as error:
        notice(f"The model can predict, but needs compile for more. {error}")
    updater = load_updater(source, model) if with_optimizer and source.has(STATE) else None
    state = FitState() if updater is None else read_fit_state(source)
    return model.eval(), ModelSpec(kind, inputs, compile_config, updater), state


def mismatches(model: Module, spec: ModelSpec, source: Source) -> list[str]:
    """In words, how a compiled model differs from the one whose fit is stored in `source`."""
    custom: dict[str, Any] = {}
    config, now = _read_config(source, spec.kind.model_type), model_config(model, spec, custom)
    check_shapes(
        {name: weight.shape for name, weight in model.named_parameters()},
        TensorFiles(source).shapes,
        f"Can't resume {source.name}: it doesn't fit this {type(model).__name__}",
    )
    state, layers = read_state(source), layer_settings(model)
    if not (stored := state.section("run").section("layers").values):
        stored = layers
        with suppress(ZeroPointError), seeded(0):  # The first release stored only config.json.
            stored = layer_settings(load(source, spec.kind, custom, False)[0])
    faults = [
        f"{f'the layer {path}' if path else 'the model'} is {layers.get(path, 'absent')} and was "
        f"{stored.get(path, 'absent')}"
        for path in layers | stored
        if layers.get(path) != stored.get(path)
    ][:3]
    if config.get("compile", None) != now["compile"]:
        faults.append("it had another loss or other metrics")
    assert spec.updater is not None
    updater = differences(spec.updater.get_config(), state.section("updater").values)
    faults += [f"the {fault}" for fault in updater]
    changed = set(now["frozen"]) ^ set(_names(config, "frozen"))
    # An optimizer's keys are such as "t", and "m.NAME" for each weight that it has trained.
    with_state = {key.partition(".")[2] for key in TensorFiles(source, "optimizer").shapes} - {""}
    thawed = changed.intersection(_names(state, "parameters")).difference(now["frozen"], with_state)
    if with_state and thawed:
        faults.append(f"it had {listing(sorted(thawed))} frozen")
    if changed and not faults:
        notice(f"Frozen either now or in {source.name}, but not both: {listing(sorted(changed))}.")
    return faults


def restore(model: Module, updater: Updater, source: Source) -> None:
    """Give a compiled model the weights and the optimizer's state in `source`."""
    model.load_state_dict(_read_all(TensorFiles(source)))
    load_state(source, model, updater)


def read_fit_state(source: Source) -> FitState:
    """How far the fit in `source` had come."""
    state = FitState.from_json(read_state(source).section("run"))
    if source.has(f"{_BEST}.safetensors"):
        state.best_weights = _read_all(TensorFiles(source, _BEST))
    return state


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


def _names(config: Settings, key: str) -> list[str]:
    names = config.get(key, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        config.refuse(key, "it must be a list of names")
    return names


def _read_all(files: TensorFiles) -> dict[str, np.ndarray]:
    return {name: files.read(name) for name in files.shapes}
