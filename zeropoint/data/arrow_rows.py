"""Reading Parquet and Arrow files a few rows at a time, as the values that JSON would give."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.optional import require
from zeropoint.base.settings import MAX_NESTING, TOO_DEEP
from zeropoint.data.columns import Row
from zeropoint.data.decoding import MAX_ROW_CHARACTERS
from zeropoint.data.report import Report, located
from zeropoint.text.values import WrittenNumber, from_json

PARQUET_MARK = b"PAR1"
_BYTES_AT_ONCE, _MOST_ROWS_AT_ONCE = 1 << 20, 256

Converter = Callable[[Any], Any]


class ArrowFile:
    """A file of typed columns. Its `encoding` is "Parquet" or "Arrow"."""

    def __init__(self, path: Path, encoding: str, name: str | None = None) -> None:
        self.path, self.encoding, self.name = path, encoding, name or str(path)


def read_arrow_rows(file: ArrowFile, report: Report) -> Iterator[Row]:
    """The rows of `file`. Every row has every column, which is None where it has no value."""
    arrow = require("pyarrow", f"Reading {file.name}")
    report.note(file.encoding)
    number, converters = 0, None
    try:
        with file.path.open("rb") as stream:
            for batch in _batches(file, stream):
                converters = converters or _converters(batch.schema, report)
                for values in _values(batch, number, report):
                    number += 1
                    with located(report, place := f"row {number}"):
                        cells = {name: converters[name](x) for name, x in values.items()}
                    yield Row(cells, place)
    except (arrow.ArrowException, OSError, ValueError, OverflowError) as error:
        if isinstance(error, PermissionError):
            raise ZeroPointError(f"{file.name} can't be read: {error.strerror}.") from error
        where = f" after row {number:,}" if number else ""
        cause = " ".join(str(error).split()).rstrip(".")
        raise ZeroPointError(
            f"{file.path} is damaged{where}, cut short or not {file.encoding} ({cause:.200}). "
            "Get it again."
        ) from error


def _batches(file: ArrowFile, stream: BinaryIO) -> Iterator[Any]:
    start = stream.read(64)
    stream.seek(0)
    if start.startswith(b"version https://git-lfs"):
        raise ZeroPointError(
            f"{file.name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in the "
            "clone, or give the dataset's hf://datasets/ address."
        )
    if file.encoding == "Parquet":
        # Without a buffer of its own, the reader holds a whole row group, which may be the file.
        reader = require("pyarrow.parquet", f"Reading {file.name}").ParquetFile(
            stream, buffer_size=_BYTES_AT_ONCE, pre_buffer=False, page_checksum_verification=True
        )
        groups = list(map(reader.metadata.row_group, range(reader.num_row_groups)))
        if (total := sum(group.num_rows for group in groups)) != reader.metadata.num_rows:
            raise ValueError(f"of {reader.metadata.num_rows:,} rows, its groups have {total:,}")
        for number, group in enumerate(groups):
            rows = group.num_rows * _BYTES_AT_ONCE // max(group.total_byte_size, 1)
            size, count = min(max(rows, 1), _MOST_ROWS_AT_ONCE), 0
            for batch in reader.iter_batches(size, [number], use_threads=False):
                count += len(batch)
                yield batch
            if count != group.num_rows:
                raise ValueError(f"a group of {group.num_rows:,} rows gave {count:,}")
        return
    ipc = require("pyarrow.ipc", f"Reading {file.name}")
    if start.startswith(b"ARROW1"):
        reader = ipc.open_file(stream)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from ipc.open_stream(stream)


def _values(batch: Any, earlier: int, report: Report) -> Iterator[dict[str, Any]]:
    """The rows of a batch that follows `earlier` rows, within the limit on a row's size."""
    batch.validate(full=True)
    for start in range(0, len(batch), _MOST_ROWS_AT_ONCE):
        part = batch.slice(start, _MOST_ROWS_AT_ONCE)
        for number in range(len(part) if part.nbytes > MAX_ROW_CHARACTERS else 0):
            if part.slice(number, 1).nbytes > MAX_ROW_CHARACTERS:
                raise ZeroPointError(
                    f"{report.name}, row {earlier + start + number + 1}: this row is longer than "
                    f"the limit of {MAX_ROW_CHARACTERS:,} bytes. Give long texts as .txt files."
                )
        yield from part.to_pylist()


def _converters(schema: Any, report: Report) -> dict[str, Converter]:
    """For each column, the function from its cells to JSON's values."""
    if repeated := [name for name in schema.names if len(schema.get_all_field_indices(name)) > 1]:
        raise ZeroPointError(
            f"{report.name} has more than one column named {repeated[0]!r}. Rename those that "
            "should not be used."
        )
    with located(report, "its columns"):
        converters = {field.name: _converter(field.type) for field in schema}
    for name, classes in _class_names(schema).items():
        report.note(f"the classes in {name!r:.40} by their names")
        converters[name] = _class_namer(classes)
    return converters


def _converter(kind: Any, depth: int = 0) -> Converter:
    convert = _value_converter(kind, depth)
    return lambda value: None if value is None else convert(value)


def _value_converter(kind: Any, depth: int) -> Converter:
    """The function for the values of an Arrow type that are not null."""
    from pyarrow import types

    if depth > MAX_NESTING:
        raise ZeroPointError(f"one {TOO_DEEP}.")
    if getattr(kind, "extension_name", None) == "arrow.json":  # `datasets` keeps mixed values so
        return lambda text: from_json(text, "JSON value")
    if types.is_struct(kind):
        fields = {field.name: _converter(field.type, depth + 1) for field in kind}
        # A struct has the fields of all its rows, so a null is a field that this one lacked. But
        # a message keeps its nulls, as it must have its content even if that is empty.
        keeps = depth <= 1 and not {"role", "from"}.isdisjoint(map(str.lower, fields))
        return lambda value: {k: fields[k](x) for k, x in value.items() if keeps or x is not None}
    if types.is_map(kind):
        item = _converter(kind.item_type, depth + 1)
        return lambda pairs: {str(key): item(value) for key, value in pairs}
    if types.is_dictionary(kind):
        return _value_converter(kind.value_type, depth)
    if hasattr(kind, "value_field"):  # any kind of list
        item = _converter(kind.value_type, depth + 1)
        return lambda values: list(map(item, values))
    if types.is_float32(kind):
        return lambda value: float(str(np.float32(value)))  # 0.1, not 0.10000000149011612
    if types.is_decimal(kind):
        return lambda value: WrittenNumber(f"{value:f}")
    if types.is_temporal(kind):
        return str
    return lambda value: value


def _class_names(schema: Any) -> dict[str, list[str]]:
    """For each ClassLabel column of a file that `datasets` wrote, the names of its numbers."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: list(map(str, feature["names"]))
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
            if name in schema.names and "int" in str(schema.field(name).type)
        }
    return {}


def _class_namer(classes: list[str]) -> Converter:
    """-1 marks a row that has no class."""
    names: dict[Any, str | None] = {-1: None, **dict(enumerate(classes))}
    return lambda number: names.get(number, number)
