"""The values of cells and of messages' fields as text, and JSON text as values."""

import json
import math
from collections.abc import Mapping, Sized
from numbers import Number
from typing import Any

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import MAX_NESTING, TOO_DEEP, parse_json


class WrittenNumber(float):
    """A number from a JSON file that remembers its spelling, since 3.50 is not the text 3.5."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


def cell_text(value: Any, part: str) -> str:
    """A cell as text. A number is as it was written; null and pandas' NaN are empty.

    A completion may be an object, and is then its JSON text.
    """
    if is_absent(value):
        return ""
    if isinstance(value, Number):
        return value.text if isinstance(value, WrittenNumber) else str(value).lower()
    if isinstance(value, Mapping) and part == "completion":
        value = json_text(value)
    if not isinstance(value, str):
        raise ZeroPointError(f"the {part} must be a string, but is {value!r:.60}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ZeroPointError(
            f"the {part} has {value[error.start]!a}, which is half of a character or a byte that "
            "was not decoded. Remove it, or check the encoding of the terminal or file."
        ) from error
    return value


def json_text(value: Any, depth: int = 0) -> str:
    """`value` as JSON on one line, with its numbers as they were written."""
    if depth > MAX_NESTING:
        raise ZeroPointError(f"a value {TOO_DEEP}.")
    if isinstance(value := plain(value), WrittenNumber):
        return value.text
    if isinstance(value, Mapping):
        pairs = (f"{json_text(str(key))}: {json_text(x, depth + 1)}" for key, x in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(json_text(item, depth + 1) for item in value)}]"
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise ZeroPointError(f"{value!r:.60} can't be written as JSON.") from error


def from_json(value: Any, part: str) -> Any:
    """A list or an object, which a table holds as JSON text. None if there is none."""
    if not isinstance(value, str):
        return None if is_absent(value) else plain(value)
    try:
        return parse_json(value, f"the cell of {part}") if value.strip() else None
    except ValueError as error:
        raise ZeroPointError(f"the {part} must be valid JSON, not {value!r:.60}.") from error


def plain(value: Any) -> Any:
    """A list for pandas' array, and a dict for the pydantic object of an API's client."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.model_dump() if callable(getattr(value, "model_dump", None)) else value


def is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    """Whether `value` is absent, or a text, list or object with nothing in it. 0 is not empty."""
    return is_absent(value) or (isinstance(value := plain(value), Sized) and not len(value))
