"""Texts as a batch of token ids: encoding, truncation and padding."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.text.tokenizer import Tokenizer


def as_texts(texts: str | Iterable[str]) -> list[str]:
    """The caller's texts as a list. One string is one text."""
    if isinstance(texts, str):
        return [texts]
    if isinstance(texts, Mapping | bytes | PathLike) or not isinstance(texts, Iterable):
        raise ZeroPointError(f"The texts must be a list of strings, not {type(texts).__name__}.")
    items = list(texts)
    for number, item in enumerate(items, start=1):
        if not isinstance(item, str):
            raise ZeroPointError(f"Text {number} must be a string, but is {item!r:.60}.")
    return items


def cut(ids: list[int], limit: int) -> list[int]:
    """At most `limit` ids. The marker that ends a text stays."""
    return ids if len(ids) <= limit else [*ids[: limit - 1], ids[-1]]


def encode_each(tokenizer: Tokenizer, texts: Iterable[str], limit: int) -> list[list[int]]:
    """The ids of each text, cut to `limit` with a notice that counts those that were."""
    rows, too_long = [], []
    for number, text in enumerate(texts, start=1):
        if not (ids := tokenizer.encode(text)):
            raise ZeroPointError(f"Text {number} has no tokens, not even markers. Leave it out.")
        if len(ids) > limit:
            too_long.append(number)
        rows.append(cut(ids, limit))
    if too_long:
        notice(
            f"Cut {len(too_long):,} of {len(rows):,} texts to this model's length of {limit} "
            f"tokens (the first is text {too_long[0]})."
        )
    return rows


Ids = Sequence[int] | np.ndarray


def padded(rows: Sequence[Ids], fill: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The rows as one array (batch, time), and a mask that is False for padding."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, fill, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask
