"""Moved to saving.py."""

from zeropoint.training.saving import write_state  # noqa: F401
