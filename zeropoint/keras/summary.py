"""A model's layers as a table and as a picture.

They are found by watching it run, which works alike for a Sequential, a graph and a subclass.
"""

from collections.abc import Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.autograd.graph import grad_enabled
from zeropoint.nn import Input, Module
from zeropoint.nn.module import watching
from zeropoint.nn.symbols import OpenShape, common_shape, fill, symbols_in, trial
from zeropoint.nn.trees import is_array, leaves, map_tree
from zeropoint.plots import Box, plot_graph

_HEADER = ("Name", "Class", "Input shape", "Output shape", "Parameters")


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


def table(model: Module, steps: Sequence[Step]) -> str:
    """A row for each input and call, and the totals. A shared weight is counted once."""
    rows, counted = [_HEADER], set[int]()

    def add(name: str, kind: str, inputs: str, outputs: str, weights: Sequence) -> None:
        new = sum(weight.size for weight in weights if id(weight) not in counted)
        counted.update(map(id, weights))
        rows.append((name, kind, inputs, outputs, "shared" if weights and not new else f"{new:,}"))

    for part, inputs, outputs, _ in steps:
        weights = [] if isinstance(part, Input) else part.parameters()
        add(_name(part), type(part).__name__, _shapes(inputs), _shapes(outputs), weights)
    for part in children(model):
        if all(step.part is not part for step in steps):
            add(_name(part), type(part).__name__, "not called", "", part.parameters())
    for name, weight in model.named_parameters():
        if id(weight) not in counted:
            add(name, "Parameter", "", str(weight.shape), [weight])

    *widths, last = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([*map(str.ljust, row, widths), row[-1].rjust(last)]) for row in rows]
    total = sum(weight.size for weight in model.parameters())
    trained = sum(weight.size for weight in model.parameters() if weight.requires_grad)
    rule, footer = "-" * len(lines[0]), f"Parameters: {total:,} ({trained:,} trainable)"
    return "\n".join([lines[0], rule, *lines[1:], rule, footer])


def draw(path: str | PathLike[str], steps: Sequence[Step]) -> None:
    """A box for each input and call, with an arrow from each that it reads."""
    boxes = [
        Box(
            f"{_name(part)}: {type(part).__name__}",
            _shapes(outputs),
            sources,
            shaded=isinstance(part, Input),
        )
        for part, _, outputs, sources in steps
    ]
    plot_graph(path, boxes)


def _name(part: Input | Module) -> str:
    return part.name or "input"


def _shapes(shapes: Sequence[OpenShape]) -> str:
    return ", ".join(map(str, shapes))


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
    watched = set(map(id, children(model)))

    def note(layer: Module, arguments: Any, result: Any) -> Any:
        if id(layer) not in watched:
            return result
        result = map_tree(_as_leaf, result)
        arrays = ([x for x in leaves(tree) if is_array(x)] for tree in (arguments, result))
        seen.append(_Seen(layer, *arrays))
        return result

    with trial(model), watching(note):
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
