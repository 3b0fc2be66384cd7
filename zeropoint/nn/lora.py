"""LoRA (Hu et al., 2021): training a low-rank change to a frozen projection."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.functional.matmul import add_low_rank
from zeropoint.kernels.formats import dequantize
from zeropoint.nn.linear import Linear, fused_groups
from zeropoint.nn.module import Module
from zeropoint.nn.parameter import place_beside

Model = TypeVar("Model", bound=Module)

_FROZEN = "_frozen_for_lora"  # the attribute in which a model lists what `attach` froze


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: float
    dropout: float = 0.0
    rank_stabilized: bool = False

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)


class Lora(Module):
    """Adds scale * dropout(x) @ A.T @ B.T to a projection's result. B starts at zero."""

    def __init__(self, inputs: int, outputs: int, settings: LoraSettings) -> None:
        bound = 1 / math.sqrt(inputs)
        self.settings = settings
        self.lora_A = self.add_weight(
            "lora_A", (settings.rank, inputs), lambda shape, rng: rng.uniform(-bound, bound, shape)
        )
        self.lora_B = self.add_weight("lora_B", (outputs, settings.rank), "zeros")

    def forward(self, x: Tensor, result: Tensor, start: int) -> Tensor:
        x = F.dropout(x, self.settings.dropout, self.training)
        return add_low_rank(result, start, x, self.lora_A, self.lora_B, self.settings.scale)


def adapters(model: Module) -> dict[str, Lora]:
    """The adapters in `model`, by the name of the projection that each belongs to."""
    found = model.named_modules()
    return {name.removesuffix(".adapter"): part for name, part in found if isinstance(part, Lora)}


def attach(model: Module, layers: Iterable[Linear], settings: LoraSettings) -> None:
    """Freeze `model`, and give each of these of its layers an adapter."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            vars(model).setdefault(_FROZEN, []).append(parameter)
            parameter.requires_grad = False
    for layer in layers:
        outputs, inputs = layer.weight.shape
        layer.adapter = Lora(inputs, outputs, settings).train(model.training)
        place_beside(layer.adapter.parameters(), layer.weight)


def sharing_weights(model: Model, *shared: object) -> Model:
    """A copy of `model` that can take another adapter. Its weights and `shared` are not copied."""
    stacks = [x for group in fused_groups(model) for x in (group._weights, group._biases)]
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *stacks, *shared)})


def merged_weight(layer: Linear) -> np.ndarray:
    """The weight of a layer that has an adapter, with that added, in float32."""
    lora = layer.adapter
    assert isinstance(lora, Lora)
    change = lora.lora_B.data @ lora.lora_A.data * np.float32(lora.settings.scale)
    return dequantize(layer.weight.data) + change


def merge(model: Module) -> None:
    """Add each adapter to its weight, which becomes float32, and undo what `attach` did."""
    for _, layer in model.named_modules():
        if isinstance(layer, Linear) and isinstance(layer.adapter, Lora):
            layer.weight.data, layer.adapter = merged_weight(layer), None
    for parameter in vars(model).pop(_FROZEN, []):
        parameter.requires_grad = True
