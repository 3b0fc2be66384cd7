"""A GRU or an LSTM, run over whole sequences as one operation."""

from collections.abc import Sequence

import numpy as np

from zeropoint.autograd import Tensor, TensorLike, as_tensor, record
from zeropoint.functional.checks import shape_error
from zeropoint.kernels.arrays import asarray, beside
from zeropoint.kernels.numpy import recurrent as kernels
from zeropoint.kernels.numpy.recurrent import GRU_CELL, Cell


def gru(
    projected: TensorLike, weight: Tensor, bias: Tensor, state: "TensorLike | None" = None
) -> Tensor:
    """The state after each step, (time, batch, units), starting from `state` or from zeros.

    `projected` is the input's term in the three gates, (time, batch, 3 * units). With the
    state's term s = h @ weight.T + bias, and both split in three:

        reset, update = sigmoid(projected[0] + s[0]), sigmoid(projected[1] + s[1])
        h = update * h + (1 - update) * tanh(projected[2] + reset * s[2])
    """
    projected, start = as_tensor(projected), None if state is None else as_tensor(state)
    units = weight.shape[-1]
    if (
        weight.shape != (3 * units, units)
        or not projected.shape[2:] == bias.shape == (3 * units,)
        or (start is not None and start.shape != (projected.shape[1], units))
    ):
        raise shape_error("gru", projected=projected, weight=weight, bias=bias, state=start)
    time, batch, _ = projected.shape
    if start is None:
        start = Tensor(np.zeros((batch, units), weight.dtype, like=projected.data))
    states = unroll(GRU_CELL, projected.reshape(-1, 3 * units), [batch] * time, weight, bias, start)
    return states[batch:].reshape(time, batch, units)


def unroll(
    cell: Cell,
    projected: Tensor,
    sizes: Sequence[int],
    weight: Tensor,
    bias: Tensor | None,
    start: Tensor,
    dropout: np.ndarray | None = None,
) -> Tensor:
    """The rows of `start`, and then the state after each row of `projected`.

    Sequences are packed: step t has the next `sizes[t]` rows, for the first that many sequences,
    so the longest come first and padding costs nothing. The state's term is h @ weight.T, where h
    is the first `units` of a state, times any `dropout`. Only a GRU adds a `bias` to it.
    """
    units, batch, total = weight.shape[1], len(start), len(projected)
    inputs = asarray(projected.data, np.result_type(projected.data, weight.data), "C")
    shape, dtype = inputs.shape, inputs.dtype
    states = np.empty((batch + total, cell.states * units), dtype, like=inputs)
    gates = np.empty((total, cell.gates * units), dtype, like=inputs)
    read = np.empty((total, units), dtype, like=inputs)
    states[:batch] = start.data
    kept = beside(np.ones((batch, units), dtype) if dropout is None else dropout, inputs)
    saved = np.array(sizes, np.int64), weight.data, kept, states, gates
    kernels.unroll(inputs, None if bias is None else bias.data, read, *saved)

    def backward(gradient: np.ndarray) -> tuple[np.ndarray | None, ...]:
        # The gradients of the input's and the state's terms, which in an LSTM are the same.
        terms = np.empty((1 if bias is None else 2, *shape), dtype, like=inputs)
        grad_start = kernels.unroll_backward(asarray(gradient, dtype, "C"), terms, *saved)
        grad_bias = None if bias is None else terms[-1].sum(axis=0)
        return terms[0], terms[-1].T @ read, grad_bias, grad_start + gradient[:batch]

    return record(states, (projected, weight, bias, start), backward)
