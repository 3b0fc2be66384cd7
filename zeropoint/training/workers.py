"""Running an objective on the pieces of a batch, a thread to a piece.

Threads that each take whole pieces wait for one another far less than threads that share every
matrix product. Sums are taken in the order of the pieces, so timing never changes a result.
"""

import contextvars
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from zeropoint.autograd import Tensor, no_grad
from zeropoint.autograd.graph import Terms, add_terms
from zeropoint.base.threads import thread_count, using_threads
from zeropoint.nn import seeded


@dataclass
class LossOutput:
    """What an objective returns: sums over a piece, and the `weight` that makes them means."""

    loss: Tensor
    weight: float
    metrics: dict[str, float] = field(default_factory=dict)
    count: int = 0  # the tokens or examples read, for the speed display

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank gets the numbers, without the graph."""
        return LossOutput, (Tensor(self.loss.data), self.weight, self.metrics, self.count)


Objective = Callable[[Any], LossOutput]
Result = TypeVar("Result")


class Workers:
    """A pool of threads, for use in a `with` block."""

    def __init__(self) -> None:
        self.threads = thread_count()
        # Once glibc has been given back a block this large, it keeps freed memory for reuse, and
        # doesn't fetch each step's arrays from the system afresh. No setting is changed.
        np.empty(30_000_000, np.uint8)
        self._pool = ThreadPoolExecutor(self.threads, "zeropoint")

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def evaluate(self, objective: Callable[[Any], Result], pieces: Sequence[Any]) -> list[Result]:
        """The outcome of each piece, without gradients. Any randomness is the same every time."""
        with no_grad():
            return self._map(lambda index: objective(pieces[index]), range(len(pieces)), [0])

    def differentiate(
        self,
        objective: Objective,
        pieces: Mapping[int, Any],
        params: Sequence[Tensor],
        seed: list[int],
    ) -> dict[int, LossOutput]:
        """The outcome of each piece by its number, which with `seed` fixes its random numbers.

        `.grad` of the `params` becomes that of the summed loss.
        """
        sums, numbers = {id(parameter): _OrderedSum() for parameter in params}, list(pieces)

        def work(index: int) -> LossOutput:
            outcome, unreached = objective(pieces[numbers[index]]), dict(sums)
            for leaf, terms in outcome.loss._gradients():
                if id(leaf) in unreached:
                    unreached.pop(id(leaf)).add(index, terms)
            for rest in unreached.values():
                rest.add(index, [])
            return outcome

        outcomes = self._map(work, numbers, seed)
        for parameter in params:
            parameter.grad = sums[id(parameter)].total
        return dict(zip(numbers, outcomes, strict=True))

    def _map(
        self, work: Callable[[int], Result], numbers: Sequence[int], seed: list[int]
    ) -> list[Result]:
        def run(index: int) -> Result:
            # The loop reports a loss that isn't finite, once, in place of NumPy's many warnings.
            with seeded([*seed, numbers[index]]), np.errstate(all="ignore"):
                return work(index)

        count = len(numbers)
        with using_threads(max(self.threads // max(count, 1), 1)):
            if count == 1 or self.threads == 1:
                return [run(index) for index in range(count)]
            tasks = [
                self._pool.submit(contextvars.copy_context().run, run, i) for i in range(count)
            ]
            return [task.result() for task in tasks]


def means(outcomes: Sequence[LossOutput]) -> dict[str, float]:
    """The loss and each metric, per unit of weight."""
    totals: Counter[str] = Counter()
    for outcome in outcomes:
        totals.update({"loss": outcome.loss.item(), **outcome.metrics})
    weight = sum(outcome.weight for outcome in outcomes)
    return {name: float(total / weight) for name, total in totals.items()}


class _OrderedSum:
    """Adds terms in the order of their numbers. One that comes early is kept until its turn."""

    def __init__(self) -> None:
        self.total: np.ndarray | None = None
        self._turn = 0
        self._early: dict[int, Terms] = {}
        self._lock = threading.Lock()

    def add(self, number: int, terms: Terms) -> None:
        with self._lock:
            self._early[number] = terms
            while self._turn in self._early:
                self.total = add_terms(self.total, self._early.pop(self._turn))
                self._turn += 1
