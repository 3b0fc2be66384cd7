"""Encoding a text, and decoding ids, a piece at a time."""

from collections.abc import Callable, Container, Iterable, Iterator
from os.path import commonprefix

import tokenizers

# What a decoder prints for bytes that are not, or not yet, a whole character.
REPLACEMENT_CHARACTER = "\ufffd"

_OVERLAP_CHARACTERS = 2048
_FEWEST_AGREEING_TOKENS = 8
_MOST_RESTARTS_TRIED = 256

Encode = Callable[[str], tokenizers.Encoding]


def encode_in_pieces(
    encode: Encode, chunks: Iterable[str]
) -> Iterator[tuple[str, tokenizers.Encoding, slice]]:
    """Pieces of the joined chunks, each with its encoding and the slice of its tokens to keep.

    The kept tokens are those of encoding the whole text at once. Tokens near either end of a piece
    can be wrong, so pieces overlap, and the changeover is in the middle of the overlap, where both
    are seen to agree.

    This bounds the memory. The library needs many bytes for each character of a text, and aborts
    the process when it can't get them.
    """
    text, given_out, enough = "", 0, 2 * _OVERLAP_CHARACTERS
    for chunk in chunks:
        if len(text) >= enough:
            encoding = encode(text)
            if restart := _find_restart(encode, text, encoding.ids):
                start, context, held_back = restart
                yield text, encoding, slice(given_out, -held_back)
                text, given_out = text[start:], context
            enough = 2 * len(text)
        text += chunk
    yield text, encode(text), slice(given_out, None)


def _find_restart(encode: Encode, text: str, ids: list[int]) -> tuple[int, int, int] | None:
    """Where to start the next piece, its tokens before the changeover, and those after."""
    for shift in range(_MOST_RESTARTS_TRIED):
        # In a long run of one character or of digits, only some starts fall into step.
        start = len(text) - _OVERLAP_CHARACTERS - shift
        tail = encode(text[start:]).ids
        half = len(tail) // 2
        if half >= _FEWEST_AGREEING_TOKENS and tail[-half:] == ids[-half:]:
            return start, len(tail) - half, half
    return None


class IncrementalDecoder:
    """Turns generated ids into pieces of text that join to the whole continuation.

    A token decoded alone may be part of a character, or lose its leading space. So each is decoded
    after the previous piece (at first, the prompt), and only what it adds is given out.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        special_ids: Container[int],
        prompt_ids: Iterable[int],
    ) -> None:
        self._decode, self._special_ids = decode, special_ids
        self._context = list(prompt_ids)
        self._pending: list[int] = []

    def push(self, token_id: int) -> str:
        """The text that this token completes, which is empty in the middle of a character."""
        if token_id in self._special_ids:
            return ""
        self._pending.append(token_id)
        text = self._pending_text()
        if not text or text.endswith(REPLACEMENT_CHARACTER):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        """The text held back when generation ends, with U+FFFD for an unfinished character."""
        text = self._pending_text()
        self._pending = []
        return text

    def _pending_text(self) -> str:
        before = self._decode(self._context)
        after = self._decode(self._context + self._pending)
        return after[len(commonprefix([before, after])) :]  # noqa: RUF071
