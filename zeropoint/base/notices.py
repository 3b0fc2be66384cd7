"""Telling the user what is happening."""

import logging

from zeropoint.base.errors import printable
from zeropoint.base.launcher import launch

_logger = logging.getLogger("zeropoint")


def notice(message: str) -> None:
    """Show a line on standard error, unless the program configures the `zeropoint` logger.

    Of several ranks, only rank 0 prints.
    """
    # Python prints warnings, and nothing milder, when logging has not been set up.
    if launch().rank == 0:
        _logger.warning("%s", printable(message))


def size_text(size: float) -> str:
    """A number of bytes in decimal units, such as "269 MB"."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.{1 if size < 10 * scale else 0}f} {unit}"
    return f"{size:.0f} bytes"
