"""Reading how to embed from the files of a sentence-transformers repo, and keeping those files."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from zeropoint.api.checkpoint import report_unread
from zeropoint.autograd import Tensor
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings, parse_json
from zeropoint.hub.layout import DENSE_FOLDER, POOLING_FOLDER
from zeropoint.hub.source import Source
from zeropoint.hub.tensors import TensorFiles
from zeropoint.models.encoders.embedder import ACTIVATIONS, Dense, Embedder, normalized
from zeropoint.nn.module import check_shapes

MODULES = "modules.json"
_POOLING = f"{POOLING_FOLDER}/config.json"
_TEXT = "sentence_bert_config.json"
_GENERAL = "config_sentence_transformers.json"
_TOKENIZER = "tokenizer_config.json"
_STEPS = ("Dense", "Normalize")  # the modules that may follow the pooling
_MOST_MODULES = 64

# Keys of those files that don't change what sentence-transformers' `encode` returns.
_INERT_KEYS = (
    *("__version__", "similarity_fn_name", "unpad_inputs"),
    *("*embedding_dimension", "pooling_mode_*", "query_length", "document_length"),
)
_TEXT_OUTPUT = {"method": "forward", "method_output_name": "last_hidden_state"}

# The older files' flag for each mode. Several modes are joined in this order.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class SentenceFiles:
    """The embedder that `source` asks for, on an encoder of this `width`.

    Its JSON `files`, and the `tensors` of its Dense modules by folder, are kept to be saved again.
    A setting that can't be honoured is an error only in `embedder`, as the model may yet classify.
    """

    def __init__(self, width: int, source: Source | None = None) -> None:
        self.files: dict[str, Any] = {}
        self.tensors: dict[str, dict[str, np.ndarray]] = {}
        self._embedder, self._fault, self._width = Embedder(width), "", width
        if source is None or not (modules := _read_modules(source)):
            return
        self._keep_files(source, modules)
        try:
            self._embedder = self._read_embedder(source, modules)
        except ZeroPointError as error:
            self._fault = str(error)

    def embedder(self) -> Embedder:
        if self._fault:
            raise ZeroPointError(self._fault)
        return self._embedder

    def spell_out(self, max_length: int) -> None:
        """If there are no files, make those that say what is done without them."""
        kinds = {"Transformer": "", "Pooling": POOLING_FOLDER}
        self.files = self.files or {
            MODULES: [
                {
                    "idx": n,
                    "name": str(n),
                    "path": path,
                    "type": f"sentence_transformers.models.{k}",
                }
                for n, (k, path) in enumerate(kinds.items())
            ],
            _POOLING: {"word_embedding_dimension": self._width, _FLAGS["mean"]: True},
            _TEXT: {"max_seq_length": max_length},
        }

    def _keep_files(self, source: Source, modules: list[dict[str, Any]]) -> None:
        self.files[MODULES] = modules
        for name in (_TEXT, _GENERAL):
            if (values := source.read_json(name)) is not None:
                self.files[name] = values
        general = self.files.get(_GENERAL, {})
        if general.get("model_type") == "CrossEncoder" and general.get("default_prompt_name"):
            notice(
                f"{_GENERAL} in {source.name} has a default_prompt_name, which rerank and classify "
                "don't use. Put that prompt before the query yourself."
            )
        for number, module in enumerate(modules):
            kind, path = _kind(module), module["path"]
            if kind == "Pooling":
                self.files[_POOLING] = source.read_json(f"{path}/config.json") or {}
                module["path"] = POOLING_FOLDER
            elif kind == "Dense" and path and source.has(f"{path}/model.safetensors"):
                module["path"] = folder = f"{number}{DENSE_FOLDER}"
                self.files[f"{folder}/config.json"] = source.read_json(f"{path}/config.json") or {}
                weights = TensorFiles(source, f"{path}/model")
                self.tensors[folder] = {name: weights.read(name) for name in weights.shapes}
            elif kind not in ("Transformer", "Normalize"):
                fault = "with no model.safetensors" if kind == "Dense" else "which ZeroPoint lacks"
                notice(
                    f"{source.name} has a {kind:.40} module, {fault}: the model can't embed, and a "
                    "saved copy won't hold that module's files."
                )

    def _read_embedder(self, source: Source, modules: list[dict[str, Any]]) -> Embedder:
        pooling, text, general = configs = [
            Settings(self.files.get(name, {}), f"{name} in {source.name}")
            for name in (_POOLING, _TEXT, _GENERAL)
        ]
        general.only(model_type="SentenceTransformer")
        kinds = [_kind(module) for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_STEPS):
            raise ZeroPointError(
                f"{MODULES} in {source.name} lists {listing(kinds)}. ZeroPoint embeds with "
                "Transformer, Pooling, and then any Dense and Normalize only. Pick another model."
            )
        text.only(transformer_task="feature-extraction", module_output_name="token_embeddings")
        text.section("modality_config").section("text").only(**_TEXT_OUTPUT)
        modes, steps = _modes(pooling), list[Callable[[Tensor], Tensor]]()
        width = len(modes) * self._width
        for module in modules[2:]:
            name = f"{module['path']}/config.json"
            values = self.files.get(name) or (source.read_json(name) if module["path"] else None)
            configs.append(step := Settings(values or {}, f"{name} in {source.name}"))
            step.only(
                module_input_name="sentence_embedding", module_output_name="sentence_embedding"
            )
            if _kind(module) == "Dense":
                steps.append(dense := _dense(step, self.tensors.get(module["path"]), width))
                width = len(dense.weight)
            else:
                steps.append(normalized)
        prompts = _prompts(general)
        result = Embedder(
            min(general.integer("truncate_dim", width), width),
            modes,
            tuple(steps),
            _max_length(source, text),
            text.flag("do_lower_case"),
            prompts,
            prompts.get(str(general.get("default_prompt_name", "")), ""),
            pooling.flag("include_prompt", True),
        )
        for config in configs:
            report_unread(config, _INERT_KEYS)
        return result


def _dense(config: Settings, tensors: dict[str, np.ndarray] | None, inputs: int) -> Dense:
    if tensors is None:
        raise ZeroPointError(
            f"The Dense module of {config.where} has no model.safetensors, and ZeroPoint opens no "
            "pickles. Load and save the model with sentence-transformers to get that file."
        )
    if config.integer("in_features") != inputs:
        config.refuse("in_features", f"the module before it gives {inputs} numbers")
    outputs, has_residual = config.integer("out_features"), config.flag("use_residual")
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (outputs, inputs)}
    if config.flag("bias", True):
        shapes["linear.bias"] = (outputs,)
    if has_residual and inputs != outputs:
        shapes["residual.weight"] = (outputs, inputs)
    found = {name: values.shape for name, values in tensors.items()}
    check_shapes(shapes, found, f"The Dense module's weights don't match {config.where}")
    package, _, activation = str(config.get("activation_function", "torch.Tanh")).rpartition(".")
    if activation not in ACTIVATIONS or package.partition(".")[0] != "torch":
        config.refuse("activation_function", f"ZeroPoint has torch's {', '.join(ACTIVATIONS)}")
    held = {name: Tensor(np.asarray(values, np.float32)) for name, values in tensors.items()}
    bias, projection = held.get("linear.bias"), held.get("residual.weight")
    return Dense(held["linear.weight"], bias, activation, has_residual, projection)


def _prompts(general: Settings) -> dict[str, str]:
    prompts = general.get("prompts", {})
    if not isinstance(prompts, dict) or not all(
        isinstance(x, str | None) for x in prompts.values()
    ):
        general.refuse("prompts", "it must give a string for each name")
    return {name: prompt or "" for name, prompt in prompts.items()}


def _max_length(source: Source, text: Settings) -> int | None:
    """Older files state the length themselves, and newer ones leave it to the tokenizer's."""
    if text.get("max_seq_length", None):
        return text.integer("max_seq_length", least=3)
    tokenizer = Settings(source.read_json(_TOKENIZER) or {}, f"{_TOKENIZER} in {source.name}")
    return int(tokenizer.number("model_max_length", 1e30, least=3))  # 1e30 means no limit there.


def _read_modules(source: Source) -> list[dict[str, Any]]:
    try:
        modules = parse_json(source.read_text(MODULES) or "[]", f"{MODULES} in {source.name}")
        if len(modules) > _MOST_MODULES:
            raise ValueError
        return [{**module, "type": module["type"], "path": module["path"]} for module in modules]
    except (ValueError, TypeError, KeyError) as error:
        raise ZeroPointError(
            f"{MODULES} in {source.name} must be a JSON list of up to {_MOST_MODULES} modules, "
            "each with a type and a path. Repair it, or get a new copy."
        ) from error


def _kind(module: dict[str, Any]) -> str:
    return str(module["type"]).rpartition(".")[2]


def _modes(config: Settings) -> tuple[str, ...]:
    """Newer files name the modes, and older ones have a flag for each."""
    named = config.get("pooling_mode", None) or [m for m in _FLAGS if config.flag(_FLAGS[m])]
    modes = tuple(map(str, named if isinstance(named, list) else [named]))
    if not modes or not set(modes) <= _FLAGS.keys():
        config.refuse("pooling_mode", f"it must be among {', '.join(_FLAGS)}")
    return modes
