"""What a family must say to be written as GGUF, and read back."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

import numpy as np

from zeropoint.base.settings import Settings
from zeropoint.gguf.file import StoredTensor
from zeropoint.kernels.formats import Matrix
from zeropoint.models.decoder import Decoder
from zeropoint.models.layers import MOST_LAYERS

Shapes = Mapping[str, tuple[int, ...]]
Tensors = dict[str, StoredTensor]

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


def layer_names(prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{prefix}.N.{ours}": f"blk.N.{theirs}" for ours, theirs in names.items()}


class Family:
    """One architecture of llama.cpp. Its keys are given here without the name that begins them."""

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]  # a file is read as the first
    sizes: ClassVar[Mapping[str, str]]  # from config.json's key to GGUF's
    tensors: ClassVar[Mapping[str, str]]  # from a checkpoint's names to GGUF's; N is a layer
    fixed: ClassVar[Mapping[str, Any]] = {}  # the keys of config.json that llama.cpp has built in
    convolutions: ClassVar[tuple[str, ...]] = ()  # endings of (channels, 1, taps) weights

    def metadata(self, config: Settings, decoder: Decoder) -> dict[str, Any]:
        """GGUF's keys for a model. An array among them is stored as a tensor."""
        self.require(config, **self.fixed)
        return {theirs: config.get(ours) for ours, theirs in self.sizes.items()}

    def config(self, metadata: Settings, shapes: Shapes) -> dict[str, Any]:
        """The inverse of `metadata`, for a file whose tensors have these `shapes`."""
        return {
            "model_type": self.model_types[0],
            "vocab_size": shapes["token_embd.weight"][0],
            "tie_word_embeddings": "output.weight" not in shapes,
            **{ours: metadata.get(theirs) for ours, theirs in self.sizes.items()},
        }

    def unpacked(self, tensors: Tensors, metadata: Settings) -> Tensors:
        """A file's tensors, with one for each of the model's weights."""
        return tensors

    def shape(self, name: str, shape: tuple[int, ...], for_file: bool) -> tuple[int, ...]:
        """The shape of the checkpoint's tensor `name` in a file, or back."""
        if not name.endswith(self.convolutions):
            return shape
        return (shape[0], shape[2]) if for_file else (shape[0], 1, *shape[1:])

    def arranged(self, name: str, values: Matrix, config: Settings, for_file: bool) -> Matrix:
        """The checkpoint's tensor `name` as a file has it, or back."""
        return values

    def tensor_name(self, name: str, for_file: bool) -> str:
        """What a file calls the checkpoint's tensor `name`, or back. One that it lacks is kept."""
        names = self.tensors if for_file else {b: a for a, b in self.tensors.items()}
        layer, general = _LAYER.search(name), _LAYER.sub("N", name, count=1)
        module, _, last = general.rpartition(".")
        renamed = names.get(general) or f"{names.get(module, module)}.{last}"
        return renamed.replace(".N.", f".{layer[0]}.") if layer else renamed

    def refuse(self, config: Settings, key: str) -> NoReturn:
        config.refuse(key, f"llama.cpp's {self.name} can't compute that, so it has no GGUF")

    def require(self, config: Settings, **fixed: Any) -> None:
        """Refuse other values than llama.cpp has built in."""
        for key, value in fixed.items():
            if config.get(key, value) != value:
                self.refuse(config, key)


def per_layer(metadata: Settings, key: str, default: Any = None) -> list[int]:
    """A number for each layer, from a key that has either those or one for all."""
    depth = metadata.integer("block_count", most=MOST_LAYERS)
    value = metadata.get(key) if default is None else metadata.get(key, default)
    values = value if isinstance(value, list) else [value] * depth
    if len(values) != depth or not all(isinstance(x, int) and x >= 0 for x in values):
        metadata.refuse(key, f"it must be a whole number, or one for each of {depth} layers")
    return values


def reordered(values: Matrix, order: np.ndarray, for_file: bool) -> Matrix:
    """The rows of `values` in the `order` that a file has them in, or back."""
    return values[order if for_file else np.argsort(order)]


def with_norm_offset(values: Matrix, for_file: bool) -> np.ndarray:
    """For a norm that multiplies by 1 + weight, a file has that sum."""
    return np.asarray(values, np.float32) + (1 if for_file else -1)
