"""Batches, how they are cut into micro-batches, and the memory that those need."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from zeropoint.base import machine
from zeropoint.base.checks import option
from zeropoint.base.threads import thread_count
from zeropoint.distributed.group import ProcessGroup
from zeropoint.nn import Module, Parameter
from zeropoint.optim import Optimizer

_PROCESS_BYTES = 250_000_000  # Python, the libraries and a tokenizer


class Batches(Protocol):
    """A source of batches. Only the objective looks inside one."""

    def epoch(self, number: int, start: int = 0) -> Iterator[Any]:
        """The batches of an epoch from index `start` on. They must be the same every time."""

    def divide(self, batches: Sequence[Any], threads: int) -> Sequence[Any]:
        """The same examples as micro-batches, for `threads` threads to work on in parallel."""


class RowBatches:
    """Batches of row numbers, for rows of these `lengths`, shuffled unless `seed` is None.

    A micro-batch holds rows of similar length, and about `max_tokens` at most unless one row has
    more. So padding is rare, and the memory that a step needs doesn't grow with the batch.
    """

    def __init__(
        self, lengths: np.ndarray, batch_size: int, seed: int | None, max_tokens: int
    ) -> None:
        self.lengths, self.batch_size = lengths, batch_size
        self.seed, self.max_tokens = seed, max_tokens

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
        count = threads * -(-int(ends[-1]) // (self.max_tokens * threads))
        # Cut the tokens into equal parts, and put each row in the part where its middle lies.
        parts = (ends - lengths / 2) * count // ends[-1]
        groups = np.split(rows, np.flatnonzero(np.diff(parts)) + 1)
        return [micro_batch for group in groups for micro_batch in self._bounded(group)]

    def _bounded(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Cut again where a long row would have many short ones padded to its length."""
        while len(rows):
            most = max(2 * self.max_tokens // int(self.lengths[rows[0]]), 1)
            yield rows[:most]
            rows = rows[most:]


def micro_batch_tokens(token_bytes: int) -> int:
    """The tokens in a micro-batch: about 300 MB of them, and enough to be quick."""
    return max(300_000_000 // token_bytes, 256)


@dataclass(frozen=True)
class Footprint:
    """What a task will train, and what a step of it holds."""

    trained: Sequence[Parameter]  # of those that the model has now
    new_weights: int  # of an adapter that it is yet to get
    token_bytes: int  # the memory that a token takes while its gradient is computed
    thread_bytes: int  # and what each thread needs besides


class Memory(NamedTuple):
    """The bytes that a rank needs for a step."""

    held: int  # the weights, as they are now
    added: int  # gradients, optimizer state, and weights that are new or widened
    activations: int  # at their most

    @property
    def total(self) -> int:
        return sum(self) + _PROCESS_BYTES

    def fits(self, ranks: ProcessGroup) -> bool:
        free = machine.free_memory()
        return free is None or (self.added + self.activations) * ranks.on_host <= free

    def require(self, ranks: ProcessGroup) -> None:
        """Refuse a run that can't fit even if its activations were overestimated."""
        machine.require_memory(
            (self.added + self.activations // 2) * ranks.on_host,
            "This run" + f", with {ranks.on_host} rank(s) on this machine," * (ranks.size > 1),
            f"Try {option('lora', 8)}, {option('recompute', True)}, a shorter "
            f"{option('seq_len')} or a smaller model.",
        )


def step_memory(
    model: Module,
    footprint: Footprint,
    optimizer: Optimizer,
    lengths: np.ndarray,
    ranks: ProcessGroup,
) -> Memory:
    """For a step on rows of these `lengths`."""
    held = sum(p.data.nbytes for p in model.parameters())
    frozen = held - sum(p.data.nbytes for p in footprint.trained)
    trained = footprint.new_weights + sum(p.size for p in footprint.trained)
    probe = np.zeros((64, 64), np.float32)
    state = sum(array.size for array in optimizer.new_state(probe).values()) / probe.size
    copies = 2 + state / ranks.size  # weights, gradients and optimizer state
    persistent = frozen + int(4 * trained * copies)

    threads = min(thread_count(), len(lengths))
    most = max(micro_batch_tokens(footprint.token_bytes), int(lengths.max()))
    tokens = min(threads * most, int(lengths.sum()))
    activations = tokens * footprint.token_bytes + threads * footprint.thread_bytes
    return Memory(held, persistent - held, activations)
