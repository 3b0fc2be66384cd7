"""One file for each `model_type`, named after it, that defines ARCHITECTURE. Nothing lists them."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from zeropoint.base.settings import Settings
from zeropoint.models.decoder import Decoder
from zeropoint.models.weights import WeightNames


@dataclass(frozen=True)
class Architecture:
    """How a config becomes a decoder, and what its weights are called on the Hub."""

    class_name: str  # in transformers
    defaults: Mapping[str, Any]  # for absent keys; a saved config spells them out
    build: Callable[[Settings], Decoder]
    example: Mapping[str, Any]  # a tiny config, which the shared tests run
    names: WeightNames = field(default_factory=WeightNames)


def model_types() -> list[str]:
    """Every supported `model_type`."""
    return [module.name for module in pkgutil.iter_modules(__path__)]


def find_architecture(config: Settings) -> Architecture:
    """The architecture that a config names."""
    model_type = config.choice("model_type", model_types())
    architecture: Architecture = importlib.import_module(f"{__name__}.{model_type}").ARCHITECTURE
    return architecture
