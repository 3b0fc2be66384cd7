"""One time step of a GRU or an LSTM, given the input's and the state's terms in the gates.

A GRU's terms are those of the reset gate, the update gate and the candidate. `gates` is
(4, batch, units): those three once activated, then the state's term in the candidate.

An LSTM's are those of the input gate, the forget gate, the candidate and the output gate. `gates`
is (5, batch, units): those four once activated, then tanh(c). A row of its state is h and then c.
"""

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.numpy.activations import sigmoid


@dispatched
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


@dispatched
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


@dispatched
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


@dispatched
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


def _split(rows: np.ndarray, parts: int) -> np.ndarray:
    """A (parts, batch, units) view."""
    return rows.reshape(len(rows), parts, -1).swapaxes(0, 1)
