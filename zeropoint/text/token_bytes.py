"""The bytes that each token adds to a text, which may be only part of a character."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from zeropoint.text.streaming import REPLACEMENT_CHARACTER
from zeropoint.text.tokenizer import Tokenizer

# Byte-level BPE spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's spelling of a byte


@lru_cache(maxsize=8)
def token_bytes(tokenizer: Tokenizer) -> tuple[bytes, ...]:
    """What each id adds when it is decoded after other text. A special token adds nothing."""
    return tuple(_each_token(tokenizer))


def _each_token(tokenizer: Tokenizer) -> Iterator[bytes]:
    backend, decode = tokenizer.backend, tokenizer.decode
    # A decoder may strip the space from a text's first token, so another goes before each.
    first = next((n for n in range(tokenizer.vocab_size) if decode([n]).isalnum()), 0)
    skipped = len(decode([first]))
    for token in range(tokenizer.vocab_size):
        text = decode([first, token])[skipped:]
        data = text.encode()
        if REPLACEMENT_CHARACTER in text:
            spelling = backend.id_to_token(token) or ""
            if byte := _FALLBACK.fullmatch(spelling):
                data = bytes.fromhex(byte[1])
            else:
                with suppress(KeyError):  # The token is that very character.
                    data = bytes(_BYTE_OF[character] for character in spelling)
        yield data
