"""Encoding a text of any length in bounded memory.

The `tokenizers` library needs hundreds of bytes for each character of a text, and aborts the
process when it can't get them.
"""

from collections.abc import Callable, Iterable, Iterator

import tokenizers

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
