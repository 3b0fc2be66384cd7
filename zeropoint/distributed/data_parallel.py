"""Data parallelism: which rank takes which micro-batches, and what keeps their models equal."""

import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.distributed.group import ProcessGroup, Value
from zeropoint.hub.layout import is_checkpoint_file
from zeropoint.hub.source import Source, open_source
from zeropoint.kernels.arrays import to_host
from zeropoint.nn import BatchNormalization, Module

_BLOCK_BYTES = 1 << 24


class DataParallel:
    """Assigns micro-batches round-robin to the threads of all ranks. This rank has `threads`."""

    def __init__(self, ranks: ProcessGroup, threads: int) -> None:
        self.ranks, counts = ranks, ranks.gather("counting threads", threads)
        self.threads = sum(counts)
        # Every rank gets a micro-batch before any gets two.
        order = sorted((turn, rank) for rank, count in enumerate(counts) for turn in range(count))
        self._is_local = [rank == ranks.rank for _, rank in order]

    def local(self, micro_batches: Sequence[Any], first: int = 0) -> dict[int, Any]:
        """This rank's micro-batches by their numbers, which start at `first`."""
        numbered = enumerate(micro_batches, first)
        return {n: x for n, x in numbered if self._is_local[n % self.threads]}

    def gather(self, what: str, results: Mapping[int, Value]) -> list[Value]:
        """The results of every rank, in the order of their micro-batches."""
        every = {n: x for part in self.ranks.gather(what, results) for n, x in part.items()}
        return [every[number] for number in sorted(every)]


class RunningStatistics:
    """The running statistics of a model's batch norms, which each rank updates from its rows."""

    def __init__(self, model: Module, ranks: ProcessGroup) -> None:
        parts = [part for _, part in model.named_modules()] if ranks.size > 1 else []
        norms = [part for part in parts if isinstance(part, BatchNormalization) and part.built]
        self._ranks = ranks
        self._params = [p for norm in norms for p in (norm.moving_mean, norm.moving_variance)]

    def average(self, weight: float) -> None:
        """Give all ranks the weighted mean. This rank's statistics have `weight`."""
        if self._params:
            own = weight, [parameter.data for parameter in self._params]
            weights, arrays = zip(*self._ranks.gather("averaging statistics", own), strict=True)
            for parameter, *each in zip(self._params, *arrays, strict=True):
                # Averaging the differences leaves a frozen layer's exactly as they are.
                parameter.data[...] = each[0] + np.average(np.array(each) - each[0], 0, weights)


def weight_checksum(model: Module) -> int:
    """A CRC of every weight's name, shape and values, and of whether it is trained."""
    total = 0
    for name, parameter in model.named_parameters():
        total = zlib.crc32(f"{name}{parameter.shape}{parameter.requires_grad}".encode(), total)
        total = zlib.crc32(np.ascontiguousarray(to_host(parameter.data), np.float32).data, total)
    return total


@contextmanager
def broadcast_checkpoint(
    ranks: ProcessGroup, find: Callable[[], Source | None], with_optimizer: bool = False
) -> Iterator[Source | None]:
    """The checkpoint that rank 0 finds, if any. The others get a copy that lasts for the block.

    Without `with_optimizer`, a copy lacks the optimizer's arrays.
    """
    if ranks.size == 1:
        yield find()
        return
    found: Source | None = None

    def describe() -> tuple[str, dict[str, int]] | None:
        nonlocal found
        found = find()
        return (found.name, _sizes(found, with_optimizer)) if found else None

    if (listing := ranks.on_rank_0("looking for a checkpoint", describe)) is None:
        yield None
        return
    name, sizes = listing
    with nullcontext("") if found else tempfile.TemporaryDirectory(prefix="zeropoint-") as folder:
        try:
            for file, size in sizes.items():
                _copy(ranks, found.path(file) if found else Path(folder, file), size)
        except OSError as error:
            raise ZeroPointError(
                f"Can't copy {name} to the other ranks: {error}. They keep it in their folder for "
                "temporary files, which TMPDIR sets."
            ) from error
        if found:  # The copies must not mix the files of two saves.
            found.check_unchanged()
        source = found or open_source(folder)
        source.name = name
        yield source


def _sizes(source: Source, with_optimizer: bool) -> dict[str, int]:
    names = source.files()
    names += [name + inner for name in names if name[-1] == "/" for inner in source.files(name)]
    wanted = [n for n in names if is_checkpoint_file(n) or (with_optimizer and _is_tensors(n))]
    kept = [name for name in wanted if with_optimizer or not name.startswith("optimizer")]
    return {name: source.path(name).stat().st_size for name in kept}


def _is_tensors(name: str) -> bool:
    return name.endswith(".safetensors") and "/" not in name


def _copy(ranks: ProcessGroup, path: Path, size: int) -> None:
    """From rank 0's `path` to that of each other rank."""
    if ranks.rank != 0:
        path.parent.mkdir(exist_ok=True)
    with path.open("rb" if ranks.rank == 0 else "wb") as file:
        for start in range(0, size, _BLOCK_BYTES):
            length = min(_BLOCK_BYTES, size - start)
            block = bytearray(file.read(length) if ranks.rank == 0 else length)
            ranks.gather("copying a checkpoint", None)
            ranks.broadcast(np.frombuffer(block, np.uint8))
            if ranks.rank != 0:
                file.write(block)
