"""A GRU or an LSTM, run over whole sequences as one operation."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from zeropoint.autograd import Tensor, TensorLike, as_tensor, record
from zeropoint.functional.checks import shape_error
from zeropoint.kernels.numpy import recurrent as kernels


class Cell(NamedTuple):
    """The kernels for one step, and how many vectors of `units` numbers each array has."""

    step: Callable[..., None]
    step_backward: Callable[..., None]
    terms: int
    gates: int
    states: int


GRU_CELL = Cell(kernels.gru_step, kernels.gru_step_backward, terms=3, gates=4, states=1)
LSTM_CELL = Cell(kernels.lstm_step, kernels.lstm_step_backward, terms=4, gates=5, states=2)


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
        start = Tensor(np.zeros((batch, units), weight.dtype))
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
    matrix, units, batch = weight.data, weight.shape[1], len(start)
    inputs = np.ascontiguousarray(projected.data, np.result_type(projected.data, matrix))
    (total, _), dtype = (shape := inputs.shape), inputs.dtype
    states = np.empty((batch + total, cell.states * units), dtype)
    states[:batch] = start.data
    gates, transposed = np.empty((total, cell.gates * units), dtype), matrix.T.copy()
    firsts = [0, *itertools.accumulate(sizes, initial=batch)]
    # For each step: its rows of `inputs`, the rows of its old and its new states, and their number.
    steps = [
        (slice(new - batch, new - batch + n), slice(old, old + n), slice(new, new + n), n)
        for old, new, n in zip(firsts, firsts[1:], sizes, strict=False)
    ]

    def h(old: slice, n: int) -> np.ndarray:
        return states[old, :units] if dropout is None else states[old, :units] * dropout[:n]

    for rows, old, new, n in steps:
        from_state = h(old, n) @ transposed
        if bias is not None:
            from_state += bias.data
        saved = gates[rows].reshape(-1, n, units)
        cell.step(inputs[rows], from_state, states[old], saved, states[new])

    def backward(gradient: np.ndarray) -> tuple[np.ndarray | None, ...]:
        # The gradients of the input's and the state's terms, which in an LSTM are the same.
        grad_terms = [np.empty(shape, dtype) for _ in range(1 if bias is None else 2)]
        grad_state, read = np.zeros_like(states[:batch]), np.empty((total, units), dtype)
        for rows, old, new, n in reversed(steps):
            running, saved = grad_state[:n], gates[rows].reshape(-1, n, units)
            running += gradient[new]
            cell.step_backward(running, states[old], saved, *(x[rows] for x in grad_terms))
            grad_h = grad_terms[-1][rows] @ matrix
            running[:, :units] += grad_h if dropout is None else grad_h * dropout[:n]
            read[rows] = h(old, n)
        grad_bias = None if bias is None else grad_terms[-1].sum(axis=0)
        return grad_terms[0], grad_terms[-1].T @ read, grad_bias, grad_state + gradient[:batch]

    return record(states, (projected, weight, bias, start), backward)
