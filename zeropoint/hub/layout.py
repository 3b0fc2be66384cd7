"""Which files make up a checkpoint, and the number of their format."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zeropoint.base.errors import ZeroPointError

FORMAT = 1  # what is written, unless a reader of this format would misread it
LATEST_FORMAT = 2
FORMAT_KEY = "zeropoint_format"
CARD = "README.md"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_BASE = "adapter_base.json"  # what PEFT's config has no keys for
QUANTIZATION_KEY = "quantization_config"
STATE = "trainer_state.json"
REFERENCE = "reference_log_probs"  # the stem of the tensors that a run on preferences keeps
BASE_KEY = "base_model_name_or_path"
TEMPLATE_FOLDER = "additional_chat_templates"
POOLING_FOLDER = "1_Pooling"  # of sentence-transformers
DENSE_FOLDER = "_Dense"  # the same, after the module's number
# The largest tokenizer.json files in use are about a third of this.
MAX_TEXT_BYTES = 100_000_000
MOST_RANK = 4096  # of an adapter

# What opens each `model_type` that is not a language model's, for errors to name.
LOADERS = {
    **dict.fromkeys(
        ("bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert"),
        "Bert.from_pretrained",
    ),
    "zeropoint_ddpm": "DDPM.from_pretrained",
    "zeropoint_model": "Model.load",
}

# The families that format 1 has, and the keys for which it has only one value.
_FIRST_TYPES = ("bert", "gpt2", "llama", "qwen2", "qwen3", "zeropoint")
_FIRST_VALUES = {
    "slot_budgets": None,
    "use_sliding_window": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "include_prompt": True,
    "truncate_dim": None,
}
# One safetensors file, one of its shards, or their index.
_TENSORS = r"((-\d{5}-of-\d{5})?\.safetensors|\.safetensors\.index\.json)"
_MODEL_FILE = re.compile(
    rf"(model|adapter_model){_TENSORS}"
    r"|(config|adapter_config|adapter_base|generation_config|tokenizer|tokenizer_config)\.json"
    rf"|chat_template\.jinja|{TEMPLATE_FOLDER}/[^/]+\.jinja"
    r"|(adapter_labels|modules|sentence_bert_config|config_sentence_transformers)\.json"
    rf"|{POOLING_FOLDER}/config\.json|\d+{DENSE_FOLDER}/(config\.json|model\.safetensors)"
)
_RESUME_FILE = re.compile(rf"optimizer{_TENSORS}|trainer_state\.json|{REFERENCE}\.safetensors")


class LaterFormat(ZeroPointError):
    """A checkpoint is from a later release. It is not damaged, and must not be passed over."""


def is_resume_file(name: str) -> bool:
    """Whether `name` is needed only to continue training."""
    return _RESUME_FILE.fullmatch(name) is not None


def is_tokenizer_file(name: str) -> bool:
    """Whether `name`, a file of a checkpoint, belongs to its tokenizer."""
    return name.startswith(("tokenizer", "chat_template", TEMPLATE_FOLDER))


def is_checkpoint_file(name: str) -> bool:
    """Whether `name`, relative to the top of a checkpoint, is part of it.

    The card is not counted, since it may be the user's own.
    """
    return _MODEL_FILE.fullmatch(name) is not None or is_resume_file(name)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def checkpoint_files(folder: Path) -> list[str]:
    """The sorted names of the checkpoint's files in `folder`."""
    paths = [*folder.glob("*"), *folder.glob(f"{TEMPLATE_FOLDER}/*")]
    paths += [*folder.glob(f"{POOLING_FOLDER}/*"), *folder.glob(f"*{DENSE_FOLDER}/*")]
    names = (path.relative_to(folder).as_posix() for path in paths if not path.is_dir())
    return sorted(filter(is_checkpoint_file, names))


def quantization_config(dtype: str) -> dict[str, Any]:
    """What a config says of weights that are stored as "int8" or "int4"."""
    return {QUANTIZATION_KEY: {"quant_method": "zeropoint", "dtype": dtype}}


def quantized_dtype(config: Mapping[str, Any]) -> str | None:
    """The inverse of `quantization_config`. None for floats, and for another library's integers."""
    stated = {QUANTIZATION_KEY: config.get(QUANTIZATION_KEY)}
    return next((dtype for dtype in ("int8", "int4") if stated == quantization_config(dtype)), None)


def format_of(config: Mapping[str, Any], files: Mapping[str, Any] | None = None) -> int:
    """The earliest format that can hold a model with this config, and these further JSON files."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type") or rope.get("type")
    length = "original_max_position_embeddings"  # Format 1 reads it from RoPE's section alone.
    parts = [config, *(x for x in (files or {}).values() if isinstance(x, dict))]
    later = (
        config["model_type"] not in _FIRST_TYPES,
        quantized_dtype(config),
        any(part.get(key) not in (None, x) for part in parts for key, x in _FIRST_VALUES.items()),
        rope_type not in (None, "default", "linear", "llama3"),
        rope_type == "llama3" and config.get(length) not in (None, rope.get(length)),
        any(name.endswith("ForTokenClassification") for name in config.get("architectures") or ()),
        any(DENSE_FOLDER in name for name in files or ()),
    )
    return 2 if any(later) else FORMAT


def check_format(config: dict[str, Any], where: str) -> None:
    """Refuse a config from a later release. One that other software wrote has no format."""
    number = config.get(FORMAT_KEY, FORMAT)
    if type(number) is not int or number < 1:
        raise ZeroPointError(
            f"{where}: {FORMAT_KEY} must be a positive integer, not {number!r:.40}. "
            "Restore the value that the checkpoint was saved with."
        )
    if number > LATEST_FORMAT:
        raise LaterFormat(
            f"{where} is in checkpoint format {number}, and this release of ZeroPoint reads "
            f"formats up to {LATEST_FORMAT}. Upgrade ZeroPoint to open it."
        )
