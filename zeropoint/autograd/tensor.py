"""Tensor: a NumPy array that remembers how it was computed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, Union

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from zeropoint.autograd.graph import (
    Backward,
    Edge,
    Node,
    Terms,
    add_terms,
    backpropagate,
    grad_enabled,
)
from zeropoint.autograd.rules import RULES
from zeropoint.base.errors import ZeroPointError
from zeropoint.kernels.arrays import asarray, beside, is_ndarray, on_device, to_host
from zeropoint.kernels.replay import as_array

TensorLike: TypeAlias = Union["Tensor", ArrayLike]
Axes: TypeAlias = int | tuple[int, ...] | None

_METHODS = (np.sum, np.mean, np.var, np.std, np.max, np.min, np.reshape, np.transpose)


class Tensor(np.lib.mixins.NDArrayOperatorsMixin):
    """An array of floats with NumPy's operators, broadcasting, indexing and reductions.

    A float array is used as it is, without a copy. Anything else becomes float32. `backward()`
    adds to `.grad` of each tensor that was made with `requires_grad=True`.
    """

    __slots__ = ("_mask", "_node", "data", "grad", "requires_grad")
    __hash__ = object.__hash__
    _mask: np.ndarray | None  # set only by the layers that pass one on (nn/masks.py)

    def __init__(self, data: TensorLike, requires_grad: bool = False) -> None:
        self.data: np.ndarray = _floats(data)
        self.grad: np.ndarray | None = None
        self.requires_grad = requires_grad
        self._node: Node | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return len(self.data.shape)

    @property
    def size(self) -> int:
        return math.prod(self.data.shape)

    def item(self) -> float:
        """The value of a tensor with one element."""
        return float(self.data.item())

    def detach(self) -> Tensor:
        """The same values, cut off from the graph."""
        return Tensor(self.data)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.data, dtype, copy=copy)

    def __float__(self) -> float:
        return self.item()

    def __format__(self, form: str) -> str:
        return format(self.item(), form) if form else repr(self)

    def __bool__(self) -> bool:
        return bool(self.data)

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        values = np.array2string(np.asarray(to_host(self.data)), separator=", ")
        return f"{type(self).__name__}({values}{', requires_grad=True' * self.requires_grad})"

    # The backward pass

    def backward(self, gradient: ArrayLike | None = None, retain_graph: bool = False) -> None:
        """Add this tensor's gradient to `.grad` of its leaves, freeing the graph on the way."""
        for leaf, terms in self._gradients(gradient, retain_graph):
            leaf.grad = add_terms(None, terms if leaf.grad is None else [*terms, leaf.grad])

    def _gradients(
        self, gradient: ArrayLike | None = None, retain_graph: bool = False
    ) -> Iterator[tuple[Tensor, Terms]]:
        """Like `backward`, but yield each leaf with its gradient's terms, and set no `.grad`."""
        if not self.requires_grad:
            raise ZeroPointError(
                "This tensor has no graph to go back through: none of its inputs has "
                "requires_grad=True, or it was computed under no_grad()."
            )
        if (self.size != 1) if gradient is None else (np.shape(gradient) != self.shape):
            raise ZeroPointError(
                f"backward() on a tensor of shape {self.shape} needs a gradient of that shape. "
                "Or reduce the tensor to one number first, with sum() or mean()."
            )
        seed = np.ones(self.shape) if gradient is None else asarray(gradient)
        return backpropagate(self._edge(), beside(seed, self.data), retain_graph)

    def _edge(self) -> Edge:
        # The gradient of a weight that is held in 16 or 8 bits is still float32.
        dtype = self.dtype if self.dtype.kind == "f" else np.dtype(np.float32)
        return Edge(self._node or self, self.shape, dtype)

    # Arithmetic. NumPy's mixin turns every operator into a call of this one method.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        dtype = self.dtype if self.dtype.kind == "f" else np.dtype(np.float32)
        arrays = [_operand(value, dtype) for value in inputs]
        tensors = [value if isinstance(value, Tensor) else None for value in inputs]
        if type(self.data) is not np.ndarray:  # Constants follow a tensor to its device.
            pairs = zip(arrays, tensors, strict=True)
            arrays = [beside(x, self.data) if tensor is None else x for x, tensor in pairs]
        tracked = grad_enabled.get() and any(t is not None and t.requires_grad for t in tensors)
        in_place = options.get("out", (None,))[0] is self
        if in_place:
            if not tracked:
                ufunc(*arrays, out=self.data)
                return self
            if self.requires_grad and self._node is None:
                raise ZeroPointError(
                    "Change a weight in place only under no_grad(), or by `.data`."
                )
            del options["out"]  # The graph may hold the old values, so `a += b` makes a new `a`.
        result = getattr(ufunc, method)(*arrays, **options)
        if method == "__call__" and ufunc in RULES and not options:
            needed = [tensor is not None and tensor.requires_grad for tensor in tensors]
            return record(as_array(result), tensors, RULES[ufunc](needed, result, *arrays))
        if tracked and np.result_type(result).kind == "f":
            raise _no_gradient(ufunc)
        return result

    def __array_function__(self, function: Any, kinds: Any, args: Any, options: Any) -> Any:
        """NumPy's other functions use our method if there is one, and never cut a graph unseen."""
        if function in _METHODS and args and args[0] is self:
            return getattr(self, function.__name__)(*args[1:], **options)
        tensors: list[Tensor] = []
        result = function(
            *_plain(args, tensors), **{k: _plain(x, tensors) for k, x in options.items()}
        )
        tracked = grad_enabled.get() and any(tensor.requires_grad for tensor in tensors)
        if tracked and _holds_floats(result) and not function.__name__.endswith("_like"):
            raise _no_gradient(function)
        return result

    def exp(self) -> Tensor:
        return self.__array_ufunc__(np.exp, "__call__", self)

    def log(self) -> Tensor:
        return self.__array_ufunc__(np.log, "__call__", self)

    def sqrt(self) -> Tensor:
        return self.__array_ufunc__(np.sqrt, "__call__", self)

    # Reductions

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        shape, kept = self.shape, self._kept_shape(axis)

        def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
            return (np.broadcast_to(gradient.reshape(kept), shape),)

        return record(asarray(self.data.sum(axis, keepdims=keepdims)), (self,), backward)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        total = self.sum(axis, keepdims)
        return total / (self.size // max(total.size, 1))

    def var(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return ((self - self.mean(axis, keepdims=True)) ** 2).mean(axis, keepdims)

    def std(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self.var(axis, keepdims).sqrt()

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The largest values. Ties share the gradient equally."""
        values, kept = self.data, self._kept_shape(axis)
        largest = asarray(values.max(axis, keepdims=keepdims))

        def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
            winners = values == largest.reshape(kept)
            return (winners * gradient.reshape(kept) / winners.sum(axis, keepdims=True),)

        return record(largest, (self,), backward)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return -(-self).max(axis, keepdims)

    def argmax(self, axis: int | None = None) -> Any:
        """The indices of the largest values, as a plain array."""
        return self.data.argmax(axis)

    def _kept_shape(self, axis: Axes) -> tuple[int, ...]:
        axes = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim)
        return tuple(1 if index in axes else size for index, size in enumerate(self.shape))

    # Shapes and indexing

    def reshape(self, *shape: Any) -> Tensor:
        before = self.data.shape

        def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
            return (gradient.reshape(before),)

        return record(self.data.reshape(*shape), (self,), backward)

    def transpose(self, *axes: Any) -> Tensor:
        given = axes[0] if len(axes) == 1 else axes
        order = normalize_axis_tuple(given, self.ndim) if given else range(self.ndim)[::-1]

        def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
            return (gradient.transpose(np.argsort(order).tolist()),)

        return record(self.data.transpose(order), (self,), backward)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def __getitem__(self, index: Any) -> Tensor:
        shape = self.data.shape

        def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
            result = np.zeros(shape, gradient.dtype, like=gradient)
            parts = index if isinstance(index, tuple) else (index,)
            if all(asarray(part).dtype == bool or np.ndim(part) == 0 for part in parts):
                result[index] = gradient
            elif on_device(result):  # There, `np.add.at` takes only one array as its index.
                places = np.arange(result.size, like=result).reshape(shape)[index]
                np.add.at(result.reshape(-1), places, gradient)
            else:  # Only a list of integers can name an element twice. This way is slower.
                np.add.at(result, index, gradient)
            return (result,)

        return record(as_array(self.data[index]), (self,), backward)


def record(data: np.ndarray, inputs: Sequence[Tensor | None], backward: Backward) -> Tensor:
    """Wrap an operation's result, joining it to the graph if any input needs a gradient."""
    result = constant(data)
    if grad_enabled.get():
        edges = [x._edge() if x is not None and x.requires_grad else None for x in inputs]
        if any(edges):
            result.requires_grad, result._node = True, Node(backward, edges)
    return result


def constant(data: np.ndarray) -> Tensor:
    """Wrap an array as it is. Unlike `Tensor(data)`, it converts nothing, and so is quick."""
    result = object.__new__(Tensor)
    result.data, result.grad, result.requires_grad, result._node = data, None, False, None
    return result


def as_tensor(value: TensorLike) -> Tensor:
    """`value` itself if it is a Tensor, else a constant."""
    return value if isinstance(value, Tensor) else Tensor(value)


def _floats(data: Any) -> np.ndarray:
    """An array of floats as it is, and anything else as float32."""
    if type(data) is np.ndarray and data.dtype.kind == "f":
        return data
    data = data.data if isinstance(data, Tensor) else data
    return asarray(data, None if _holds_floats(data) else np.float32)


def _holds_floats(value: Any) -> bool:
    return (isinstance(value, np.generic) or is_ndarray(value)) and value.dtype.kind == "f"


def _plain(value: Any, found: list[Tensor]) -> Any:
    """`value` with arrays in place of its tensors, which are added to `found`."""
    if isinstance(value, list | tuple):
        items = [_plain(item, found) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Tensor):
        found.append(value)
        return asarray(value.data)
    return value


def _no_gradient(function: Any) -> ZeroPointError:
    return ZeroPointError(
        f"np.{function.__name__} has no gradient in this form. Use a Tensor method or "
        "zeropoint.functional, or pass `.data` to leave the graph."
    )


def _operand(value: Any, dtype: np.dtype) -> np.ndarray:
    """Scalars and integers take the tensor's dtype, so `x / np.sqrt(2)` stays float32."""
    if isinstance(value, Tensor):
        return value.data if value.dtype.kind == "f" else asarray(value.data, dtype)
    return asarray(value, None if is_ndarray(value) and value.dtype.kind == "f" else dtype)
