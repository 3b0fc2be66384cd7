"""Tokenizing text of any length in bounded memory, and cutting it into windows."""

from collections.abc import Generator, Iterable, Iterator

import numpy as np
import tokenizers

from zeropoint.data.examples import Example
from zeropoint.functional.losses import IGNORED
from zeropoint.text.tokenizer import Tokenizer

_OVERLAP_CHARACTERS = 2048
_FEWEST_AGREEING_TOKENS = 8
_MOST_RESTARTS_TRIED = 256


class TextEncoder:
    """Makes examples of a text, in which each token but the first is a target once.

    Tokens travel as `(count, 2)` arrays: the id, and how many UTF-8 bytes of text it covers.
    """

    def __init__(self, tokenizer: Tokenizer, seq_len: int) -> None:
        self._tokenizer, self._seq_len = tokenizer, seq_len
        # The markers that the tokenizer puts around a text, such as BOS, belong around the whole.
        probe = tokenizer.backend.encode("a")
        inside = [index for index, part in enumerate(probe.sequence_ids) if part is not None]
        self._before = probe.ids[: inside[0]] if inside else probe.ids
        self._after = probe.ids[inside[-1] + 1 :] if inside else []

    def examples(self, chunks: Iterable[str], end_token_id: int | None) -> Iterator[Example]:
        """Windows that overlap by one token. `end_token_id` follows the text, if given."""
        held = _markers(self._before)
        last_id = None
        for tokens in self._stream(chunks):
            last_id = tokens[-1, 0] if len(tokens) else last_id
            held = yield from self._full_windows(np.concatenate([held, tokens]))
        if last_id is None:
            return
        is_ended = end_token_id in (None, last_id, *self._after)
        after = self._after if end_token_id is None or is_ended else [*self._after, end_token_id]
        held = yield from self._full_windows(np.concatenate([held, _markers(after)]))
        if len(held) > 1:
            yield _window(held)

    def _full_windows(self, tokens: np.ndarray) -> Generator[Example, None, np.ndarray]:
        """Yields the full windows, and returns the tokens that begin the next."""
        while len(tokens) >= self._seq_len:
            yield _window(tokens[: self._seq_len])
            tokens = tokens[self._seq_len - 1 :]
        return tokens

    def _stream(self, chunks: Iterable[str]) -> Iterator[np.ndarray]:
        """The tokens of the joined chunks, as if they were encoded at once.

        Tokens near either end of a piece of text can be wrong, so successive pieces overlap, and
        the changeover is in the middle of the overlap, where both are seen to agree.
        """
        text, given_out, enough = "", 0, 2 * _OVERLAP_CHARACTERS
        for chunk in chunks:
            if len(text) >= enough:
                encoding = self._encode(text)
                if restart := self._find_restart(text, encoding.ids):
                    start, context, held_back = restart
                    yield _with_sizes(text, encoding)[given_out:-held_back]
                    text, given_out = text[start:], context
                enough = 2 * len(text)
            text += chunk
        yield _with_sizes(text, self._encode(text))[given_out:]

    def _find_restart(self, text: str, ids: list[int]) -> tuple[int, int, int] | None:
        """Where to start the next piece, its tokens before the changeover, and those after."""
        for shift in range(_MOST_RESTARTS_TRIED):
            # In a long run of one character or of digits, only some starts fall into step.
            start = len(text) - _OVERLAP_CHARACTERS - shift
            tail = self._tokenizer.backend.encode(text[start:], add_special_tokens=False).ids
            half = len(tail) // 2
            if half >= _FEWEST_AGREEING_TOKENS and tail[-half:] == ids[-half:]:
                return start, len(tail) - half, half
        return None

    def _encode(self, text: str) -> tokenizers.Encoding:
        return self._tokenizer.encoding(text, add_special_tokens=False)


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
