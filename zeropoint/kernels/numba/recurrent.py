"""A GRU or an LSTM in one call, with its weight packed once for all the steps."""

import numpy as np
from numpy import float32

from zeropoint.kernels.numba.gemm import multiply_packed, packed
from zeropoint.kernels.numba.jit import NOTHING, compiled, helper
from zeropoint.kernels.numba.simd import sigmoid

_ONE, _TWO = float32(1), float32(2)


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
    bias = NOTHING if bias is None else bias
    _unroll(inputs, bias, read, sizes, packed(weight.T), kept, states, gates)


def unroll_backward(
    gradient: np.ndarray,
    terms: np.ndarray,
    sizes: np.ndarray,
    weight: np.ndarray,
    kept: np.ndarray,
    states: np.ndarray,
    gates: np.ndarray,
) -> np.ndarray:
    running = np.zeros_like(states[: len(kept)])
    _unroll_backward(gradient, terms, sizes, packed(weight), kept, states, gates, running)
    return running


@compiled
def _unroll(
    inputs: np.ndarray,
    bias: np.ndarray,
    read: np.ndarray,
    sizes: np.ndarray,
    panels: np.ndarray,
    kept: np.ndarray,
    states: np.ndarray,
    gates: np.ndarray,
) -> None:
    (batch, units), first, old = kept.shape, 0, 0
    from_state = np.empty((batch, len(panels) * panels.shape[2]), float32)
    for n in sizes:
        rows, new = slice(first, first + n), batch + first
        for row in range(n):
            read[first + row] = 0
            _add_product(read[first + row], states[old + row], kept[row])
        multiply_packed(from_state, read[rows], panels)
        for row in range(n):
            _add(from_state[row], bias)
        saved = gates[rows].reshape(-1, n, units)
        step = inputs[rows], from_state, states[old : old + n], saved, states[new:]
        if states.shape[1] == units:
            _gru_step(*step)
        else:
            _lstm_step(*step)
        first, old = first + n, new


@compiled
def _unroll_backward(
    gradient: np.ndarray,
    terms: np.ndarray,
    sizes: np.ndarray,
    panels: np.ndarray,
    kept: np.ndarray,
    states: np.ndarray,
    gates: np.ndarray,
    running: np.ndarray,
) -> None:
    (batch, units), first = kept.shape, len(gates)
    grad_h = np.empty((batch, len(panels) * panels.shape[2]), float32)
    for time in range(len(sizes) - 1, -1, -1):
        n = sizes[time]
        first -= n
        rows, old = slice(first, first + n), batch + first - sizes[time - 1] if time else 0
        for row in range(n):
            _add(running[row], gradient[batch + first + row])
        step = running, states[old : old + n], gates[rows].reshape(-1, n, units), terms[0][rows]
        if states.shape[1] == units:
            _gru_step_backward(*step, terms[-1][rows])
        else:
            _lstm_step_backward(*step)
        multiply_packed(grad_h, terms[-1][rows], panels)
        for row in range(n):
            _add_product(running[row], grad_h[row], kept[row])


@helper
def _add(out: np.ndarray, terms: np.ndarray) -> None:
    """Loops over one axis are the ones that LLVM vectorises."""
    for i in range(len(terms)):
        out[i] += terms[i]


@helper
def _add_product(out: np.ndarray, terms: np.ndarray, factors: np.ndarray) -> None:
    for i in range(len(factors)):
        out[i] += terms[i] * factors[i]


@helper
def _gru_step(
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


@helper
def _gru_step_backward(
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


@helper
def _lstm_step(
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


@helper
def _lstm_step_backward(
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
