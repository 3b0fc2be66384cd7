"""Joining tensors."""

from collections.abc import Sequence

import numpy as np

from zeropoint.autograd import Tensor, TensorLike, as_tensor, record


def concatenate(tensors: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they already have."""
    parts = [as_tensor(tensor) for tensor in tensors]
    return record_joined(np.concatenate([part.data for part in parts], axis), parts, axis)


def record_joined(joined: np.ndarray, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Add to the graph an array that already is the concatenation of `parts`."""
    sizes = [part.data.shape[axis] for part in parts]

    def backward(gradient: np.ndarray) -> list[np.ndarray]:
        return np.split(gradient, np.cumsum(sizes[:-1], dtype=int).tolist(), axis)

    return record(joined, parts, backward)
