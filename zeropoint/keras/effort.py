"""How much work it would be to follow a description (description.py), found without doing it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from zeropoint.base.errors import ZeroPointError

MAX_CALLS = 20_000
MAX_INPUT_VALUES = 50_000_000
_OPEN_SIZE = 32  # A size that is None is tried with about this many.

Entry = Mapping[str, Any]


def check_effort(entries: Sequence[Entry], where: str) -> None:
    """Refuse entries past the limits. A model that is used twice counts twice, with its layers."""
    calls: list[int] = []  # for each entry, the layers that running it once runs
    total = 0
    for entry in entries:
        if "name" in entry:  # A module runs those that it is given, and all of a graph.
            parts = _parts(entry, entries, MAX_CALLS - total)
            calls.append(1 + sum(calls[number] for number in parts))
        else:
            calls.append(sum(calls[number] for number in _references(entry["call"])) or 1)
        if (total := total + calls[-1]) > MAX_CALLS:
            raise ZeroPointError(
                f"{where} has more than the limit of {MAX_CALLS:,} layers and calls."
            )
        if entry["call"] == {"code": "Input"}:
            _check_input(entry["args"][0]["tuple"], where)


def _parts(module: Entry, entries: Sequence[Entry], most: int) -> list[int]:
    """The modules among the arguments, and once each, the symbols and what they are made from."""
    parts: list[int] = []
    seen: set[int] = set()
    waiting = list(_references([module["args"], module["kwargs"]]))
    while waiting and len(parts) <= most:
        entry = entries[number := waiting.pop()]
        if "name" in entry:
            parts.append(number)
        elif number not in seen:
            seen.add(number)
            parts.append(number)
            waiting += _references([entry["args"], entry["kwargs"]])
    return parts


def _references(value: Any) -> Iterator[int]:
    if isinstance(value, dict) and isinstance(value.get("entry"), int):
        yield value["entry"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)


def _check_input(shape: Sequence[int | None], where: str) -> None:
    if math.prod(float(size or _OPEN_SIZE) for size in shape) > MAX_INPUT_VALUES:
        raise ZeroPointError(
            f"{where} has an Input of shape {tuple(shape)!s:.80}, past the limit of "
            f"{MAX_INPUT_VALUES:,} values in one example."
        )
