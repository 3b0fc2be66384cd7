"""The standard streams of a command, which may be closed, full or in any encoding."""

import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import click

from zeropoint.base.errors import without_tokens


def guard_streams() -> None:
    """Output that can't be written ends a command. Progress that can't be written doesn't."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # It was closed before Python started.
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    # The tokenizer explains a byte that was not decoded, and a terminal may lack some characters.
    for stream, errors in ((sys.stdin, "surrogateescape"), (sys.stdout, "replace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    sys.stdout, sys.stderr = _Results(sys.stdout), _Notices(sys.stderr)


class _Guarded:
    """A text stream that hands its failures to `failed`."""

    # Given a terminal that is ASCII, click would write to the buffer, past the guard.
    buffer = None

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if text != "":  # Click probes with an empty write, and would swallow its error.
            self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def failed(self, error: OSError) -> None:
        """By default, go on."""

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            self.failed(error)


class _Results(_Guarded):
    def failed(self, error: OSError) -> None:
        # What is still buffered would fail again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
        if isinstance(error, BrokenPipeError):  # The reader has all it wants, as `head` does.
            raise SystemExit(141)
        raise click.ClickException(f"Can't write to standard output: {error.strerror}.")


class _Notices(_Guarded):
    def write(self, text: str) -> int:
        """Click and other libraries quote what they were given, which may be a stray token."""
        return super().write(without_tokens(text))
