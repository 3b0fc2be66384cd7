"""Finding out which layers a model calls, on what, by watching it run.

That works alike for a Sequential, a functional graph and a subclass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.autograd.graph import grad_enabled
from zeropoint.nn import Input, Module
from zeropoint.nn.symbols import OpenShape, common_shape, fill, symbols_in, trial
from zeropoint.nn.trees import is_array, leaves, map_tree


class Step(NamedTuple):
    """An input or a call. `sources` are the indices of the steps whose results it reads."""

    part: Input | Module
    input_shapes: list[OpenShape]
    output_shapes: list[OpenShape]
    sources: list[int]


class _Seen(NamedTuple):
    part: Input | Module
    inputs: list[Any]
    outputs: list[Any]


@contextmanager
def watching(layers: Iterable[Module], watch: Callable[[Module, Any, Any], Any]) -> Iterator[None]:
    """In this block, each call of a layer returns `watch(layer, its arguments, its result)`."""

    def watched(layer: Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: watch(layer, (args, kwargs), forward(*args, **kwargs))

    layers = list(layers)
    for layer in layers:
        vars(layer)["forward"] = watched(layer, layer.forward)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def trace(model: Module, inputs: tuple[Any, ...]) -> list[Step]:
    """The steps of `model(*inputs)`, where the arguments hold an Input for each array."""
    first, second = (_run(model, inputs, index) for index in range(2))
    return [
        Step(
            seen.part,
            list(map(common_shape, seen.inputs, other.inputs)),
            list(map(common_shape, seen.outputs, other.outputs)),
            _sources(seen.inputs, first[:index]),
        )
        for index, (seen, other) in enumerate(zip(first, second, strict=False))
    ]


def children(model: Module) -> list[Module]:
    """The modules that `model` holds itself, and not inside another."""
    found = dict(model.named_modules()[1:])
    return [
        part for path, part in found.items() if not any(path.startswith(f"{p}.") for p in found)
    ]


def _run(model: Module, inputs: tuple[Any, ...], sample: int) -> list[_Seen]:
    """Every result becomes a new leaf of the graph, so gradients show what flows where."""
    values = {symbol: _as_leaf(symbol.samples[sample]) for symbol in symbols_in(inputs)}
    seen = [_Seen(s, [], [value]) for s, value in values.items() if isinstance(s, Input)]

    def note(layer: Module, arguments: Any, result: Any) -> Any:
        result = map_tree(_as_leaf, result)
        arrays = ([x for x in leaves(tree) if is_array(x)] for tree in (arguments, result))
        seen.append(_Seen(layer, *arrays))
        return result

    with trial(model), watching(children(model), note):
        token = grad_enabled.set(True)
        try:
            model(*fill(inputs, values))
        finally:
            grad_enabled.reset(token)
    return seen


def _as_leaf(value: Any) -> Any:
    return Tensor(value.data, requires_grad=True) if isinstance(value, Tensor) else value


def _sources(inputs: list[Any], earlier: list[_Seen]) -> list[int]:
    reached = set()
    for x in inputs:
        reached |= {id(x), id(getattr(x, "base", None))}  # Integers can only be passed or sliced.
        if isinstance(x, Tensor) and x.requires_grad:
            with np.errstate(all="ignore"):
                reached |= {id(leaf) for leaf, _ in x._gradients(np.ones(x.shape), True)}
    return [i for i, seen in enumerate(earlier) if any(id(y) in reached for y in seen.outputs)]
