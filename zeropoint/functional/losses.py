"""Losses. Shapes must match exactly: nothing broadcasts."""

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.autograd import Tensor, TensorLike, as_tensor, record
from zeropoint.autograd.graph import grad_enabled
from zeropoint.base.errors import ZeroPointError
from zeropoint.functional.checks import as_indices, shape_error
from zeropoint.kernels.arrays import asarray, beside
from zeropoint.kernels.formats import row_tiles
from zeropoint.kernels.numpy import matmul
from zeropoint.kernels.numpy.losses import cross_entropy_in_place

IGNORED = -100  # A target that adds nothing to a loss.
LOGITS_AT_ONCE = 1 << 23


def mse_loss(pred: TensorLike, target: TensorLike) -> Tensor:
    """mean((pred - target)^2)."""
    pred = as_tensor(pred)
    target = target if isinstance(target, Tensor) else Tensor(beside(target, pred.data))
    if pred.shape != target.shape:
        raise shape_error("mse_loss", pred=pred, target=target)
    error = pred.data - target.data.astype(pred.dtype, copy=False)

    def backward(gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        grad_pred = error * (gradient * 2 / error.size)
        return grad_pred, -grad_pred

    return record(asarray(np.mean(error * error)), (pred, target), backward)


def cross_entropy(logits: TensorLike, targets: ArrayLike) -> Tensor:
    """The mean of -log softmax(logits)[target], for logits (..., classes). -100 is ignored."""
    logits = as_tensor(logits)
    shape = logits.shape
    rows, classes = _scored(targets, logits, shape[-1])
    grad_logits = logits.data.reshape(-1, shape[-1])[rows]
    losses = cross_entropy_in_place(grad_logits, classes)

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (_scatter(grad_logits * (gradient / len(rows)), rows, shape),)

    return record(asarray(losses.mean()), (logits,), backward)


def linear_cross_entropy(
    x: TensorLike, weight: Tensor, targets: ArrayLike, cap: float | None = None
) -> Tensor:
    """`cross_entropy(linear(x, weight), targets)`, without ever holding all the logits.

    Rows are scored a chunk at a time, and a chunk's gradients are taken while its logits exist.
    Ignored rows cost nothing. With `cap`, the logits are cap * tanh(logits / cap).
    """
    x = as_tensor(x)
    shape, matrix = x.shape, weight.data
    if shape[-1:] != matrix.shape[1:]:
        raise shape_error("linear_cross_entropy", x=x, weight=weight)
    rows, classes = _scored(targets, x, len(matrix))
    inputs = x.data.reshape(-1, shape[-1])[rows]
    grad_x = np.empty_like(inputs) if grad_enabled.get() and x.requires_grad else None
    trains_weight = grad_enabled.get() and weight.requires_grad
    grad_weight = np.zeros(matrix.shape, x.dtype, like=inputs) if trains_weight else None
    total = 0.0
    for chunk in _chunks(len(rows), len(matrix)):
        hidden = inputs[chunk]
        losses, grad_logits = _linear_losses(hidden, matrix, classes[chunk], cap)
        total += losses.sum(dtype=np.float64)
        if grad_x is not None:
            grad_x[chunk] = matmul.linear_input_gradient(grad_logits, matrix)
        if grad_weight is not None:
            for tile in row_tiles(grad_weight, 1 << 19):
                grad_weight[tile] += grad_logits[:, tile].T @ hidden

    def backward(gradient: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
        scale = gradient / len(rows)  # 1 when the loop asks for the sum, which saves a large copy
        return (
            None if grad_x is None else _scatter(grad_x * scale, rows, shape),
            grad_weight if grad_weight is None or scale == 1 else grad_weight * scale,
        )

    return record(asarray(total / len(rows), x.dtype), (x, weight), backward)


def linear_log_probs(
    x: Tensor, weight: Tensor, targets: ArrayLike, cap: float | None = None
) -> Tensor:
    """log softmax(linear(x, weight))[target] at each position, or 0 where the target is -100.

    It too holds only a chunk of logits at a time. The weight's gradient depends on what each
    position turns out to be worth, so for that the backward pass computes the logits again.
    """
    shape, matrix = x.shape, weight.data
    rows, classes = _scored(targets, x, len(matrix))
    inputs, chunks = x.data.reshape(-1, shape[-1])[rows], _chunks(len(rows), len(matrix))
    grad_x = np.empty_like(inputs) if grad_enabled.get() and x.requires_grad else None
    trains_weight = weight.requires_grad

    def scored(chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _linear_losses(inputs[chunk], matrix, classes[chunk], cap)

    log_probs = np.zeros(shape[:-1], x.dtype, like=inputs)
    for chunk in chunks:
        losses, grad_logits = scored(chunk)
        log_probs.reshape(-1)[rows[chunk]] = -losses
        if grad_x is not None:
            grad_x[chunk] = matmul.linear_input_gradient(grad_logits, matrix)

    def backward(gradient: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
        scales, grad_weight = -gradient.ravel()[rows, None], None
        if trains_weight:
            grad_weight = np.zeros(matrix.shape, inputs.dtype, like=inputs)
            for chunk in chunks:
                grad_logits, hidden = scored(chunk)[1], inputs[chunk] * scales[chunk]
                for tile in row_tiles(grad_weight, 1 << 19):
                    grad_weight[tile] += grad_logits[:, tile].T @ hidden
        return None if grad_x is None else _scatter(grad_x * scales, rows, shape), grad_weight

    return record(log_probs, (x, weight), backward)


def _linear_losses(
    x: np.ndarray, matrix: np.ndarray, classes: np.ndarray, cap: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """The cross-entropy of each row, and its gradient by the row's product with `matrix`."""
    logits = matmul.linear(x, matrix, None, None)
    if cap is None:
        return cross_entropy_in_place(logits, classes), logits
    squashed = np.tanh(logits / cap)
    losses = cross_entropy_in_place(logits := cap * squashed, classes)
    return losses, logits * (1 - squashed * squashed)


def _chunks(rows: int, classes: int) -> list[np.ndarray]:
    """The numbers of the rows, in groups whose logits may be held at once."""
    return np.array_split(np.arange(rows), min(-(-rows * classes // LOGITS_AT_ONCE), rows))


def _scored(targets: ArrayLike, x: Tensor, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices of the rows that have a target, and those targets."""
    indices = as_indices(targets, classes, "Targets", IGNORED)
    if indices.shape != x.shape[:-1]:
        raise shape_error("a cross-entropy", input=x, targets=indices)
    rows = np.flatnonzero(indices != IGNORED)
    if not len(rows):
        raise ZeroPointError("There is no loss to take: every target is -100, or there is none.")
    return rows, indices.ravel()[rows]


def _scatter(values: np.ndarray, rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    result = np.zeros(shape, values.dtype, like=values)
    result.reshape(-1, shape[-1])[rows] = values
    return result
