"""One vector for a text, made as the files of a sentence-transformers repo say."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings, parse_json, write_json
from zeropoint.hub.layout import POOLING_FOLDER
from zeropoint.hub.source import Source

MODULES = "modules.json"
_POOLING = f"{POOLING_FOLDER}/config.json"
_TEXT = "sentence_bert_config.json"
_GENERAL = "config_sentence_transformers.json"

# Each takes a text's states, (tokens, width). Several are joined in this order.
_POOLS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclass(frozen=True)
class Pooling:
    """The defaults are those for a repo with no such files: the mean, not normalised."""

    modes: tuple[str, ...] = ("mean",)
    normalize: bool = False
    max_length: int | None = None
    lowercase: bool = False
    prompt: str = ""

    def prepared(self, text: str) -> str:
        """The text to tokenize."""
        text = (self.prompt + text).strip()
        return text.lower() if self.lowercase else text

    def __call__(self, hidden: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The packed states of texts that begin at `starts` to (texts, modes * width)."""
        texts = np.split(hidden, starts[1:])
        pooled = [[_POOLS[mode](states) for mode in self.modes] for states in texts]
        vectors = np.array(pooled, np.float32).reshape(len(texts), -1)
        if self.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors


class SentenceFiles:
    """The files of `source`, kept so that they can be saved again.

    Only `pooling` refuses a setting, as a model that can't embed may still classify.
    """

    def __init__(self, source: Source | None = None) -> None:
        self._where = source.name if source else ""
        self._modules = _read_modules(source) if source else []
        self._files: dict[str, dict[str, Any]] = {}
        if source is None or not self._modules:
            return
        for name in (_TEXT, _GENERAL):
            if (values := source.read_json(name)) is not None:
                self._files[name] = values
        for module in self._modules:
            if _kind(module) == "Pooling":
                self._files[_POOLING] = source.read_json(f"{module['path']}/config.json") or {}
                module["path"] = POOLING_FOLDER
            elif _kind(module) not in ("Transformer", "Normalize"):
                notice(
                    f"{source.name} has a {_kind(module):.40} module, which ZeroPoint lacks: the "
                    "model can't embed, and a saved copy won't hold that module's files."
                )

    def write(self, folder: Path) -> None:
        if self._modules:
            (folder / MODULES).write_bytes(f"{json.dumps(self._modules, indent=2)}\n".encode())
        for name, values in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_json(folder / name, values)

    def pooling(self) -> Pooling:
        if not self._modules:
            return Pooling()
        kinds = [_kind(module) for module in self._modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise ZeroPointError(
                f"{MODULES} in {self._where} lists {listing(kinds)}. ZeroPoint embeds with "
                "Transformer, Pooling and an optional Normalize only. Pick another model."
            )
        pooling, text, general = (
            Settings(self._files.get(name, {}), f"{name} in {self._where}")
            for name in (_POOLING, _TEXT, _GENERAL)
        )
        prompt = general.section("prompts").get(str(general.get("default_prompt_name", "")), "")
        if prompt:
            pooling.only(include_prompt=True)
        length = text.get("max_seq_length", None) and text.integer("max_seq_length", least=3)
        lowercase = text.flag("do_lower_case")
        return Pooling(_modes(pooling), "Normalize" in kinds, length, lowercase, str(prompt))


def _read_modules(source: Source) -> list[dict[str, Any]]:
    try:
        modules = parse_json(source.read_text(MODULES) or "[]", f"{MODULES} in {source.name}")
        return [{**module, "type": module["type"], "path": module["path"]} for module in modules]
    except (ValueError, TypeError, KeyError) as error:
        raise ZeroPointError(
            f"{MODULES} in {source.name} must be a JSON list of modules, each with a type and a "
            "path. Repair it, or get a new copy."
        ) from error


def _kind(module: dict[str, Any]) -> str:
    return str(module["type"]).rpartition(".")[2]


def _modes(config: Settings) -> tuple[str, ...]:
    """Newer files name the modes, and older ones have a flag for each."""
    named = config.get("pooling_mode", None) or [m for m in _POOLS if config.flag(_FLAGS[m])]
    modes = tuple(map(str, named if isinstance(named, list) else [named]))
    if not modes or not set(modes) <= _POOLS.keys():
        config.refuse("pooling_mode", f"it must be among {', '.join(_POOLS)}")
    return modes
