"""LoRA adapters under the names and in the files that PEFT uses."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from zeropoint.api.spec import CheckpointSpec
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings, write_json
from zeropoint.hub.layout import (
    ADAPTER_BASE,
    ADAPTER_CONFIG,
    BASE_KEY,
    FORMAT,
    FORMAT_KEY,
    MOST_RANK,
)
from zeropoint.hub.source import Source
from zeropoint.hub.tensors import TensorFiles, write_tensors
from zeropoint.kernels.arrays import to_host
from zeropoint.models.multimodal import peft_prefix, text_prefix
from zeropoint.models.weights import WeightNames, quantized_as
from zeropoint.nn import Module, Parameter, lora, seeded
from zeropoint.nn.linear import Linear
from zeropoint.nn.module import check_shapes
from zeropoint.nn.parameter import deferred_weights

KEY_PREFIX = "base_model.model."
_STEM = "adapter_model"

Part = TypeVar("Part", bound=Module)

# Keys that we read later, or that don't change what a trained adapter computes. PEFT gains options
# often, so any other key that is switched on is refused.
_ACCEPTED_KEYS = (
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "modules_to_save", "task_type"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *(BASE_KEY, "revision", "fan_in_fan_out", "inference_mode"),
    *("peft_version", "auto_mapping", "megatron_core", "qalora_group_size", "eva_config"),
)
_VOCABULARY_LAYER = re.compile(r"\b(lm_head|embed_tokens|wte|word_embeddings)\b")
_MERGE_IT = "Merge this one with PEFT's merge_and_unload, save the result, and load that"
_ONLY_PLAIN = f"ZeroPoint supports only plain LoRA. {_MERGE_IT}"
_NO_VOCABULARY = (
    "ZeroPoint can't apply an adapter that changes the embeddings or the output layer, as one for "
    f"lm_head or for added tokens does. {_MERGE_IT}"
)


def projections(model: Module, names: WeightNames, part: Module | None = None) -> dict[str, Linear]:
    """The layers that can take an adapter, or those in `part`, by their names in a checkpoint."""
    inside = {id(module) for _, module in (part or model).named_modules()}
    return {
        names.stored(f"{name}.").removesuffix("."): layer
        for name, layer in model.named_modules()
        if isinstance(layer, Linear) and name.endswith("_proj") and id(layer) in inside
    }


def add(
    model: Module,
    spec: CheckpointSpec,
    rank: int,
    *,
    alpha: float | None = None,
    dropout: float | None = None,
    targets: Sequence[str] | None = None,
    seed: int = 0,
) -> None:
    """Attach new adapters to the backbone, freeze the rest of it, and leave the heads to train."""
    rank = checks.integer("rank", rank, most=MOST_RANK)
    alpha = checks.number("alpha", 2 * rank if alpha is None else alpha)
    dropout = checks.number("dropout", 0 if dropout is None else dropout, below=1)
    if lora.adapters(model):
        raise ZeroPointError("This model has an adapter already. Merge it before adding another.")
    layers = projections(model, spec.names, spec.backbone)
    if targets is not None:
        targets = [targets] if isinstance(targets, str) else targets
        if not targets or not all(_matching(layers, [target]) for target in targets):
            known = listing(_endings(layers), most=10)
            raise ZeroPointError(f"The targets {targets} are not all among this model's: {known}.")
        layers = _matching(layers, targets)
    with seeded(seed):
        lora.attach(model, layers.values(), lora.LoraSettings(rank, alpha, dropout))
    for parameter in _head_parameters(model, spec.names, spec.heads).values():
        parameter.requires_grad = True


def merge(model: Module, spec: CheckpointSpec) -> None:
    """Fold the adapters into the weights."""
    if not lora.adapters(model):
        raise ZeroPointError("This model has no adapter to merge.")
    if dtype := quantized_as(model):
        notice(f"The merged weights keep {dtype}'s rounding, which an unquantized base avoids.")
    with spec.provenance.same_function(model):
        lora.merge(model)


def read_config(source: Source) -> Settings | None:
    """The adapter_config.json of `source`, or None if it holds no adapter."""
    if (values := source.read_json(ADAPTER_CONFIG)) is None:
        return None
    source.read_json(ADAPTER_BASE)  # A later format is refused as that, and not for its new keys.
    config = Settings(values, f"{ADAPTER_CONFIG} in {source.name}")
    config.only(peft_type="LORA", bias="none")
    # The other initializations, such as PiSSA, also change the base model's weights.
    config.choice("init_lora_weights", (True, False, "gaussian", "eva", "orthogonal"), True)
    if config.get("trainable_token_indices", None):
        config.refuse("trainable_token_indices", _NO_VOCABULARY)
    if _VOCABULARY_LAYER.search(str(config.get("modules_to_save", ""))):
        config.refuse("modules_to_save", _NO_VOCABULARY)
    for key in config.unread(_ACCEPTED_KEYS):
        if values[key]:
            config.refuse(key, _ONLY_PLAIN)
    return config


def open_weights(source: Source) -> TensorFiles:
    """The adapter's tensors, unless they include the embeddings or the output layer."""
    files = TensorFiles(source, _STEM)
    if keys := [key for key in files.shapes if _VOCABULARY_LAYER.search(key)]:
        held = listing((f"{key} of shape {files.shapes[key]}" for key in keys), most=2)
        raise ZeroPointError(f"The adapter in {source.name} holds {held}, but {_NO_VOCABULARY}.")
    return files


def load(
    model: Module, spec: CheckpointSpec, config: Settings, files: TensorFiles, where: str
) -> None:
    """Attach the adapter in `files`, in place of any that `model` has."""
    settings = lora.LoraSettings(
        config.integer("r", 8, most=MOST_RANK),
        config.number("lora_alpha", 8),
        config.number("lora_dropout", 0, below=1),
        config.flag("use_rslora"),
    )
    saved = config.get("modules_to_save", [])
    if not isinstance(saved, list) or (saved and not spec.heads):
        config.refuse("modules_to_save", _ONLY_PLAIN)
    heads = _head_parameters(model, spec.names, _matching(spec.heads, saved))
    names, found = spec.names, files.shapes
    if prefix := text_prefix([key.removeprefix(KEY_PREFIX) for key in found]):
        names = replace(names, prefix=prefix)  # What it does to other towers changes no text.
        found = {key: x for key, x in found.items() if key.startswith(KEY_PREFIX + prefix)}
    layers, targets = projections(model, names), config.get("target_modules", None)
    # A regular expression in `targets` is not run, as it could take any time. The file's tensors
    # show what it matched.
    chosen = {name: x for name, x in layers.items() if _key(name, "A") in files.shapes}
    excludes = config.get("exclude_modules", None)
    if (
        isinstance(targets, list)
        and config.get("layers_to_transform", None) is None
        and not excludes
    ):
        backbone = projections(model, names, spec.backbone)
        chosen = _matching(chosen, targets) | _matching(backbone, targets)
    shapes = {key: parameter.shape for key, parameter in heads.items()}
    for name, layer in chosen.items():
        outputs, inputs = layer.weight.shape
        shapes[_key(name, "A")] = settings.rank, inputs
        shapes[_key(name, "B")] = outputs, settings.rank
    check_shapes(shapes, found, f"The adapter in {where} doesn't fit its base model")
    if not shapes:
        raise ZeroPointError(f"The adapter in {where} has no weights.")
    _report_left_out(config, chosen)
    values = {key: files.read(key) for key in shapes}
    for layer in layers.values():
        layer.adapter = None
    with deferred_weights():
        lora.attach(model, chosen.values(), settings)
    for key, parameter in (_parameters(layers) | heads).items():
        parameter._assign(values[key], np.dtype(np.float32))
        parameter.requires_grad = True


def _report_left_out(config: Settings, adapted: Mapping[str, Linear]) -> None:
    """Name the layers that have weights in the file, though `config` leaves them out."""
    excludes, numbers = config.get("exclude_modules", []), config.get("layers_to_transform", [])
    numbers = numbers if isinstance(numbers, list) else [numbers]
    left_out = {
        "exclude_modules": list(
            _matching(adapted, excludes if isinstance(excludes, list) else [excludes])
        ),
        "layers_to_transform": [
            name for name in adapted if numbers and not any(f".{n}." in name for n in numbers)
        ],
    }
    for key, names in left_out.items():
        if names:
            notice(
                f"{key} in {config.where} leaves out {listing(names, 2)}, but the adapter has "
                "weights for them. ZeroPoint applies those, and PEFT may not."
            )


def write(model: Module, spec: CheckpointSpec, folder: Path, dtype: np.dtype) -> None:
    """Write the adapter, the heads that were trained with it, and where its base model is."""
    names, base = spec.names, spec.provenance.address(spec.backbone)
    if has_towers := "text_config" in base.config:
        names = replace(names, prefix=peft_prefix(spec.config["model_type"]))
    layers = projections(model, names)
    heads = {name: x for name, x in spec.heads.items() if x.parameters()[0].requires_grad}
    adapted = {name: layer for name, layer in layers.items() if layer.adapter is not None}
    in_every_layer = (
        not has_towers and _matching(layers, _endings(adapted)).keys() == adapted.keys()
    )
    settings = next(iter(lora.adapters(model).values())).settings
    config = {
        "peft_type": "LORA",
        "task_type": spec.task_type,
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "lora_dropout": settings.dropout,
        "use_rslora": settings.rank_stabilized,
        "bias": "none",
        "fan_in_fan_out": bool(spec.names.transposed),
        "target_modules": _endings(adapted) if in_every_layer else list(adapted),
        "modules_to_save": _endings(heads) or None,
        BASE_KEY: base.name,
        "revision": base.revision,
    }
    notes = {
        "subfolder": base.subfolder,
        "num_slots": spec.config.get("num_slots"),
        "fingerprint": base.fingerprint,
        "config": base.config,
        FORMAT_KEY: FORMAT,
    }
    if base.gguf_file:
        notes["gguf_file"] = base.gguf_file
    if base.is_gguf:
        notes[FORMAT_KEY] = 2
    write_json(folder / ADAPTER_CONFIG, config)
    write_json(folder / ADAPTER_BASE, notes)
    trained = _parameters(layers) | _head_parameters(model, spec.names, heads)
    tensors = {key: np.asarray(to_host(p.data), dtype) for key, p in trained.items()}
    write_tensors(folder, tensors, stem=_STEM, max_shard_size="1TB")  # PEFT reads no shards.


def _head_parameters(
    model: Module, names: WeightNames, heads: Mapping[str, Module]
) -> dict[str, Parameter]:
    """The parameters of these heads, by their keys in an adapter's file."""
    prefixes = tuple(f"{name}." for name in heads)
    stored = {names.stored(name): parameter for name, parameter in model.named_parameters()}
    return {KEY_PREFIX + name: p for name, p in stored.items() if name.startswith(prefixes)}


def _key(layer: str, matrix: str) -> str:
    return f"{KEY_PREFIX}{layer}.lora_{matrix}.weight"


def _parameters(layers: Mapping[str, Linear]) -> dict[str, Parameter]:
    return {
        _key(name, matrix): parameter
        for name, layer in layers.items()
        if isinstance(layer.adapter, lora.Lora)
        for matrix, parameter in (("A", layer.adapter.lora_A), ("B", layer.adapter.lora_B))
    }


def _matching(layers: Mapping[str, Part], targets: Sequence[Any]) -> dict[str, Part]:
    endings = tuple(f".{target}" for target in targets)
    return {name: layer for name, layer in layers.items() if f".{name}".endswith(endings)}


def _endings(layers: Mapping[str, Module]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in layers})
