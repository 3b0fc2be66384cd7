"""`zeropoint convert`."""

from pathlib import Path
from typing import Any

import click

from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.errors import ZeroPointError
from zeropoint.cli.options import PathsCommand, data_flag, encoding_flag, source_flags
from zeropoint.conversion import Plan, convert, save_parameters
from zeropoint.data.files import select_data
from zeropoint.hub.folders import home_expanded, staged

_ARMS = {
    "original": "The original",
    "window": "A window of the same state size",
    "slots": "The slot model",
}


@click.command("convert", cls=PathsCommand, context_settings={"show_default": True})
@click.argument("model")
@source_flags
@data_flag()
@click.option("--text-column", help="The column of plain text.")
@encoding_flag
@click.option("--out", required=True, metavar="DIR", help="The folder for the slot model.")
@click.option("--slots", default=Plan.slots, help="Slots for each head; loading can change it.")
@click.option("--block", default=Plan.block, help="The window is one to two blocks of tokens.")
@click.option("--sequences", default=Plan.sequences, help="The most sequences to fit on.")
@click.option("--seq-len", default=Plan.seq_len, help="The tokens in each.")
@click.option("--seed", default=Plan.seed, help="Fixes the choice of text and the fit.")
@click.option("--parameters-only", is_flag=True, help="Write just what was fitted, and how.")
@click.option("--overwrite", is_flag=True, help="Replace a model that is in DIR.")
def command(
    model: str,
    revision: str | None,
    subfolder: str | None,
    data: list[Path],
    encoding: str | None,
    out: str,
    parameters_only: bool,
    overwrite: bool,
    **flags: Any,
) -> None:
    """Turn a Llama or Qwen MODEL into a slot model, whose memory doesn't grow with the text."""
    plan, dataset = Plan(**flags), select_data(data, "train", encoding)
    _check_folder(home_expanded(out), overwrite)
    base = ZeroPoint.from_pretrained(model, revision=revision, subfolder=subfolder)
    result = convert(base, dataset, plan)
    if parameters_only:
        save_parameters(result.model, result.recipe, out)
    else:
        result.model.save_pretrained(out)
    click.echo("Held-out perplexity")
    for arm, name in _ARMS.items():
        click.echo(f"  {name:<34}{result.recipe['perplexity'][arm]:.2f}")


def _check_folder(folder: Path, overwrite: bool) -> None:
    """Find out now, and not after the fit, if the result can't go there."""
    if not overwrite and any(folder.glob("*.safetensors")):
        raise ZeroPointError(f"{folder} holds a model. Give another folder, or --overwrite.")
    with staged(folder):
        pass
