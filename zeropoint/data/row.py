"""Until records.py imports Row from rows.py."""

from zeropoint.data.columns import Row

__all__ = ["Row"]
