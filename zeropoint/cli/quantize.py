"""`zeropoint quantize`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from zeropoint.api import checkpoint
from zeropoint.base.checks import option
from zeropoint.base.notices import notice, size_text
from zeropoint.cli.options import (
    PathsCommand,
    base_flag,
    data_flag,
    encoding_flag,
    out_folder_flag,
    source_flags,
)
from zeropoint.data.files import select_data
from zeropoint.quantization.run import Divergence, Plan, quantize_model
from zeropoint.training.run_folder import RunFolder

_NOISE = 1.2  # A KL over so few tokens must be this many times another to be called worse.


@click.command("quantize", cls=PathsCommand, context_settings={"show_default": True})
@click.argument("model")
@source_flags
@base_flag
@click.option("--bits", type=click.Choice([4, 8]), default=Plan.bits, help="The bits of a weight.")
@out_folder_flag("The folder for the quantized model.")
@data_flag(required=False)
@click.option("--text-column", help="The column of plain text.")
@encoding_flag
@click.option("--sequences", default=Plan.sequences, help="The most sequences to calibrate on.")
@click.option("--seq-len", default=Plan.seq_len, help="The tokens in each, within the context.")
@click.option("--seed", default=Plan.seed, help="Fixes the choice of text.")
@click.option("--overwrite", is_flag=True, help="Replace a model in DIR.")
def command(
    model: str,
    revision: str | None,
    subfolder: str | None,
    base: str | None,
    out: str,
    data: list[Path] | None,
    encoding: str | None,
    overwrite: bool,
    **flags: Any,
) -> None:
    """Round MODEL's weights to 4 or 8 bits, and say how far it then is from the original.

    With --data, the rounding is calibrated on that text, and loses much less on text like it.
    """
    plan, folder = Plan(**flags), RunFolder(out)
    source_of = click.get_current_context().get_parameter_source
    for name in "text_column", "encoding", "sequences", "seq_len":
        if not data and source_of(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option(name)} goes with --data.")
    dataset = select_data(data, "train", encoding) if data else None
    with folder.claimed():
        folder.check_room_for_model(overwrite)
        found = checkpoint.find(model, base, revision=revision, subfolder=subfolder)
        result, lost = quantize_model(found, dataset, plan)
        result.save_pretrained(folder.path, dtype=plan.dtype)
    size = sum(file.stat().st_size for file in folder.path.glob("model*.safetensors"))
    bits = 8 * size / sum(parameter.size for parameter in result.parameters())
    click.echo(f"{size:,} bytes ({size_text(size)}), {bits:.2f} bits a weight")
    if lost.held_out:
        _show(lost.held_out, "held-out tokens")
        after, before = lost.held_out.perplexity, lost.held_out.original_perplexity
        click.echo(f"  Perplexity            {after:.2f}, from {before:.2f}")
    _show(lost.written, "tokens that the model wrote")
    if plain := lost.written_if_plain:
        click.echo(f"  KL of plain rounding  {plain.kl:.4f}")
        if lost.written.kl > _NOISE * plain.kl:
            notice(
                "On text unlike the data, calibration did harm. If the model will see such text, "
                f"add some to the data, or leave out {option('data')}."
            )


def _show(lost: Divergence, source: str) -> None:
    click.echo(f"On {lost.tokens:,} {source}")
    click.echo(f"  KL to the original    {lost.kl:.4f}")
    click.echo(f"  Same likeliest token  {lost.same_top:.1%}")
