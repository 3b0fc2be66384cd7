"""A GRU or an LSTM over packed sequences. A step gets the input's and the state's terms.

A GRU's terms are those of the reset gate, the update gate and the candidate. `gates` is
(4, batch, units): those three once activated, then the state's term in the candidate.

An LSTM's are those of the input gate, the forget gate, the candidate and the output gate. `gates`
is (5, batch, units): those four once activated, then tanh(c). A row of its state is h and then c.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.numpy.activations import sigmoid


def gru_step(
    from_input: np.ndarray,
    from_state: np.ndarray,
    state: np.ndarray,
    gates: np.ndarray,
    new_state: np.ndarray,
) -> None:
    """Fill `gates` and `new_state`."""
    inputs, states = _split(from_input, 3), _split(from_state, 3)
    reset, update, candidate, carried = gates
    gates[:2] = sigmoid(inputs[:2] + states[:2])
    carried[...] = states[2]
    np.tanh(inputs[2] + reset * carried, out=candidate)
    np.add(candidate, update * (state - candidate), out=new_state)


def gru_step_backward(
    gradient: np.ndarray,
    state: np.ndarray,
    gates: np.ndarray,
    grad_input: np.ndarray,
    grad_state: np.ndarray,
) -> None:
    """Fill the gradients of the two terms, given that of the new state.

    `gradient` becomes the part that reaches the old state directly.
    """
    inputs, states = _split(grad_input, 3), _split(grad_state, 3)
    reset, update, candidate, carried = gates
    through = gradient * (1 - update)
    inputs[2] = grad_candidate = through * (1 - candidate * candidate)
    states[2] = grad_carried = grad_candidate * reset
    states[1] = inputs[1] = through * update * (state - candidate)
    states[0] = inputs[0] = grad_carried * carried * (1 - reset)
    gradient *= update


def lstm_step(
    from_input: np.ndarray,
    from_state: np.ndarray,
    state: np.ndarray,
    gates: np.ndarray,
    new_state: np.ndarray,
) -> None:
    """Fill `gates` and `new_state`."""
    (_, old_c), (h, c) = _split(state, 2), _split(new_state, 2)
    write, keep, candidate, read, tanh_c = gates
    np.add(_split(from_input, 4), _split(from_state, 4), out=gates[:4])
    for sigmoids in gates[:2], read:  # sigmoid(x) = (1 + tanh(x / 2)) / 2
        sigmoids *= 0.5
    np.tanh(gates[:4], out=gates[:4])
    for sigmoids in gates[:2], read:
        sigmoids += 1
        sigmoids *= 0.5
    np.add(keep * old_c, write * candidate, out=c)
    np.multiply(read, np.tanh(c, out=tanh_c), out=h)


def lstm_step_backward(
    gradient: np.ndarray, state: np.ndarray, gates: np.ndarray, grad_terms: np.ndarray
) -> None:
    """Fill the gradient that both terms have, given that of the new state.

    `gradient` becomes the part that reaches the old state directly.
    """
    (_, old_c), (grad_h, grad_c) = _split(state, 2), _split(gradient, 2)
    write, keep, candidate, read, tanh_c = gates
    terms, through_read = _split(grad_terms, 4), grad_h * read
    total = grad_c + through_read * (1 - tanh_c * tanh_c)
    through_write, through_keep = total * write, total * keep
    np.multiply(through_write * candidate, 1 - write, out=terms[0])
    np.multiply(through_keep * old_c, 1 - keep, out=terms[1])
    np.multiply(through_write, 1 - candidate * candidate, out=terms[2])
    np.multiply(through_read * tanh_c, 1 - read, out=terms[3])
    grad_h[...], grad_c[...] = 0, through_keep


class Cell(NamedTuple):
    """One step, its backward pass, and how many vectors of `units` numbers each array has."""

    step: Callable[..., None]
    step_backward: Callable[..., None]
    terms: int
    gates: int
    states: int


GRU_CELL = Cell(gru_step, gru_step_backward, terms=3, gates=4, states=1)
LSTM_CELL = Cell(lstm_step, lstm_step_backward, terms=4, gates=5, states=2)


@dispatched
def unroll(
    inputs: np.ndarray,
    bias: np.ndarray | None,
    read: np.ndarray,
    sizes: np.ndarray,
    weight: np.ndarray,
    kept: np.ndarray,
    states: np.ndarray,
    gates: np.ndarray,
) -> None:
    """Fill `gates`, the rows of `states` after the first len(kept), and `read`, which is h * kept.

    Step t has the next `sizes[t]` rows. The shape of `weight` says which cell it is.
    """
    cell, units, transposed = _cell_of(weight), weight.shape[1], weight.T.copy()
    for rows, old, new, n in _steps(sizes, len(kept)):
        from_state = np.multiply(states[old, :units], kept[:n], out=read[rows]) @ transposed
        if bias is not None:
            from_state += bias
        saved = gates[rows].reshape(-1, n, units)
        cell.step(inputs[rows], from_state, states[old], saved, states[new])


@dispatched
def unroll_backward(
    gradient: np.ndarray,
    terms: np.ndarray,
    sizes: np.ndarray,
    weight: np.ndarray,
    kept: np.ndarray,
    states: np.ndarray,
    gates: np.ndarray,
) -> np.ndarray:
    """From the gradient of `states`, fill those of the `terms`, and return that of the start."""
    cell, units, grad_state = _cell_of(weight), weight.shape[1], np.zeros_like(states[: len(kept)])
    for rows, old, new, n in reversed(_steps(sizes, len(kept))):
        running, saved = grad_state[:n], gates[rows].reshape(-1, n, units)
        running += gradient[new]
        cell.step_backward(running, states[old], saved, *terms[:, rows])
        running[:, :units] += (terms[-1, rows] @ weight) * kept[:n]
    return grad_state


def _cell_of(weight: np.ndarray) -> Cell:
    return GRU_CELL if len(weight) == GRU_CELL.terms * weight.shape[1] else LSTM_CELL


def _steps(sizes: np.ndarray, batch: int) -> list[tuple[slice, slice, slice, int]]:
    """For each step: its rows of the inputs, those of its old and new states, and their number."""
    firsts = [0, *itertools.accumulate(sizes.tolist(), initial=batch)]
    return [
        (slice(new - batch, new - batch + n), slice(old, old + n), slice(new, new + n), n)
        for old, new, n in zip(firsts, firsts[1:], sizes.tolist(), strict=False)
    ]


def _split(rows: np.ndarray, parts: int) -> np.ndarray:
    """A (parts, batch, units) view."""
    return rows.reshape(len(rows), parts, -1).swapaxes(0, 1)
