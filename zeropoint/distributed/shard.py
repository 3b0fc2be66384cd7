"""An optimizer's work and state, sharded across ranks.

The trained weights are laid end to end and cut into a shard for each rank. In a step, a rank gets
everyone's gradients for its shard (all_to_all), updates it, and sends out the new values
(all_gather). That moves as many bytes as an all-reduce. Gradients are added here, in the order of
the ranks, so a result doesn't depend on the MPI library or on where the ranks run.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.distributed.group import ProcessGroup
from zeropoint.optim.optimizer import WHOLE, Optimizer, Share, State

BUCKET_SIZE = 1 << 21  # the numbers in one exchange, over all ranks

Rows = slice | EllipsisType


class Segment(NamedTuple):
    """The numbers at `source` in the flattened parameter `number` go to `place` in a bucket."""

    number: int
    source: slice
    place: slice


def shard_optimizer(optimizer: Optimizer, ranks: ProcessGroup) -> None:
    """Give each rank its shard of rank 0's optimizer state, and all of rank 0's weights."""
    share = optimizer._share
    if isinstance(share, Shard) and share.ranks is ranks and share.trained == _trained(optimizer):
        return
    share.join()
    if ranks.size > 1:
        optimizer._share = Shard(optimizer, ranks)


class Shard(Share):
    """One rank's shard. Only an `elementwise` rule lets it end inside a parameter."""

    def __init__(self, optimizer: Optimizer, ranks: ProcessGroup) -> None:
        self.optimizer, self.ranks, self.trained = optimizer, ranks, _trained(optimizer)
        params = {index: optimizer.params[index] for index in self.trained}
        may_cut = hasattr(optimizer.apply, "is_elementwise")
        self._shards = _shards(params, ranks.size, may_cut)
        self._own = self._shards[ranks.rank]
        width = max(min(BUCKET_SIZE, sum(p.size for p in params.values())) // ranks.size, 1)
        segments = [_buckets(params, shard, width) for shard in self._shards]
        # For each exchange, each rank's segments.
        self._buckets = [
            [own[number] if number < len(own) else [] for own in segments]
            for number in range(max(map(len, segments)))
        ]
        dtype = np.result_type(*{p.dtype for p in params.values()})
        self._sent, self._received = np.zeros((2, ranks.size, width), dtype)
        self._scatter()

    def rows(self, index: int) -> Rows:
        return self._own.get(index, ...)

    def gradients(self, params: Sequence[Tensor]) -> list[np.ndarray]:
        found = ((params[index].grad, rows) for index, rows in self._own.items())
        return [gradient[rows] for gradient, rows in found if gradient is not None]

    def reduce(self, params: Sequence[Tensor], weight: float) -> None:
        ranks = self.ranks
        here = [index for index in self.trained if params[index].grad is not None]
        # A parameter that no rank reached keeps no gradient, and so is not updated.
        for index in set().union(*ranks.gather("adding gradients", here)).difference(here):
            if index in self._own:
                params[index].grad = np.zeros_like(params[index].data, order="C")
        flat = {i: x.reshape(-1) for i in self.trained if (x := params[i].grad) is not None}
        others = [rank for rank in range(ranks.size) if rank != ranks.rank]
        for bucket in self._buckets:
            for rank in others:
                for index, source, place in bucket[rank]:
                    self._sent[rank, place] = flat[index][source] if index in flat else 0
            sizes = _sizes(bucket)
            ranks.all_to_all(self._sent, sizes, self._received, sizes[ranks.rank])
            for index, source, place in bucket[ranks.rank]:
                if index in flat:
                    total = flat[index][source]
                    for rank in others:
                        total += self._received[rank, place]
                    total /= weight
        for index in self.trained:
            if index not in self._own:
                params[index].grad = None

    def total(self, value: float) -> float:
        return sum(self.ranks.gather("clipping gradients", value))

    def spread(self) -> None:
        ranks, rows = self.ranks, self._sent
        flat = {index: self._values(index).reshape(-1) for index in self.trained}
        ranks.gather("sending out weights", None)
        for bucket in self._buckets:
            for index, source, place in bucket[ranks.rank]:
                rows[ranks.rank, place] = flat[index][source]
            ranks.all_gather(rows, _sizes(bucket))
            for rank, segments in enumerate(bucket):
                for index, source, place in segments if rank != ranks.rank else ():
                    flat[index][source] = rows[rank, place]

    @contextmanager
    def gathered(self) -> Iterator[None]:
        optimizer, own = self.optimizer, self.optimizer.states
        whole = self._collect(everywhere=False)
        if self.ranks.rank == 0:
            optimizer._share, optimizer.states = WHOLE, whole
        try:
            yield
        finally:
            optimizer._share, optimizer.states = self, own

    def join(self) -> None:
        self.optimizer._share, self.optimizer.states = WHOLE, self._collect(everywhere=True)

    def _scatter(self) -> None:
        optimizer, ranks = self.optimizer, self.ranks
        facts = optimizer.t, optimizer.lr, set(optimizer.states)
        optimizer.t, optimizer.lr, stored = ranks.gather("sharding the optimizer", facts)[0]
        for index in self.trained:
            ranks.broadcast(self._values(index))
        own = self._of_frozen()
        for rank, shard in enumerate(self._shards):
            for index, rows in shard.items():
                if index not in stored or ranks.rank not in (0, rank):
                    continue
                if ranks.rank == 0:
                    state = {name: x[rows].copy() for name, x in optimizer.states[index].items()}
                else:
                    state = self._blank(index, rows)
                for name in sorted(state):
                    ranks.send(state[name], 0, rank)
                if rank == ranks.rank:
                    own[index] = state
        optimizer.states = own

    def _collect(self, everywhere: bool) -> dict[int, State]:
        """The whole state, on rank 0 or on every rank."""
        ranks, states = self.ranks, self.optimizer.states
        ranks.gather("collecting the optimizer's state", None)
        collects, whole = everywhere or ranks.rank == 0, self._of_frozen()
        for rank, shard in enumerate(self._shards):
            for index, rows in shard.items() if collects or rank == ranks.rank else ():
                if collects and index not in whole:
                    whole[index] = self._blank(index, ...)
                own = (states.get(index) or self._blank(index, rows)) if rank == ranks.rank else {}
                for name in sorted(own or whole.get(index, {})):
                    part = whole[index][name][rows] if collects else np.array(own[name], order="C")
                    if collects and own:
                        part[...] = own[name]
                    if everywhere:
                        ranks.broadcast(part, rank)
                    else:
                        ranks.send(part, rank, 0)
        return whole

    def _of_frozen(self) -> dict[int, State]:
        """The state of parameters that were trained earlier, which every rank keeps."""
        trained = set(self.trained)
        return {i: state for i, state in self.optimizer.states.items() if i not in trained}

    def _blank(self, index: int, rows: Rows) -> State:
        state = self.optimizer.new_state(self._values(index)[rows])
        return {name: np.asarray(array, order="C") for name, array in state.items()}

    def _values(self, index: int) -> np.ndarray:
        parameter = self.optimizer.params[index]
        parameter.data = np.asarray(parameter.data, order="C")
        return parameter.data


def _trained(optimizer: Optimizer) -> list[int]:
    return [index for index, parameter in enumerate(optimizer.params) if parameter.requires_grad]


def _shards(params: dict[int, Tensor], count: int, may_cut: bool) -> list[dict[int, Rows]]:
    """For each of `count` ranks, its rows of each parameter that it has any of."""
    shards: list[dict[int, Rows]] = [{} for _ in range(count)]
    borders = np.linspace(0, sum(p.size for p in params.values()), count + 1)[1:-1]
    start = 0
    for index, parameter in params.items():
        parts = len(parameter) if may_cut and parameter.ndim and parameter.size else 1
        inner = np.rint((borders - start) / max(parameter.size, 1) * parts).clip(0, parts)
        cuts = [0, *map(int, inner), parts]
        for shard, first, last in zip(shards, cuts, cuts[1:], strict=False):
            if first < last:
                shard[index] = ... if last - first == parts else slice(first, last)
        start += parameter.size
    return shards


def _buckets(params: dict[int, Tensor], shard: dict[int, Rows], width: int) -> list[list[Segment]]:
    """One rank's shard, in parts of `width` numbers."""
    buckets: list[list[Segment]] = []
    filled = width
    for index, rows in shard.items():
        start, stop = 0, params[index].size
        if isinstance(rows, slice):
            row_size = stop // len(params[index])
            start, stop = rows.start * row_size, rows.stop * row_size
        while start < stop:
            if filled == width:
                buckets.append([])
                filled = 0
            size = min(stop - start, width - filled)
            buckets[-1].append(
                Segment(index, slice(start, start + size), slice(filled, filled + size))
            )
            start, filled = start + size, filled + size
    return buckets


def _sizes(bucket: list[list[Segment]]) -> list[int]:
    return [segments[-1].place.stop if segments else 0 for segments in bucket]
