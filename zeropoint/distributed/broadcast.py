"""Lending a checkpoint that only the lead can read to the other ranks."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.distributed.group import ProcessGroup
from zeropoint.hub.layout import is_checkpoint_file
from zeropoint.hub.source import Source, open_source

_BLOCK_BYTES = 1 << 24


@contextmanager
def broadcast_checkpoint(
    ranks: ProcessGroup, find: Callable[[], Source | None], with_optimizer: bool = False
) -> Iterator[Source | None]:
    """The checkpoint that the lead finds, if any. The others get a copy that lasts for the block.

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

    if (listing := ranks.lead("looking for a checkpoint", describe)) is None:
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
    """From the lead's `path` to that of each other rank."""
    if not ranks.is_lead:
        path.parent.mkdir(exist_ok=True)
    with path.open("rb" if ranks.is_lead else "wb") as file:
        for start in range(0, size, _BLOCK_BYTES):
            length = min(_BLOCK_BYTES, size - start)
            block = bytearray(file.read(length) if ranks.is_lead else length)
            ranks.gather("copying a checkpoint", None)
            ranks.broadcast(np.frombuffer(block, np.uint8))
            if not ranks.is_lead:
                file.write(block)
