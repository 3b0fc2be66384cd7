"""A model from and to the files of a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from zeropoint.api import adapters
from zeropoint.api.provenance import Provenance
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import Settings, write_json
from zeropoint.hub.cards import Card, write_card
from zeropoint.hub.layout import ADAPTER_BASE, BASE_KEY, CONFIG, FORMAT, FORMAT_KEY
from zeropoint.hub.source import Source, open_source
from zeropoint.hub.tensors import TensorFiles, write_tensors
from zeropoint.kernels.formats import DTYPES
from zeropoint.models import weights
from zeropoint.nn import lora
from zeropoint.nn.parameter import deferred_weights
from zeropoint.text.tokenizer_files import load_tokenizer

if TYPE_CHECKING:
    from zeropoint.api.pretrained import Pretrained

Model = TypeVar("Model", bound="Pretrained")

# Keys that describe the files a config came with, and so are wrong for the ones that we write.
_STALE_KEYS = ("_name_or_path", "auto_map", "torch_dtype", "transformers_version")


@dataclass(frozen=True)
class CheckpointSpec:
    """How a model's checkpoint presents it."""

    class_name: str  # in transformers
    names: weights.WeightNames
    task_type: str | None = "CAUSAL_LM"  # in PEFT
    pipeline_tag: str = "text-generation"  # on the Hub
    usage: str = "language_model"  # the template of the card's example


def read_config(source: Source) -> Settings:
    """The config.json of a checkpoint that we can read."""
    values = source.read_json(CONFIG)
    if values is None:
        raise ZeroPointError(
            f"{source.name} holds no checkpoint: it has no {CONFIG}. Found there: "
            f"{source.contents()}. Check the name, the revision and the subfolder."
        )
    config = Settings(values, f"{CONFIG} in {source.name}")
    if config.get("quantization_config", None):
        config.refuse(
            "quantization_config",
            'ZeroPoint quantises by itself: load the original with dtype="int8"',
        )
    return config


def init_empty(kind: type[Model], config: Settings, dtype: str | None) -> Model:
    """The model with no values in its weights. Given a `dtype`, check that they would fit."""
    try:
        with deferred_weights():
            model = kind(config)
    except MemoryError:
        raise ZeroPointError(f"{config.where} describes a model too large for memory.") from None
    if dtype is not None:
        weights.require_room(model, weights.held_dtype(dtype, stored_dtype(model)), config.where)
    return model


def stored_dtype(model: Pretrained) -> np.dtype:
    """The dtype of the weights' file as the config states it, or else the narrowest possible."""
    stated = model.config.get("dtype") or model.config.get("torch_dtype")
    return weights.STORED_DTYPES.get(str(stated), DTYPES["bfloat16"])


def load(
    kind_of: Callable[[Settings], type[Model]],
    address: str | PathLike[str],
    revision: str | None,
    subfolder: str | None,
    access: Mapping[str, Any],
    dtype: str,
    num_slots: int | None,
) -> Model:
    """Load a model, or an adapter with its base, as the class that `kind_of` picks for its config.

    `access` has keywords of `open_source`.
    """
    Settings({"dtype": dtype}, "The call").choice("dtype", ("auto", *DTYPES))
    source = open_source(address, revision=revision, subfolder=subfolder, **access)
    adapter, base, notes = find_base(source, access)
    if adapter:
        subfolder = notes.get("subfolder", None)
        num_slots = notes.get("num_slots", None) if num_slots is None else num_slots
    model = _load_whole(kind_of, base, source, dtype, num_slots)
    model._provenance = Provenance(source, base)
    model._provenance.stored_in(model._backbone, base, subfolder, dtype in ("auto", "float32"))
    if adapter:
        found = model._provenance.address(model._backbone).fingerprint
        if found and notes.get("fingerprint", found) != found:
            raise ZeroPointError(
                f"The adapter in {source.name} was trained on other weights than {base.name} now "
                f"has. Restore those, or delete its {ADAPTER_BASE} to apply it all the same."
            )
        adapters.load(model, source, adapter)
    return model


def find_base(
    source: Source, access: Mapping[str, Any]
) -> tuple[Settings | None, Source, Settings]:
    """The config of the adapter in `source`, its base, and our notes on that.

    A whole model has no such config, and is its own base.
    """
    adapter = adapters.read_config(source)
    values = source.read_json(ADAPTER_BASE) if adapter else None
    notes = Settings(values or {}, f"{ADAPTER_BASE} in {source.name}")
    base = _open_base(adapter, notes.get("subfolder", None), access) if adapter else source
    return adapter, base, notes


def restore(model: Pretrained, source: Source) -> None:
    """Give `model` the weights, or the adapter, of a checkpoint of its own."""
    if adapter := adapters.read_config(source):
        adapters.load(model, source, adapter)
    else:
        _load_weights(model, source, "float32")


def _open_base(adapter: Settings, subfolder: str | None, access: Mapping[str, Any]) -> Source:
    address, revision = adapter.get(BASE_KEY, ""), adapter.get("revision", None)
    if not address or not all(isinstance(x, str | None) for x in (address, revision, subfolder)):
        adapter.refuse(BASE_KEY, "it must be the repo id or folder of the adapter's base model")
    try:
        return open_source(address, revision=revision, subfolder=subfolder, **access)
    except ZeroPointError as error:
        raise ZeroPointError(
            f"Can't open the base model, {BASE_KEY} of {adapter.where}. {error}"
        ) from error


def _load_whole(
    kind_of: Callable[[Settings], type[Model]],
    source: Source,
    overlay: Source,
    dtype: str,
    num_slots: int | None,
) -> Model:
    """Whatever is wrong with the small files shows before the weights are downloaded.

    The tokenizer and other small files of `overlay` win, where it has them.
    """
    config = read_config(source)
    if num_slots is not None:
        if config.get("model_type") != "zeropoint":
            config.refuse("model_type", 'num_slots is for models of type "zeropoint"')
        config.values["num_slots"] = Settings({"num_slots": num_slots}, "The call").integer(
            "num_slots"
        )
    model = init_empty(kind_of(config), config, dtype)
    model.tokenizer = load_tokenizer(overlay if overlay.has("tokenizer.json") else source)
    model._read_extras(source, overlay)
    _load_weights(model, source, dtype)
    return model


def _load_weights(model: Pretrained, source: Source, dtype: str) -> None:
    files = TensorFiles(source)
    found = model._match_weights(files, source.name)
    weights.load_weights(model, files, found, model._spec.names, dtype, source.name)


def write(
    model: Pretrained,
    staging: Path,
    folder: str | PathLike[str],
    dtype: str | None = None,
    max_shard_size: str | int = "5GB",
) -> None:
    """Write into `staging` the checkpoint that is to become `folder`."""
    Settings({"dtype": dtype}, "The call").choice("dtype", weights.STORED_DTYPES, "float32")
    form, provenance = model._spec, model._provenance
    if has_adapter := bool(lora.adapters(model)):
        stored = weights.STORED_DTYPES[dtype or "float32"]
        base = provenance.address(model._backbone)
        adapters.write(model, staging, {BASE_KEY: base.name, "revision": base.revision}, stored)
        notes = {"subfolder": base.subfolder, "num_slots": model.config.get("num_slots")}
        write_json(
            staging / ADAPTER_BASE, notes | {"fingerprint": base.fingerprint, FORMAT_KEY: FORMAT}
        )
    else:
        dtype = dtype or weights.exact_dtype(model, stored_dtype(model).name)
        tensors = weights.stored_weights(model, form.names, dtype)
        write_tensors(staging, tensors, max_shard_size=max_shard_size)
        write_json(staging / CONFIG, config_to_write(model, dtype))
    model._write_extras(staging)
    if model.tokenizer is not None:
        model.tokenizer.save(staging)
    card = Card(
        architecture=model.config["model_type"],
        parameters=sum(parameter.size for parameter in model.parameters()),
        base_model=provenance.base.repo_id if provenance.base else None,
        license=provenance.license,
        adapter=has_adapter,
        training=provenance.training,
        evaluation=provenance.evaluation,
        pipeline_tag=form.pipeline_tag,
        usage=form.usage,
    )
    write_card(staging, card, existing=folder)


def config_to_write(model: Pretrained, dtype: str) -> dict[str, Any]:
    """The config.json for weights stored as `dtype`."""
    config = {key: value for key, value in model.config.items() if key not in _STALE_KEYS}
    ours = {"architectures": [model._spec.class_name], "dtype": dtype, FORMAT_KEY: FORMAT}
    return config | ours
