"""One time step of a gated recurrent unit.

Rows of width 3 * units hold the terms of the reset gate, the update gate and the candidate.
`gates` is (4, batch, units): those three once activated, then the state's term in the candidate.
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
    inputs, states = _thirds(from_input), _thirds(from_state)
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
    inputs, states = _thirds(grad_input), _thirds(grad_state)
    reset, update, candidate, carried = gates
    through = gradient * (1 - update)
    inputs[2] = grad_candidate = through * (1 - candidate * candidate)
    states[2] = grad_carried = grad_candidate * reset
    states[1] = inputs[1] = through * update * (state - candidate)
    states[0] = inputs[0] = grad_carried * carried * (1 - reset)
    gradient *= update


def _thirds(rows: np.ndarray) -> np.ndarray:
    """A (3, batch, units) view."""
    return rows.reshape(len(rows), 3, -1).swapaxes(0, 1)
