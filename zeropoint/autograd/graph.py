"""The computation graph, and backpropagation through it.

Nodes point at other nodes, not at the tensors between them. An intermediate array therefore lives
only as long as some backward function has it in its closure.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.kernels.arrays import asarray


class SparseRowGrad:
    """A gradient that is zero but for the distinct `rows`, as an embedding's is."""

    def __init__(self, shape: tuple[int, ...], rows: np.ndarray, values: np.ndarray) -> None:
        self.shape, self.rows, self.values = shape, rows, values

    def dense(self) -> np.ndarray:
        result = np.zeros(self.shape, self.values.dtype, like=self.values)
        result[self.rows] = self.values
        return result


# Takes the gradient of an operation's result, which it must not change, and gives one gradient
# for each input. That may be None where none is needed, or still have the broadcast shape.
Backward = Callable[[np.ndarray], Sequence[np.ndarray | SparseRowGrad | None]]

# One or two arrays, perhaps shared with others, whose sum is a gradient. Leaving the last addition
# to whoever keeps a running total saves a copy of a tied embedding, a model's largest array.
Terms = list[np.ndarray | SparseRowGrad]

grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)


@contextmanager
def no_grad() -> Iterator[None]:
    """Record no graph in this thread, inside a `with` block or a decorated function."""
    token = grad_enabled.set(False)
    try:
        yield
    finally:
        grad_enabled.reset(token)


class Edge(NamedTuple):
    """Where one input's gradient goes: to the Node that made it, or to a leaf tensor."""

    target: Any
    shape: tuple[int, ...]
    dtype: np.dtype


class Node:
    """One operation, with an edge for each input that needs a gradient."""

    __slots__ = ("backward", "edges")

    def __init__(self, backward: Backward, edges: list[Edge | None]) -> None:
        self.backward = backward
        self.edges = edges


def backpropagate(
    root: Edge, gradient: np.ndarray, retain_graph: bool = False
) -> Iterator[tuple[Any, Terms]]:
    """Yield each leaf below `root` once, with the terms of its gradient."""
    waiting = _count_consumers(root.target)
    gradients: dict[int, Terms] = {id(root.target): [_unbroadcast(gradient, root)]}
    ready = [root.target]
    while ready:
        target = ready.pop()
        terms = gradients.pop(id(target), [])
        if not isinstance(target, Node):
            if terms:
                yield target, terms
            continue
        grads = target.backward(summed(terms)) if terms else [None] * len(target.edges)
        for edge, grad in zip(target.edges, grads, strict=True):
            if edge is None:
                continue
            key = id(edge.target)
            if grad is not None:
                earlier = [summed(gradients[key])] if key in gradients else []
                gradients[key] = [*earlier, _unbroadcast(grad, edge)]
            waiting[key] -= 1
            if not waiting[key]:
                ready.append(edge.target)
        if not retain_graph:
            target.backward, target.edges = _freed, []


def summed(terms: Terms) -> np.ndarray:
    """The gradient that `terms` make up. Don't change it."""
    arrays = [term.dense() if isinstance(term, SparseRowGrad) else term for term in terms]
    return arrays[0] if len(arrays) == 1 else asarray(arrays[0] + arrays[1])


def add_terms(total: np.ndarray | None, terms: Terms) -> np.ndarray | None:
    """Add `terms` to `total` in place. With no total yet, start one that shares no memory."""
    for term in terms:
        if total is None:
            total = term.dense() if isinstance(term, SparseRowGrad) else term.copy(order="C")
        elif isinstance(term, SparseRowGrad):
            total[term.rows] += term.values
        else:
            total += term
    return total


def _count_consumers(root: Any) -> Counter[int]:
    counts: Counter[int] = Counter()
    stack = [root]
    while stack:
        target = stack.pop()
        if isinstance(target, Node):
            for edge in filter(None, target.edges):
                counts[id(edge.target)] += 1
                if counts[id(edge.target)] == 1:
                    stack.append(edge.target)
    return counts


def _unbroadcast(gradient: np.ndarray | SparseRowGrad, edge: Edge) -> np.ndarray | SparseRowGrad:
    """Sum over the axes that broadcasting added or stretched, and restore the dtype."""
    if isinstance(gradient, SparseRowGrad):
        return gradient
    if gradient.shape != edge.shape:
        added = gradient.ndim - len(edge.shape)
        stretched = [added + axis for axis, size in enumerate(edge.shape) if size == 1]
        gradient = gradient.sum(axis=(*range(added), *stretched)).reshape(edge.shape)
    return asarray(gradient, edge.dtype)


def _freed(gradient: np.ndarray) -> Sequence[None]:
    raise ZeroPointError(
        "An earlier backward() freed this graph. Compute the value again, or pass "
        "retain_graph=True to the earlier call."
    )
