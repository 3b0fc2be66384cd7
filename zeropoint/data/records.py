"""What there is to learn in an input: texts, and conversations of which a pair is the shortest."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.data.columns import Columns, find_column, report_columns
from zeropoint.data.decoding import CHUNK_CHARACTERS
from zeropoint.data.files import Input
from zeropoint.data.report import Report, located
from zeropoint.data.rows import MissingHeaderError, Row, holds_rows, read_rows
from zeropoint.text.messages import Message, normalize_messages, normalize_tools, verdict
from zeropoint.text.values import cell_text, from_json, json_text, plain

_UNRECOGNISED = "skipped for lack of the columns"
_MOST_UNRECOGNISED_AT_START = 100
_WRITTEN_MESSAGES = re.compile(
    r"""\s*\[\s*\{.*?["'](role|from)["']: ?["'](system|user|human|assistant|gpt)["']""", re.DOTALL
)


@dataclass
class Text:
    """Text of which every token is learned, in chunks. `place` is None for a whole file."""

    chunks: Iterable[str]
    place: str | None


@dataclass
class Conversation:
    """Messages of which the assistant's are learned. Only a pair can do without a template."""

    messages: list[Message]
    place: str
    is_pair: bool
    tools: list[dict[str, Any]] | None
    variables: Mapping[str, Any] | None  # for the template

    def kind(self) -> frozenset[str]:
        """The features that change how a row looks as an example."""
        messages = self.messages
        features: set[str] = {
            key for m in messages for key in ("tool_calls", "reasoning_content") if key in m
        }
        features |= {m["role"] for m in messages if m["role"] in ("system", "tool")}
        features |= {"context" for m in messages if m.get("weight") == 0}
        return frozenset(
            {"pair" if self.is_pair else "chat", *features, *["tools"] * bool(self.tools)}
        )

    def texts(self) -> Iterator[str]:
        """The reasoning, the content and the calls of each message."""
        for message in self.messages:
            yield from filter(None, [message.get("reasoning_content"), message["content"]])
            yield from (json_text(call["function"]) for call in message.get("tool_calls", ()))


def read_records(source: Input, columns: Columns, report: Report) -> Iterator[Text | Conversation]:
    """The records of one file or list. Rows with nothing to learn are counted in `report`."""
    if not isinstance(source, list):
        report.note(source.encoding)
        if not holds_rows(source):
            report.note("running text")
            yield Text(source.chunks(), None)
            return
    for row, layout in _recognised_rows(source, columns, report):
        parts = {part: row.values[name] for part, name in layout.items()}
        if verdict(parts.get("label")) is False:
            report.count("left out, as the label is false", row.place)
            continue
        doubts: list[str] = []
        with located(report, row.place):
            record = _record(parts, row.place, doubts)
        for doubt in dict.fromkeys(doubts):
            report.count(f"with {doubt}", row.place)
        if record is None:
            report.count("skipped for an empty text, prompt or answer", row.place)
        else:
            yield record


def _recognised_rows(
    source: Input, columns: Columns, report: Report
) -> Iterator[tuple[Row, dict[str, str]]]:
    """Rows with the columns that hold their parts. An input with no such row is an error."""

    def is_header(names: Any) -> bool:
        try:
            return columns.recognise(names) is not None
        except ZeroPointError:
            return True  # The names are ambiguous, which is reported below, with the line.

    found, any_recognised = None, False
    try:
        for row in read_rows(source, is_header, report):
            with located(report, row.place):
                layout = _by_values(columns.recognise(list(row.values)), row)
            if layout is None:
                found = found or f"{row.place} has {listing(map(repr, row.values), 10) or 'none'}"
                report.count(_UNRECOGNISED, row.place)
                if (
                    not any_recognised
                    and report.losses[_UNRECOGNISED] == _MOST_UNRECOGNISED_AT_START
                ):
                    break
                continue
            any_recognised = True
            report_columns(layout, row, report)
            yield row, layout
    except MissingHeaderError as error:
        found = str(error)
    if found and not any_recognised:
        raise ZeroPointError(
            f"{report.name} has no columns to train on: {found}. {columns.expectation()}"
        )


def _by_values(layout: dict[str, str] | None, row: Row) -> dict[str, str] | None:
    """`layout`, corrected for the columns whose names alone don't say what they hold."""
    if layout is None or "text" in layout:
        return layout
    if "tools" in layout and "messages" not in layout:
        try:
            normalize_tools(row.values[layout["tools"]])
        except ZeroPointError:  # A pair's "tools" may be a hammer and a saw.
            layout = {part: name for part, name in layout.items() if part != "tools"}
    name = find_column([name for name in row.values if name not in layout.values()], "label")
    return layout | {"label": name} if name and verdict(row.values[name]) is not None else layout


def _record(parts: dict[str, Any], place: str, doubts: list[str]) -> Text | Conversation | None:
    if "text" in parts:
        text = cell_text(parts["text"], "text")
        starts = range(0, len(text), CHUNK_CHARACTERS)
        chunks = (text[start : start + CHUNK_CHARACTERS] for start in starts)
        return Text(chunks, place) if text.strip() else None
    sides = {part: parts.get(part) for part in ("prompt", "completion")}
    written = [x for x in sides.values() if isinstance(x, str) and _WRITTEN_MESSAGES.match(x)]
    if len(written) == len(sides):  # That is how a table holds them.
        parts = parts | {part: from_json(text, part) for part, text in sides.items()}
    elif written:  # It may be the task to read or to write such JSON.
        doubts.append("messages written out in only one half of a pair, which are taken as text")
    is_pair = "messages" not in parts and not any(map(_is_messages, parts.values()))
    if is_pair:
        pieces = [cell_text(parts.get(part), part) for part in ("prompt", "input")]
        prompt = "\n\n".join(piece for piece in pieces if piece.strip())
        answer = plain(parts["completion"])
        answer = cell_text(json_text(answer) if isinstance(answer, list) else answer, "completion")
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    elif "messages" in parts:
        messages = _messages(parts["messages"], doubts)
    else:
        context = _side(parts["prompt"], "user", doubts) + _side(parts.get("input"), "user", doubts)
        context = [m | {"weight": 0} if m["role"] == "assistant" else m for m in context]
        messages = context + _side(parts["completion"], "assistant", doubts)
    turns = [message for message in messages if message["role"] in ("user", "assistant")]
    # The answers after a turn that says nothing would make no sense.
    if not messages or not all(turn["content"].strip() or "tool_calls" in turn for turn in turns):
        return None
    if isinstance(system := plain(parts.get("system")), list):
        system = _messages([{"role": "system", "content": system}], doubts)[0]["content"]
    system = cell_text(system, "system message")
    opening = [{"role": "system", "content": system}] if system.strip() else []
    variables = from_json(parts.get("chat_template_kwargs"), "chat_template_kwargs")
    if not isinstance(variables, Mapping | None):
        raise ZeroPointError(f"chat_template_kwargs must be an object, not {variables!r:.60}.")
    tools = normalize_tools(parts.get("tools"))
    return Conversation(opening + messages, place, is_pair, tools, variables)


def _is_messages(value: Any) -> bool:
    first = plain(value[0]) if isinstance(value := plain(value), list) and value else None
    return isinstance(first, Mapping) and any(find_column(list(first), x) for x in ("role", "from"))


def _messages(value: Any, doubts: list[str]) -> list[Message]:
    messages = from_json(value, "messages") or []
    if not isinstance(messages, list | tuple):
        raise ZeroPointError(f"the messages must be a list, but are {value!r:.60}.")
    return normalize_messages(messages, doubts) if messages else []


def _side(value: Any, role: str, doubts: list[str]) -> list[Message]:
    """The prompt or the completion of a pair in which one of them, at least, is messages."""
    if isinstance(plain(value), list):
        return _messages(value, doubts)
    text = cell_text(value, "completion" if role == "assistant" else "prompt")
    return [{"role": role, "content": text}] if text else []
