"""A gated recurrent unit, run over a whole sequence as one operation."""

import numpy as np

from zeropoint.autograd import Tensor, TensorLike, as_tensor, record
from zeropoint.functional.checks import shape_error
from zeropoint.kernels.numpy import recurrent as kernels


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
    matrix, units = weight.data, weight.shape[-1]
    if (
        matrix.shape != (3 * units, units)
        or not projected.shape[2:] == bias.shape == (3 * units,)
        or (start is not None and start.shape != (projected.shape[1], units))
    ):
        raise shape_error("gru", projected=projected, weight=weight, bias=bias, state=start)
    inputs = np.ascontiguousarray(projected.data, np.result_type(projected.data, matrix))
    time, batch, _ = shape = inputs.shape
    states = np.empty((time + 1, batch, units), inputs.dtype)
    states[0] = 0 if start is None else start.data
    gates, transposed = np.empty((time, 4, batch, units), inputs.dtype), matrix.T.copy()
    for step in range(time):
        from_state = states[step] @ transposed
        from_state += bias.data
        kernels.gru_step(inputs[step], from_state, states[step], gates[step], states[step + 1])

    def backward(gradient: np.ndarray) -> tuple[np.ndarray, ...]:
        grad_inputs, grad_gates = np.empty(shape, states.dtype), np.empty(shape, states.dtype)
        grad_h = np.zeros_like(states[0])
        for step in reversed(range(time)):
            grad_h += gradient[step]
            kernels.gru_step_backward(
                grad_h, states[step], gates[step], grad_inputs[step], grad_gates[step]
            )
            grad_h += grad_gates[step] @ matrix
        rows = grad_gates.reshape(-1, 3 * units)
        return grad_inputs, rows.T @ states[:-1].reshape(-1, units), rows.sum(axis=0), grad_h

    return record(states[1:], (projected, weight, bias, start), backward)
