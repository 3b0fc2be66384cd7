"""`zeropoint finetune`."""

from collections.abc import Callable
from typing import Any

import click

from zeropoint.api.pretrained import Pretrained
from zeropoint.cli.options import PathsCommand, data_flag, training_flags, with_model


@click.command("finetune", cls=PathsCommand)
@with_model
@data_flag()
@click.option("--lora", type=int, metavar="RANK", help="Train an adapter, not all the weights.")
@click.option("--merge", is_flag=True, default=None, help="Save the adapter merged into the model.")
@click.option("--new-head", is_flag=True, default=None, help="Replace a BERT model's classifier.")
@click.option(
    "--beta",
    type=float,
    help="For preferences: higher keeps the model nearer to what it was.  [default: 0.1]",
)
@training_flags
def command(load: Callable[[], Pretrained], **flags: Any) -> None:
    """Train MODEL further on your own files.

    Rows with chosen and rejected answers train a language model by DPO.
    A BERT model learns the classes in --label-column; or embeddings, from rows with an anchor and
    a positive; or else to guess masked words.
    """
    load().finetune(**flags)
