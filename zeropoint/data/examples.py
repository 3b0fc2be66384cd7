"""Tokenized examples, kept in memory-mapped files so that memory doesn't grow with the data."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import IO, NamedTuple

import numpy as np

from zeropoint.base.errors import ZeroPointError, printable
from zeropoint.functional.losses import IGNORED
from zeropoint.text.tokenizer import Tokenizer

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
        return int(np.count_nonzero(self.labels[1:] >= 0))


@dataclass
class Taught:
    """What a model that learns some examples must keep, so that generation agrees with them."""

    end_ids: set[int] = field(default_factory=set)  # the tokens that end answers
    templates: dict[str, str] = field(default_factory=dict)  # by name, with the tool convention


class Examples:
    """A sequence of `(ids, labels)`. Labels are not shifted, and are -100 where no loss applies.

    `fingerprint` is a hash of the tokenized content, whatever file or encoding it came from.
    """

    def __init__(self, tokens: np.ndarray, index: np.ndarray, fingerprint: str) -> None:
        self._tokens = tokens  # (total, 2): an id and its label.
        self._index = index
        self.fingerprint, self.taught = fingerprint, Taught()
        self.kinds: list[list[int]] = []  # for each kind of row, the numbers of the first few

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

    def one_of_each_kind(self) -> list[int]:
        """The position of the first example of each kind of row."""
        found = (np.flatnonzero(np.isin(self._index["row"], rows)) for rows in self.kinds)
        return [int(positions[0]) for positions in found if len(positions)]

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
        part = Examples(self._tokens, self._index[mask], digest.hexdigest())
        part.taught, part.kinds = self.taught, self.kinds
        return part


def format_example(
    ids: np.ndarray, labels: np.ndarray, tokenizer: Tokenizer, most: int = 600
) -> str:
    """An example as text, with the learned tokens in [[ ]]. Long spans lose their middle."""
    spans, end, before = [], 0, ""
    for is_learned, group in groupby(labels != IGNORED):
        end += len(list(group))
        whole = tokenizer.decode(ids[:end], skip_special_tokens=False)
        text, before = whole[len(os.path.commonprefix([before, whole])) :], whole  # noqa: RUF071
        if len(text) > most:
            hidden = f" ...({len(text) - most // 2 * 2:,} more characters)... "
            text = text[: most // 2] + hidden + text[len(text) - most // 2 :]
        spans.append(f"[[{text}]]" if is_learned else text)
    return printable("".join(spans))


def _share(count: int, fraction: float) -> int:
    """How many of `count` to hold out: at least one if asked, and never all."""
    if fraction == 0 or count < 2:
        return 0
    return min(max(round(count * fraction), 1), count - 1)


def store(examples: Iterable[tuple[Example, int]]) -> Examples | None:
    """Write examples to disk as they come, each with the number of its row.

    Gives None if there are none. The files have no name, so they go however the process ends.
    """
    folder = _temporary_folder()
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


def _temporary_folder() -> str:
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
