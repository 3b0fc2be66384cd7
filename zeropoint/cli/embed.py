"""`zeropoint embed`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import click
import numpy as np

from zeropoint.api.bert import Bert
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.cli.options import PathsCommand, data_flag, encoding_flag, with_model
from zeropoint.data.files import select_data
from zeropoint.data.labelled import read_row_texts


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
    if os.path.lexists(out) and not overwrite:
        raise ZeroPointError(f"{out} exists. Choose another name, or pass --overwrite.")
    texts = read_row_texts(select_data(data, encoding=encoding), text_column)
    with _replacing(out) as file:
        vectors = load(Bert).embed(texts, prompt, prompt_name)
        np.save(file, vectors)
    notice(f"Saved an array of shape {vectors.shape} in {out}.")


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes `path` once it is whole. A bad path shows before the work is done."""
    partial = path.with_name(f".zeropoint-{os.urandom(6).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            try:
                yield file
                file.close()
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise ZeroPointError(
            f"Can't write {path}: {error.strerror or error}. Choose another place."
        ) from error
