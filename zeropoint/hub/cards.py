"""Model cards: the README.md of a checkpoint, with the metadata that the Hub reads.

A card ends in a stamp, a comment with a digest of the text above it and the address that its
examples load. The digest shows whether someone has edited the card.
"""

import hashlib
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

from zeropoint.base.errors import ZeroPointError, without_tokens
from zeropoint.base.notices import notice
from zeropoint.hub.client import is_repo_id
from zeropoint.hub.layout import CARD
from zeropoint.hub.source import Source

_TEMPLATES = Path(__file__).with_name("templates")
_HUB = "https://huggingface.co"
_FOLDER_ADDRESS = "path/to/this/folder"
_STAMP = re.compile(r"<!-- zeropoint-card (?P<digest>[0-9a-f]{16}) (?P<address>[\w./-]+) -->\s*")
_CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
_METADATA = re.compile(r"\s*---\r?\n(.*?\n)---", re.DOTALL)
# The keys that are read from a card's metadata, and the form of their values.
_VALUE_FORMS = {
    "license": r"\w[\w.+-]{0,63}",
    "license_name": r"\w[\w.+ -]{0,127}?",
    "license_link": r"\w[^\s\"'<>]{0,500}?",
    "base_model": r"[\w./-]{1,200}",
}
# What a model is, by its usage or else its pipeline_tag.
_KINDS = {
    "chat": "chat model",
    "text-generation": "language model",
    "text-classification": "text classifier",
    "token-classification": "entity tagger",
    "text-ranking": "reranker",
    "fill-mask": "masked-word model",
    "feature-extraction": "embedding model",
}
_CHANGED_SINCE = "The weights were changed after this run."


@dataclass(frozen=True)
class Card:
    """What a card says. Paths in it are cut down to file names."""

    architecture: str
    parameters: int
    base_model: str | None = None  # a repo id
    license: Mapping[str, str] | None = None  # the base model's, from `read_card`
    adapter: bool = False
    training: Mapping[str, Any] = field(default_factory=dict)  # settings; None is left out
    changed_since: bool = False  # whether the weights were changed after that training
    evaluation: Mapping[str, float] = field(default_factory=dict)  # such as {"loss": 1.9}
    evaluation_data: str = "validation data"
    pipeline_tag: str | None = "text-generation"
    usage: str = "language_model"  # the name of a template in templates/usage/
    quantized: str | None = None  # such as "int4"
    fits_peers: bool = False  # whether transformers loads it, or PEFT if it is an adapter
    labels: int = 0  # of a classifier, which PEFT must be told


@dataclass(frozen=True)
class CardFacts:
    """What an existing card passes on to the next one. The fields are those of `Card`."""

    license: Mapping[str, str] = field(default_factory=dict)
    base_model: str | None = None
    training: Mapping[str, str] = field(default_factory=dict)
    changed_since: bool = False
    evaluation: Mapping[str, float] = field(default_factory=dict)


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


def addressed_to(text: str, repo_id: str, replaced: str = "") -> str:
    """The card `text` as it should read in `repo_id`. One with no stamp is left alone.

    Its examples load that repo. If it names that repo as its base, it takes the base from the
    repo's current card, `replaced`.
    """
    if not (stamp := _STAMP.search(text)):
        return text
    address = re.compile(rf"(?<![\w./-]){re.escape(stamp['address'])}(?![\w./-])")
    above = _CODE_BLOCK.sub(lambda block: address.sub(repo_id, block[0]), text[: stamp.start()])
    if is_based_on(text, repo_id):
        base = None if is_based_on(replaced, repo_id) else _base_model(replaced)
        above = _with_base(above, base)
    if is_generated(text):
        return _stamped(above, repo_id)
    return above + address.sub(repo_id, stamp[0]) + text[stamp.end() :]


def is_based_on(text: str, repo_id: str) -> bool:
    """Whether the card `text` names `repo_id` as its base model. The Hub ignores letter case."""
    return (_base_model(text) or "").lower() == repo_id.lower()


def _with_base(text: str, base: str | None) -> str:
    if base is None:
        return re.sub(r"(?m)^(base_model(_relation)?:|\| Base model \|) .*\n", "", text)
    text = re.sub(r"(?m)^base_model: .*", f"base_model: {base}", text)
    return re.sub(r"(?m)^\| Base model \| .*", lambda _: f"| Base model | {_link(base)} |", text)


def read_card(source: Source) -> CardFacts:
    """What the card of `source` states. Training and results come only from an unedited one."""
    try:
        text = source.read_text(CARD) or ""
    except ZeroPointError as error:
        # A line of metadata is no reason to fail a save.
        notice(f"The base model's licence is left out of the card. {error}")
        return CardFacts()
    ours = text if is_generated(text) else ""
    evaluation: dict[str, float] = {}
    with suppress(ValueError):
        results = _table(ours, "Evaluation").items()
        evaluation = {name: int(x) if x.isdecimal() else float(x) for name, x in results}
    return CardFacts(
        license=_license(text, source),
        base_model=_base_model(text),
        training=_table(ours, "Training"),
        changed_since=_CHANGED_SINCE in ours.splitlines(),
        evaluation=evaluation,
    )


def _license(text: str, source: Source) -> dict[str, str]:
    keys = ("license", "license_name", "license_link")
    found = {key: value for key in keys if (value := _stated(text, key))}
    # A link such as LICENSE is to a file beside the card, which the new checkpoint won't have.
    link = found.get("license_link")
    if link and "://" not in link and source.repo_id:
        found["license_link"] = f"{_HUB}/{source.repo_id}/blob/{source.commit}/{link}"
    return found


def _base_model(text: str) -> str | None:
    base = _stated(text, "base_model")
    return base if base and is_repo_id(base) else None


def _stated(text: str, key: str) -> str | None:
    """The value of `key` in a card's metadata, or the first of a list.

    No YAML parser is used, as a small file can make one take unbounded time or memory.
    """
    metadata = _METADATA.match(text)
    start = rf"^{key}:(?: [>|]-?)?[\s\[\"'-]*(?:\./)?"
    pattern = rf"{start}({_VALUE_FORMS[key]})[\"']?(?:[ \t\r]*$|[ \t]+#|\]|,\s|,(?=\S*\]))"
    found = metadata and re.search(pattern, metadata[1], re.MULTILINE)
    return found[1] if found and found[1] != "null" and found[1][-1] != ":" else None


def _table(text: str, heading: str) -> dict[str, str]:
    """The rows of the table under `heading` in one of our cards, without Markdown's escapes."""
    section = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = [line[2:-2].partition(" | ") for line in section.splitlines() if line[:2] == "| "]
    unescape = re.compile(r"\\(.)").sub
    return {unescape(r"\1", name): unescape(r"\1", value) for name, _, value in rows[2:]}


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
    environment.filters |= {"text": _markdown_text, "link": _link}
    base_model = card.base_model if is_repo_id(card.base_model or "") else None
    results = {name: _plain(x) for name, x in card.evaluation.items() if math.isfinite(x)}
    settings = {name: value for name, value in card.training.items() if value is not None}
    if "datasets" in settings:
        settings["datasets"] = _datasets(card)
    text = environment.get_template("card.md.jinja").render(
        card=card,
        title=_title(card, base_model),
        address=_FOLDER_ADDRESS,
        base_model=base_model,
        metadata=_metadata(card, base_model, results),
        results=results,
        changed_since=_CHANGED_SINCE if card.changed_since else None,
        settings=settings,
    )
    return without_tokens(text)


def _datasets(card: Card) -> list[str]:
    """The Hub's datasets that it was trained on. An earlier card passes them on as one text."""
    named = card.training.get("datasets") or []
    return list(filter(is_repo_id, named.split(", ") if isinstance(named, str) else named))


def _title(card: Card, base_model: str | None) -> str:
    """Such as "SmolLM2-135M-Instruct chat model, tuned by DPO on me/votes (LoRA adapter)"."""
    name = base_model.rpartition("/")[2] if base_model else card.architecture
    kind = _KINDS.get(card.usage) or _KINDS.get(card.pipeline_tag or "", "model")
    how = " by DPO" if float(card.training.get("beta") or 0) else ""
    how += f" on {' and '.join(datasets)}" if (datasets := _datasets(card)) else ""
    if "slots" in card.training:
        made = f", converted to memory slots{how}"
    elif card.training and (base_model or card.adapter):
        made = f", tuned{how}"
    else:
        made = how and f", trained{how}"
    form = "LoRA adapter" if card.adapter else card.quantized
    return f"{_markdown_text(name)} {kind}{_escaped(made)}" + (f" ({form})" if form else "")


def _metadata(card: Card, base_model: str | None, results: dict[str, float]) -> str:
    from huggingface_hub import EvalResult, ModelCardData

    terms = card.license or {}
    data = _one_line(without_paths(card.evaluation_data))
    is_only_rounded = card.quantized and not card.training
    relation = "adapter" if card.adapter else "quantized" if is_only_rounded else "finetune"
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
        license=terms.get("license"),
        license_name=terms.get("license_name"),
        license_link=terms.get("license_link"),
        base_model=base_model,
        base_model_relation=base_model and relation,
        datasets=_datasets(card) or None,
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
    return _escaped(_one_line(str(without_paths(value))))


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _link(repo_id: str) -> str:
    return f"[{_escaped(repo_id)}]({_HUB}/{repo_id})"


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:200]


def is_local_path(text: str) -> bool:
    """Whether `text`, the name of a model or of data, says where that is on this machine."""
    if not re.search(r"[/\\]", text):
        return False
    return not is_repo_id(text) or os.path.lexists(text)


def without_paths(value: Any) -> Any:
    """Plain data with each path in it, also as a key, cut down to its last part."""
    if isinstance(value, dict):
        return {without_paths(key): without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item) for item in value]
    if isinstance(value, PathLike):
        return _last_part(os.fspath(value))
    return _last_part(value) if isinstance(value, str) and is_local_path(value) else value


def _last_part(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]
