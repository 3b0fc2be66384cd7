"""Recurrent layers, for sequences of shape (batch, time, features)."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from zeropoint import functional as F
from zeropoint.autograd import Tensor, as_tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.functional.random import check_rate
from zeropoint.functional.recurrent import unroll
from zeropoint.kernels.numpy.recurrent import GRU_CELL, LSTM_CELL, Cell
from zeropoint.nn import initializers
from zeropoint.nn.core import Dense
from zeropoint.nn.initializers import Initializer, Shape
from zeropoint.nn.layer import SEQUENCE_AXES, Layer
from zeropoint.nn.masks import step_mask, with_mask
from zeropoint.nn.parameter import Parameter
from zeropoint.nn.regularizers import PenaltyLike
from zeropoint.nn.symbols import ShapeError, title
from zeropoint.nn.trees import leaves
from zeropoint.nn.weight_lists import Read


class _Packing:
    """Where the real steps of a batch lie when they are packed for `unroll`."""

    def __init__(self, mask: np.ndarray) -> None:
        self.batch, self.time = mask.shape
        counts = mask.cumsum(axis=1)  # of the real steps so far
        self.order = np.argsort(-mask.sum(axis=1), kind="stable")
        ranks = np.argsort(self.order)
        self.sizes = np.bincount(counts[mask])[1:]
        firsts = np.cumsum([0, self.batch, *self.sizes])
        self.latest = firsts[counts] + ranks[:, None]  # the row of the state that each step has
        self.sources = np.empty(self.sizes.sum(), np.intp)
        self.sources[self.latest[mask] - self.batch] = np.flatnonzero(mask)


class _Recurrent(Layer):
    """Gives its last h, or with `return_sequences` that of each step.

    With `return_state`, it gives a list of that and of each part of the last state. A masked step
    changes no state, and repeats the output before it.
    """

    _axes = SEQUENCE_AXES
    _masking = "reads"
    _neutral_keywords: ClassVar = {"activation": ("tanh",), "use_bias": (True,)}
    _cell: Cell

    def __init__(
        self,
        units: int,
        return_sequences: bool = False,
        kernel_initializer: "str | Initializer" = "glorot_uniform",
        recurrent_initializer: "str | Initializer" = "orthogonal",
        name: str | None = None,
        *,
        return_state: bool = False,
        go_backwards: bool = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        kernel_regularizer: PenaltyLike = None,
        recurrent_regularizer: PenaltyLike = None,
    ) -> None:
        super().__init__(name)
        if isinstance(return_sequences, str):  # Keras has the activation in this place.
            raise ZeroPointError(f"Give {type(self).__name__} all but its units by keyword.")
        self.units, self.return_sequences = checks.integer("units", units), return_sequences
        self.return_state, self.go_backwards = return_state, go_backwards
        self.dropout, self.recurrent_dropout = check_rate(dropout), check_rate(recurrent_dropout)
        self.projection = self._projection(kernel_initializer)
        self.weight_initializer = initializers.get(recurrent_initializer)
        self._regularize({"projection.weight": kernel_regularizer, "weight": recurrent_regularizer})

    def _projection(self, initializer: "str | Initializer") -> Dense:
        """The layer that gives the input's term in each gate."""
        return Dense(self._cell.terms * self.units, kernel_initializer=initializer)

    def build(self, input_shape: Shape) -> None:
        self.width, terms = self._width_of(input_shape), self.projection.units
        self.weight = self._add_matrix("weight", self.units, terms, self.weight_initializer)
        self.bias: Parameter | None = None  # of the state's term

    def forward(self, x: Tensor, initial_state: Any = None, mask: ArrayLike | None = None) -> Any:
        x = self._checked(x, self.width)
        if not x.shape[1]:
            raise ShapeError(f"{title(self)} takes at least one step, and got shape {x.shape}.")
        real, start = step_mask(x, mask), self._start(x, initial_state)
        if self.go_backwards:
            x, real = x[:, ::-1], None if real is None else real[:, ::-1]
        if (kept := self._dropout_mask(self.dropout, len(x), self.width)) is not None:
            x = x * kept[:, None]
        outputs, last = self._run_all(x, start) if real is None else self._run_real(x, start, real)
        state = [last[:, i : i + self.units] for i in range(0, last.shape[1], self.units)]
        result = state[0] if outputs is None else with_mask(outputs, real)
        return [result, *state] if self.return_state else result

    def _run_all(self, x: Tensor, start: Tensor) -> tuple[Tensor | None, Tensor]:
        """The output of each step if that is wanted, and the last state."""
        batch, time, _ = x.shape
        states = self._unroll(x.transpose(1, 0, 2).reshape(-1, self.width), [batch] * time, start)
        if not self.return_sequences:
            return None, states[-batch:]
        outputs = states[batch:, : self.units].reshape(time, batch, self.units)
        return outputs.transpose(1, 0, 2), states[-batch:]

    def _run_real(self, x: Tensor, start: Tensor, real: np.ndarray) -> tuple[Tensor | None, Tensor]:
        """The same, from the `real` steps alone."""
        packing = _Packing(real)
        steps = F.embedding(packing.sources, x.reshape(-1, self.width))
        states = self._unroll(steps, packing.sizes.tolist(), F.embedding(packing.order, start))
        last = F.embedding(packing.latest[:, -1], states)
        if not self.return_sequences:
            return None, last
        outputs = F.embedding(packing.latest, states[:, : self.units])
        has_begun = packing.latest >= len(x)
        return outputs if has_begun.all() else outputs * has_begun[..., None], last

    def _unroll(self, steps: Tensor, sizes: Sequence[int], start: Tensor) -> Tensor:
        kept = self._dropout_mask(self.recurrent_dropout, len(start), self.units)
        return unroll(
            self._cell, self.projection(steps), sizes, self.weight, self.bias, start, kept
        )

    def _start(self, x: Tensor, given: Any) -> Tensor:
        """The parts of the first state, side by side."""
        count, shape = self._cell.states, (len(x), self.units)
        if given is None:
            return Tensor(np.zeros((len(x), count * self.units), self.weight.dtype, like=x.data))
        is_list = isinstance(given, list | tuple) and all(np.ndim(part) == 2 for part in given)
        parts = [as_tensor(part) for part in (given if is_list else [given])]
        if (shapes := [part.shape for part in parts]) != [shape] * count:
            raise ShapeError(
                f"{title(self)} takes an initial_state of shapes {[shape] * count}, not {shapes}."
            )
        return F.concatenate(parts, axis=1)

    def _dropout_mask(self, rate: float, batch: int, width: int) -> np.ndarray | None:
        """One for each sequence, which all of its steps share."""
        if not (rate and self.training):
            return None
        return F.dropout(np.ones((batch, width), self.weight.dtype), rate).data


class GRU(_Recurrent):
    """A gated recurrent unit, with the equations of `F.gru`."""

    _cell = GRU_CELL

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.bias = self.add_weight("bias", (3 * self.units,), "zeros")

    def _keras_layout(self, read: Read) -> list[np.ndarray]:
        """Keras has the update gate first, and both biases in one matrix."""
        order = np.arange(3 * self.units).reshape(3, -1)[[1, 0, 2]].ravel()
        weights: list[Any] = [*self.projection.parameters(), self.weight, self.bias]
        kernel, bias, recurrent, recurrent_bias = (read(weight)[order].T for weight in weights)
        return [kernel, recurrent, np.stack([bias, recurrent_bias])]


class LSTM(_Recurrent):
    """A long short-term memory, whose state is h and c. With the gates' terms split in four:

    i, f, g, o = projection(x) + h @ weight.T
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    h = sigmoid(o) * tanh(c)
    """

    _cell = LSTM_CELL
    _neutral_keywords: ClassVar = _Recurrent._neutral_keywords | {"unit_forget_bias": (True,)}

    def _projection(self, initializer: "str | Initializer") -> Dense:
        return Dense(4 * self.units, None, True, initializer, _open_forget_gate)

    def _keras_layout(self, read: Read) -> list[np.ndarray]:
        kernel, bias = self.projection._keras_layout(read)
        return [kernel, read(self.weight).T, bias]


def _open_forget_gate(shape: Shape, rng: "np.random.Generator") -> np.ndarray:
    """An LSTM's first bias. It starts out remembering, so gradients reach far back."""
    return np.repeat(np.array([0, 1, 0, 0], np.float32), shape[0] // 4)


_MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "concat": lambda a, b: F.concatenate([a, b], axis=-1),
    "sum": operator.add,
    "mul": operator.mul,
    "ave": lambda a, b: (a + b) / 2,
}


class Bidirectional(Layer):
    """Runs a copy of a GRU or an LSTM in each direction, and merges their outputs.

    With `merge_mode=None` it gives both in a list. Masked steps give zeros. The states, given or
    returned, are the forward layer's and then the backward layer's.
    """

    _axes = SEQUENCE_AXES
    _masking = "reads"

    def __init__(
        self,
        layer: GRU | LSTM,
        merge_mode: str | None = "concat",
        *,
        backward_layer: GRU | LSTM | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        checks.instance("Bidirectional's layer", layer, _Recurrent, "a GRU or an LSTM")
        checks.instance("backward_layer", backward_layer, _Recurrent | None, "a GRU or an LSTM")
        if merge_mode is not None:
            checks.choice("merge_mode", merge_mode, _MERGES)
        self.merge_mode, self._input_shape = merge_mode and merge_mode.lower(), layer._input_shape
        ahead = self.forward_layer = copy.deepcopy(layer)
        behind = self.backward_layer = backward_layer or copy.deepcopy(layer)
        if backward_layer is None:
            behind.go_backwards = not ahead.go_backwards
        gives = operator.attrgetter("return_sequences", "return_state")
        if ahead.go_backwards == behind.go_backwards or gives(ahead) != gives(behind):
            raise ZeroPointError(
                "backward_layer must differ from layer in go_backwards, and agree with it in "
                "return_sequences and return_state."
            )

    def forward(self, x: Tensor, initial_state: Any = None, mask: ArrayLike | None = None) -> Any:
        x, starts = self._checked(x), [None, None]
        real = step_mask(x, mask) if self.forward_layer.return_sequences else None
        if initial_state is not None:
            count = self.forward_layer._cell.states
            starts = [initial_state[:count], initial_state[count:]]
        outputs, states = [], []
        for layer, start in zip((self.forward_layer, self.backward_layer), starts, strict=True):
            output, *state = leaves(layer(x, start, mask))
            if layer.return_sequences and layer.go_backwards:
                output = output[:, ::-1]
            outputs.append(output if real is None else output * real[..., None])
            states += state
        if self.merge_mode is not None:
            outputs = [_MERGES[self.merge_mode](*outputs)]
        results = [with_mask(output, real) for output in outputs] + states
        return results if len(results) > 1 else results[0]
