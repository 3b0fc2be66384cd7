"""`zeropoint eval`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from zeropoint.api import bulk
from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.checks import option
from zeropoint.cli.options import (
    PathsCommand,
    check_options,
    data_flag,
    generation_flags,
    reading_flags,
    variables_flag,
    with_model,
)
from zeropoint.data.columns import Columns
from zeropoint.data.files import select_data
from zeropoint.inference.sampling import Keywords
from zeropoint.training.config import TrainConfig

_GENERATION = sorted(Keywords.__optional_keys__ - {"batch_size"})  # which scoring takes too


@click.command("eval", cls=PathsCommand)
@with_model
@data_flag()
@reading_flags
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--exact-match",
    is_flag=True,
    help="Also generate each answer, by the flags below, and count those that are exactly right.",
)
@generation_flags
@variables_flag
def command(
    load: Callable[..., Any], data: list[Path], as_json: bool, exact_match: bool, **flags: Any
) -> None:
    """Score MODEL on your files: on all of a text, and on the answers of pairs and chats.

    Rows with chosen and rejected answers add how often the chosen one is the likelier.
    A BERT model is scored on the rows' labels, on anchors and positives, or on masked words.
    """
    options: Any = {
        key: flags.pop(key) for key in (*_GENERATION, "chat_template_kwargs") if key in flags
    }
    if not exact_match and (stray := [key for key, x in options.items() if x is not None]):
        raise click.UsageError(f"{option(stray[0])} goes with --exact-match.")
    variables = options.pop("chat_template_kwargs")
    check_options(options)
    config, model = TrainConfig.checked(flags), load(ZeroPoint if exact_match else None)
    results = model._evaluate(data, config)
    if exact_match:
        columns = Columns(config.text_column, config.prompt_column, config.completion_column)
        options["batch_size"] = flags["batch_size"]
        rows = select_data(data, "test", config.encoding)
        results["exact_match"] = bulk.exact_match(model, rows, columns, options, variables)
    width = max(13, *map(len, results)) + 2
    lines = (f"{name + ':':<{width}}{round(value, 4):,}" for name, value in results.items())
    click.echo(json.dumps(results) if as_json else "\n".join(lines))
