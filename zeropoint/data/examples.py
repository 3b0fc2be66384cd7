"""Tokenized examples, read from memory-mapped files."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.functional.losses import IGNORED

RUNNING_TEXT = -1

# One entry an example. `row` numbers the row that it came from, or is RUNNING_TEXT.
INDEX_ENTRY = np.dtype(
    [("start", "<i8"), ("row", "<i8"), ("bytes", "<i8"), ("length", "<i4"), ("targets", "<i4")]
)
TOKEN = np.dtype("<i4")


class Example(NamedTuple):
    """Ids and labels of one length, and the UTF-8 bytes of text that the targets cover."""

    ids: np.ndarray
    labels: np.ndarray
    byte_count: int

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.labels[1:] != IGNORED))


class Examples:
    """A sequence of `(ids, labels)`. Labels are not shifted, and are -100 where no loss applies.

    `fingerprint` is a hash of the tokenized content, whatever file or encoding it came from.
    """

    def __init__(self, tokens: np.ndarray, index: np.ndarray, fingerprint: str) -> None:
        self._tokens = tokens  # (total, 2): an id and its label.
        self._index = index
        self.fingerprint = fingerprint

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        entry = self._index[position]
        tokens = self._tokens[entry["start"] : entry["start"] + entry["length"]]
        return np.array(tokens[:, 0], dtype=np.int32), np.array(tokens[:, 1], dtype=np.int32)

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each example."""
        return np.asarray(self._index["length"])

    @property
    def target_count(self) -> int:
        """The number of tokens that the loss covers."""
        return int(self._index["targets"].sum(dtype=np.int64))

    @property
    def byte_count(self) -> int:
        """The UTF-8 bytes of the text that the targets cover, for bits per byte."""
        return int(self._index["bytes"].sum())

    def split(self, fraction: float, seed: int) -> tuple[Examples, Examples]:
        """Training and validation parts: the end of running text, and a seeded choice of rows.

        Validation is empty if `fraction` is 0, or if there is only one row or window to share.
        """
        if not 0 <= fraction < 1:
            raise ZeroPointError(
                f"The validation fraction must be at least 0 and less than 1, not {fraction}."
            )
        rows = self._index["row"]
        windows = np.flatnonzero(rows == RUNNING_TEXT)
        numbers = np.unique(rows[rows != RUNNING_TEXT])
        chosen = np.random.default_rng(seed).permutation(numbers)[: _share(len(numbers), fraction)]
        held_out = np.isin(rows, chosen)
        held_out[windows[len(windows) - _share(len(windows), fraction) :]] = True
        return self._select(~held_out), self._select(held_out)

    def _select(self, mask: np.ndarray) -> Examples:
        if mask.all():
            return self
        digest = hashlib.sha256(self.fingerprint.encode() + np.packbits(mask).tobytes())
        return Examples(self._tokens, self._index[mask], digest.hexdigest())


def _share(count: int, fraction: float) -> int:
    """How many of `count` to hold out: at least one if asked, and never all."""
    if fraction == 0 or count < 2:
        return 0
    return min(max(round(count * fraction), 1), count - 1)
