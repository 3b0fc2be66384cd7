"""Bytes to text: gzip, encodings and line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, TextIO, cast

from zeropoint.base.errors import ZeroPointError

CHUNK_CHARACTERS = 1 << 16
MAX_ROW_CHARACTERS = 50_000_000

_WINDOWS = "Windows-1252"
_ZERO = "\0"
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
}
_BINARY_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Office document",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF document",
    b"{\\rtf": "an RTF document",
    b"version https://git-lfs": "a Git LFS pointer whose file was not downloaded",
}
_NOT_UTF8 = re.compile("[\udc80-\udcff]+")  # How "surrogateescape" keeps the bytes it can't read.


class TextFile:
    """A file that is read as text, with "\\n" for every kind of line end."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self._given = path, encoding

    @cached_property
    def encoding(self) -> str:
        return self._given or self._detect_encoding()

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """The text from its start, without a byte order mark."""
        try:
            with self._open_as(self.encoding, "strict") as text:
                yield text
        except UnicodeError as error:
            raise self._undecodable(self.encoding) from error

    def chunks(self) -> Iterator[str]:
        """The whole text, in pieces of bounded size."""
        with self.open() as text:
            while chunk := text.read(CHUNK_CHARACTERS):
                yield chunk

    @contextmanager
    def _open_bytes(self) -> Iterator[IO[bytes]]:
        try:
            with self.path.open("rb") as file:
                is_gzipped = file.peek(2).startswith(b"\x1f\x8b")
                yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzipped else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ZeroPointError(
                f"{self.path} is a damaged or unfinished gzip file ({error}). Get it again."
            ) from error
        except OSError as error:
            raise ZeroPointError(f"{self.path} can't be read: {error.strerror}.") from error

    @contextmanager
    def _open_as(self, encoding: str, errors: str) -> Iterator[TextIO]:
        codec = "utf-8-sig" if encoding == "UTF-8" else encoding
        with self._open_bytes() as file, io.TextIOWrapper(file, codec, errors) as text:
            yield text

    def _detect_encoding(self) -> str:
        with self._open_bytes() as file:
            start = file.read(4096)
        for mark, encoding in _MARKS.items():
            if start.startswith(mark):
                return encoding
        for magic, kind in _BINARY_FORMATS.items():
            if start.startswith(magic):
                raise ZeroPointError(
                    f"{self.path} is {kind}, not text. Give the data as plain text, CSV or JSONL."
                )
        # In UTF-16, every ASCII character has a zero byte, and always on the same side.
        even, odd = start[0::2].count(0), start[1::2].count(0)
        if max(even, odd) > max(1, len(start) / 20, 10 * min(even, odd)):
            return "UTF-16-BE" if even > odd else "UTF-16-LE"
        return self._utf8_or_windows(start.startswith(codecs.BOM_UTF8))

    def _utf8_or_windows(self, marked_utf8: bool) -> str:
        """Read the whole file, since its only accent may be on the last line."""
        stray = in_long_runs = well_formed = 0
        with self._open_as("UTF-8", "surrogateescape") as text:
            while chunk := text.read(CHUNK_CHARACTERS):
                if _ZERO in chunk:
                    raise ZeroPointError(
                        f"{self.path}, line {self._line_of(_ZERO, 'UTF-8')}: this has a zero byte, "
                        "so the file is binary or damaged. Remove it, or save the data as UTF-8."
                    )
                if not chunk.isascii():
                    runs = [len(run) for run in _NOT_UTF8.findall(chunk)]
                    stray += sum(runs)
                    in_long_runs += sum(run for run in runs if run > 3)
                    well_formed += len(chunk) - len(chunk.encode("ascii", "ignore")) - sum(runs)
        if not stray:
            return "UTF-8"
        # Western text has lone accents. Long runs mean another alphabet, and good UTF-8 beside
        # stray bytes means a damaged file or two joined ones: either would be read as nonsense.
        if marked_utf8 or in_long_runs > stray / 3 or well_formed > stray / 50:
            raise self._undecodable("UTF-8")
        return _WINDOWS

    def _undecodable(self, encoding: str) -> ZeroPointError:
        line = self._line_of("\ufffd", encoding)
        return ZeroPointError(
            f"{self.path}, line {line}: this is not valid {encoding}. The file is damaged, mixes "
            "encodings, or has one that can't be recognised safely. Save it as UTF-8."
        )

    def _line_of(self, character: str, encoding: str) -> int:
        """Read the file again to find `character`. Bytes not in `encoding` are read as U+FFFD."""
        line = 1
        with self._open_as(encoding, "replace") as text:
            while chunk := text.read(CHUNK_CHARACTERS):
                before, found, _ = chunk.partition(character)
                line += before.count("\n")
                if found:
                    break
        return line
