"""Reading CSV and TSV files as spreadsheets and people write them."""

import csv
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NoReturn, TextIO

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import MAX_VALUES
from zeropoint.data.columns import HeaderTest, Row
from zeropoint.data.decoding import MAX_ROW_CHARACTERS, TextFile
from zeropoint.data.report import Report, counted

MAX_LINES_ABOVE_HEADER = 50

_DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_NO_DELIMITER = "\x1f"  # In a table of one column, a comma is part of the text.


class MissingHeaderError(ZeroPointError):
    """No line has the names that the caller wants. The message says what was found instead."""


@dataclass(frozen=True)
class _Layout:
    header_line: int
    names: list[str]
    delimiter: str
    padded: bool  # The header has spaces around its names, so cells have them too.
    quoted: bool = True


def read_table_rows(file: TextFile, is_header: HeaderTest, report: Report) -> Iterator[Row]:
    """The rows under the first line that `is_header` accepts, with any of the usual delimiters."""
    layout = _find_layout(file, is_header)
    if layout.delimiter == "\t" and not _quotes_pair_up(file, layout):
        # Many programs write TSV with no quoting, so that a quote is an ordinary character.
        layout = replace(layout, quoted=False)
        report.note("quotes kept as text")
    delimiter = _DELIMITERS.get(layout.delimiter)
    report.note(f"table with {delimiter}" if delimiter else "table of one column")
    if layout.header_line > 1:
        report.note(f"{counted(layout.header_line - 1, 'line')} above the header skipped")
    for cells, line in _read_cells(file, layout):
        if not any(cell.strip() for cell in cells):
            continue
        if not any(cells[1:]) and cells[0].strip() == "```":
            report.count("skipped as a Markdown fence", f"line {line}")
            continue
        if [cell.strip(" \ufeff") for cell in cells] == layout.names and len(cells) > 1:
            report.count("skipped as a repeat of the header", f"line {line}")
            continue
        if any(cell.strip() for cell in cells[len(layout.names) :]):
            raise ZeroPointError(
                f"{file.path}, line {line}: this row has {len(cells)} cells, but the header has "
                f"{len(layout.names)}. Put double quotes around text that has {delimiter} in it."
            )
        cells += [""] * (len(layout.names) - len(cells))
        yield Row(dict(zip(layout.names, cells, strict=False)), f"line {line}")


def _find_layout(file: TextFile, is_header: HeaderTest) -> _Layout:
    with file.open() as text:
        first_line, lines = "", _Lines(text, file)
        for number, line in enumerate(islice(lines, MAX_LINES_ABOVE_HEADER + 1), 1):
            lines.begin_row()
            first_line = first_line or line.strip()[:100]
            layouts = [_layout_of(line[:100_000], number, mark) for mark in _DELIMITERS]
            if usable := [layout for layout in layouts if is_header(layout.names)]:
                layout = max(usable, key=lambda layout: len(layout.names))
                _check_names(file, layout, is_header)
                return layout
    raise MissingHeaderError(f"its first line is {first_line!r}" if first_line else "it is empty")


def _layout_of(line: str, number: int, delimiter: str) -> _Layout:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    names = [cell.strip() for cell in cells]
    padded = len(names) > 1 and line.count(delimiter + " ") >= len(names) - 1
    return _Layout(number, names, delimiter if len(names) > 1 else _NO_DELIMITER, padded)


def _check_names(file: TextFile, layout: _Layout, is_header: HeaderTest) -> None:
    """Refuse a repeated name, unless the caller can do without that column."""
    repeated = {name for name, count in Counter(layout.names).items() if count > 1}
    if not is_header([name for name in layout.names if name not in repeated]):
        raise ZeroPointError(
            f"{file.path}, line {layout.header_line}: the header has more than one column named "
            f"{max(repeated)!r}. Rename those that should not be used."
        )


def _quotes_pair_up(file: TextFile, layout: _Layout) -> bool:
    try:
        for _ in _read_cells(file, layout):
            pass
    except ZeroPointError:
        return False
    return True


def _read_cells(file: TextFile, layout: _Layout) -> Iterator[tuple[list[str], int]]:
    """The cells of each row under the header, and the line on which the row begins."""
    with file.open() as text:
        lines = _Lines(text, file, layout.delimiter)
        for _ in islice(lines, layout.header_line):
            lines.begin_row()
        reader = csv.reader(
            lines,
            delimiter=layout.delimiter,
            skipinitialspace=layout.padded,
            quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
            strict=True,
        )
        while True:
            line = lines.begin_row()
            try:
                cells = _next_cells(reader)
            except csv.Error as error:
                raise ZeroPointError(
                    f"{file.path}, line {line}: the quotes in this row don't pair up ({error}). "
                    'Put quotes around the whole cell, and write a quote inside it as "".'
                ) from error
            if cells is None:
                return
            yield [cell.strip(" ") for cell in cells] if layout.padded else cells, line


def _next_cells(reader: Any) -> list[str] | None:
    """The csv module's limit on a cell is low, and shared by the process: lift it for one row."""
    previous = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(previous)


class _Lines:
    """A file's lines. Those since `begin_row` are one row, and together must keep the limits."""

    def __init__(self, text: TextIO, file: TextFile, delimiter: str = _NO_DELIMITER) -> None:
        self._text, self._file, self._delimiter = text, file, delimiter
        self._number = 0
        self.begin_row()

    def begin_row(self) -> int:
        """Count afresh, and give the number of the row's first line."""
        self._first, self._characters, self._delimiters = self._number + 1, 0, 0
        return self._first

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if not (line := self._text.readline(MAX_ROW_CHARACTERS + 1 - self._characters)):
            raise StopIteration
        self._number += 1
        self._characters += len(line)
        self._delimiters += line.count(self._delimiter)
        if self._characters > MAX_ROW_CHARACTERS:
            self._refuse(f"is longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
        if self._delimiters > MAX_VALUES:
            self._refuse(f"has more than the limit of {MAX_VALUES:,} delimiters")
        return line.removesuffix("\x1a")  # DOS's end-of-file mark.

    def _refuse(self, fault: str) -> NoReturn:
        raise ZeroPointError(
            f"{self._file.path}, line {self._first}: this row {fault}. Check that its quotes pair "
            "up, and give very long texts as .txt files."
        )
