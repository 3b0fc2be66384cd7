"""Value: one number that carries its expression. All of backpropagation, small enough to read."""

from __future__ import annotations

import math
from numbers import Real
from os import PathLike

from zeropoint.base.errors import ZeroPointError

# A longer label is left out of the labels made from it, or a chain's would grow without end.
_LONGEST_LABEL = 120

# An expression's operator precedence, which decides where its label needs brackets.
_SUM, _PRODUCT, _NEGATION, _POWER, _ATOM = range(5)


class Value:
    """A number, `data`. After `y.backward()`, `grad` is how fast y changes with it.

    A result remembers its operands, each with the slope of the result with respect to it.
    """

    __slots__ = ("_precedence", "_slopes", "data", "grad", "label")
    __array_ufunc__ = None  # Makes a NumPy number on the left hand the operation over to us.

    def __init__(self, data: float, label: str = "") -> None:
        if not isinstance(data, Real):
            raise ZeroPointError(
                f"A Value holds one number, not {data!r:.60}. For more, use Tensor."
            )
        self.data: float = float(data)
        self.label: str = label
        self.grad: float = 0
        self._slopes: tuple[tuple[Value, float], ...] = ()
        self._precedence: int = _NEGATION if not label and self.data < 0 else _ATOM

    def __add__(self, other: Value | float) -> Value:
        other = _as_value(other)
        label = f"{self._text(_SUM)}+{other._text(_SUM)}"
        return _result(self.data + other.data, label, _SUM, (self, 1), (other, 1))

    def __sub__(self, other: Value | float) -> Value:
        other = _as_value(other)
        label = f"{self._text(_SUM)}-{other._text(_PRODUCT)}"
        return _result(self.data - other.data, label, _SUM, (self, 1), (other, -1))

    def __mul__(self, other: Value | float) -> Value:
        other = _as_value(other)
        label = f"{self._text(_PRODUCT)}*{other._text(_PRODUCT)}"
        slopes = (self, other.data), (other, self.data)
        return _result(self.data * other.data, label, _PRODUCT, *slopes)

    def __truediv__(self, other: Value | float) -> Value:
        other = _as_value(other)
        label = f"{self._text(_PRODUCT)}/{other._text(_NEGATION)}"
        if not other.data:
            raise ZeroPointError(f"{label} divides by zero.")
        quotient = self.data / other.data
        slopes = (self, 1 / other.data), (other, -quotient / other.data)
        return _result(quotient, label, _PRODUCT, *slopes)

    def __pow__(self, other: Value | float) -> Value:
        other = _as_value(other)
        base, exponent = self.data, other.data
        label = f"{self._text(_ATOM)}**{other._text(_NEGATION)}"
        try:
            power = math.pow(base, exponent)
        except (ValueError, OverflowError):
            raise ZeroPointError(f"{label} is {base} ** {exponent}: not a finite real.") from None
        if base:
            slope_base = exponent * power / base
            slope_exponent = power * math.log(base) if base > 0 else math.nan
        else:
            slope_base = math.inf if 0 < exponent < 1 else float(exponent == 1)
            slope_exponent = 0.0
        return _result(power, label, _POWER, (self, slope_base), (other, slope_exponent))

    def __neg__(self) -> Value:
        return _result(-self.data, f"-{self._text(_POWER)}", _NEGATION, (self, -1))

    def __radd__(self, other: float) -> Value:
        return _as_value(other) + self

    def __rsub__(self, other: float) -> Value:
        return _as_value(other) - self

    def __rmul__(self, other: float) -> Value:
        return _as_value(other) * self

    def __rtruediv__(self, other: float) -> Value:
        return _as_value(other) / self

    def __rpow__(self, other: float) -> Value:
        return _as_value(other) ** self

    def relu(self) -> Value:
        """max(self, 0)."""
        label = f"relu({self._text(_SUM)})"
        return _result(max(self.data, 0.0), label, _ATOM, (self, float(self.data > 0)))

    ReLU = relu

    def backward(self) -> None:
        """Add to `grad` of every value that this one was computed from, by the chain rule."""
        gradients = {self: 1.0}
        for value in reversed(self._in_order()):
            gradient = gradients.pop(value)
            value.grad += gradient
            for operand, slope in value._slopes:
                gradients[operand] = gradients.get(operand, 0.0) + gradient * slope

    def show(self) -> str:
        """The expression, its value and its gradient: `Value(a*b: 6.0 | grad: 0)`."""
        return f"Value({self.label}{': ' * bool(self.label)}{self.data} | grad: {self.grad})"

    __repr__ = show

    def plot(self, path: str | PathLike[str]) -> None:
        """Draw the graph behind this value, with values and gradients, as PNG or SVG."""
        from zeropoint.plots import Box, plot_graph

        numbers = {value: number for number, value in enumerate(self._in_order())}
        boxes = [
            Box(
                value.label or f"{value.data:g}",
                f"value {value.data:.4g} | grad {value.grad:.4g}",
                [numbers[operand] for operand, _ in value._slopes],
                shaded=not value._slopes,
            )
            for value in numbers
        ]
        plot_graph(path, boxes)

    def _text(self, precedence: int) -> str:
        """The label as an operand, in a place that needs at least this precedence."""
        text = self.label or f"{self.data:g}"
        if len(text) > _LONGEST_LABEL:
            return "(...)"
        return text if self._precedence >= precedence or text.isidentifier() else f"({text})"

    def _in_order(self) -> list[Value]:
        """The graph in topological order. It is a loop, as recursion has a depth limit."""
        done: dict[Value, None] = {}
        stack = [self]
        while stack:
            if waiting := [operand for operand, _ in stack[-1]._slopes if operand not in done]:
                stack += reversed(waiting)
            else:
                done[stack.pop()] = None
        return list(done)


def _as_value(operand: Value | float) -> Value:
    return operand if isinstance(operand, Value) else Value(operand)


def _result(data: float, label: str, precedence: int, *slopes: tuple[Value, float]) -> Value:
    result = Value(data, label)
    result._precedence, result._slopes = precedence, slopes
    return result
