"""Activations."""

from typing import Any

import numpy as np

from zeropoint.autograd import Tensor, TensorLike, as_tensor, record
from zeropoint.base.errors import ZeroPointError
from zeropoint.kernels.numpy import activations as kernels


class Probabilities(Tensor):
    """The result of a sigmoid, or of a softmax over the last axis, which keeps its `logits`.

    A cross-entropy reads those, and so stays exact where a probability rounds to 0 or 1.
    """

    __slots__ = ("is_softmax", "logits")

    def __init__(self, result: Tensor, logits: Tensor, is_softmax: bool) -> None:
        super().__init__(result.data, result.requires_grad)
        self._node, self.logits, self.is_softmax = result._node, logits, is_softmax

    def reshape(self, *shape: Any) -> Tensor:
        result = super().reshape(*shape)
        if self.is_softmax and result.shape[-1:] != self.shape[-1:]:
            return result
        return Probabilities(result, self.logits.reshape(*shape), self.is_softmax)


def masked_rows(x: Tensor, mask: np.ndarray) -> Tensor:
    """x[mask], for a mask over the leading axes. Probabilities keep their logits."""
    if isinstance(x, Probabilities):
        return Probabilities(x[mask], x.logits[mask], x.is_softmax)
    return x[mask]


def relu(x: TensorLike) -> Tensor:
    """max(x, 0)."""
    x = as_tensor(x)
    result = np.maximum(x.data, 0)

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (gradient * (result > 0),)

    return record(result, (x,), backward)


def leaky_relu(x: TensorLike, negative_slope: float = 0.2) -> Tensor:
    """x where it is positive, else negative_slope * x."""
    x = as_tensor(x)
    slopes = np.where(x.data > 0, x.dtype.type(1), x.dtype.type(negative_slope))

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (gradient * slopes,)

    return record(x.data * slopes, (x,), backward)


def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """x where it is positive, else alpha * (exp(x) - 1)."""
    x = as_tensor(x)
    is_positive, alpha = x.data > 0, float(alpha)
    result = np.where(is_positive, x.data, alpha * np.expm1(np.minimum(x.data, 0)))

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (gradient * np.where(is_positive, 1, result + alpha),)

    return record(result, (x,), backward)


def swish(x: TensorLike) -> Tensor:
    """x * sigmoid(x), also known as SiLU."""
    x = as_tensor(x)
    opening = kernels.sigmoid(x.data)
    result = x.data * opening

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (gradient * (opening + result * (1 - opening)),)

    return record(result, (x,), backward)


def softplus(x: TensorLike) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    x = as_tensor(x)
    values = x.data

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (gradient * kernels.sigmoid(values),)

    return record(np.logaddexp(values, 0), (x,), backward)


def tanh(x: TensorLike) -> Tensor:
    """The hyperbolic tangent."""
    return as_tensor(np.tanh(as_tensor(x)))


def sigmoid(x: TensorLike) -> Tensor:
    """1 / (1 + exp(-x))."""
    x = as_tensor(x)
    result = kernels.sigmoid(x.data)

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (gradient * result * (1 - result),)

    return Probabilities(record(result, (x,), backward), x, is_softmax=False)


def gelu(x: TensorLike, approximate: str = "tanh") -> Tensor:
    """x * P(N(0, 1) < x): GPT-2's approximation by default, exact with `approximate="none"`."""
    if approximate not in ("tanh", "none"):
        raise ZeroPointError(f'gelu takes approximate="tanh" or "none", not {approximate!r}.')
    x = as_tensor(x)
    values, exact = x.data, approximate == "none"

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (kernels.gelu_backward(gradient, values, exact),)

    return record(kernels.gelu(values, exact), (x,), backward)


def swiglu(x: TensorLike) -> Tensor:
    """gate * sigmoid(gate) * up, where gate and up are the two halves of the last axis."""
    x = as_tensor(x)
    values = x.data
    if values.shape[-1] % 2:
        raise ZeroPointError(f"swiglu needs a last axis of even size, not shape {x.shape}.")

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (kernels.swiglu_backward(gradient, values),)

    return record(kernels.swiglu(values), (x,), backward)


def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """exp(x) / sum(exp(x)) along `axis`."""
    x = as_tensor(x)
    result = np.exp(x.data - x.data.max(axis, keepdims=True))
    result /= result.sum(axis, keepdims=True)

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (result * (gradient - (gradient * result).sum(axis, keepdims=True)),)

    shares = record(result, (x,), backward)
    return Probabilities(shares, x, is_softmax=True) if axis in (-1, x.ndim - 1) else shares


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """log(softmax(x)), exact even where the probability underflows."""
    x = as_tensor(x)
    result = x.data - x.data.max(axis, keepdims=True)
    result -= np.log(np.exp(result).sum(axis, keepdims=True))

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (gradient - np.exp(result) * gradient.sum(axis, keepdims=True),)

    return record(result, (x,), backward)
