"""A Dataloader's batches for the training loop, and whether threads should share them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.keras.arrays import Batch, row_count, take_rows
from zeropoint.keras.dataloader import Dataloader, is_stream
from zeropoint.keras.scoring import Choices, Scoring
from zeropoint.keras.tracing import watching
from zeropoint.nn import Module
from zeropoint.nn.symbols import trial
from zeropoint.nn.trees import is_array, leaves

if TYPE_CHECKING:
    from zeropoint.keras.model import Model

# In numbers that layers give out. With fewer, threads mostly wait for Python's lock. With more,
# a piece no longer fits the CPU's cache.
SMALLEST_PIECE = 1 << 17
LARGEST_PIECE = 1 << 21


class Feed:
    """The batches of `loader`, shuffled if there is a `seed`, and the `objective` on them.

    Threads share a batch only if it `can_split` with no change in the result. `ranks` always do.
    """

    def __init__(
        self,
        model: Model,
        choices: Choices,
        loader: Dataloader,
        seed: int | None = None,
        ranks: int = 1,
    ) -> None:
        self.loader, self.seed, self._ranks = loader, seed, ranks
        data = first_rows(loader)
        self.objective = Scoring(model, choices, data)
        parts = [part for _, part in model.named_modules()]
        self.can_split = self.objective.per_example and all(part.per_example for part in parts)
        self._row_size = _row_size(model, parts, data) if self.can_split else 0

    def epoch(self, number: int, start: int = 0) -> Iterator[Batch]:
        return self.loader._epoch(number, start, self.seed)

    def divide(self, batches: Sequence[Batch], threads: int) -> list[Batch]:
        return [piece for batch in batches for piece in self._pieces(batch, threads)]

    def _pieces(self, batch: Batch, threads: int) -> list[Batch]:
        rows = row_count(batch)
        size = rows * self._row_size
        count = min(threads * -(-size // (threads * LARGEST_PIECE)), size // SMALLEST_PIECE, rows)
        # A layer that looks across the batch needs two rows to look at.
        least = min(self._ranks, rows if self.can_split else rows // 2)
        count = max(count - count % self._ranks, least)
        if count <= 1:
            return [batch]
        cuts = [rows * index // count for index in range(count + 1)]
        return [take_rows(batch, slice(*ends)) for ends in itertools.pairwise(cuts)]


def as_loader(x: Any, y: Any, batch_size: int | None, shuffle: bool = False) -> Dataloader:
    """The data that `fit`, `evaluate` or `predict` got. A bare iterator gives whole batches."""
    if isinstance(x, Dataloader):
        if y is not None or batch_size not in (None, x.batch_size):
            raise ZeroPointError("A Dataloader brings its own y and batch_size, so leave them out.")
        return x
    if is_stream(x):
        return Dataloader(x, y, batch_size, shuffle and batch_size is not None)
    return Dataloader(x, y, 32 if batch_size is None else batch_size, shuffle)


def first_rows(loader: Dataloader) -> Batch:
    """All that can be checked ahead: the whole of arrays, or a stream's first batch."""
    if (data := loader._arrays or next(loader._epoch(0), None)) is None:
        raise ZeroPointError("The iterator gave no examples.")
    return data


def _row_size(model: Model, parts: Sequence[Module], data: Batch) -> int:
    """The numbers that the layers give out for one example: a measure of its work."""
    sizes: list[int] = []

    def note(layer: Module, inputs: Any, result: Any) -> Any:
        sizes.extend(leaf.size for leaf in leaves(result) if is_array(leaf))
        return result

    with trial(model), watching(parts, note):
        model(take_rows(data, np.zeros(2, int))[0])
    return sum(sizes) // 2
