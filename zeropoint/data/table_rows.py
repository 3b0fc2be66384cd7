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
_NO_DELIMITER = "\0"  # which no file has. In a table of one column, a comma is part of the text.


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
    width, is_tsv = len(layout.names), ".tsv" in file.path.name.lower()
    may_be_unquoted = layout.delimiter == "\t" or (is_tsv and width == 1)
    if may_be_unquoted and _quotes_are_text(file, layout, is_tsv):
        layout = replace(layout, quoted=False)
        report.note("quotes kept as text")
    delimiter = _DELIMITERS.get(layout.delimiter)
    report.note(f"table with {delimiter}" if delimiter else "table of one column")
    if layout.header_line > 1:
        report.note(f"{counted(layout.header_line - 1, 'line')} above the header skipped")
    names, header = layout.names, sorted(map(str.casefold, layout.names))
    for cells, lines, number in _read_cells(file, layout):
        place = f"line {number}"
        if not lines[0].strip() and len(cells) < 2:
            if width == 1:  # It may have been meant as an empty cell.
                report.count("skipped as a blank line", place)
            continue
        if not any(cells[1:]) and cells[0].strip() == "```":
            report.count("skipped as a Markdown fence", place)
            continue
        words = [cell.strip(" \ufeff").casefold() for cell in cells]
        if width > 1 and sorted(words) == header:
            order = sorted(names, key=lambda name: words.index(name.casefold()))
            is_same = words == [name.casefold() for name in names]
            names = names if is_same else order
            what = "a repeat of the header" if is_same else "a header that reorders the columns"
            report.count(f"skipped as {what}", place)
            continue
        if any(cell.strip() for cell in cells[width:]):
            raise ZeroPointError(
                f"{file.path}, {place}: this row has {len(cells)} cells, but the header has "
                f"{width}. Put double quotes around text that has {delimiter} in it."
            )
        if len(lines) > 1 and (width > 1 or is_tsv) and _could_be_rows(lines, layout):
            report.count("joined by quotes from lines that could each be a row", place)
        cells += [""] * (width - len(cells))
        yield Row(dict(zip(names, cells, strict=False)), place)


def _find_layout(file: TextFile, is_header: HeaderTest) -> _Layout:
    """Look under titles for the header, without taking a row of another table for it."""
    first_line, last_blank = "", 0
    unwanted: list[_Layout] = []  # Lines that look like a header, and lack the wanted names.
    with file.open() as text:
        lines = _Lines(text, file)
        for number, line in enumerate(islice(lines, MAX_LINES_ABOVE_HEADER + 1), 1):
            lines.begin_row()
            first_line = first_line or line.strip()[:100]
            layouts = [_layout_of(line[:100_000], number, mark) for mark in _DELIMITERS]
            if usable := [layout for layout in layouts if is_header(layout.names)]:
                layout = max(usable, key=lambda layout: len(layout.names))
                # A blank line parts a title from its table, but hardly a header from "1,text,Hi".
                has_number = any(name[:1].isdigit() for name in layout.names)
                above = [x for x in unwanted if has_number or x.header_line > last_blank]
                is_row = {_shape(x) for x in above} & {_shape(x) for x in layouts}
                if not is_row or _needs_every_name(layout.names, is_header):
                    _check_names(file, layout, is_header)
                    return layout
            if not line.strip().strip("".join(_DELIMITERS)):
                last_blank = number
            unwanted += [layout for layout in layouts if _looks_like_names(layout.names)]
    raise MissingHeaderError(f"its first line is {first_line!r}" if first_line else "it is empty")


def _shape(layout: _Layout) -> tuple[str, int, bool]:
    return layout.delimiter, len(layout.names), layout.padded


def _looks_like_names(cells: list[str]) -> bool:
    """The first may be empty, as it is above the index that pandas writes."""
    return len(cells) > 1 and all(cell and not cell[0].isdigit() for cell in cells[1:])


def _needs_every_name(names: list[str], is_header: HeaderTest) -> bool:
    """Then the line is a header whatever is above it, as a row would not match so well."""
    return not any(is_header([*names[:n], "other", *names[n + 1 :]]) for n in range(len(names)))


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


def _quotes_are_text(file: TextFile, layout: _Layout, is_tsv: bool) -> bool:
    """Many programs write TSV with no quoting. Its quotes then don't pair up, or do by chance."""
    try:
        joined = {
            _could_be_rows(lines, layout)
            for _, lines, _ in _read_cells(file, layout)
            if len(lines) > 1
        }
    except ZeroPointError:
        return True
    return is_tsv and len(layout.names) > 1 and joined == {True}


def _could_be_rows(lines: list[str], layout: _Layout) -> bool:
    """Whether each line fills the table's width. One that is indented is part of a text."""
    return all(
        line.count(layout.delimiter) == len(layout.names) - 1 and not line[0].isspace()
        for line in lines
        if line != "\n"
    )


def _read_cells(file: TextFile, layout: _Layout) -> Iterator[tuple[list[str], list[str], int]]:
    """For each row under the header: its cells, its lines, and the number of the first line."""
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
            number = lines.begin_row()
            try:
                cells = _next_cells(reader)
            except csv.Error as error:
                raise ZeroPointError(
                    f"{file.path}, line {number}: the quotes in this row don't pair up. "
                    'Put quotes around the whole cell, and write a quote inside it as "".'
                ) from error
            if cells is None:
                return
            if layout.padded:
                cells = list(_unpadded(cells, "".join(lines.row), layout))
            yield cells, lines.row, number


def _unpadded(cells: list[str], row: str, layout: _Layout) -> Iterator[str]:
    """Strip the cells that `row` doesn't quote. The csv module doesn't say which they are."""
    position = 0
    for cell in cells:
        while row.startswith(" ", position):
            position += 1
        is_quoted = layout.quoted and row.startswith('"', position)
        position += len(cell) + 1 + is_quoted * (cell.count('"') + 2)
        yield cell if is_quoted else cell.rstrip(" ")


def _next_cells(reader: Any) -> list[str] | None:
    """The csv module's limit on a cell is low, and shared by the process: lift it for one row."""
    previous = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(previous)


class _Lines:
    """A file's lines. Those since `begin_row` are one `row`, and together must keep the limits."""

    def __init__(self, text: TextIO, file: TextFile, delimiter: str = _NO_DELIMITER) -> None:
        self._text, self._file, self._delimiter = text, file, delimiter
        self._number = 0
        self.begin_row()

    def begin_row(self) -> int:
        """Count afresh, and give the number of the row's first line."""
        self._first, self._characters, self._delimiters = self._number + 1, 0, 0
        self.row: list[str] = []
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
        if max(self._delimiters, len(self.row)) > MAX_VALUES:
            self._refuse(f"has more than the limit of {MAX_VALUES:,} delimiters or line breaks")
        self.row.append(line.removesuffix("\x1a") or "\n")  # DOS's end-of-file mark.
        return self.row[-1]

    def _refuse(self, fault: str) -> NoReturn:
        raise ZeroPointError(
            f"{self._file.path}, line {self._first}: this row {fault}. Check that its quotes pair "
            "up, and give very long texts as .txt files."
        )
