"""Writing examples to disk as they are made, so that memory doesn't grow with the data."""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from typing import IO

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.data.examples import INDEX_ENTRY, TOKEN, Example, Examples


def store(examples: Iterable[tuple[Example, int]]) -> Examples | None:
    """Cache examples, each with the number of its row. Gives None if there are none.

    The files have no name, so the system frees them however the process ends.
    """
    folder = cache_folder()
    try:
        with (
            tempfile.TemporaryFile(dir=folder) as tokens,
            tempfile.TemporaryFile(dir=folder) as index,
        ):
            fingerprint = _write(examples, tokens, index)
            if index.tell() == 0:
                return None
            return Examples(
                _map(tokens, TOKEN).reshape(-1, 2), _map(index, INDEX_ENTRY), fingerprint
            )
    except OSError as error:
        raise ZeroPointError(
            f"The tokenized data can't be written in {folder}: {error.strerror}. It takes 8 bytes "
            "a token. Free some space there, or set TMPDIR to a folder on another disk."
        ) from error


def cache_folder() -> str:
    """TMPDIR if it is set. Otherwise /var/tmp where possible, since /tmp is often held in RAM."""
    if chosen := os.environ.get("TMPDIR"):
        return chosen
    return "/var/tmp" if os.access("/var/tmp", os.W_OK | os.X_OK) else tempfile.gettempdir()


def _write(examples: Iterable[tuple[Example, int]], tokens: IO[bytes], index: IO[bytes]) -> str:
    digest, start = hashlib.sha256(), 0
    for example, row in examples:
        length = len(example.ids)
        pairs = np.column_stack([example.ids, example.labels]).astype(TOKEN)
        entry = (start, row, example.byte_count, length, example.target_count)
        for file, values in ((tokens, pairs), (index, np.array(entry, dtype=INDEX_ENTRY))):
            file.write(values.tobytes())
            digest.update(values.tobytes())
        start += length
    return digest.hexdigest()


def _map(file: IO[bytes], dtype: np.dtype) -> np.ndarray:
    """The mapping keeps the content alive after the file is closed."""
    file.flush()
    return np.memmap(file, dtype=dtype, mode="r")
