"""A running average of the weights, which often does better than the latest ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.kernels.arrays import asarray, beside
from zeropoint.kernels.formats import dequantize
from zeropoint.nn.module import check_shapes
from zeropoint.optim.optimizer import Configurable, State

PREFIX = "average"  # of its keys in an Updater's state


class ModelAverager(Configurable):
    """The mean of the weights after each of the last `window` updates, or their EMA.

    A window keeps that many copies of the weights. With `decay` there is one, which starts as
    the first weights seen, and then average = decay * average + (1 - decay) * weights.
    """

    def __init__(self, *, window: int | None = None, decay: float | None = None) -> None:
        if (window is None) == (decay is None):
            raise ZeroPointError("Give ModelAverager either window= or decay=.")
        self.window = None if window is None else checks.integer("window", window)
        self.decay = None if decay is None else checks.number("decay", decay, below=1)
        self._bind([])

    def _bind(self, params: list[Tensor]) -> None:
        """Start afresh on these parameters. An Updater does this."""
        self.params, self.count, self._is_applied = params, 0, False
        self._copies: dict[int, np.ndarray] = {}  # by parameter's index: (window or 1, *shape)

    def _update(self) -> None:
        """Add the current weights to the average."""
        for index, copies in self._tracked().items():
            values = dequantize(self.params[index].data)
            if self.decay is None or not self.count:
                copies[self.count % len(copies)] = values
            else:
                copies += (1 - self.decay) * (values - copies)
        self.count += 1

    def _check_not_applied(self) -> None:
        """Raise inside `applied`, where an update would be undone."""
        if self._is_applied:
            raise ZeroPointError("Weights can't be updated inside `with averager.applied():`.")

    def _averages(self) -> dict[int, np.ndarray]:
        """The average of each trained parameter, by its index. Empty before any update."""
        tracked = self._copies if self.count else {}
        return {index: asarray(x[: self.count].mean(axis=0)) for index, x in tracked.items()}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the parameters their averages inside this block. Before any update, do nothing."""
        averages = self._averages()
        originals, was_applied = {i: self.params[i].data for i in averages}, self._is_applied
        try:
            self._is_applied = True
            for index, values in averages.items():
                self.params[index].data = values
            yield
        finally:
            self._is_applied = was_applied
            for index, values in originals.items():
                self.params[index].data = values

    def _arrays(self, labels: Sequence[str] | None = None) -> State:
        """The state itself, not a copy, with `labels` for the parameters in place of numbers."""
        copies = {_key(index, labels): array for index, array in self._tracked().items()}
        return {PREFIX: np.array(self.count, np.int64), **copies}

    def _check_arrays(self, arrays: State, labels: Sequence[str] | None = None) -> None:
        """Raise unless `_load_arrays` can take these."""
        expected: dict[str, tuple[int, ...]] = {
            _key(index, labels): (self.window or 1, *parameter.shape)
            for index, parameter in enumerate(self.params)
            if parameter.requires_grad or _key(index, labels) in arrays
        }
        found = {key: array.shape for key, array in arrays.items()}
        check_shapes({PREFIX: ()} | expected, found, "The state is not that of this ModelAverager")

    def _load_arrays(self, arrays: State, labels: Sequence[str] | None = None) -> None:
        """The inverse of `_arrays`."""
        self._check_arrays(arrays, labels)
        keys = {index: _key(index, labels) for index in range(len(self.params))}
        self._copies = {
            i: beside(arrays[key], self.params[i].data) for i, key in keys.items() if key in arrays
        }
        self.count = int(arrays[PREFIX])

    def _tracked(self) -> dict[int, np.ndarray]:
        """The copies of each parameter that is or was trained. They start as its current value."""
        for index, parameter in enumerate(self.params):
            if parameter.requires_grad and index not in self._copies:
                self._copies[index] = np.stack([dequantize(parameter.data)] * (self.window or 1))
        return self._copies


def _key(index: int, labels: Sequence[str] | None) -> str:
    return f"{PREFIX}.{labels[index] if labels else index}"
