"""A functional graph: the calls that lead from a model's Inputs to its outputs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.nn import Input, Module
from zeropoint.nn.metrics import snake_case
from zeropoint.nn.symbols import Symbol, call_layer, fill, in_order, pick
from zeropoint.nn.trees import leaves


class Graph:
    """`inputs` and `outputs` are each a symbol, or a list or a dict of symbols."""

    def __init__(self, inputs: Any, outputs: Any) -> None:
        given = list(inputs.values()) if isinstance(inputs, dict) else leaves(inputs)
        if not given or not all(isinstance(symbol, Input) for symbol in given):
            raise ZeroPointError("inputs must be an nn.Input, or a list or a dict of them.")
        if not leaves(outputs) or not all(isinstance(leaf, Symbol) for leaf in leaves(outputs)):
            raise ZeroPointError("outputs must be what layers gave when called on the inputs.")
        self.outputs, self.steps = outputs, in_order(outputs)
        if loose := [s for s in self.steps if isinstance(s, Input) and s not in given]:
            raise ZeroPointError(
                f"The outputs depend on {loose[0].name or loose[0]}, which is not among the inputs."
            )
        self.steps = [symbol for symbol in self.steps if not isinstance(symbol, Input)]
        makers = [symbol._made_by.maker for symbol in self.steps]
        self.layers = list({id(m): m for m in makers if isinstance(m, Module)}.values())
        name_by_kind(self.layers)
        names = inputs if isinstance(inputs, dict) else [symbol.name for symbol in given]
        self.inputs: dict[str, Input] = dict(zip(_unique(names, "input"), given, strict=True))
        for name, symbol in self.inputs.items():
            symbol.name = symbol.name or name
        self.output_names = _unique(map(_producer_name, leaves(outputs)), "output")

    def run(self, x: Any) -> Any:
        """The outputs, for an array, a list in the order of the inputs, or a dict by name."""
        values: dict[Symbol, Any] = {
            symbol: symbol._take(value)
            for symbol, value in zip(self.inputs.values(), self._in_order(x), strict=True)
        }
        for symbol in self.steps:
            maker, args, kwargs = symbol._made_by
            args, kwargs = fill((args, kwargs), values)
            values[symbol] = pick(*args) if maker is pick else call_layer(maker, args, kwargs)
        return fill(self.outputs, values)

    def _in_order(self, x: Any) -> Sequence[Any]:
        if isinstance(x, Mapping):
            if set(x) == set(self.inputs):
                return [x[name] for name in self.inputs]
        elif isinstance(x, list | tuple) and len(x) == len(self.inputs):
            return x
        elif len(self.inputs) == 1:
            return [x]
        found = f"a list of {len(x)}" if isinstance(x, list | tuple) else "one array"
        raise ZeroPointError(
            f"The model's inputs are {listing(self.inputs, 20)}, and it got "
            f"{listing(x, 20) if isinstance(x, Mapping) else found}. Give a dict with those keys."
        )


def name_by_kind(layers: Sequence[Module]) -> None:
    """Name those that have no name: dense, dense_1 and so on."""
    taken = {layer.name for layer in layers}
    for layer in layers:
        if layer.name is None:
            name = kind = snake_case(type(layer).__name__)
            number = 0
            while name in taken:
                number += 1
                name = f"{kind}_{number}"
            layer.name = name
            taken.add(name)


def _producer_name(symbol: Symbol) -> str | None:
    maker = symbol._made_by.maker
    return maker.name if isinstance(maker, Module) else None


def _unique(names: Any, stem: str) -> list[str]:
    """The names, with a number for each that is missing or repeated."""
    names = list(names)
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name or stem}_{index}"
        for index, name in enumerate(names)
    ]
