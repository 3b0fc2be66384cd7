"""`zeropoint generate`."""

import sys
from collections.abc import Callable
from typing import Any

import click

from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.cli.options import generation_flags, with_model
from zeropoint.inference.generation import Generation
from zeropoint.inference.sampling import Options


@click.command("generate")
@with_model
@click.argument("prompt")
@generation_flags
def command(load: Callable[..., ZeroPoint], prompt: str, **options: Any) -> None:
    """Continue PROMPT with MODEL, a Hub repo or a folder. A PROMPT of - reads standard input."""
    Options.settle(options, {})  # A bad flag shouldn't cost a download.
    if prompt == "-":
        try:
            prompt = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise ZeroPointError(f"Standard input must be UTF-8 text: {error}.") from None
    model = load(ZeroPoint)
    generation = model.stream(prompt, **options)
    has_template = model._require_tokenizer().chat_template is not None
    if not show(generation) and generation.ended_by == ["end token"] and has_template:
        notice("The model took the prompt for a finished text. To ask it, use `zeropoint chat`.")


def show(generation: Generation) -> str:
    """Print the text as it comes and then the speed, and return the text."""
    pieces = []
    for piece in generation:
        print(piece, end="", flush=True)
        pieces.append(piece)
    print(flush=True)
    summary = f"{generation.prompt_tokens} prompt tokens in {generation.prefill_seconds:.2f} s, "
    summary += f"{generation.new_tokens} new"
    if generation.decode_seconds:  # The first new token comes with the prompt.
        summary += f" at {(generation.new_tokens - 1) / generation.decode_seconds:.1f} tokens/s"
    click.echo(f"[{summary}; ended by {generation.ended_by[0]}]", err=True)
    return "".join(pieces)
