"""The text model inside a checkpoint that also has towers for images or sound."""

import re
from collections.abc import Collection

from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings

# The `model_type` of the whole, and that of its text model unless `text_config` says otherwise.
TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "lfm2_vl": "lfm2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
}
_SHARED_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype")
_TEXT_PREFIX = re.compile(r"(model\.)?language_model\.(model\.)?")


def text_config(config: Settings) -> Settings:
    """The config of the text model, which is `config` itself unless that is multimodal."""
    if (whole := str(config.get("model_type", None))) not in TEXT_TYPES:
        return config
    config.get("text_config")
    text = config.section("text_config")
    shared = {key: x for key in _SHARED_KEYS if (x := config.get(key, None)) is not None}
    if config.flag("tie_word_embeddings"):
        shared["tie_word_embeddings"] = True
    notice(
        f"{config.where} describes a multimodal model ({whole}). ZeroPoint loads, tunes and saves "
        "only its text model, which takes no images or sound."
    )
    return Settings({"model_type": TEXT_TYPES[whole], **text.values, **shared}, text.where)


def text_prefix(names: Collection[str]) -> str | None:
    """How the text model's weights start among `names`, if these are a multimodal model's."""
    found = (_TEXT_PREFIX.match(name) for name in names if "lm_head." not in name)
    return next((match[0] for match in found if match), None)


def peft_prefix(model_type: str) -> str:
    """The same in what transformers opens a multimodal checkpoint as, for generating text."""
    return "model." if model_type == "qwen3_5_text" else "model.language_model."


def text_weights(names: Collection[str]) -> dict[str, str]:
    """From what a text model alone calls each of its weights, to that one's name among `names`."""
    inside = {name[m.end() :]: name for name in names if (m := _TEXT_PREFIX.match(name))}
    if not inside:
        return {name: name for name in names}
    inside |= {name: name for name in names if name.startswith("lm_head.")}
    return {"model." * (not key.startswith("lm_head.")) + key: x for key, x in inside.items()}
