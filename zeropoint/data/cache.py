"""Until labelled.py imports `store` from examples.py."""

from zeropoint.data.examples import store

__all__ = ["store"]
