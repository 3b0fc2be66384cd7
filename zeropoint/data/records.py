"""What there is to learn in an input: texts, and conversations of which a pair is the shortest."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.settings import parse_json
from zeropoint.data.columns import Columns, find_column
from zeropoint.data.decoding import CHUNK_CHARACTERS, TextFile
from zeropoint.data.files import Input
from zeropoint.data.report import Report
from zeropoint.data.row import Row
from zeropoint.data.rows import holds_rows, read_rows
from zeropoint.data.table_rows import MissingHeaderError

_ROLE_NAMES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_UNRECOGNISED = "skipped for lack of the columns"
_MOST_UNRECOGNISED_AT_START = 100


@dataclass
class Text:
    """Text of which every token is learned, in chunks. `place` is None for a whole file."""

    chunks: Iterable[str]
    place: str | None


@dataclass
class Conversation:
    """Messages of which the assistant's are learned. Only a pair can do without a template."""

    messages: list[dict[str, Any]]
    place: str
    is_pair: bool = False
    tools: Any = None


def read_records(source: Input, columns: Columns, report: Report) -> Iterator[Text | Conversation]:
    """The records of one file or list. Rows with nothing to learn are counted in `report`."""
    opened = source if isinstance(source, list) else TextFile(source)
    if isinstance(opened, TextFile):
        report.note(opened.encoding)
        if not holds_rows(opened):
            report.note("running text")
            yield Text(opened.chunks(), None)
            return
    for row, layout in _recognised_rows(opened, columns, report):
        with located(report, row.place):
            record = _record({part: row.values[name] for part, name in layout.items()}, row.place)
        if record is None:
            report.count("skipped for an empty text, prompt or answer", row.place)
        else:
            yield record


@contextmanager
def located(report: Report, place: str) -> Iterator[None]:
    """Put the file and line in front of an error about one row."""
    try:
        yield
    except ZeroPointError as error:
        raise ZeroPointError(f"{report.name}, {place}: {error}") from error


def _recognised_rows(
    source: TextFile | list[Any], columns: Columns, report: Report
) -> Iterator[tuple[Row, dict[str, str]]]:
    """Rows with the columns that hold their parts. An input with no such row is an error."""

    def is_header(names: Any) -> bool:
        try:
            return columns.recognise(names) is not None
        except ZeroPointError:
            return True  # The names are ambiguous, which is reported below, with the line.

    layouts: list[dict[str, str]] = []
    found = None
    try:
        for row in read_rows(source, is_header, report):
            with located(report, row.place):
                layout = columns.recognise(list(row.values))
            if layout is None:
                found = found or f"{row.place} has {listing(map(repr, row.values), 10) or 'none'}"
                report.count(_UNRECOGNISED, row.place)
                if not layouts and report.losses[_UNRECOGNISED] == _MOST_UNRECOGNISED_AT_START:
                    break
                continue
            if layout not in layouts:
                layouts.append(layout)
                report.note(describe_layout(layout, row))
            yield row, layout
    except MissingHeaderError as error:
        found = str(error)
    if found and not layouts:
        raise ZeroPointError(
            f"{report.name} has no columns to train on: {found}. {columns.expectation()}"
        )


def describe_layout(layout: dict[str, str], row: Row) -> str:
    """In words, which column gave which part of `row`."""
    used = ", ".join(f"{part} from {name!r}" for part, name in layout.items())
    unused = [repr(name) for name in row.values if name and name not in layout.values()]
    return f"{used} (not used: {listing(unused)})" if unused else used


def _record(parts: dict[str, Any], place: str) -> Text | Conversation | None:
    if "text" in parts:
        text = cell_text(parts["text"], "text")
        starts = range(0, len(text), CHUNK_CHARACTERS)
        chunks = (text[start : start + CHUNK_CHARACTERS] for start in starts)
        return Text(chunks, place) if text.strip() else None
    system = cell_text(parts.get("system"), "system message")
    opening = [{"role": "system", "content": system}] if system.strip() else []
    if "messages" in parts:
        tools = _parsed(parts.get("tools"), "tools")
        return _chat(opening + _messages(parts["messages"]), place, tools)
    if isinstance(parts["prompt"], list) and isinstance(parts["completion"], list):
        return _chat(opening + _messages(parts["prompt"] + parts["completion"]), place)
    pieces = [cell_text(parts.get(part), part) for part in ("prompt", "input")]
    prompt = "\n\n".join(piece for piece in pieces if piece.strip())
    completion = cell_text(parts["completion"], "completion")
    if not prompt or not completion.strip():
        return None
    pair = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
    return Conversation(opening + pair, place, is_pair=True)


def _chat(messages: list[dict[str, Any]], place: str, tools: Any = None) -> Conversation | None:
    """None if a turn says nothing, as the answers after it would make no sense."""
    turns = [message for message in messages if message["role"] in ("user", "assistant")]
    if messages and all(turn["content"].strip() or "tool_calls" in turn for turn in turns):
        return Conversation(messages, place, tools=tools)
    return None


def cell_text(value: Any, part: str) -> str:
    """A cell as text. A number is its digits; null and pandas' NaN are empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Number):
        return str(value).lower()
    if not isinstance(value, str):
        raise ZeroPointError(f"the {part} must be a string, but is {value!r:.60}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ZeroPointError(
            f"the {part} has {value[error.start]!a}, which is half of a character. Remove it."
        ) from error
    return value


def _parsed(value: Any, part: str) -> Any:
    """A list, which a table holds as JSON text, and pandas as an array."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value, f"the cell of {part}") if value.strip() else None
    except ValueError as error:
        raise ZeroPointError(f"the {part} must be a JSON list, but are {value!r:.60}.") from error


def _messages(value: Any) -> list[dict[str, Any]]:
    messages = _parsed(value, "messages") or []
    if not isinstance(messages, list | tuple):
        raise ZeroPointError(f"the messages must be a list, but are {value!r:.60}.")
    return [_message(message, number) for number, message in enumerate(messages, start=1)]


def _message(given: Any, number: int) -> dict[str, Any]:
    """One message with "role" and "content", also from ShareGPT's "from" and "value"."""
    names = list(given) if isinstance(given, Mapping) else []
    role_key = find_column(names, "role") or find_column(names, "from")
    content_key = find_column(names, "content") or find_column(names, "value")
    if not role_key or not (content_key or "tool_calls" in names):
        raise ZeroPointError(
            f'message {number} must have a "role" and "content", but is {given!r:.60}.'
        )
    role = cell_text(given[role_key], f"role of message {number}").strip().lower()
    content = given.get(content_key)
    if isinstance(content, list) and all(isinstance(p, Mapping) and "text" in p for p in content):
        content = "".join(
            cell_text(part["text"], f"content of message {number}") for part in content
        )
    # Exports fill absent fields with null, which a template would take for a field being there.
    others = {key: given[key] for key in names if key not in (role_key, content_key) and given[key]}
    content = cell_text(content, f"content of message {number}")
    return {"role": _ROLE_NAMES.get(role, role), "content": content, **others}
