"""`zeropoint export`."""

from collections.abc import Callable
from typing import Any

import click

from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.errors import ZeroPointError, printable
from zeropoint.base.notices import size_text
from zeropoint.cli.options import with_model, without
from zeropoint.hub.folders import checked_path
from zeropoint.hub.layout import is_gguf


@without("--num-slots")
@click.command("export")
@with_model
@click.option("--out", required=True, metavar="FILE.gguf", help="The file to write or replace.")
@click.option(
    "--type",
    "kind",
    type=click.Choice(["f16", "q8_0", "q4_0"], case_sensitive=False),
    help="How weights are stored.  [default: f16, or what a quantized model has]",
)
@click.option("--push", metavar="REPO", help="Publish the file on the Hub.")
@click.option("--private", is_flag=True, default=None, help="Insist on a private repo.")
@click.option("--overwrite", is_flag=True, help="Replace a file in REPO that is not ZeroPoint's.")
def command(
    load: Callable[..., ZeroPoint], out: str, kind: str | None, push: str | None, **flags: Any
) -> None:
    """Write MODEL as GGUF, for llama.cpp and Ollama. An adapter is merged into its base."""
    from zeropoint.api import export  # It needs an extra, and --help lists this command.

    if not is_gguf(out) or (path := checked_path(out)).is_dir():
        raise ZeroPointError(f"--out must name a file that ends in .gguf, not {out}.")
    if flags["private"] and push is None:
        raise click.UsageError("--private goes with --push.")
    model = load(ZeroPoint)
    kind = export.export(model, path, kind and kind.upper())
    click.echo(printable(f"{out}: {kind}, {size_text(path.stat().st_size)}"))
    if push is not None:
        click.echo(export.push(model, path, push, **flags).commit_url)
