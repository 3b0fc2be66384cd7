"""What there is to learn in an input: texts, conversations and pairs, and preferences."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.data.arrow_rows import ArrowFile
from zeropoint.data.columns import Columns, find_column, report_columns
from zeropoint.data.decoding import CHUNK_CHARACTERS, TextFile
from zeropoint.data.files import Input
from zeropoint.data.report import Report, located
from zeropoint.data.rows import MissingHeaderError, Row, holds_rows, read_rows
from zeropoint.text.messages import Message, normalize_messages, normalize_tools, verdict
from zeropoint.text.values import cell_text, from_json, is_empty, json_text, plain

_UNRECOGNISED = "skipped for lack of the columns"
_EMPTY = "skipped for an empty text, prompt or answer"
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
    is_raw: bool = False  # The prompt has its own markup, and goes through no template.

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


@dataclass
class Preference:
    """Two conversations that part at an answer. Only what follows that point is learned."""

    chosen: Conversation
    rejected: Conversation
    place: str

    def kind(self) -> frozenset[str]:
        return self.chosen.kind() | self.rejected.kind()


class Skipped(Exception):
    """A row has nothing to learn. The message says so, for the report."""


def read_records(source: Input, columns: Columns, report: Report) -> Iterator[Text | Conversation]:
    """The records of one file or list. Rows with nothing to learn are counted in `report`."""
    if isinstance(source, TextFile):
        report.note(source.encoding)
        if not holds_rows(source):
            report.note("running text")
            yield Text(source.chunks(), None)
            return
    for record in _row_records(source, columns, report):
        if isinstance(record, Preference):
            report.count("with a rejected answer, which is not used", record.place)
        yield record.chosen if isinstance(record, Preference) else record


def read_preferences(source: Input, columns: Columns, report: Report) -> Iterator[Preference]:
    """Those of one file or list. `columns` must ask for preferences."""
    if isinstance(source, TextFile):
        report.note(source.encoding)
        if not holds_rows(source):
            raise ZeroPointError(f"{report.name} is running text. {columns.expectation()}")
    return (x for x in _row_records(source, columns, report) if isinstance(x, Preference))


def _row_records(
    source: Input, columns: Columns, report: Report
) -> Iterator[Text | Conversation | Preference]:
    for row, layout in _recognised_rows(source, columns, report):
        parts = {part: row.values[name] for part, name in layout.items()}
        if verdict(parts.get("label")) is False:
            report.count("left out, as the label is false", row.place)
            continue
        doubts: list[str] = []
        read = _text if "text" in parts else _preference if "chosen" in parts else as_conversation
        try:
            with located(report, row.place):
                record = read(parts, row.place, doubts)
        except Skipped as reason:
            report.count(str(reason), row.place)
            continue
        for doubt in dict.fromkeys(doubts):
            report.count(f"with {doubt}", row.place)
        yield record


def _recognised_rows(
    source: Input, columns: Columns, report: Report
) -> Iterator[tuple[Row, dict[str, str]]]:
    """Rows with the columns that hold their parts. An input with no such row is an error."""
    found, any_recognised = None, False
    try:
        for row in read_rows(source, columns.is_header, report):
            with located(report, row.place):
                layout = row_layout(source, row, columns)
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


def row_layout(source: Input, row: Row, columns: Columns) -> dict[str, str] | None:
    """Which column holds each part of `row`.

    In Arrow, rows of all kinds have every column, so those with values say which this one is.
    """
    is_arrow = isinstance(source, ArrowFile)
    filled = [name for name, x in row.values.items() if x is not None] if is_arrow else []
    layout = (filled and columns.recognise(filled)) or columns.recognise(list(row.values))
    return _by_values(layout, row)


def _by_values(layout: dict[str, str] | None, row: Row) -> dict[str, str] | None:
    """`layout`, corrected for the columns whose names alone don't say what they hold."""
    if layout is None or "text" in layout:
        return layout
    if "tools" in layout and "messages" not in layout:
        try:
            normalize_tools(row.values[layout["tools"]])
        except ZeroPointError:  # A pair's "tools" may be a hammer and a saw.
            layout = {part: name for part, name in layout.items() if part != "tools"}
    if "history" in layout and _history(row.values[layout["history"]]) is None:  # It may be prose.
        layout = {part: name for part, name in layout.items() if part != "history"}
    name = find_column([name for name in row.values if name not in layout.values()], "label")
    return layout | {"label": name} if name and verdict(row.values[name]) is not None else layout


def _text(parts: dict[str, Any], place: str, doubts: list[str]) -> Text:
    if not (text := cell_text(parts["text"], "text")).strip():
        raise Skipped(_EMPTY)
    starts = range(0, len(text), CHUNK_CHARACTERS)
    return Text((text[start : start + CHUNK_CHARACTERS] for start in starts), place)


def _preference(parts: dict[str, Any], place: str, doubts: list[str]) -> Preference:
    answers = [parts["chosen"], parts["rejected"]]
    # A table holds messages as JSON text, and an answer may be a single one.
    if all(isinstance(x, str) and is_written_messages(f"[{x.lstrip(' [')}") for x in answers):
        answers = [from_json(answer, "answer") for answer in answers]
    if is_written_messages(parts.get("prompt")):
        parts = parts | {"prompt": from_json(parts["prompt"], "prompt")}
    answers = [[answer] if _is_messages([answer]) else answer for answer in answers]
    if is_raw := "prompt" not in parts and all(isinstance(answer, str) for answer in answers):
        if not (prompt := _shared_words(*answers)).strip():
            raise Skipped("skipped, as there is no prompt, and the answers begin with none")
        parts, answers = parts | {"prompt": prompt}, [x[len(prompt) :] for x in answers]
    sides = [as_conversation(parts | {"completion": answer}, place, doubts) for answer in answers]
    pairs = list(zip(*(side.messages for side in sides), strict=False))
    shared = next((n for n, (one, other) in enumerate(pairs) if one != other), None)
    if shared is None:
        raise Skipped("skipped, as the answers don't differ")
    if any(message["role"] != "assistant" for message in pairs[shared]):
        raise Skipped("skipped, as the two answers follow different prompts")
    chosen, rejected = (
        replace(x, messages=_as_context(x.messages[:shared]) + x.messages[shared:], is_raw=is_raw)
        for x in sides
    )
    return Preference(chosen, rejected, place)


def _shared_words(one: str, other: str) -> str:
    """How both texts begin, up to the space before the first word that differs."""
    shared = os.path.commonprefix([one, other])  # noqa: RUF071
    end = max(shared.rfind(" "), shared.rfind("\n"))
    return shared if end < 0 else shared[:end]


def as_conversation(parts: dict[str, Any], place: str, doubts: list[str]) -> Conversation:
    sides = {part: parts.get(part) for part in ("prompt", "completion")}
    written = list(filter(is_written_messages, sides.values()))
    if len(written) == len(sides):  # That is how a table holds them.
        parts = parts | {part: from_json(text, part) for part, text in sides.items()}
    elif written:  # It may be the task to read or to write such JSON.
        doubts.append("messages written out in only one half of a pair, which are taken as text")
    halves = (parts.get(part) for part in ("prompt", "input", "completion"))
    is_pair = "messages" not in parts and not any(map(_is_messages, halves))
    if is_pair:
        pieces = [cell_text(parts.get(part), part) for part in ("prompt", "input")]
        prompt = "\n\n".join(piece for piece in pieces if piece.strip())
        answer = plain(parts["completion"])
        answer = cell_text(json_text(answer) if isinstance(answer, list) else answer, "completion")
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    elif "messages" in parts:
        messages = _messages(parts["messages"], doubts)
    else:
        context = [
            m for part in ("prompt", "input") for m in _side(parts.get(part), "user", doubts)
        ]
        answer = _side(parts["completion"], "assistant", doubts)
        messages = _as_context(_unless_repeated(context, answer)) + answer
    if messages and (history := _history(parts.get("history"))):
        start = int(messages[0]["role"] == "system")
        messages[start:start] = _messages(history, doubts)
    turns = [message for message in messages if message["role"] in ("user", "assistant")]
    # The answers after a turn that says nothing would make no sense.
    if not messages or not all(turn["content"].strip() or "tool_calls" in turn for turn in turns):
        raise Skipped(_EMPTY)
    if isinstance(system := plain(parts.get("system")), list):
        system = _messages([{"role": "system", "content": system}], doubts)[0]["content"]
    system = cell_text(system, "system message")
    opening = [{"role": "system", "content": system}] if system.strip() else []
    variables = from_json(parts.get("chat_template_kwargs"), "chat_template_kwargs")
    if not isinstance(variables, Mapping | None):
        raise ZeroPointError(f"chat_template_kwargs must be an object, not {variables!r:.60}.")
    tools = normalize_tools(parts.get("tools"))
    return Conversation(opening + messages, place, is_pair, tools, variables)


def _as_context(messages: list[Message]) -> list[Message]:
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]


def _unless_repeated(prompt: list[Message], completion: list[Message]) -> list[Message]:
    """A completion may be the whole conversation. Its prompt then adds only a system message."""
    asked, repeated = (
        {m["content"].strip() for m in side if m["role"] == "user"} for side in (prompt, completion)
    )
    if not asked or not asked <= repeated or completion[0]["role"] not in ("system", "user"):
        return prompt
    return [m for m in prompt if m["role"] == "system" != completion[0]["role"]]


def _history(value: Any) -> list[Any] | None:
    """Alpaca's earlier turns, [[question, answer], ...], as messages. None for any other value."""
    try:
        turns = [] if is_empty(value) else from_json(value, "history") or []
    except ZeroPointError:
        return None
    if not isinstance(turns, list | tuple):
        return None
    if _is_messages(turns):
        return list(turns)
    if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in map(plain, turns)):
        return None
    roles = ("user", "assistant")
    return [{"role": r, "content": x} for turn in turns for r, x in zip(roles, turn, strict=True)]


def is_written_messages(value: Any) -> bool:
    """Whether `value` is messages as JSON text."""
    return isinstance(value, str) and _WRITTEN_MESSAGES.match(value) is not None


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
