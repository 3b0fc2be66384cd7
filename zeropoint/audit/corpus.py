"""Documents: reading them, splitting them, and cutting sequences out of them."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.data import Data
from zeropoint.data.loading import read_documents
from zeropoint.text.tokenizer import Tokenizer

PYTHON_DOCS = Path("/usr/share/doc/python3.11/html/_sources")  # of Debian's python3.11-doc
OVERLAP_WORDS = 13
_FEWEST_DOCUMENTS = 10


class Corpus:
    """A tenth of the documents to validate on, a tenth to test on, and the rest to train on."""

    def __init__(self, data: Data) -> None:
        documents = read_documents(data)
        self.is_cut = len(documents) < _FEWEST_DOCUMENTS
        if self.is_cut:
            notice(f"Fewer than {_FEWEST_DOCUMENTS} documents can't be split fairly: cutting them.")
            text = "\n".join(documents)
            size = len(text) // _FEWEST_DOCUMENTS + 1
            documents = [text[start : start + size] for start in range(0, len(text), size)]
        # Sorting by hash shuffles, and makes the split independent of the files' names and order.
        documents = sorted(set(documents), key=digest)
        share = max(len(documents) // 10, 1)
        self.test, self.validation = documents[:share], documents[share : 2 * share]
        self.train = documents[2 * share :]

    def facts(self) -> dict[str, Any]:
        """What the audit needs to know of the split."""
        parts = {"train": self.train, "validation": self.validation, "test": self.test}
        known = {gram for document in self.train for gram in _grams(document)}
        facts: dict[str, Any] = {"is_cut": self.is_cut}
        for name, documents in parts.items():
            facts[name] = {
                "documents": [digest(document) for document in documents],
                "bytes": sum(len(document.encode()) for document in documents),
            }
            if name != "train":
                found = [[gram in known for gram in _grams(document)] for document in documents]
                facts[name]["overlap"] = sum(map(sum, found)) / max(sum(map(len, found)), 1)
        return facts


def digest(*parts: str | np.ndarray) -> str:
    """The start of a SHA-256 of texts and arrays."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part.encode() if isinstance(part, str) else part.tobytes())
    return hashed.hexdigest()[:16]


def encode(tokenizer: Tokenizer, documents: Iterable[str]) -> list[np.ndarray]:
    """The ids of each document."""
    return [np.array(tokenizer.encode(d, add_special_tokens=False), np.int64) for d in documents]


def sequences(documents: Sequence[np.ndarray], length: int, most: int | None = None) -> np.ndarray:
    """Sequences (count, length) that neither overlap nor cross documents.

    Where there are more than `most`, each document gives its first before any gives its second.
    """
    places = [
        (start, number)
        for number, ids in enumerate(documents)
        for start in range(0, len(ids) - length + 1, length)
    ]
    if not places:
        raise ZeroPointError(
            f"The comparison needs documents of at least {length:,} tokens, and in one part of the "
            f"data the longest has {max(map(len, documents), default=0):,}. Give more long texts."
        )
    return np.array([documents[n][start : start + length] for start, n in sorted(places)[:most]])


def _grams(text: str) -> list[int]:
    words = text.lower().split()
    starts = range(len(words) - OVERLAP_WORDS + 1)
    return [hash(tuple(words[start : start + OVERLAP_WORDS])) for start in starts]
