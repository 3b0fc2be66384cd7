"""Where the loop gets its batches."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np


class Batches(Protocol):
    """A source of batches. Only the objective looks inside one."""

    def epoch(self, number: int, start: int = 0) -> Iterator[Any]:
        """The batches of an epoch from index `start` on. They must be the same every time."""

    def divide(self, batches: Sequence[Any], threads: int) -> Sequence[Any]:
        """The same examples as pieces that `threads` threads can work on side by side."""


class RowBatches:
    """Batches of row numbers, for rows of these `lengths`, shuffled unless `seed` is None.

    A piece holds rows of similar length, and about `piece_length` tokens at most unless one row
    has more. So padding is rare, and the memory that a step needs doesn't grow with the batch.
    """

    def __init__(
        self, lengths: np.ndarray, batch_size: int, seed: int | None, piece_length: int
    ) -> None:
        self.lengths, self.batch_size = lengths, batch_size
        self.seed, self.piece_length = seed, piece_length

    def __len__(self) -> int:
        return -(-len(self.lengths) // self.batch_size)

    def epoch(self, number: int, start: int = 0) -> Iterator[np.ndarray]:
        order = np.arange(len(self.lengths))
        if self.seed is not None:
            np.random.default_rng([self.seed, number]).shuffle(order)
        for first in range(start * self.batch_size, len(order), self.batch_size):
            yield order[first : first + self.batch_size]

    def divide(self, batches: Sequence[np.ndarray], threads: int) -> list[np.ndarray]:
        rows = np.concatenate(batches)
        rows = rows[np.argsort(-self.lengths[rows].astype(np.int64), kind="stable")]
        lengths = self.lengths[rows]
        ends = lengths.cumsum()
        count = threads * -(-int(ends[-1]) // (self.piece_length * threads))
        # Cut the tokens into equal parts, and put each row in the part where its middle lies.
        parts = (ends - lengths / 2) * count // ends[-1]
        pieces = np.split(rows, np.flatnonzero(np.diff(parts)) + 1)
        return [part for piece in pieces for part in self._bounded(piece)]

    def _bounded(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Cut again where a long row would have many short ones padded to its length."""
        while len(rows):
            most = max(2 * self.piece_length // int(self.lengths[rows[0]]), 1)
            yield rows[:most]
            rows = rows[most:]


def micro_batch_tokens(token_bytes: int) -> int:
    """The tokens that a thread takes at once: about 300 MB of them, and enough to be quick."""
    return max(300_000_000 // token_bytes, 256)
