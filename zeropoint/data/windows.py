"""Cutting text of any length into windows of tokens."""

from collections.abc import Generator, Iterable, Iterator
from itertools import chain

import numpy as np
import tokenizers

from zeropoint.data.examples import Example
from zeropoint.functional.losses import IGNORED
from zeropoint.text.tokenizer import Tokenizer


class TextEncoder:
    """Makes examples of a text, in which each token but the first is a target once.

    Tokens travel as `(count, 2)` arrays: the id, and how many UTF-8 bytes of text it covers.
    """

    def __init__(self, tokenizer: Tokenizer, seq_len: int, end_token_id: int | None) -> None:
        self._tokenizer, self._seq_len, self._end = tokenizer, seq_len, end_token_id

    def examples(self, chunks: Iterable[str], is_row: bool) -> Iterator[Example]:
        """Windows that overlap by one token. The end token follows the text of a row.

        The tokenizer's markers, such as BOS, go around the whole, unless the text has them.
        """
        before, after = self._tokenizer.markers
        chunks = iter(chunks)
        chunks = chain([self._tokenizer.without_bos(next(chunks, ""))], chunks)
        held, last_id = _markers(before), None
        for text, encoding, kept in self._tokenizer.encode_chunks(chunks):
            tokens = _with_sizes(text, encoding)[kept]
            last_id = tokens[-1, 0] if len(tokens) else last_id
            held = yield from self._full_windows(np.concatenate([held, tokens]))
        if last_id is None:
            return
        after = [] if after == [last_id] else after
        if is_row and self._end is not None and self._end not in (last_id, *after):
            after = [*after, self._end]
        held = yield from self._full_windows(np.concatenate([held, _markers(after)]))
        if len(held) > 1:
            yield _window(held)

    def _full_windows(self, tokens: np.ndarray) -> Generator[Example, None, np.ndarray]:
        """Yields the full windows, and returns the tokens that begin the next."""
        while len(tokens) >= self._seq_len:
            yield _window(tokens[: self._seq_len])
            tokens = tokens[self._seq_len - 1 :]
        return tokens


def _byte_sizes(text: str, encoding: tokenizers.Encoding) -> np.ndarray:
    """The bytes of `text` that each token covers. A split character counts for its first token."""
    ends = np.array([end for _, end in encoding.offsets], dtype=np.int64)
    ends[-1:] = len(text)
    if not text.isascii():
        data = np.frombuffer(text.encode() + b" ", dtype=np.uint8)
        character_starts = np.flatnonzero(data & 0b1100_0000 != 0b1000_0000)
        ends = character_starts[ends]
    return np.diff(np.maximum.accumulate(ends), prepend=0)


def _with_sizes(text: str, encoding: tokenizers.Encoding) -> np.ndarray:
    return np.column_stack([np.array(encoding.ids, dtype=np.int64), _byte_sizes(text, encoding)])


def _markers(ids: list[int]) -> np.ndarray:
    return np.array([(token_id, 0) for token_id in ids], dtype=np.int64).reshape(-1, 2)


def _window(tokens: np.ndarray) -> Example:
    labels = tokens[:, 0].copy()
    labels[0] = IGNORED
    return Example(tokens[:, 0], labels, int(tokens[1:, 1].sum()))
