"""One vector for a text, made as the files of a sentence-transformers repo say."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from zeropoint.api.checkpoint import report_unread
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings, parse_json
from zeropoint.hub.layout import POOLING_FOLDER
from zeropoint.hub.source import Source

MODULES = "modules.json"
_POOLING = f"{POOLING_FOLDER}/config.json"
_TEXT = "sentence_bert_config.json"
_GENERAL = "config_sentence_transformers.json"
_TOKENIZER = "tokenizer_config.json"

# Keys of those files that don't change what sentence-transformers' `encode` returns.
_INERT_KEYS = (
    *("__version__", "similarity_fn_name", "prompts.*", "include_prompt", "unpad_inputs"),
    *("*embedding_dimension", "pooling_mode_*", "query_length", "document_length"),
)
_TEXT_OUTPUT = {"method": "forward", "method_output_name": "last_hidden_state"}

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
    truncate_dim: int | None = None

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
        return vectors[:, : self.truncate_dim]


class SentenceFiles:
    """The pooling that `source` asks for, and its `files`, which are kept to be saved again.

    A setting that can't be honoured is an error only in `pooling`, as the model may still classify.
    """

    def __init__(self, source: Source | None = None) -> None:
        self.files: dict[str, Any] = {}
        self._pooling, self._fault = Pooling(), ""
        if source is None:
            return
        if modules := _read_modules(source):
            self._keep_files(source, modules)
        try:
            self._pooling = self._read_pooling(source, [_kind(module) for module in modules])
        except ZeroPointError as error:
            self._fault = str(error)

    def pooling(self) -> Pooling:
        if self._fault:
            raise ZeroPointError(self._fault)
        return self._pooling

    def _keep_files(self, source: Source, modules: list[dict[str, Any]]) -> None:
        self.files[MODULES] = modules
        for name in (_TEXT, _GENERAL):
            if (values := source.read_json(name)) is not None:
                self.files[name] = values
        for module in modules:
            if _kind(module) == "Pooling":
                self.files[_POOLING] = source.read_json(f"{module['path']}/config.json") or {}
                module["path"] = POOLING_FOLDER
            elif _kind(module) not in ("Transformer", "Normalize"):
                notice(
                    f"{source.name} has a {_kind(module):.40} module, which ZeroPoint lacks: the "
                    "model can't embed, and a saved copy won't hold that module's files."
                )

    def _read_pooling(self, source: Source, kinds: list[str]) -> Pooling:
        if not kinds:
            return Pooling()
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise ZeroPointError(
                f"{MODULES} in {source.name} lists {listing(kinds)}. ZeroPoint embeds with "
                "Transformer, Pooling and an optional Normalize only. Pick another model."
            )
        pooling, text, general = configs = [
            Settings(self.files.get(name, {}), f"{name} in {source.name}")
            for name in (_POOLING, _TEXT, _GENERAL)
        ]
        general.only(model_type="SentenceTransformer")
        text.only(transformer_task="feature-extraction", module_output_name="token_embeddings")
        text.section("modality_config").section("text").only(**_TEXT_OUTPUT)
        for module in self.files[MODULES][2:]:
            name = f"{module['path']}/config.json"
            values = source.read_json(name) if module["path"] else None
            configs.append(normalize := Settings(values or {}, f"{name} in {source.name}"))
            normalize.only(
                module_input_name="sentence_embedding", module_output_name="sentence_embedding"
            )
        prompt = general.section("prompts").get(str(general.get("default_prompt_name", "")), "")
        if prompt:
            pooling.only(include_prompt=True)
        result = Pooling(
            _modes(pooling),
            "Normalize" in kinds,
            _max_length(source, text),
            text.flag("do_lower_case"),
            str(prompt),
            general.get("truncate_dim", None) and general.integer("truncate_dim"),
        )
        for config in configs:
            report_unread(config, _INERT_KEYS)
        return result


def _max_length(source: Source, text: Settings) -> int | None:
    """Older files state the length themselves, and newer ones leave it to the tokenizer's."""
    if text.get("max_seq_length", None):
        return text.integer("max_seq_length", least=3)
    tokenizer = Settings(source.read_json(_TOKENIZER) or {}, f"{_TOKENIZER} in {source.name}")
    return int(tokenizer.number("model_max_length", 1e30, least=3))  # 1e30 means no limit there.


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
