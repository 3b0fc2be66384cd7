"""A model's layers, as a table and as a picture."""

from collections.abc import Sequence
from os import PathLike

from zeropoint.keras.tracing import Step, children
from zeropoint.nn import Input, Module
from zeropoint.nn.symbols import OpenShape
from zeropoint.plots.graphs import Box, plot_graph

_HEADER = ("Name", "Class", "Input shape", "Output shape", "Parameters")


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
