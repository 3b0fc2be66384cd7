"""Parameter: a tensor that a Module owns and an optimizer changes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base.errors import ZeroPointError
from zeropoint.kernels.arrays import beside, on_device
from zeropoint.kernels.formats import quantize

deferring: ContextVar[bool] = ContextVar("deferring", default=False)

_revision = object()


def revision() -> object:
    """An object that is replaced when any module has an attribute set or any parameter new data."""
    return _revision


def note_change() -> None:
    global _revision
    _revision = object()


@contextmanager
def deferred_weights() -> Iterator[None]:
    """Make layers whose weights are NaN and take no memory, for a loader to replace."""
    token = deferring.set(True)
    try:
        yield
    finally:
        deferring.reset(token)


class Parameter(Tensor):
    """A weight. Set `requires_grad` to False to freeze it.

    `name` is its dotted path in the module that last listed it. A weight that is `_quantizable` is
    read only by operations that accept BF16 and integers, so `data` may be held in those forms. One
    that is `_sensitive` keeps 8 bits in int4.
    `np.asarray(parameter, np.float32)` gives its values in any form.
    """

    __slots__ = ("_quantizable", "_sensitive", "name")

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad)
        self.name = ""
        self._quantizable = self._sensitive = False

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "data":
            note_change()

    def _assign(self, values: Any, dtype: np.dtype) -> None:
        """Take `values`, perhaps without a copy: as `dtype` if quantizable, else as float32."""
        dtype = dtype if self._quantizable else np.dtype(np.float32)
        held: Any = quantize(values, dtype, self._sensitive)
        self.data = held


def place_beside(parameters: Sequence[Parameter], weight: Parameter) -> None:
    """Move a new layer's `parameters` to the device that `weight` is on, if any."""
    for parameter in parameters if on_device(weight.data) else ():
        parameter.data = beside(parameter.data, weight.data)


_allowance: ContextVar[tuple[float, str]] = ContextVar("allowance", default=(math.inf, ""))


@contextmanager
def allowing_weights(count: int, refusal: str) -> Iterator[None]:
    """Inside this block, making more than `count` weights in all is an error."""
    token = _allowance.set((count, refusal))
    try:
        yield
    finally:
        _allowance.reset(token)


def spend_weights(shape: Sequence[int] | int) -> None:
    """Count a weight before it takes any memory."""
    left, refusal = _allowance.get()
    if refusal:
        left -= math.prod(shape) if isinstance(shape, Sequence) else shape
        if left < 0:
            raise ZeroPointError(refusal)
        _allowance.set((left, refusal))
