"""Activation checkpointing: running a layer again in the backward pass, to save memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zeropoint.autograd.graph import grad_enabled, no_grad, summed
from zeropoint.autograd.tensor import Tensor, record
from zeropoint.functional.random import generator, seeded
from zeropoint.nn.module import Module


def recomputed(function: Callable[[Tensor], Tensor], x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """`function(x)`, of which only x is kept. It must give the same result when it runs again.

    `params` are all the other tensors that it reads and that may need a gradient.
    """
    values = x.data
    with no_grad():
        result = function(x).data

    def backward(gradient: np.ndarray) -> list[np.ndarray | None]:
        again, token = Tensor(values, requires_grad=True), grad_enabled.set(True)
        try:
            grads = {id(leaf): summed(t) for leaf, t in function(again)._gradients(gradient)}
        finally:
            grad_enabled.reset(token)
        return [grads.get(id(leaf)) for leaf in (again, *params)]

    return record(result, (x, *params), backward)


def recomputed_layer(layer: Module, x: Tensor, *rest: Any) -> Tensor:
    """`layer(x, *rest)`, keeping nothing but x for the backward pass, which runs it again."""
    seed = int(generator().integers(2**63))

    def run(x: Tensor) -> Tensor:
        with seeded(seed):  # Both runs must drop the same elements.
            return layer(x, *rest)

    return recomputed(run, x, layer.parameters())
