"""`zeropoint eval`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from zeropoint.api.pretrained import Pretrained
from zeropoint.cli.options import PathsCommand, data_flag, reading_flags, with_model
from zeropoint.training.config import TrainConfig


@click.command("eval", cls=PathsCommand)
@with_model
@data_flag()
@reading_flags
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(load: Callable[[], Pretrained], data: list[Path], as_json: bool, **flags: Any) -> None:
    """Score MODEL on your files: on all of a text, and on the answers of pairs and chats.

    Rows with chosen and rejected answers add how often the chosen one is the likelier.
    A BERT model is scored on the rows' labels, on anchors and positives, or on masked words.
    """
    config = TrainConfig.checked(flags)
    results = load()._evaluate(data, config)
    width = max(13, *map(len, results)) + 2
    lines = (f"{name + ':':<{width}}{round(value, 4):,}" for name, value in results.items())
    click.echo(json.dumps(results) if as_json else "\n".join(lines))
