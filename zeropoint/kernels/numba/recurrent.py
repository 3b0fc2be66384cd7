"""A step of a GRU or an LSTM in one pass over memory."""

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


@compiled
def lstm_step(
    from_input: np.ndarray,
    from_state: np.ndarray,
    state: np.ndarray,
    gates: np.ndarray,
    new_state: np.ndarray,
) -> None:
    _, batch, units = gates.shape
    for row in range(batch):
        for gate in range(4):
            inputs, states = from_input[row, gate * units :], from_state[row, gate * units :]
            opening, gain = (
                gates[gate, row],
                _TWO if gate == 2 else _ONE,
            )  # The candidate is a tanh.
            for i in range(units):
                opening[i] = gain * sigmoid(gain * (inputs[i] + states[i])) - (gain - _ONE)
        write, keep, candidate = gates[0, row], gates[1, row], gates[2, row]
        read, tanh_c = gates[3, row], gates[4, row]
        old_c, h, c = state[row, units:], new_state[row], new_state[row, units:]
        for i in range(units):
            c[i] = keep[i] * old_c[i] + write[i] * candidate[i]
        for i in range(units):
            tanh_c[i] = _TWO * sigmoid(_TWO * c[i]) - _ONE
        for i in range(units):
            h[i] = read[i] * tanh_c[i]


@compiled
def lstm_step_backward(
    gradient: np.ndarray, state: np.ndarray, gates: np.ndarray, grad_terms: np.ndarray
) -> None:
    _, batch, units = gates.shape
    for row in range(batch):
        write, keep, candidate = gates[0, row], gates[1, row], gates[2, row]
        read, tanh_c = gates[3, row], gates[4, row]
        old_c, grad_h, grad_c = state[row, units:], gradient[row], gradient[row, units:]
        grad_write, grad_keep = grad_terms[row], grad_terms[row, units:]
        grad_candidate, grad_read = grad_terms[row, 2 * units :], grad_terms[row, 3 * units :]
        for i in range(units):
            grad_read[i] = grad_h[i] * read[i] * tanh_c[i] * (_ONE - read[i])
        for i in range(units):
            grad_c[i] += grad_h[i] * read[i] * (_ONE - tanh_c[i] * tanh_c[i])
        for i in range(units):
            through = grad_c[i] * write[i]
            grad_write[i] = through * candidate[i] * (_ONE - write[i])
            grad_candidate[i] = through * (_ONE - candidate[i] * candidate[i])
        for i in range(units):
            grad_c[i] *= keep[i]
            grad_keep[i] = grad_c[i] * old_c[i] * (_ONE - keep[i])
        for i in range(units):
            grad_h[i] = 0
