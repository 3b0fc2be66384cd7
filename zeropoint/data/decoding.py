"""Bytes to text: gzip, encodings and line ends."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import IO, TextIO, cast

from zeropoint.base.checks import instance, option
from zeropoint.base.errors import ZeroPointError

CHUNK_CHARACTERS = 1 << 16
MAX_ROW_CHARACTERS = 50_000_000

_WINDOWS = "cp1252"
_BLOCK_BYTES, _SAMPLE_BLOCKS = 64, 1024
_BINARY_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Office document",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"PAR1": "a Parquet file",
    b"%PDF-": "a PDF document",
    b"{\\rtf": "an RTF document",
    b"version https://git-lfs": "a Git LFS pointer whose file was not downloaded",
}
_MARK_INVALID = "zeropoint.mark_invalid"
_INVALID = "\udfff"  # Stands for bytes that can't be decoded, as no valid text has it.
codecs.register_error(_MARK_INVALID, lambda error: (_INVALID, cast(UnicodeDecodeError, error).end))


def check_encoding(name: str | None) -> None:
    """Refuse a name that is not that of a text encoding."""
    instance(option("encoding"), name, str | None, "a name such as 'cp1251'")
    try:
        b"text".decode("utf-8" if name is None else name, _MARK_INVALID)
    except (LookupError, ValueError) as error:
        raise ZeroPointError(
            f"{option('encoding')} must name a text encoding, such as utf-8, cp1251 or shift_jis, "
            f"not {name!r:.60}."
        ) from error


class TextFile:
    """A file that is read as text, with "\\n" for every kind of line end.

    A legacy `encoding` is not applied to a file that is plainly Unicode, so data may have both.
    """

    def __init__(self, path: Path, encoding: str | None = None, name: str | None = None) -> None:
        self.path, self.name = path, name or str(path)
        self._given = encoding and codecs.lookup(encoding).name

    @property
    def encoding(self) -> str:
        """How the file is decoded, for a report."""
        if self._codec != _WINDOWS or self._given:
            return _label(self._codec)
        rival = f", and {self._guess} fits too" * (self._guess not in (_WINDOWS, None))
        return f"Windows-1252 (a guess{rival}: set {option('encoding')} if it is wrong)"

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """The text from its start, without a byte order mark."""
        with self._open_as(self._codec, "strict") as text:
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text

    def chunks(self) -> Iterator[str]:
        """The whole text, in pieces of bounded size."""
        with self.open() as text:
            yield from _chunks(text)

    @cached_property
    def _codec(self) -> str:
        """The encoding. The whole file is checked against it before any of it is used."""
        guess = self._guess or "utf-8"
        if self._given and (_is_unicode(self._given) or not _is_unicode(guess)):
            codec = self._given
        elif guess.startswith(("utf-16", "utf-32")):
            codec = guess
        else:
            is_western = not self._given and guess != "utf-8-sig" and self._passes_for_western()
            codec = _WINDOWS if is_western else "utf-8"
        self._check(codec)
        return codec

    @cached_property
    def _guess(self) -> str | None:
        import chardet

        sample, era = self._sample(), chardet.EncodingEra.MODERN_WEB
        guess = chardet.detect(sample, encoding_era=era, compat_names=False)["encoding"]
        even, odd = sample[0::2].count(0), sample[1::2].count(0)
        if guess in ("utf-16-le", "utf-16-be") and max(even, odd) > 10 * min(even, odd):
            return "utf-16-be" if even > odd else "utf-16-le"  # chardet can swap these two.
        return guess

    def _sample(self) -> bytes:
        """The first block, and later ones that aren't ASCII: the only accent may be at the end."""
        with self._open_bytes() as file:
            blocks = iter(partial(file.read, _BLOCK_BYTES), b"")
            start = next(blocks, b"")
            for magic, kind in _BINARY_FORMATS.items():
                if start.startswith(magic):
                    raise ZeroPointError(
                        f"{self.path} is {kind}, not text. Give plain text, CSV or JSONL."
                    )
            telling = (block for block in blocks if not block.isascii() or 0 in block)
            return start + b"".join(islice(telling, _SAMPLE_BLOCKS))

    def _check(self, codec: str) -> None:
        """Refuse the first line that has invalid bytes or a zero byte."""
        line = 1
        with self._open_as(codec, _MARK_INVALID) as text:
            for chunk in _chunks(text):
                if _INVALID in chunk or "\0" in chunk:
                    before = chunk.partition(_INVALID)[0].partition("\0")[0]
                    line += before.count("\n")
                    is_zero = chunk[len(before)] == "\0"
                    fault = "has a zero byte" if is_zero else f"is not valid {_label(codec)}"
                    likely = None if self._guess in (codec, "ascii") else self._guess
                    raise self._undecodable(f", line {line}: this {fault}", likely)
                line += chunk.count("\n")

    def _passes_for_western(self) -> bool:
        """Whether it is not UTF-8, and is safe to read as Windows-1252, as any bytes can be.

        Western text has lone accents. Long runs of them mean another alphabet, and good UTF-8
        beside them means a damaged file or two joined ones.
        """
        invalid = in_long_runs = non_ascii = 0
        with self._open_as("utf-8", "surrogateescape") as text:
            for chunk in filterfalse(str.isascii, _chunks(text)):
                runs = list(map(len, re.findall("[\udc80-\udcff]+", chunk)))
                invalid += sum(runs)
                in_long_runs += sum(run for run in runs if run > 3)
                non_ascii += len(chunk) - len(chunk.encode("ascii", "ignore"))
        return invalid > 0 and in_long_runs <= invalid / 3 and non_ascii <= invalid * 1.02

    def _undecodable(self, fault: str, likely: str | None = None) -> ZeroPointError:
        example = f" The likeliest is {option('encoding', likely)}." if likely else ""
        return ZeroPointError(
            f"{self.path}{fault}. The file is damaged, mixes encodings, or has one that can't be "
            f"recognised safely. Save it as UTF-8, or set {option('encoding')}." + example
        )

    @contextmanager
    def _open_as(self, codec: str, errors: str) -> Iterator[TextIO]:
        try:
            with self._open_bytes() as file, io.TextIOWrapper(file, codec, errors) as text:
                yield text
        except UnicodeError as error:
            raise self._undecodable(f" is not valid {_label(codec)} ({error})") from error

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


def _chunks(text: TextIO) -> Iterator[str]:
    return iter(partial(text.read, CHUNK_CHARACTERS), "")


def _is_unicode(codec: str) -> bool:
    return codec.startswith("utf")


def _label(codec: str) -> str:
    return codec.removesuffix("-sig").upper() if _is_unicode(codec) else codec
