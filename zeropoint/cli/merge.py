"""`zeropoint merge`."""

from collections.abc import Callable

import click

from zeropoint.api.pretrained import Pretrained
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.cli.options import out_folder_flag, with_model
from zeropoint.hub.folders import checked_path
from zeropoint.hub.layout import checkpoint_files


@click.command("merge")
@with_model
@out_folder_flag("The folder for the whole model.")
@click.option("--overwrite", is_flag=True, help="Replace the model or adapter that is in DIR.")
def command(load: Callable[[], Pretrained], out: str, overwrite: bool) -> None:
    """Add the adapter MODEL to its base's weights, and save a model that needs neither."""
    if not overwrite and checkpoint_files(checked_path(out)):
        raise ZeroPointError(f"{out} holds a model. Give another folder, or --overwrite.")
    model = load()
    model.merge_adapter()
    model.save_pretrained(out)
    notice(f"Saved in {out}.")
