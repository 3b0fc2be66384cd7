"""Reading a tokenizer from any of the sets of files that transformers has written."""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.hub.layout import TEMPLATE_FOLDER
from zeropoint.hub.source import Source
from zeropoint.text.tokenizer import ROLES, Tokenizer, reraise_unless_fault, token_text

_FILES_OF_OTHER_FORMATS = ("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")

_BERT_TOKENS = {
    f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")
}
_ROBERTA_TOKENS = {
    **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
    **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
    **{f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")},
}
# Special tokens that transformers' tokenizer classes assume, so files often leave them out.
_CLASS_DEFAULTS = {
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "bert": _BERT_TOKENS,
    "roberta": _ROBERTA_TOKENS,
    "xlmroberta": _ROBERTA_TOKENS,
    "mpnet": _ROBERTA_TOKENS | {"unk_token": "[UNK]"},
}
_BERT_INPUTS = ["input_ids", "token_type_ids", "attention_mask"]
# The keys of tokenizer_config.json that set BERT's normalizer, with the library's names for them.
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# Keys that change the ids in transformers when they are set, and that we don't follow.
_UNUSED_KEYS = ("auto_map", "fast_tokenizer_files", "fix_mistral_regex", "init_inputs")


def load_tokenizer(source: Source) -> Tokenizer | None:
    """The tokenizer of a folder or repo, or None if it has no tokenizer files."""
    if not (source.has("tokenizer.json") or source.has("vocab.txt")):
        _refuse_other_formats(source)
        return None
    settings = source.read_json("tokenizer_config.json") or {}
    if "added_tokens_decoder" not in settings:
        settings = settings | (source.read_json("special_tokens_map.json") or {})
    config = source.read_json("config.json") or {}
    family = _class_family(settings, config)
    if source.has("tokenizer.json"):
        backend = _read_backend(source)
    else:
        if family != "bert":
            _refuse_other_formats(source)
        backend = _read_word_pieces(source, settings)
    defaults: dict[str, Any] = {
        role: token
        for role, token in _CLASS_DEFAULTS.get(family, {}).items()
        if backend.token_to_id(token) is not None
    }
    if config.get("model_type") == "bert":  # The class that we save under lacks the second.
        defaults["model_input_names"] = _BERT_INPUTS
    try:
        if family in _REBUILDERS:
            _REBUILDERS[family](backend, settings)
        _name_unused_keys(source, settings, family)
        if "added_tokens_decoder" not in settings:
            defaults["added_tokens_decoder"] = _legacy_added_tokens(source, backend, settings)
        templates = _read_templates(source, settings)
        return Tokenizer(backend, defaults | settings, templates.pop("default", None), templates)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ZeroPointError(
            f"The special tokens or chat template in tokenizer_config.json of {source.name} "
            f"are not as transformers writes them ({error!r}). Save the tokenizer again."
        ) from error


def _refuse_other_formats(source: Source) -> None:
    for name in _FILES_OF_OTHER_FORMATS:
        if source.has(name):
            kind = "the SentencePiece file " if name.endswith(".model") else ""
            raise ZeroPointError(
                f"{source.name} has {kind}{name} but no tokenizer.json, which ZeroPoint needs. "
                "Make one in a local copy of the model with transformers: "
                "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
            )


def _read_backend(source: Source) -> tokenizers.Tokenizer:
    content = source.read_bytes("tokenizer.json")
    try:
        return tokenizers.Tokenizer.from_buffer(content)
    except BaseException as error:
        reraise_unless_fault(error)
        raise ZeroPointError(
            f"tokenizer.json of {source.name} can't be read ({error!s:.200}). It is cut short or "
            "damaged: download or save it again."
        ) from error


def _read_word_pieces(source: Source, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """BERT's tokenizer from its older form: vocab.txt, with a token to a line."""
    lines = (source.read_text("vocab.txt") or "").removesuffix("\n").split("\n")
    tokens = _CLASS_DEFAULTS["bert"] | {
        role: settings[role] for role in ROLES if settings.get(role)
    }
    try:
        built = tokenizers.BertWordPieceTokenizer(
            {token: number for number, token in enumerate(lines)},
            **{role: token_text(tokens[role]) for role in _CLASS_DEFAULTS["bert"]},
        )
    except (KeyError, TypeError) as error:
        raise ZeroPointError(
            f"vocab.txt of {source.name} doesn't make a BERT tokenizer ({error}). Get a new copy."
        ) from error
    return tokenizers.Tokenizer.from_str(built.to_str())


def _class_family(settings: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    """The tokenizer class that transformers would pick: "gpt2" for GPT2TokenizerFast."""
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    family = str(name or config.get("model_type")).lower().partition("tokenizer")[0]
    return {"distilbert": "bert", "xlm-roberta": "xlmroberta"}.get(family, family)


def _as_gpt2(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """SmolLM2's file also splits at digits, which gives other ids for spaces before a number."""
    if isinstance(backend.decoder, decoders.ByteLevel):
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))


def _as_llama(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Older files put a space after every special token, which only `legacy` still asks for."""
    if not getattr(backend.model, "byte_fallback", False):
        return  # Some repos name this class for a byte-level file, which it would ruin.
    scheme = "always" if settings.get("legacy") else "first"
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_prefix_space") is False:
        scheme = "never"
    else:
        steps.append(decoders.Strip(" ", 1))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.normalizer, backend.decoder = None, decoders.Sequence(steps)


def _as_bert(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    if isinstance(backend.normalizer, normalizers.BertNormalizer):
        for key in _BERT_OPTIONS.keys() & settings.keys():
            setattr(backend.normalizer, _BERT_OPTIONS[key], settings[key])


def _as_xlm_roberta(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Some files give a token for a space at the end of a text."""
    if isinstance(backend.model, tokenizers.models.Unigram):
        scheme = "never" if settings.get("add_prefix_space") is False else "always"
        steps = pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)
        backend.pre_tokenizer = pre_tokenizers.Sequence(list(steps))


# These classes of transformers build parts anew from the settings, whatever tokenizer.json says.
_REBUILDERS = {
    **dict.fromkeys(("gpt2", "roberta"), _as_gpt2),
    **dict.fromkeys(("bert", "mpnet"), _as_bert),
    "llama": _as_llama,
    "xlmroberta": _as_xlm_roberta,
}


def _name_unused_keys(source: Source, settings: Mapping[str, Any], family: str) -> None:
    unused = [key for key in _UNUSED_KEYS if settings.get(key)]
    unused += ["add_prefix_space"] * (family == "qwen2" and bool(settings.get("add_prefix_space")))
    unused += ["truncation_side"] * (settings.get("truncation_side") == "left")
    if unused:
        notice(
            f"tokenizer_config.json of {source.name} sets {listing(unused)}, which ZeroPoint "
            "doesn't follow, so ids can differ from those of transformers."
        )


def _legacy_added_tokens(
    source: Source, backend: tokenizers.Tokenizer, settings: Mapping[str, Any]
) -> dict[int, Any]:
    """The tokens of added_tokens.json that the other files lack, as in `added_tokens_decoder`."""
    named = [settings.get(role) for role in ROLES]
    named += settings.get("additional_special_tokens") or []
    special = {token_text(token) for token in named if token}
    return {
        token_id: {"content": text, "special": text in special, "normalized": text not in special}
        for text, token_id in (source.read_json("added_tokens.json") or {}).items()
        if backend.token_to_id(text) is None
    }


def _read_templates(source: Source, settings: Mapping[str, Any]) -> dict[str, str]:
    """The chat templates by name: those in files, or else those in tokenizer_config.json."""
    names = (name for name in source.files(TEMPLATE_FOLDER) if name.endswith(".jinja"))
    files = {name.removesuffix(".jinja"): f"{TEMPLATE_FOLDER}/{name}" for name in names}
    texts = {
        n: source.read_text(f) for n, f in ({"default": "chat_template.jinja"} | files).items()
    }
    if not any(texts.values()):
        given = settings.get("chat_template")
        if isinstance(given, list):
            given = {entry["name"]: entry["template"] for entry in given}
        texts = given if isinstance(given, dict) else {"default": given}
    for name, text in texts.items():  # A name becomes that of a file when it is saved.
        if not isinstance(text, str | None) or not re.fullmatch(r"\w[\w .-]{0,99}", name):
            raise TypeError(f"the chat template {name!r:.60} must be a string with a plain name")
    return {name: text for name, text in texts.items() if text}
