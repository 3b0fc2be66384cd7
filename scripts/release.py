"""Assemble the reference slot model from its base and our fitted parameters, and publish it.

python scripts/release.py --out DIR [--push REPO]
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from zeropoint import ZeroPointError
from zeropoint.api import checkpoint
from zeropoint.conversion import assemble
from zeropoint.hub.folders import staged
from zeropoint.hub.layout import CARD, checkpoint_files
from zeropoint.hub.push import check_push, push_folder

REFERENCE = Path(__file__).resolve().parents[1] / "model_cards" / "ZeroPoint"


def write(out: Path, parameters: Path, base: str | None, overwrite: bool) -> None:
    card, old_card = parameters / CARD, out / CARD
    is_release = card.exists() and old_card.exists() and old_card.read_bytes() == card.read_bytes()
    if (old_card.exists() or checkpoint_files(out)) and not (is_release or overwrite):
        raise ZeroPointError(f"{out} holds another model or card. Use --overwrite to replace it.")
    model = assemble(parameters, base)
    with staged(out) as staging:
        checkpoint.write(model, model._spec, staging, out)
        if card.exists():
            shutil.copyfile(card, staging / CARD)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to write the checkpoint")
    parser.add_argument("--push", metavar="REPO", help="the Hub repo to publish it in")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a README or model that we didn't write"
    )
    parser.add_argument("--base", help="a copy of the base model, to use in place of the Hub's")
    parser.add_argument("--parameters", type=Path, default=REFERENCE, help="another conversion")
    arguments = parser.parse_args()
    if not (arguments.out or arguments.push):
        parser.error("give --out, --push or both")
    if arguments.push:
        check_push(arguments.push, overwrite=arguments.overwrite)
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        write(out, arguments.parameters, arguments.base, arguments.overwrite)
        if arguments.push:
            print(push_folder(out, arguments.push, overwrite=arguments.overwrite).commit_url)


if __name__ == "__main__":
    try:
        main()
    except ZeroPointError as error:
        sys.exit(f"Error: {error}")
