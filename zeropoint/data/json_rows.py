"""Reading JSON a row at a time: a row a line, an array, or objects that follow one another."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn, TextIO

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import (
    MAX_NESTING,
    TOO_DEEP,
    TOO_MANY,
    has_too_many_values,
    is_too_deep,
)
from zeropoint.data.columns import HeaderTest
from zeropoint.data.decoding import CHUNK_CHARACTERS, MAX_ROW_CHARACTERS, TextFile
from zeropoint.data.report import Report
from zeropoint.text.values import WrittenNumber

# Besides space and commas: the byte order marks of joined files, and DOS's end-of-file mark.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
# Not strict, so a tab that is typed inside a string is a tab.
_DECODER = json.JSONDecoder(strict=False)
# Numbers that keep their spelling are slow and large, so limits are checked without them.
_SPELLING_DECODER = json.JSONDecoder(strict=False, parse_float=WrittenNumber)
_LONGEST_LITERAL = len(r"\ud83e\udd99")


def read_json_values(
    file: TextFile, is_header: HeaderTest, report: Report
) -> Iterator[tuple[Any, str]]:
    """Each row with its place. The rows in a wrapper such as {"data": [...]} are taken out."""
    report.note("JSON")
    with file.open() as text:
        for value, line, number in _Scanner(text, report).values():
            place = f"line {line}" if number is None else f"line {line}, row {number}"
            if inner := _wrapped_rows(value, is_header):
                yield from ((row, f"row {index}") for index, row in enumerate(inner, start=1))
            else:
                yield value, place


def _wrapped_rows(value: Any, is_header: HeaderTest) -> list[Any] | None:
    if not isinstance(value, dict) or is_header(list(value)):
        return None
    lists = [
        inner
        for inner in value.values()
        if isinstance(inner, list) and inner and isinstance(inner[0], dict)
        if is_header(list(inner[0]))
    ]
    return lists[0] if len(lists) == 1 else None


class _Scanner:
    """Walks the top level of a file, holding little more than one row of it."""

    def __init__(self, text: TextIO, report: Report) -> None:
        self._text, self._report = text, report
        self._buffer, self._position, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[Any, int, int | None]]:
        """Each value, its line, and its number if it is in an array."""
        number = None
        while character := self._next_character():
            if character in "/#`":  # A comment, or the Markdown fence around pasted rows.
                self._skip_line()
                continue
            if character == ("[" if number is None else "]"):
                number = 0 if number is None else None
                self._advance(self._position + 1)
                continue
            number = None if number is None else number + 1
            line = self._line
            yield self._value(), line, number
        if number is not None:
            self._refuse("the file ends before its closing ], so it is probably cut short")

    def _next_character(self) -> str:
        """Move to the next value or bracket. Gives "" at the end of the file."""
        while True:
            gap = _BETWEEN_VALUES.match(self._buffer, self._position)
            self._advance(gap.end() if gap else self._position)
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _skip_line(self) -> None:
        self._report.count("skipped as a comment", f"line {self._line}")
        while (end := self._buffer.find("\n", self._position)) < 0 and self._read_more():
            pass
        self._advance(len(self._buffer) if end < 0 else end)

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
                break
            except json.JSONDecodeError as error:
                if not (self._may_be_unfinished(error) and self._read_more()):
                    self._refuse_syntax(error)
            except RecursionError:
                self._refuse(f"this row {TOO_DEEP}")
            except ValueError:
                self._refuse("a number has thousands of digits. Put it in quotes")
        self._check_length(end)
        brackets = sum(self._buffer.count(bracket, self._position, end) for bracket in "[{")
        if brackets > MAX_NESTING and is_too_deep(value):
            self._refuse(f"this row {TOO_DEEP}")
        value = _SPELLING_DECODER.raw_decode(self._buffer, self._position)[0]
        self._advance(end)
        return value

    def _may_be_unfinished(self, error: json.JSONDecodeError) -> bool:
        near_end = error.pos >= len(self._buffer) - _LONGEST_LITERAL
        return near_end or error.msg.startswith("Unterminated string")

    def _read_more(self) -> bool:
        """Double what is held, so that a long row is parsed only a few times."""
        self._check_length(len(self._buffer))
        held = len(self._buffer) - self._position
        more = self._text.read(min(max(held, CHUNK_CHARACTERS), MAX_ROW_CHARACTERS + 1 - held))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _check_length(self, end: int) -> None:
        if end - self._position > MAX_ROW_CHARACTERS:
            self._refuse(
                f"this row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. "
                "Write one row a line, and give very long texts as .txt files"
            )
        if has_too_many_values(self._buffer, self._position, end):
            self._refuse(f"this row {TOO_MANY}. Write one row a line")

    def _refuse_syntax(self, error: json.JSONDecodeError) -> NoReturn:
        line = self._line + self._buffer.count("\n", self._position, error.pos)
        where = "" if line == self._line else f" on line {line}"
        near = self._buffer[max(self._position, error.pos - 20) : error.pos + 20]
        self._refuse(
            f"this row is not valid JSON: {error.msg.removesuffix(' at').lower()}{where}, "
            f"near {near!r}. Correct or remove it"
        )

    def _refuse(self, fault: str) -> NoReturn:
        raise ZeroPointError(f"{self._report.name}, line {self._line}: {fault}.")
