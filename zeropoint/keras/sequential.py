"""Sequential: layers in a row."""

from collections.abc import Iterable
from typing import Any

from zeropoint.base.errors import ZeroPointError
from zeropoint.keras.graph import name_by_kind
from zeropoint.keras.model import Model
from zeropoint.nn import Input, Module
from zeropoint.nn.calls import Call
from zeropoint.nn.symbols import call_layer


class Sequential(Model):
    """Feeds each layer's result to the next.

    If the first is an `nn.Input`, each layer is built as it is added. Otherwise that happens
    when the model first sees data.
    """

    per_example = True

    def __init__(self, layers: Iterable[Module | Input] = (), name: str | None = None) -> None:
        super().__init__(name=name)
        self.layers: list[Module] = []
        self._input: Input | None = None
        self._end: Any = None  # the symbol of the last layer's result
        if not isinstance(layers, Iterable):
            raise ZeroPointError("Sequential takes its layers as one list: Sequential([a, b]).")
        for layer in layers:
            self.add(layer)

    def add(self, layer: Module | Input) -> None:
        """Put a layer at the end."""
        if isinstance(layer, Input) and self._input is None and not self.layers:
            self._input, self._inputs, self._end = layer, (layer,), layer
        elif isinstance(layer, Module):
            name_by_kind([*self.layers, layer])
            if self._input is None:
                self._inputs = None  # The next call builds the new layer, with the model's seed.
            else:
                self._end = layer(self._end)
            self.layers.append(layer)
        else:
            raise ZeroPointError(
                f"Sequential takes an nn.Input first, then layers such as nn.Dense(8), not "
                f"{layer!r:.80}. Call a class to make a layer, and wrap a function in nn.Lambda."
            )
        if type(self) is Sequential:
            parts = [self._input, *self.layers] if self._input else list(self.layers)
            self._made_by = Call(Sequential, (parts,), {})

    def forward(self, x: Any) -> Any:
        if self._input is not None:
            x = self._input._take(x[self._input.name] if _is_keyed(x, self._input.name) else x)
        for layer in self.layers:
            x = call_layer(layer, (x,), {})
        return x

    def _output_names(self, number: int) -> list[str]:
        last = self.layers[-1].name if self.layers else None
        return [last] if last and number == 1 else super()._output_names(number)


def _is_keyed(x: Any, name: str | None) -> bool:
    return isinstance(x, dict) and list(x) == [name]
