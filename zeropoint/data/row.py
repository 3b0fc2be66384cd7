"""What every row reader gives, and the limit that they all keep."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 50_000_000

# Says whether these are column names that the caller can use. It lets a reader find the rows
# under a title or inside a wrapper, while knowing nothing of what the columns mean.
HeaderTest = Callable[[Sequence[str]], bool]


class Row(NamedTuple):
    """Values by column name, and their place in the input, such as "line 7"."""

    values: Mapping[str, Any]
    place: str
