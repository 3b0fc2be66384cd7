"""Model cards: the README.md of a checkpoint, with the metadata that the Hub reads.

A card ends in a stamp, a comment with a digest of the text above it and the address that its
examples load. The digest is how a card that someone has edited is told from one of ours.
"""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from zeropoint.base.errors import ZeroPointError, without_tokens
from zeropoint.base.notices import notice
from zeropoint.hub.client import is_repo_id
from zeropoint.hub.layout import CARD
from zeropoint.hub.privacy import without_paths
from zeropoint.hub.source import Source

_TEMPLATES = Path(__file__).with_name("templates")
_FOLDER_ADDRESS = "path/to/this/folder"
_STAMP = re.compile(r"<!-- zeropoint-card (?P<digest>[0-9a-f]{16}) (?P<address>[\w./-]+) -->\s*")
_CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Card:
    """What a card says. Paths in it are cut down to file names."""

    architecture: str
    parameters: int
    base_model: str | None = None  # a repo id
    license: str | None = None  # the base model's, from `read_license`
    adapter: bool = False
    training: Mapping[str, Any] = field(default_factory=dict)  # settings; None is left out
    evaluation: Mapping[str, float] = field(default_factory=dict)  # such as {"loss": 1.9}
    evaluation_data: str = "validation data"
    pipeline_tag: str | None = "text-generation"
    usage: str = "language_model"  # the name of a template in templates/usage/


def write_card(
    folder: str | PathLike[str], card: Card, existing: str | PathLike[str] | None = None
) -> None:
    """Write the card into `folder`, unless `existing` has one that the user wrote or edited.

    `folder` comes from `staged(existing)`, which leaves the user's card where it is.
    """
    old = Path(folder if existing is None else existing, CARD).expanduser()
    if old.exists() and not is_generated(old.read_bytes().decode(errors="replace")):
        return
    Path(folder, CARD).write_bytes(_stamped(_render(card), _FOLDER_ADDRESS).encode())


def is_generated(text: str) -> bool:
    """Whether `text` is a card just as ZeroPoint wrote it. Git may have changed its line ends."""
    text = text.replace("\r\n", "\n")
    stamp = _STAMP.search(text)
    if stamp is None or stamp.end() != len(text):
        return False
    return stamp["digest"] == _digest(text[: stamp.start()])


def addressed_to(text: str, repo_id: str) -> str:
    """The card `text` with examples that load `repo_id`. One with no stamp is left alone."""
    if not (stamp := _STAMP.search(text)):
        return text
    address = re.compile(rf"(?<![\w./-]){re.escape(stamp['address'])}(?![\w./-])")
    above = _CODE_BLOCK.sub(lambda block: address.sub(repo_id, block[0]), text[: stamp.start()])
    if is_generated(text):
        return _stamped(above, repo_id)
    return above + address.sub(repo_id, stamp[0]) + text[stamp.end() :]


def read_license(source: Source) -> str | None:
    """The licence that the card of `source` states, for a model made from it to pass on."""
    try:
        text = source.read_text(CARD)
    except ZeroPointError as error:
        # A line of metadata is no reason to fail a save.
        notice(f"The base model's licence is left out of the card. {error}")
        return None
    metadata = re.match(r"\s*---\n(.*?\n)---", text or "", re.DOTALL)
    # One name, alone or as the first of a list. No YAML parser meets a stranger's file.
    pattern = r"^license:[\s\[\"'-]*(\w[\w.+-]{0,63})[\"']?[ \t]*(?:$|[,\]#])"
    found = metadata and re.search(pattern, metadata[1], re.MULTILINE)
    return found[1] if found and found[1] != "null" else None


def _stamped(text: str, address: str) -> str:
    return f"{text}<!-- zeropoint-card {_digest(text)} {address} -->\n"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _render(card: Card) -> str:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["text"] = _markdown_text
    base_model = card.base_model if is_repo_id(card.base_model or "") else None
    results = {name: _plain(x) for name, x in card.evaluation.items() if math.isfinite(x)}
    text = environment.get_template("card.md.jinja").render(
        card=card,
        address=_FOLDER_ADDRESS,
        base_model=base_model,
        metadata=_metadata(card, base_model, results),
        results=results,
        settings={name: value for name, value in card.training.items() if value is not None},
    )
    return without_tokens(text)


def _metadata(card: Card, base_model: str | None, results: dict[str, float]) -> str:
    from huggingface_hub import EvalResult, ModelCardData

    data = _one_line(without_paths(card.evaluation_data))
    evaluation = [
        EvalResult(
            task_type=card.pipeline_tag or "other",
            dataset_type="custom",
            dataset_name=data,
            metric_type=_one_line(name),
            metric_value=value,
        )
        for name, value in results.items()
    ]
    return ModelCardData(
        library_name="zeropoint",
        pipeline_tag=card.pipeline_tag,
        license=card.license,
        base_model=base_model,
        base_model_relation=base_model and ("adapter" if card.adapter else "finetune"),
        tags=[_one_line(card.architecture), *["lora"] * card.adapter],
        model_name=_one_line(card.architecture) if evaluation else None,
        eval_results=evaluation or None,
    ).to_yaml(line_break="\n")


def _plain(number: float) -> float:
    """A rounded Python number. YAML would write a NumPy one as a Python object."""
    return int(number) if isinstance(number, Integral) else float(f"{number:.6g}")


def _markdown_text(value: object) -> str:
    """`value` as one line that Markdown shows literally, also in a table."""
    if isinstance(value, list | tuple):
        return ", ".join(map(_markdown_text, value))
    if isinstance(value, float):
        return f"{value:.6g}"
    text = _one_line(str(without_paths(value)))
    return re.sub(r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:200]
