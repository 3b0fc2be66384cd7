"""Texts and pairs of texts as a batch of token ids: encoding, truncation and padding."""

import functools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.text.tokenizer import Tokenizer

Ids = Sequence[int] | np.ndarray
Pair = tuple[str, str]


class Tokens(NamedTuple):
    """A text or a pair, with its markers. Segment 1 starts at `second`, unless that is 0."""

    ids: Ids
    second: int = 0


def as_texts(texts: Any, pairs: bool = False) -> list[Any]:
    """The caller's texts as a list. One string is one text. An item may be one of `pairs`."""
    if isinstance(texts, str):
        return [texts]
    if isinstance(texts, Mapping | bytes | PathLike) or not isinstance(texts, Iterable):
        raise ZeroPointError(f"The texts must be a list of strings, not {type(texts).__name__}.")
    items = list(texts)
    for number, item in enumerate(items, start=1):
        is_pair = pairs and isinstance(item, tuple | list) and len(item) == 2
        if not all(isinstance(text, str) for text in (item if is_pair else [item])):
            wanted = "a string" + " or a pair of strings" * pairs
            raise ZeroPointError(f"Text {number} must be {wanted}, but is {item!r:.60}.")
    return items


class Fitter:
    """Makes a text or a pair into at most `limit` tokens, as transformers' truncation does."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self.tokenizer, self.limit = tokenizer, limit
        # A query comes with each of its documents.
        self._bare = functools.lru_cache(2)(
            functools.partial(tokenizer.encode, add_special_tokens=False)
        )

    def __call__(self, item: str | Pair) -> tuple[Tokens, bool]:
        """The tokens, and whether any were cut."""
        if isinstance(item, str):
            ids = self.tokenizer.encode(item)
            is_cut = len(ids) > self.limit  # The marker that ends a text stays.
            return Tokens([*ids[: self.limit - 1], ids[-1]] if is_cut else ids), is_cut
        first, second = map(self._bare, item)
        before, between, after, in_segment_0 = self._pair_markers
        if (room := self.limit - len(before + between + after)) < 2:
            raise ZeroPointError(
                f"A length of {self.limit} tokens has no room for a pair of texts."
            )
        shorter = min(len(first), len(second), room // 2)  # The longer text loses tokens first.
        kept = shorter if len(first) <= len(second) else min(len(first), room - shorter)
        ids = [*before, *first[:kept], *between, *second[: room - kept], *after]
        start = 0 if in_segment_0 is None else kept + in_segment_0
        return Tokens(ids, start), len(first) + len(second) > room

    @functools.cached_property
    def _pair_markers(self) -> tuple[list[int], list[int], list[int], int | None]:
        """Those before, between and after the texts. If there are segments, how many are in 0."""
        probe = self.tokenizer.backend.encode("a", "a")
        places = [[n for n, part in enumerate(probe.sequence_ids) if part == k] for k in (0, 1)]
        if not all(places):
            raise ZeroPointError("This model's tokenizer doesn't say how to join a pair of texts.")
        (first, second), ids = places, probe.ids
        markers = ids[: first[0]], ids[first[-1] + 1 : second[0]], ids[second[-1] + 1 :]
        return *markers, probe.type_ids.count(0) - len(first) if any(probe.type_ids) else None


def encode_each(tokenizer: Tokenizer, texts: Iterable[str | Pair], limit: int) -> list[Tokens]:
    """The tokens of each text or pair, cut to `limit` with a notice that counts those that were."""
    rows, too_long = [], []
    for number, (tokens, is_cut) in enumerate(map(Fitter(tokenizer, limit), texts), start=1):
        if not len(tokens.ids):
            raise ZeroPointError(f"Text {number} has no tokens, not even markers. Leave it out.")
        if is_cut:
            too_long.append(number)
        rows.append(tokens._replace(ids=array("i", tokens.ids)))  # a tenth of a list's size
    if too_long:
        notice(
            f"Cut {len(too_long):,} of {len(rows):,} texts to this model's length of {limit} "
            f"tokens (the first is text {too_long[0]})."
        )
    return rows


def padded(rows: Sequence[Ids], fill: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The rows as one array (batch, time), and a mask that is False for padding."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, fill, np.int64)
    ids[mask] = np.concatenate(rows)
    return ids, mask
