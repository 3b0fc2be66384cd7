"""Which rank takes which pieces of a batch, and what ranks need to stay alike."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from zeropoint.distributed.group import ProcessGroup
from zeropoint.nn import BatchNormalization, Module

Result = TypeVar("Result")


class DataParallel:
    """Deals pieces in turn to the `threads` of all ranks, given the number that this one has."""

    def __init__(self, ranks: ProcessGroup, threads: int) -> None:
        self.ranks, counts = ranks, ranks.gather("counting threads", threads)
        self.threads = sum(counts)
        # Every rank gets a piece before any gets two.
        seats = sorted((turn, rank) for rank, count in enumerate(counts) for turn in range(count))
        self._is_ours = [rank == ranks.rank for _, rank in seats]

    def ours(self, pieces: Sequence[Any], first: int = 0) -> dict[int, Any]:
        """This rank's pieces by their numbers, which start at `first`."""
        return {n: x for n, x in enumerate(pieces, first) if self._is_ours[n % self.threads]}

    def collect(self, what: str, results: Mapping[int, Result]) -> list[Result]:
        """The results of every rank, in the order of their pieces."""
        every = {n: x for part in self.ranks.gather(what, results) for n, x in part.items()}
        return [every[number] for number in sorted(every)]


class RunningStatistics:
    """Those of a model's batch norms, which each rank changes by its own rows."""

    def __init__(self, model: Module, ranks: ProcessGroup) -> None:
        parts = [part for _, part in model.named_modules()] if ranks.size > 1 else []
        norms = [part for part in parts if isinstance(part, BatchNormalization) and part.built]
        self._ranks = ranks
        self._params = [p for norm in norms for p in (norm.moving_mean, norm.moving_variance)]

    def average(self, weight: float) -> None:
        """Give all ranks the mean, in which this one's count by `weight`."""
        if self._params:
            own = weight, [parameter.data for parameter in self._params]
            weights, arrays = zip(*self._ranks.gather("averaging statistics", own), strict=True)
            for parameter, *each in zip(self._params, *arrays, strict=True):
                # Averaging the differences leaves a frozen layer's exactly as they are.
                parameter.data[...] = each[0] + np.average(np.array(each) - each[0], 0, weights)


def weight_checksum(model: Module) -> int:
    """Of every weight's name, shape and values, and of whether it is trained."""
    total = 0
    for name, parameter in model.named_parameters():
        total = zlib.crc32(f"{name}{parameter.shape}{parameter.requires_grad}".encode(), total)
        total = zlib.crc32(np.ascontiguousarray(parameter.data, np.float32).data, total)
    return total
