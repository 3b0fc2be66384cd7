"""The error for everything that a user can cause."""

import re
from collections.abc import Iterable

_TOKEN = re.compile(r"\bhf_(?:(?:oauth|jwt)_[\w.-]{30,}|[A-Za-z0-9]{30,})", re.ASCII)
# Control characters other than the newline, and the marks that reorder a line.
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def holds_token(text: str) -> bool:
    """Whether something in `text` is shaped like a token."""
    return _TOKEN.search(text) is not None


def without_tokens(text: str) -> str:
    """`text` with "(token)" in place of each."""
    return _TOKEN.sub("(token)", text)


def printable(text: str) -> str:
    """`text` made safe for a terminal or a log: tokens masked, control characters spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], without_tokens(text))


class ZeroPointError(Exception):
    """Bad input or a fault in the surroundings. The message says what, where, and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))  # Messages quote input.


def listing(names: Iterable[object], most: int = 5) -> str:
    """Join `names` for a message, counting those past the first `most`."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest
