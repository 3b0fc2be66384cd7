"""LoRA adapters under the names and in the files that PEFT uses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.settings import Settings, write_json
from zeropoint.hub.layout import ADAPTER_BASE, ADAPTER_CONFIG, BASE_KEY
from zeropoint.hub.source import Source
from zeropoint.hub.tensors import TensorFiles, write_tensors
from zeropoint.nn import Module, Parameter, lora, seeded
from zeropoint.nn.linear import Linear
from zeropoint.nn.module import check_shapes
from zeropoint.nn.parameter import deferred_weights

if TYPE_CHECKING:
    from zeropoint.api.pretrained import Pretrained

MOST_RANK = 4096
KEY_PREFIX = "base_model.model."
_STEM = "adapter_model"

Part = TypeVar("Part", bound=Module)

# Keys that we read, or that don't change what a trained adapter computes. PEFT gains options
# often, so any other key that is switched on is refused.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *(BASE_KEY, "revision", "task_type", "fan_in_fan_out", "inference_mode"),
    *("peft_version", "auto_mapping", "megatron_core", "qalora_group_size", "eva_config"),
    "modules_to_save",
}


def projections(model: Pretrained, part: Module | None = None) -> dict[str, Linear]:
    """The layers that can take an adapter, or those in `part`, by their names in a checkpoint."""
    names, inside = model._spec.names, {id(x) for _, x in (part or model).named_modules()}
    return {
        names.stored(f"{name}.").removesuffix("."): layer
        for name, layer in model.named_modules()
        if isinstance(layer, Linear) and name.endswith("_proj") and id(layer) in inside
    }


def add(
    model: Pretrained,
    options: Settings,
    targets: Sequence[str] | None = None,
    seed: int = 0,
) -> None:
    """Attach new adapters with the `rank`, `alpha` and `dropout` in `options`."""
    rank = options.integer("rank", most=MOST_RANK)
    alpha, dropout = options.number("alpha", 2 * rank), options.number("dropout", 0, below=1)
    if lora.adapters(model):
        raise ZeroPointError("This model has an adapter already. Merge it before adding another.")
    layers = projections(model, model._backbone)
    if targets is not None:
        targets = [targets] if isinstance(targets, str) else targets
        if not targets or not all(_matching(layers, [target]) for target in targets):
            known = listing(_endings(layers), most=10)
            raise ZeroPointError(f"The targets {targets} are not all among this model's: {known}.")
        layers = _matching(layers, targets)
    with seeded(seed):
        lora.attach(model, layers.values(), lora.LoraSettings(rank, alpha, dropout))
    for parameter in _carried(model, model._heads()).values():
        parameter.requires_grad = True


def read_config(source: Source) -> Settings | None:
    """The adapter_config.json of `source`, or None if it holds no adapter to apply."""
    # As in transformers, a folder that has both is a whole model and a repo is an adapter.
    if source.repo_id is None and source.has("config.json"):
        return None
    if (values := source.read_json(ADAPTER_CONFIG)) is None:
        return None
    source.read_json(ADAPTER_BASE)  # A later format is refused as that, and not for its new keys.
    config = Settings(values, f"{ADAPTER_CONFIG} in {source.name}")
    config.only(peft_type="LORA", bias="none")
    # The other ways to start, such as PiSSA, also change the base model's weights.
    config.choice("init_lora_weights", (True, False, "gaussian", "eva", "orthogonal"), True)
    for key in values.keys() - _UNDERSTOOD:
        if values[key]:
            config.refuse(key, "ZeroPoint supports only plain LoRA. Merge this one with PEFT")
    return config


def load(model: Pretrained, source: Source, config: Settings) -> None:
    """Attach the adapter in `source`, in place of any that `model` has."""
    settings = lora.LoraSettings(
        config.integer("r", 8, most=MOST_RANK),
        config.number("lora_alpha", 8),
        config.number("lora_dropout", 0, below=1),
        config.flag("use_rslora"),
    )
    files = TensorFiles(source, _STEM)
    model._match_adapter(source, config, files)
    layers, carried = projections(model), _carried(model, _saved_heads(model, config))
    targets = config.get("target_modules", None)
    narrowed = config.get("layers_to_transform", None) is not None or config.get(
        "exclude_modules", 0
    )
    # A stranger's regular expression isn't run: the file shows what it matched.
    chosen = {name: x for name, x in layers.items() if _key(name, "A") in files.shapes}
    if isinstance(targets, list) and not narrowed:
        chosen = _matching(chosen, targets) | _matching(
            projections(model, model._backbone), targets
        )
    shapes = {key: parameter.shape for key, parameter in carried.items()}
    for name, layer in chosen.items():
        outputs, inputs = layer.weight.shape
        shapes |= {
            _key(name, "A"): (settings.rank, inputs),
            _key(name, "B"): (outputs, settings.rank),
        }
    check_shapes(shapes, files.shapes, f"The adapter in {source.name} doesn't fit its base model")
    if not shapes:
        raise ZeroPointError(f"The adapter in {source.name} has no weights.")
    values = {key: files.read(key) for key in shapes}
    for layer in layers.values():
        layer.adapter = None
    with deferred_weights():
        lora.attach(model, chosen.values(), settings)
    for key, parameter in (_parameters(layers) | carried).items():
        parameter._assign(values[key], np.dtype(np.float32))
        parameter.requires_grad = True


def write(model: Pretrained, folder: Path, base: Mapping[str, Any], dtype: np.dtype) -> None:
    """Write the adapter. `base` has the keys of its config that say where the base model is."""
    layers = projections(model)
    heads = {name: x for name, x in model._heads().items() if x.parameters()[0].requires_grad}
    adapted = {name: layer for name, layer in layers.items() if layer.adapter is not None}
    is_whole = _matching(layers, _endings(adapted)).keys() == adapted.keys()
    settings = next(iter(lora.adapters(model).values())).settings
    config = {
        "peft_type": "LORA",
        "task_type": model._spec.task_type,
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "lora_dropout": settings.dropout,
        "use_rslora": settings.rank_stabilized,
        "bias": "none",
        "fan_in_fan_out": bool(model._spec.names.transposed),
        "target_modules": _endings(adapted) if is_whole else list(adapted),
        "modules_to_save": _endings(heads) or None,
    }
    write_json(folder / ADAPTER_CONFIG, config | dict(base))
    trained = _parameters(layers) | _carried(model, heads)
    tensors = {key: np.asarray(parameter.data, dtype) for key, parameter in trained.items()}
    write_tensors(folder, tensors, stem=_STEM, max_shard_size="1TB")  # PEFT reads no shards.


def _saved_heads(model: Pretrained, config: Settings) -> dict[str, Module]:
    saved = config.get("modules_to_save", [])
    if not isinstance(saved, list) or (saved and not model._heads()):
        config.refuse(
            "modules_to_save", "ZeroPoint supports only plain LoRA. Merge this one with PEFT"
        )
    return _matching(model._heads(), saved)


def _carried(model: Pretrained, heads: Mapping[str, Module]) -> dict[str, Parameter]:
    """The parameters of these heads, by their keys in an adapter's file."""
    names, beginnings = model._spec.names, tuple(f"{name}." for name in heads)
    stored = {names.stored(name): parameter for name, parameter in model.named_parameters()}
    return {KEY_PREFIX + name: p for name, p in stored.items() if name.startswith(beginnings)}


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
