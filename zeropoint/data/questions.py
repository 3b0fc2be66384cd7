"""Rows as things to ask a model. They are read as for training, and need have no answer."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.data.columns import Columns, find_column
from zeropoint.data.decoding import TextFile
from zeropoint.data.files import Data, Input, open_inputs
from zeropoint.data.records import (
    Conversation,
    Skipped,
    as_conversation,
    is_written_messages,
    read_records,
    row_layout,
)
from zeropoint.data.report import Report
from zeropoint.data.rows import MissingHeaderError, Row, holds_rows, read_rows
from zeropoint.text.messages import Message
from zeropoint.text.values import cell_text, from_json

_ANSWER_COLUMNS = ("completion", "response", "answer", "output")


class Question(NamedTuple):
    """A row's values, where it is, and what it asks: a text to continue, a chat, or a fault."""

    values: Mapping[str, Any]
    place: str
    asked: str | Conversation | ZeroPointError


def read_questions(data: Data, columns: Columns) -> Iterator[Question]:
    """One for each row, or for each line of a file of running text. No row is left out."""
    for source, report in zip(*open_inputs(data, quiet=True), strict=True):
        for row in _rows(source, columns, report):
            try:
                asked: str | Conversation | ZeroPointError = _asked(source, row, columns)
            except ZeroPointError as error:
                asked = error
            yield Question(row.values, f"{report.name}, {row.place}", asked)


def read_answered(data: Data, columns: Columns) -> Iterator[tuple[Question, Message]]:
    """Each pair or chat that training would read, parted from its last answer."""
    for source, report in zip(*open_inputs(data, quiet=True), strict=True):
        for record in read_records(source, columns, report):
            if isinstance(record, Conversation) and record.messages[1:]:
                *earlier, last = record.messages
                if last["role"] == "assistant":
                    asked = replace(record, messages=earlier)
                    yield Question({}, f"{report.name}, {record.place}", asked), last


def _rows(source: Input, columns: Columns, report: Report) -> Iterator[Row]:
    if isinstance(source, TextFile) and not holds_rows(source):
        with source.open() as lines:
            for number, line in enumerate(lines, start=1):
                yield Row({"text": line.removesuffix("\n")}, f"line {number}")
        return
    try:
        yield from read_rows(source, lambda names: columns.is_header(_answerable(names)), report)
    except MissingHeaderError as error:
        raise ZeroPointError(f"{report.name} has no prompts: {error}. {_advice()}") from error


def _asked(source: Input, row: Row, columns: Columns) -> str | Conversation:
    values = dict.fromkeys(_answerable(list(row.values)), "?") | dict(row.values)
    if (layout := row_layout(source, Row(values, row.place), columns)) is None:
        found = listing(map(repr, row.values), 10) or "no columns"
        raise ZeroPointError(f"it has {found}, and no prompt. {_advice()}")
    parts = {part: values[name] for part, name in layout.items()}
    if "text" in parts:
        return cell_text(parts["text"], "text")
    if "prompt" not in parts and "messages" not in parts:
        raise ZeroPointError(f"it has answers, but no prompt. {_advice()}")
    for part in "prompt", "input":  # The answer, which may be absent, must not decide their kind.
        if is_written_messages(parts.get(part)):
            parts[part] = from_json(parts[part], part)
    try:
        conversation = as_conversation(parts | {"completion": "?"}, row.place, [])
    except Skipped:
        raise ZeroPointError("its prompt is empty.") from None
    messages = conversation.messages
    has_answer = messages[-1]["role"] == "assistant" and len(messages) > 1
    return replace(conversation, messages=messages[:-1] if has_answer else messages)


def _answerable(names: Any) -> list[str]:
    """`names`, and those of an answer: the known layouts name a prompt only beside its answer."""
    return [*names, *(name for name in _ANSWER_COLUMNS if not find_column(names, name))]


def _advice() -> str:
    return (
        "Expected prompt, question, instruction, input, messages or text. Name another column "
        f"with {option('prompt_column')}."
    )
