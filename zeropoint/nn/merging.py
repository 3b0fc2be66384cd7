"""Layers that take a list of tensors and give one. Nothing broadcasts."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from zeropoint import functional as F
from zeropoint.autograd import Tensor, as_tensor
from zeropoint.nn.layer import Layer
from zeropoint.nn.masks import mask_of, with_mask
from zeropoint.nn.symbols import ShapeError, title


class _Merging(Layer):
    def __call__(self, inputs: Sequence[Tensor], *others: Tensor) -> Tensor:
        if others or not isinstance(inputs, list | tuple) or not inputs:
            raise ShapeError(f"{title(self)} takes its inputs as one list: layer([a, b]).")
        result, masks = super().__call__(inputs), [mask_of(x) for x in inputs]
        if any(mask is not None for mask in masks):
            if (merged := self._merged_mask(inputs, masks)) is None:
                self._mention_dropped_mask()
            elif isinstance(result, Tensor):
                with_mask(result, merged)
        return result

    def _merged_mask(self, inputs: Sequence[Tensor], masks: list[Any]) -> np.ndarray | None:
        """A step is real if it is in any of the inputs."""
        return None if any(mask is None for mask in masks) else np.any(masks, axis=0)

    def _require(self, fits: bool, wanted: str, parts: Sequence[Tensor]) -> None:
        if not fits:
            shapes = " and ".join(str((None, *part.shape[1:])) for part in parts)
            if len({part.shape[:1] for part in parts}) > 1:
                shapes = " and ".join(str(part.shape) for part in parts)
            raise ShapeError(f"{title(self)} takes {wanted}, and got {shapes}.")

    def _same_shape(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        parts = [as_tensor(x) for x in inputs]
        self._require(len({part.shape for part in parts}) == 1, "equal shapes", parts)
        return parts


class Add(_Merging):
    """The sum of tensors of one shape."""

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return functools.reduce(operator.add, self._same_shape(inputs))


class Multiply(_Merging):
    """The elementwise product of tensors of one shape."""

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return functools.reduce(operator.mul, map(_ones_where_masked, self._same_shape(inputs)))


def _ones_where_masked(x: Tensor) -> Tensor:
    return x if (mask := mask_of(x)) is None else x * mask[..., None] + ~mask[..., None]


class Concatenate(_Merging):
    """Joins tensors along `axis`."""

    def __init__(self, axis: int = -1, name: str | None = None) -> None:
        super().__init__(name)
        self.axis, self.per_example = axis, axis != 0

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        parts = [as_tensor(x) for x in inputs]
        others = {tuple(np.delete(part.shape, self.axis)) for part in parts}
        self._require(len(others) == 1, f"shapes that differ only in axis {self.axis}", parts)
        return F.concatenate(parts, self.axis)

    def _merged_mask(self, inputs: Sequence[Tensor], masks: list[Any]) -> np.ndarray | None:
        axes = np.ndim(inputs[0])
        if (axis := self.axis % axes) == axes - 1:
            return super()._merged_mask(inputs, masks)
        real = (np.ones(x.shape[:-1], bool) for x in inputs)
        return np.concatenate(
            [x if m is None else m for x, m in zip(real, masks, strict=True)], axis
        )


class Dot(_Merging):
    """For each example, the dot product of two tensors along an axis of each.

    The result has the other axes of the first, then of the second; for vectors it is (batch, 1).
    With `normalize`, it is the cosine.
    """

    def __init__(
        self, axes: int | tuple[int, int] = -1, normalize: bool = False, name: str | None = None
    ) -> None:
        super().__init__(name)
        self.summed = tuple(axes) if isinstance(axes, tuple | list) else (axes, axes)
        self.normalize = normalize

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        parts = [as_tensor(x) for x in inputs]
        self._require(len(parts) == 2, "two tensors", parts)
        a, b = map(self._with_summed_last, parts, self.summed)
        fits = (len(a), a.shape[-1]) == (len(b), b.shape[-1]) and 0 not in self.summed
        self._require(fits, f"equal sizes in axes {self.summed}, which follow the batch", parts)
        left, right = (x.reshape(len(x), -1, x.shape[-1]) for x in (a, b))
        rest = (*a.shape[1:-1], *b.shape[1:-1]) or (1,)
        return (left @ right.transpose(0, 2, 1)).reshape(len(a), *rest)

    def _merged_mask(self, inputs: Sequence[Tensor], masks: list[Any]) -> None:
        return None

    def _with_summed_last(self, x: Tensor, axis: int) -> Tensor:
        axis = normalize_axis_index(axis, x.ndim)
        x = x.transpose([other for other in range(x.ndim) if other != axis] + [axis])
        return x / ((x * x).sum(-1, keepdims=True) + 1e-12).sqrt() if self.normalize else x


def add(inputs: Sequence[Tensor], name: str | None = None) -> Tensor:
    """`Add()(inputs)`."""
    return Add(name)(inputs)


def concatenate(inputs: Sequence[Tensor], axis: int = -1, name: str | None = None) -> Tensor:
    """`Concatenate(axis)(inputs)`."""
    return Concatenate(axis, name)(inputs)
