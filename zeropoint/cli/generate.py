"""`zeropoint generate`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.cli.options import (
    PathsCommand,
    check_options,
    encoding_flag,
    generation_flags,
    paths_flag,
    variables_flag,
    with_model,
)
from zeropoint.hub.folders import checked_path
from zeropoint.inference.generation import Generation

_BULK_FLAGS = (
    "data",
    "out",
    "overwrite",
    "prompt_column",
    "text_column",
    "encoding",
    "chat_template_kwargs",
)


@click.command("generate", cls=PathsCommand)
@with_model
@click.argument("prompt", required=False)
@generation_flags
@paths_flag("--data", False, "In place of PROMPT: answer every row of these files or folders.")
@click.option(
    "--out",
    metavar="FILE",
    type=click.Path(path_type=Path, dir_okay=False),
    help="A JSONL file for the rows of --data, each with its output. A stopped run goes on in it.",
)
@click.option("--overwrite", is_flag=True, help="Start FILE again.")
@click.option(
    "--prompt-column", help="The column of prompts.  [default: prompt, or a name like it]"
)
@click.option("--text-column", help="Or one of plain text, to continue.  [default: text]")
@encoding_flag
@variables_flag
@click.option("--batch-size", type=int, help="The most rows in flight.  [default: 32, if they fit]")
def command(load: Callable[..., ZeroPoint], prompt: str | None, **options: Any) -> None:
    """Continue PROMPT with MODEL, a Hub repo or a folder. A PROMPT of - reads standard input."""
    bulk = {name: options.pop(name) for name in _BULK_FLAGS}
    check_options(options)
    if (prompt is None) == (bulk["data"] is None):
        raise click.UsageError("Give either PROMPT or --data.")
    if prompt is None:
        return _answer_rows(load, options, **bulk)
    if stray := [name for name, value in bulk.items() if value]:
        raise click.UsageError(f"{option(stray[0])} goes with --data.")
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


def _answer_rows(
    load: Callable[..., ZeroPoint],
    options: Any,
    data: list[Path],
    out: Path | None,
    overwrite: bool,
    prompt_column: str | None,
    text_column: str | None,
    encoding: str | None,
    chat_template_kwargs: dict[str, Any] | None,
) -> None:
    from zeropoint.api import bulk  # A single prompt needn't wait for these.
    from zeropoint.data.columns import Columns
    from zeropoint.data.files import select_data
    from zeropoint.data.folders import FORMATS

    if out is None:
        raise click.UsageError("--data needs --out, a JSONL file for the results.")
    if FORMATS.get(out.suffix.lower()) != "json":
        raise ZeroPointError(f"--out must name a file that ends in .jsonl, not {out}.")
    if any(checked_path(out).resolve().is_relative_to(checked_path(x).resolve()) for x in data):
        raise ZeroPointError(f"{out} would be a part of the data. Give --out another place.")
    rows, columns = select_data(data, "test", encoding), Columns(text_column, prompt_column)
    for note in rows.notes:
        notice(note)
    total = bulk.count_questions(rows, columns)
    model = load(ZeroPoint)
    bulk.write_answers(model, rows, columns, options, chat_template_kwargs, total, out, overwrite)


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
