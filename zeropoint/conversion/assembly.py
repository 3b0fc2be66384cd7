"""A slot model from a pretrained one: new settings and a few parameters around the same weights."""

import copy
from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np

from zeropoint.api import checkpoint
from zeropoint.api.language_model import ZeroPoint
from zeropoint.api.provenance import Provenance, fingerprint
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import Settings, write_json
from zeropoint.hub.folders import staged
from zeropoint.hub.layout import FORMAT_KEY, format_of
from zeropoint.hub.source import open_source
from zeropoint.hub.tensors import TensorFiles, write_tensors
from zeropoint.models.architectures.zeropoint import resized
from zeropoint.nn import Parameter
from zeropoint.nn.module import check_shapes

RECIPE = "recipe.json"
_STEM = "slots"
_CONFIG = "The slot model's config"
_DECAY = 0.28
_SINKS = 4

# What each convertible family adds to Llama's config.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {"qkv_bias": True, "attention_bias": False},
    "qwen3": {"head_norms": True},
}


def slot_settings(base: ZeroPoint, slots: int, block: int) -> dict[str, Any]:
    """The config keys that make `base` a slot model, and keep its maths until the first merge."""
    if (family := base.config["model_type"]) not in _FAMILIES:
        raise ZeroPointError(
            f"A model of type {family} can't be converted. Give one of type {', '.join(_FAMILIES)}."
        )
    if any(getattr(layer.self_attn.mixer, "window", None) for layer in base.model.layers):
        raise ZeroPointError("A model with a sliding window can't be converted.")
    return _FAMILIES[family] | {
        "model_type": "zeropoint",
        "mixer": "slots",
        "num_slots": slots,
        "block_size": block,
        "num_sinks": _SINKS,
        "slot_gate": True,
        "slot_decay": _DECAY,
        "slot_horizon": base.context,
        "slot_positions": True,
        "rotary_fraction": 1,
        "token_shift": False,
        "attention_dropout": 0.0,
    }


def with_settings(model: ZeroPoint, **settings: Any) -> ZeroPoint:
    """A model whose config has these changes, around the weights of `model`, which it may share.

    `num_slots` alone rescales the budgets to that mean, and `slot_budgets=None` makes them even.
    A parameter that `model` lacks is NaN until it is given a value.
    """
    if "num_slots" in settings and "slot_budgets" not in settings:
        settings |= resized(Settings(model.config, _CONFIG), settings["num_slots"])
    config = Settings(model.config | settings, _CONFIG)
    if config.get("slot_budgets", None) is None:
        config.values.pop("slot_budgets", None)
    result, known = checkpoint.init_empty(ZeroPoint, config, None), dict(model.named_parameters())
    for name, parameter in result.named_parameters():
        if name in known:
            parameter.data = known[name].data
    result.tokenizer = model.tokenizer
    result.generation_config = copy.deepcopy(model.generation_config)
    result._provenance = Provenance(model._provenance.loaded, model._provenance.base)
    return result


def fitted_parameters(model: ZeroPoint) -> dict[str, Parameter]:
    """Those that a conversion adds, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if ".mixer." in name}


def save_parameters(
    model: ZeroPoint, recipe: Mapping[str, Any], folder: str | PathLike[str]
) -> None:
    """Write only what `assemble` needs to make a converted model again."""
    with staged(folder) as staging:
        fitted = {name: parameter.data for name, parameter in fitted_parameters(model).items()}
        write_tensors(staging, fitted, stem=_STEM)
        write_json(staging / RECIPE, {**recipe, FORMAT_KEY: format_of(model.config)})


def assemble(folder: str | PathLike[str], base: str | PathLike[str] | None = None) -> ZeroPoint:
    """The model whose parameters are in `folder`. `base` is a copy of the one its recipe names."""
    source = open_source(folder)
    recipe = Settings(source.read_json(RECIPE) or {}, f"{RECIPE} in {source.name}")
    settings, files = recipe.section("config").values, TensorFiles(source, _STEM)
    revision = None if base else recipe.get("revision", None)
    original = ZeroPoint.from_pretrained(base or recipe.get("base_model"), revision=revision)
    if recipe.get("base_fingerprint") != fingerprint(original):
        raise ZeroPointError(
            f"The parameters in {source.name} were fitted to other weights than those of "
            f"{base or recipe.get('base_model')}. Give the original base model, or convert again."
        )
    model = with_settings(original, **settings)
    fitted = fitted_parameters(model)
    shapes = {name: parameter.shape for name, parameter in fitted.items()}
    check_shapes(shapes, files.shapes, f"The parameters in {source.name} don't match {RECIPE}")
    for name, parameter in fitted.items():
        parameter.data = np.asarray(files.read(name), np.float32)
    return model
