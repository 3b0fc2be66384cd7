"""A step of a gated recurrent unit in one pass over memory."""

import numpy as np
from numpy import float32

from zeropoint.kernels.numba.jit import compiled
from zeropoint.kernels.numba.simd import sigmoid

_ONE, _TWO = float32(1), float32(2)


@compiled
def gru_step(
    from_input: np.ndarray,
    from_state: np.ndarray,
    state: np.ndarray,
    gates: np.ndarray,
    new_state: np.ndarray,
) -> None:
    batch, units = state.shape
    for row in range(batch):
        for gate in range(2):
            inputs, states = from_input[row, gate * units :], from_state[row, gate * units :]
            opening = gates[gate, row]
            for i in range(units):
                opening[i] = sigmoid(inputs[i] + states[i])
        inputs, states = from_input[row, 2 * units :], from_state[row, 2 * units :]
        reset, update, candidate = gates[0, row], gates[1, row], gates[2, row]
        carried, old, new = gates[3, row], state[row], new_state[row]
        for i in range(units):  # tanh(x) = 2 sigmoid(2x) - 1
            candidate[i] = _TWO * sigmoid(_TWO * (inputs[i] + reset[i] * states[i])) - _ONE
        for i in range(units):
            carried[i] = states[i]
            new[i] = candidate[i] + update[i] * (old[i] - candidate[i])


@compiled
def gru_step_backward(
    gradient: np.ndarray,
    state: np.ndarray,
    gates: np.ndarray,
    grad_input: np.ndarray,
    grad_state: np.ndarray,
) -> None:
    batch, units = state.shape
    for row in range(batch):
        reset, update, candidate = gates[0, row], gates[1, row], gates[2, row]
        carried, old, upstream = gates[3, row], state[row], gradient[row]
        inputs, states = grad_input[row], grad_state[row]
        grad_update, grad_candidate, grad_carried = (
            inputs[units:],
            inputs[2 * units :],
            states[2 * units :],
        )
        # Loops that touch few arrays are the ones that LLVM vectorises.
        for i in range(units):
            through = upstream[i] * (_ONE - update[i])
            grad_candidate[i] = through * (_ONE - candidate[i] * candidate[i])
            grad_update[i] = through * update[i] * (old[i] - candidate[i])
        for i in range(units):
            grad_carried[i] = grad_candidate[i] * reset[i]
            inputs[i] = grad_carried[i] * carried[i] * (_ONE - reset[i])
        for i in range(2 * units):
            states[i] = inputs[i]
        for i in range(units):
            upstream[i] *= update[i]
