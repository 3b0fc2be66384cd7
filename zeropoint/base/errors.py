"""The error for everything that a user can cause."""

import re
from collections.abc import Iterable

_TOKEN = re.compile(r"\bhf_(?:oauth_[\w.-]{30,}|[A-Za-z0-9]{30,})", re.ASCII)


def holds_token(text: str) -> bool:
    """Whether something in `text` is shaped like a token."""
    return _TOKEN.search(text) is not None


def without_tokens(text: str) -> str:
    """`text` with "(token)" in place of each."""
    return _TOKEN.sub("(token)", text)


class ZeroPointError(Exception):
    """Bad input or a fault in the surroundings. The message says what, where, and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(without_tokens(message))  # Messages quote input, and end up in logs.


def listing(names: Iterable[object], most: int = 5) -> str:
    """Join `names` for a message, counting those past the first `most`."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest
