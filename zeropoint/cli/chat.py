"""`zeropoint chat`."""

import importlib
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice, size_text
from zeropoint.cli.generate import show
from zeropoint.cli.options import (
    PathsCommand,
    check_options,
    encoding_flag,
    generation_flags,
    json_flag,
    paths_flag,
    variables_flag,
    with_model,
)
from zeropoint.hub.folders import checked_path
from zeropoint.models.cache import Cache
from zeropoint.text.messages import normalize_tools
from zeropoint.text.tokenizer import MAX_PROMPT_BYTES

_HI = {"role": "user", "content": "Hi"}


@click.command("chat", cls=PathsCommand)
@with_model
@click.option("--system", help="Instructions that open the conversation.")
@json_flag("--tools", "The schemas of the tools, as JSON text.")
@variables_flag
@paths_flag("--file", False, "Text files to talk about. They are read once, and outlast /reset.")
@click.option(
    "--cache",
    "cache_file",
    metavar="FILE",
    type=click.Path(path_type=Path, dir_okay=False),
    help="Keep what was read of the files and --system here, and start from it next time.",
)
@encoding_flag
@generation_flags
def command(
    load: Callable[..., ZeroPoint],
    system: str | None,
    tools: Any,
    chat_template_kwargs: Any,
    file: list[Path] | None,
    cache_file: Path | None,
    encoding: str | None,
    **options: Any,
) -> None:
    """Talk with MODEL, a line at a time. /reset starts again; /exit or Ctrl+D leaves."""
    check_options(options)
    template = {"tools": normalize_tools(tools), "chat_template_kwargs": chat_template_kwargs}
    options |= template
    texts = [] if system is None else [system]
    texts += _documents(file, encoding) if file else []
    opening = [{"role": "system", "content": "\n\n".join(texts)}] if texts else []
    is_saved = cache_file is not None and checked_path(cache_file).exists()
    if cache_file and not (opening or is_saved):
        raise ZeroPointError(f"There is no {cache_file} yet. To make it, give --file or --system.")
    model = load(ZeroPoint)
    cache = model.load_cache(cache_file) if cache_file and is_saved else model.new_cache()
    if is_saved and not (opening := opening or cache.notes.get("opening", [])):
        raise ZeroPointError(
            f"`zeropoint chat` didn't save {cache_file}, so its messages are unknown. "
            "Give --file or --system."
        )
    if options["cache_dtype"] not in (None, cache.dtype):
        cache = model.new_cache(dtype=options["cache_dtype"])
    # Nothing is generated until it is read, so this only checks that a question can be answered.
    model.chat([*opening, _HI], stream=True, **options)
    if file or cache_file:
        _read_opening(model, opening, cache, cache_file, template)
    messages = opening
    for line in _lines():
        if line == "/reset":
            messages = opening
            click.echo("[A new conversation.]", err=True)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            reply = show(model.chat(asked, stream=True, cache=cache, **options))
        except KeyboardInterrupt:
            click.echo("\n[Stopped. That turn is forgotten.]", err=True)
        except ZeroPointError as error:
            if not sys.stdin.isatty():
                raise
            click.echo(f"{error} /reset starts a new conversation.", err=True)
        else:
            messages = [*asked, {"role": "assistant", "content": reply}]


def _documents(paths: list[Path], encoding: str | None) -> list[str]:
    """The text of each file, under its name."""
    from zeropoint.data.decoding import TextFile  # A plain chat needn't wait for these.
    from zeropoint.data.files import open_inputs, select_data

    documents = []
    for source in open_inputs(select_data(paths, None, encoding))[0]:
        if not isinstance(source, TextFile):
            raise ZeroPointError("--file takes text files, and one of these is a binary table.")
        if source.path.stat().st_size > 4 * MAX_PROMPT_BYTES:
            limit = size_text(MAX_PROMPT_BYTES)
            raise ZeroPointError(f"{source.path} is past a prompt's limit of {limit}.")
        if not (text := "".join(source.chunks())).strip():
            notice(f"{source.path} is empty.")
        documents.append(f"The file {source.path.name} says:\n\n{text.strip()}")
    return documents


def _read_opening(
    model: ZeroPoint, opening: list[Any], cache: Cache, path: Path | None, template: dict[str, Any]
) -> None:
    """Have the cache hold the messages that open each conversation, and save it if that is new."""
    # The same messages give other ids with other tools, or if the template writes today's date.
    ids = model._prompter(template["tools"], template["chat_template_kwargs"]).opening(opening)
    if cache.tokens[0] == ids:
        return
    if path is not None and checked_path(path).exists():
        notice(f"{path} was made from other text or settings. It is replaced.")
    count, started = len(ids) - cache.reusable(0, ids), time.perf_counter()
    click.echo(f"[Reading {count} tokens.]", err=True)
    model.prefill(opening, cache, **template)
    click.echo(f"[{count} tokens in {time.perf_counter() - started:.2f} s]", err=True)
    if path is not None:
        cache.notes = {"opening": opening}
        cache.save(path)


def _lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        with suppress(ImportError):
            importlib.import_module("readline")  # It gives `input` line editing and a history.
        click.echo("/reset starts a new conversation; /exit or Ctrl+D leaves.", err=True)
    with suppress(EOFError):
        while (line := input("> " if is_terminal else "").strip()) != "/exit":
            if line:
                yield line
