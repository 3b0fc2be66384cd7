"""`zeropoint embed`."""

import os
from collections.abc import Callable
from pathlib import Path

import click
from numpy.lib import format as npy

from zeropoint.api.bert import Bert
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.cli.options import PathsCommand, data_flag, encoding_flag, with_model, without
from zeropoint.data.files import select_data
from zeropoint.data.labelled import read_row_texts
from zeropoint.hub.folders import checked_path, staged_file


@without("--gguf-file")
@click.command("embed", cls=PathsCommand)
@with_model
@data_flag()
@encoding_flag
@click.option("--out", required=True, metavar="FILE.npy", type=Path, help="Where the vectors go.")
@click.option("--text-column", help="The column of texts.  [default: text or sentence]")
@click.option("--prompt", help="Goes before each text.  [default: the model's default prompt]")
@click.option("--prompt-name", help="One of the model's own prompts, such as query.")
@click.option("--overwrite", is_flag=True, help="Replace FILE.npy if it exists.")
def command(
    load: Callable[..., Bert],
    data: list[Path],
    out: Path,
    text_column: str | None,
    prompt: str | None,
    prompt_name: str | None,
    encoding: str | None,
    overwrite: bool,
) -> None:
    """Turn each row, or each line of a text file, into a vector with the BERT model MODEL."""
    if out.suffix != ".npy":
        raise ZeroPointError(f"--out must name a file that ends in .npy, not {out}.")
    if os.path.lexists(checked_path(out)) and not overwrite:
        raise ZeroPointError(f"{out} exists. Choose another name, or pass --overwrite.")
    texts = read_row_texts(select_data(data, encoding=encoding), text_column)
    with staged_file(out) as staging, staging.open("wb") as file:  # A bad path shows at once.
        vectors = load(Bert).embed(texts, prompt, prompt_name)
        # np.save can miss a disk that fills at the last bytes.
        npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(vectors))
        file.write(vectors.data)
    notice(f"Saved an array of shape {vectors.shape} in {out}.")
