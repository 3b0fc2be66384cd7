"""`zeropoint compare`."""

from pathlib import Path

import click

from zeropoint import audit
from zeropoint.cli.options import PathsCommand, data_flag, encoding_flag, paths_flag


@click.command("compare", cls=PathsCommand)
@click.option("--out", metavar="DIR", help="The folder for the results. A stopped run goes on.")
@data_flag(required=False)
@click.option("--converted", metavar="MODEL", help="A converted model, for the third study.")
@paths_flag("--prose", False, "A second kind of text to score it on.")
@click.option("--replace-converted", is_flag=True, help="Run the third study anew, if it differs.")
@encoding_flag
@click.option("--quick", is_flag=True, help="Try the program in a minute or two.")
@click.option("--verify", metavar="DIR", help="Only check that a report follows from its results.")
def command(
    out: str | None,
    data: list[Path] | None,
    converted: str | None,
    prose: list[Path] | None,
    replace_converted: bool,
    encoding: str | None,
    quick: bool,
    verify: str | None,
) -> None:
    """Compare memory slots with a Transformer, and audit the comparison."""
    if verify and not (out or data or converted or prose or replace_converted or encoding or quick):
        audit.verify(verify)
        click.echo("The report and its plots follow from the results.")
    elif out and not verify:
        report = audit.compare(
            out,
            data,
            converted=converted,
            prose=prose,
            quick=quick,
            encoding=encoding,
            replace_converted=replace_converted,
        )
        click.echo(report)
    else:
        raise click.UsageError("Give --out DIR to run a comparison, or only --verify DIR.")
