"""What loading and saving need to know about a model, besides its modules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zeropoint.api.provenance import Provenance
from zeropoint.hub.layout import QUANTIZATION_KEY, quantization_config, quantized_dtype
from zeropoint.models.weights import WeightNames
from zeropoint.nn import Module
from zeropoint.text.tokenizer import Tokenizer

# Keys that describe the files a config came with, and so are wrong for the ones that we write.
_STALE_KEYS = ("_name_or_path", "auto_map", "torch_dtype", "transformers_version")


@dataclass(frozen=True)
class CheckpointSpec:
    """How a checkpoint presents a model. A new head or tokenizer calls for a new spec."""

    class_name: str  # in transformers
    config: Mapping[str, Any]
    names: WeightNames
    provenance: Provenance
    tokenizer: Tokenizer | None
    backbone: Module  # the part that an adapter leaves to its base model
    heads: Mapping[str, Module] = field(default_factory=dict)  # an adapter holds these whole
    files: Mapping[str, Any] = field(default_factory=dict)  # further JSON files, by name
    tensors: Mapping[str, Any] = field(default_factory=dict)  # further fixed weights, by folder
    task_type: str | None = "CAUSAL_LM"  # in PEFT
    pipeline_tag: str = "text-generation"  # on the Hub
    usage: str = "language_model"  # the template of the card's example

    def stored_config(self, dtype: str) -> dict[str, Any]:
        """The keys of config.json for weights that are stored as `dtype`."""
        config = {key: value for key, value in self.config.items() if key not in _STALE_KEYS}
        if quantized_dtype(config):
            del config[QUANTIZATION_KEY]
        if dtype in ("int8", "int4"):
            config, dtype = config | quantization_config(dtype), "float32"
        return config | {"architectures": [self.class_name], "dtype": dtype}
