"""`zeropoint convert`."""

from pathlib import Path
from typing import Any

import click

from zeropoint.api.language_model import ZeroPoint
from zeropoint.cli.options import PathsCommand, base_flag, data_flag, encoding_flag, source_flags
from zeropoint.conversion import Plan, convert, save_parameters
from zeropoint.conversion.progress import remove_progress
from zeropoint.data.files import select_data
from zeropoint.training.run_folder import RunFolder

_ARMS = {
    "original": "The original",
    "window": "A window of the same state size",
    "slots": "The slot model",
}


@click.command("convert", cls=PathsCommand, context_settings={"show_default": True})
@click.argument("model")
@source_flags
@base_flag
@data_flag()
@click.option("--text-column", help="The column of plain text.")
@encoding_flag
@click.option("--out", required=True, metavar="DIR", help="The folder for the slot model.")
@click.option("--slots", default=Plan.slots, help="Mean slots a head; loading can change it.")
@click.option("--even", is_flag=True, help="Give every head that many, and fit no budgets.")
@click.option("--block", default=Plan.block, help="The window is one to two blocks of tokens.")
@click.option("--sequences", default=Plan.sequences, help="The most sequences to fit on.")
@click.option("--seq-len", default=Plan.seq_len, help="The tokens in each.")
@click.option("--seed", default=Plan.seed, help="Fixes the choice of text and the fit.")
@click.option("--parameters-only", is_flag=True, help="Write just what was fitted, and how.")
@click.option("--overwrite", is_flag=True, help="Replace a model or unfinished work in DIR.")
def command(
    model: str,
    revision: str | None,
    subfolder: str | None,
    base: str | None,
    data: list[Path],
    encoding: str | None,
    out: str,
    parameters_only: bool,
    overwrite: bool,
    **flags: Any,
) -> None:
    """Turn a Llama or Qwen MODEL into a slot model, whose memory doesn't grow with the text.

    If it is stopped, the same command goes on from the last finished layer.
    """
    plan, dataset, folder = Plan(**flags), select_data(data, "train", encoding), RunFolder(out)
    with folder.claimed():
        folder.check_room_for_model(overwrite)
        original = ZeroPoint.from_pretrained(
            model, revision=revision, subfolder=subfolder, base=base
        )
        result = convert(original, dataset, plan, folder.path, overwrite)
        if parameters_only:
            save_parameters(result.model, result.recipe, folder.path)
        else:
            result.model.save_pretrained(folder.path)
        remove_progress(folder.path)
    click.echo("Held-out perplexity")
    for arm, name in _ARMS.items():
        click.echo(f"  {name:<34}{result.recipe['perplexity'][arm]:.2f}")
