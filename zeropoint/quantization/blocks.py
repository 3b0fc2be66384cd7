"""Calibrating one block of a decoder, of any family, through the inputs of its projections."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.kernels.formats import dequantize
from zeropoint.kernels.numpy.matmul import linear
from zeropoint.models.attention import ForwardContext
from zeropoint.nn import Module
from zeropoint.nn.linear import Linear
from zeropoint.quantization.rounding import Inputs, calibrated


def whole_rows(count: int, time: int) -> ForwardContext:
    """The context of sequences that start here, and have no padding."""
    return ForwardContext.after(np.zeros(count, np.int64), np.full(count, time), time)


def _through(block: Module, hidden: np.ndarray) -> np.ndarray:
    """Hidden states (rows, time, width) after `block`."""
    return block(Tensor(hidden), whole_rows(*hidden.shape[:2]), None).data


def calibrate(
    block: Module, exact: np.ndarray, seen: np.ndarray, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Round the projections of `block`, and take both hidden states through it.

    `exact` are those of the original model, and `seen` those behind the blocks rounded so far.
    Each projection is rounded as the pass reaches it, so it makes up for all that came before.
    """
    exact_inputs: dict[int, np.ndarray] = {}
    rounded: list[tuple[Linear, Any]] = []
    latest: tuple[Tensor, Inputs] | None = None  # Fused projections share theirs.

    def note(layer: Linear, x: Tensor, result: np.ndarray) -> None:
        exact_inputs[id(layer)] = x.data.reshape(-1, x.shape[-1])

    def round_now(layer: Linear, x: Tensor, result: np.ndarray) -> None:
        nonlocal latest
        wanted = exact_inputs.pop(id(layer))
        if latest is None or latest[0] is not x:
            latest = x, Inputs(wanted, x.data.reshape(wanted.shape))
        matrix = calibrated(dequantize(layer.weight.data), latest[1], dtype)
        rounded.append((layer, matrix))
        result[:] = linear(x.data, matrix, None if layer.bias is None else layer.bias.data, None)

    with _watching(block, note):
        exact = _through(block, exact)
    with _watching(block, round_now):
        seen = _through(block, seen)
    for layer, matrix in rounded:
        layer.weight.data = matrix
    return exact, seen


class _Watcher(Module):
    """In an adapter's place, shows a projection's input, and its result to overwrite."""

    def __init__(self, show: Callable[[Tensor, np.ndarray], None], outputs: int) -> None:
        self.show, self.outputs = show, outputs

    def forward(self, x: Tensor, result: Tensor, start: int) -> Tensor:
        self.show(x, result.data[..., start : start + self.outputs])
        return result


@contextmanager
def _watching(block: Module, show: Callable[[Linear, Tensor, np.ndarray], None]) -> Iterator[None]:
    layers = [module for _, module in block.named_modules() if isinstance(module, Linear)]
    for layer in layers:
        layer.adapter = _Watcher(partial(show, layer), len(layer.weight))
    try:
        yield
    finally:
        for layer in layers:
            layer.adapter = None
