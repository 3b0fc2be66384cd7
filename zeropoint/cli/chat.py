"""`zeropoint chat`."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import click

from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.errors import ZeroPointError
from zeropoint.cli.generate import show
from zeropoint.cli.options import generation_flags, json_flag, with_model
from zeropoint.inference.sampling import Options
from zeropoint.text.messages import normalize_tools


@click.command("chat")
@with_model
@click.option("--system", help="Instructions that open the conversation.")
@json_flag("--tools", "The schemas of the tools, as JSON text.")
@json_flag("--chat-template-kwargs", "Variables for the chat template.")
@generation_flags
def command(
    load: Callable[..., ZeroPoint],
    system: str | None,
    tools: Any,
    chat_template_kwargs: Any,
    **options: Any,
) -> None:
    """Talk with MODEL, a line at a time. /reset starts again; /exit or Ctrl+D leaves."""
    Options.settle(options, {})
    options |= {"tools": normalize_tools(tools), "chat_template_kwargs": chat_template_kwargs}
    model = load(ZeroPoint)
    opening = [] if system is None else [{"role": "system", "content": system}]
    # Nothing is generated until it is read, so this only checks that the model can chat.
    model.chat([*opening, {"role": "user", "content": "Hi"}], stream=True, **options)
    cache_dtype = options["cache_dtype"] or "float32"
    messages, cache = opening, model.new_cache(dtype=cache_dtype)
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
            cache = model.new_cache(dtype=cache_dtype)
        except ZeroPointError as error:
            if not sys.stdin.isatty():
                raise
            click.echo(f"{error} /reset starts a new conversation.", err=True)
        else:
            messages = [*asked, {"role": "assistant", "content": reply}]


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
