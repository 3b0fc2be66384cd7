"""A loss that compares the rows of a batch, when those lie in several micro-batches and ranks.

This is gradient caching (Gao et al., 2021). Every micro-batch is encoded, all ranks get all the
features, and each finds the same loss and its gradient by those features. A micro-batch then takes
its own part of that gradient back through the network, so how a batch is cut changes nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from zeropoint.autograd import Tensor, no_grad, record
from zeropoint.distributed.data_parallel import DataParallel
from zeropoint.kernels.arrays import asarray
from zeropoint.training.workers import LossOutput, Objective, Workers


@dataclass(frozen=True)
class CoupledLoss:
    """An `Objective` on arrays of row numbers, in two stages."""

    encode: Callable[[np.ndarray], Tensor]  # rows to their features, (any number, width)
    compare: Callable[[Tensor, np.ndarray], LossOutput]  # the features of these rows to the loss

    def __call__(self, rows: np.ndarray) -> LossOutput:
        return self.compare(self.encode(rows), rows)


def by_micro_batch(
    objective: Objective,
    micro_batches: Sequence[Any],
    local: Mapping[int, Any],
    workers: Workers,
    parallel: DataParallel,
    seed: list[int] | None = None,
) -> Objective:
    """An objective that gives each of the `local` micro-batches its share of the loss on them all.

    Only a `CoupledLoss` needs any change for that. With the `seed` of a step, it has a gradient.
    """
    if not isinstance(objective, CoupledLoss):
        return objective
    # A graph for each thread is what any step holds. With more, each is made again in its turn.
    keeps_graphs = seed is not None and len(local) <= workers.threads
    with nullcontext() if keeps_graphs else no_grad():
        encoded = workers.forward(objective.encode, local, seed or [0])
    parts = parallel.gather("comparing a batch", {n: x.data for n, x in encoded.items()})
    features = Tensor(np.concatenate(parts), requires_grad=True)
    with np.errstate(all="ignore"):
        whole = objective.compare(features, every_row := np.concatenate(micro_batches))
        if seed is not None:
            whole.loss.backward()
    starts = np.cumsum([0, *map(len, parts)])
    places = {id(rows): place for place, rows in enumerate(micro_batches)}
    kept = {id(local[number]): own for number, own in encoded.items()}

    def share(rows: np.ndarray) -> LossOutput:
        place, fraction = places[id(rows)], len(rows) / len(every_row)
        own = kept.pop(id(rows)) if keeps_graphs or seed is None else objective.encode(rows)

        def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
            assert features.grad is not None
            return (gradient * features.grad[starts[place] : starts[place + 1]],)

        loss = record(asarray(whole.loss.data * fraction), (own,), backward)
        metrics = {name: total * fraction for name, total in whole.metrics.items()}
        return LossOutput(loss, whole.weight * fraction, metrics, round(whole.count * fraction))

    return share
