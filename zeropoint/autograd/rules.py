"""The derivatives of NumPy's elementwise functions and of matmul.

A rule takes which inputs need a gradient, the result, and the inputs. It returns the backward
function, whose closure holds only the arrays that it needs.
"""

from collections.abc import Callable

import numpy as np

from zeropoint.autograd.graph import Backward

Array = np.ndarray


def _add(needed: list[bool], result: Array, a: Array, b: Array) -> Backward:
    return lambda gradient: (gradient, gradient)


def _subtract(needed: list[bool], result: Array, a: Array, b: Array) -> Backward:
    return lambda gradient: (gradient, -gradient if needed[1] else None)


def _negative(needed: list[bool], result: Array, a: Array) -> Backward:
    return lambda gradient: (-gradient,)


def _matmul(needed: list[bool], result: Array, a: Array, b: Array) -> Backward:
    def backward(gradient: Array) -> tuple[Array | None, Array | None]:
        # NumPy reads a vector as a row on the left and as a column on the right.
        left, right = a, b
        if b.ndim == 1:
            right, gradient = b[:, None], gradient[..., None]
        if a.ndim == 1:
            left, gradient = a[None], gradient[..., None, :]
        grad_a = gradient @ right.mT if needed[0] else None
        grad_b = left.mT @ gradient if needed[1] else None
        return grad_a, grad_b[..., 0] if grad_b is not None and b.ndim == 1 else grad_b

    return backward


def _elementwise(*derivatives: Callable[..., Array]) -> Callable[..., Backward]:
    """A rule from each input's derivative, given as a function of the result and the inputs."""

    def rule(needed: list[bool], result: Array, *inputs: Array) -> Backward:
        def backward(gradient: Array) -> list[Array | None]:
            pairs = zip(derivatives, needed, strict=True)
            return [
                gradient * derivative(result, *inputs) if need else None
                for derivative, need in pairs
            ]

        return backward

    return rule


def _is_greater(a: Array, b: Array) -> Array:
    """1 where a > b, and a half each on a tie."""
    return (1 + np.sign(a - b)) / 2


RULES: dict[np.ufunc, Callable[..., Backward]] = {
    np.add: _add,
    np.subtract: _subtract,
    np.negative: _negative,
    np.matmul: _matmul,
    np.multiply: _elementwise(lambda y, a, b: b, lambda y, a, b: a),
    np.divide: _elementwise(lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    # The `== 0` terms give 0 ** 0 and 0 ** b a derivative of zero in place of NaN.
    np.power: _elementwise(
        lambda y, a, b: b * a ** (b - 1 + (b == 0)), lambda y, a, b: y * np.log(a + (a == 0))
    ),
    np.maximum: _elementwise(lambda y, a, b: _is_greater(a, b), lambda y, a, b: _is_greater(b, a)),
    np.minimum: _elementwise(lambda y, a, b: _is_greater(b, a), lambda y, a, b: _is_greater(a, b)),
    np.positive: _elementwise(lambda y, a: np.ones_like(a)),
    np.absolute: _elementwise(lambda y, a: np.sign(a)),
    np.square: _elementwise(lambda y, a: 2 * a),
    np.sqrt: _elementwise(lambda y, a: 0.5 / y),
    np.exp: _elementwise(lambda y, a: y),
    np.log: _elementwise(lambda y, a: 1 / a),
    np.log1p: _elementwise(lambda y, a: 1 / (1 + a)),
    np.sin: _elementwise(lambda y, a: np.cos(a)),
    np.cos: _elementwise(lambda y, a: -np.sin(a)),
    np.tanh: _elementwise(lambda y, a: 1 - y * y),
}
