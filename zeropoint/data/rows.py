"""One way to read rows, whatever their format. What the columns mean is up to the caller."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from zeropoint.base.errors import ZeroPointError
from zeropoint.data.arrow_rows import ArrowFile, read_arrow_rows
from zeropoint.data.columns import HeaderTest, Row
from zeropoint.data.decoding import TextFile
from zeropoint.data.files import Dataset, Input, name_of
from zeropoint.data.folders import format_of
from zeropoint.data.json_rows import read_json_values
from zeropoint.data.report import Report
from zeropoint.data.table_rows import MissingHeaderError, read_table_rows

__all__ = ["MissingHeaderError", "Row", "first_row", "holds_rows", "read_rows"]


def holds_rows(file: TextFile | ArrowFile) -> bool:
    """False for running text. The name decides; failing that, whether it begins like JSON rows."""
    if isinstance(file, ArrowFile):
        return True
    if known := format_of(file.path):
        return known != "text"
    with file.open() as text:
        return re.match(r'\s*(\[\s*)?\{\s*"', text.read(1000)) is not None


def first_row(data: Dataset, is_header: HeaderTest) -> Mapping[str, Any]:
    """The values of the first row, which show what kind of data this is. Empty if there is none.

    A table has no rows unless `is_header` accepts one of its first lines.
    """
    for source in data.inputs:
        if isinstance(source, list) or holds_rows(source):
            rows = read_rows(source, is_header, Report(name_of(source)))
            try:
                if values := next((row.values for row in rows if row.values), None):
                    return values
            except MissingHeaderError:
                break
    return {}


def read_rows(source: Input, is_header: HeaderTest, report: Report) -> Iterator[Row]:
    """The rows of a file or a list, one at a time. A bare string is a row with a "text" column."""
    if isinstance(source, list):
        values: Any = ((value, f"item {number}") for number, value in enumerate(source, start=1))
    elif isinstance(source, ArrowFile):
        values = read_arrow_rows(source, report)
    elif format_of(source.path) == "table":
        values = read_table_rows(source, is_header, report)
    else:
        values = read_json_values(source, is_header, report)
    for value, place in values:
        if isinstance(value, str):
            yield Row({"text": value}, place)
        elif isinstance(value, Mapping | None):
            yield Row(value or {}, place)
        else:
            raise ZeroPointError(
                f'{report.name}, {place}: a row must be a string or look like {{"text": ...}}, '
                f"but this is {value!r:.60}."
            )
