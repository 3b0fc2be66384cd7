"""Activation checkpointing: running a layer again in the backward pass, to save memory."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zeropoint.autograd.graph import grad_enabled, no_grad, summed
from zeropoint.autograd.tensor import Tensor, record
from zeropoint.functional.random import generator, seeded
from zeropoint.nn.module import Module


def recomputed(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    params: Sequence[Tensor],
    sources: Sequence[Tensor] | None = None,
) -> Tensor:
    """`function(x)`, of which only x is kept. It must give the same result when it runs again.

    `params` are all the other tensors that it reads and that may need a gradient. If some
    are detached copies, `sources` has the tensors that get each one's gradient.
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

    return record(result, (x, *(sources or params)), backward)


def recomputed_layer(layer: Module, x: Tensor, *rest: Any) -> Tensor:
    """`layer(x, *rest)`, keeping only its arguments for the backward pass, which runs it again."""
    seed = int(generator().integers(2**63))
    # The second run must end at the tensors in `rest`, whose graph other layers may share.
    shared = [value for value in rest if isinstance(value, Tensor)]
    rest = tuple(Tensor(t.data, t.requires_grad) if isinstance(t, Tensor) else t for t in rest)
    leaves = [value for value in rest if isinstance(value, Tensor)]

    def run(x: Tensor) -> Tensor:
        with seeded(seed):  # Both runs must drop the same elements.
            return layer(x, *rest)

    params = layer.parameters()
    return recomputed(run, x, [*params, *leaves], [*params, *shared])
