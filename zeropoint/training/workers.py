"""Forward and backward passes on micro-batches, each on a thread of its own.

Threads that take whole micro-batches wait for one another far less than threads that share every
matmul. Gradients are summed in the order of the micro-batches, so timing never changes a result.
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
    """What an objective returns: sums over a micro-batch, and the `weight` to divide them by."""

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
        # Freeing a block this large raises glibc's mmap threshold, so that it reuses freed memory
        # and doesn't ask the system for each step's arrays.
        np.empty(30_000_000, np.uint8)
        self._pool = ThreadPoolExecutor(self.threads, "zeropoint")

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def evaluate(
        self, objective: Callable[[Any], Result], micro_batches: Sequence[Any]
    ) -> list[Result]:
        """Each micro-batch's result, without gradients. Any randomness is the same every time."""
        with no_grad():
            return self._map(
                lambda index: objective(micro_batches[index]), range(len(micro_batches)), [0]
            )

    def forward(
        self, function: Callable[[Any], Result], micro_batches: Mapping[int, Any], seed: list[int]
    ) -> dict[int, Result]:
        """Each micro-batch's result by its number, with the random numbers of `differentiate`."""
        numbers = list(micro_batches)
        results = self._map(lambda index: function(micro_batches[numbers[index]]), numbers, seed)
        return dict(zip(numbers, results, strict=True))

    def differentiate(
        self,
        objective: Objective,
        micro_batches: Mapping[int, Any],
        params: Sequence[Tensor],
        seed: list[int],
    ) -> dict[int, LossOutput]:
        """Each micro-batch's output by its number, which with `seed` fixes its random numbers.

        `.grad` of the `params` becomes that of the summed loss.
        """
        sums, numbers = {id(parameter): _OrderedSum() for parameter in params}, list(micro_batches)

        def work(index: int) -> LossOutput:
            output, unreached = objective(micro_batches[numbers[index]]), dict(sums)
            for leaf, terms in output.loss._gradients():
                if id(leaf) in unreached:
                    unreached.pop(id(leaf)).add(index, terms)
            for rest in unreached.values():
                rest.add(index, [])
            return output

        outputs = self._map(work, numbers, seed)
        for parameter in params:
            parameter.grad = sums[id(parameter)].total
        return dict(zip(numbers, outputs, strict=True))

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


def means(outputs: Sequence[LossOutput]) -> dict[str, float]:
    """The loss and each metric, per unit of weight."""
    totals: Counter[str] = Counter()
    for output in outputs:
        totals.update({"loss": output.loss.item(), **output.metrics})
    weight = sum(output.weight for output in outputs)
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
