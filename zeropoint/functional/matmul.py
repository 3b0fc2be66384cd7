"""Operations on a weight matrix, which may be held as float32, BF16, int8 or int4."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.autograd import Tensor, TensorLike, as_tensor, record
from zeropoint.autograd.graph import Backward, SparseRowGrad
from zeropoint.functional.checks import as_indices, shape_error
from zeropoint.kernels.arrays import beside
from zeropoint.kernels.numpy import matmul as kernels
from zeropoint.kernels.replay import Placeholder


def linear(
    x: TensorLike, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """x @ weight.T + bias + residual, for x (..., in), weight (out, in) and bias (out,)."""
    x = as_tensor(x)
    values, matrix = x.data, weight.data
    outputs, inputs = matrix.shape
    offset = None if bias is None else bias.data
    carried = None if residual is None else residual.data
    if values.shape[-1:] != (inputs,) or (offset is not None and offset.shape != (outputs,)):
        raise shape_error("linear", x=x, weight=weight, bias=bias)
    if carried is not None and carried.shape != (*values.shape[:-1], outputs):
        raise shape_error("linear", x=x, weight=weight, residual=residual)
    result = kernels.linear(values, matrix, offset, carried)
    return record(result, (x, weight, bias, residual), _linear_backward(x, weight, bias))


def _linear_backward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Backward:
    matrix, shape = weight.data, x.shape
    saved = x.data if weight.requires_grad else None  # For a frozen weight, x need not be kept.
    needs_x, needs_bias = x.requires_grad, bias is not None and bias.requires_grad

    def backward(gradient: np.ndarray) -> tuple[np.ndarray | None, ...]:
        rows = gradient.reshape(-1, len(matrix))
        return (
            kernels.linear_input_gradient(rows, matrix).reshape(shape) if needs_x else None,
            None if saved is None else rows.T @ saved.reshape(-1, shape[-1]),
            rows.sum(axis=0) if needs_bias else None,
            gradient,
        )

    return backward


def add_low_rank(
    result: Tensor, start: int, x: Tensor, a: Tensor, b: Tensor, scale: float
) -> Tensor:
    """Add scale * x @ a.T @ b.T to the channels of `result` from `start` on, overwriting it.

    So `result` must come straight from `linear`, whose backward pass doesn't read it.
    """
    inputs, down, up = x.data, a.data, b.data
    low = kernels.linear(inputs, down, None, None)
    added = kernels.add_linear(result.data, start, low, up, scale)

    def backward(gradient: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = gradient.reshape(-1, gradient.shape[-1])[:, start : start + len(up)]
        grad_low = rows @ up * scale
        return (
            gradient,
            (grad_low @ down).reshape(inputs.shape),
            grad_low.T @ inputs.reshape(len(rows), -1),
            rows.T @ low.reshape(len(rows), -1) * scale,
        )

    return record(added, (result, x, a, b), backward)


def embedding(ids: ArrayLike, weight: Tensor) -> Tensor:
    """The rows of `weight` that `ids` name: (...,) to (..., width)."""
    shape = weight.shape
    # Whoever replays a recording checks the ids that a placeholder stands for.
    indices: Any = ids if type(ids) is Placeholder else as_indices(ids, shape[0], "Ids")

    def backward(gradient: np.ndarray) -> tuple[SparseRowGrad]:
        # Summing runs of equal ids is many times faster than np.add.at.
        order = np.argsort(indices, axis=None, kind="stable")
        used, starts = np.unique(indices.ravel()[order], return_index=True)
        sums = np.add.reduceat(gradient.reshape(-1, shape[1])[order], beside(starts, gradient))
        return (SparseRowGrad(shape, used, sums),)

    return record(kernels.embedding(indices, weight.data), (weight,), backward)
