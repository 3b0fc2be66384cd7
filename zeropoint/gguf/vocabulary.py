"""A tokenizer as GGUF's `tokenizer.*` keys, and back.

llama.cpp has two kinds that language models use. "gpt2" is BPE over bytes, after a split into words
by rules that the file only names. "llama" is SentencePiece's BPE, which writes a space as ▁ and
ranks merges by the score of their result. "gemma4" is the latter with a list of merges.
"""

import json
import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings
from zeropoint.text.tokenizer import Tokenizer

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class _Rules(NamedTuple):
    patterns: list[str]  # each splits the pieces of the last
    ignore_merges: bool = False  # whether a word that is a token is taken whole


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _MARKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"]
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _MARKS + r"[\r\n]*", _SPACES])
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_TEKKEN = "|".join([*_CASED, r"\p{N}", _MARKS + r"[\r\n/]*", _SPACES])
_GPT4O = "|".join(
    [*(f"{word}{_CONTRACTIONS}?" for word in _CASED), r"\p{N}{1,3}", _MARKS + r"[\r\n/]*", _SPACES]
)
# By the names that llama.cpp gives them. The first that fits is the one written.
_RULES = {
    **dict.fromkeys(("gpt-2", "phi-2", "olmo", "mpt"), _Rules([_GPT2])),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), _Rules([r"\p{N}", _GPT2])),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _Rules([_LLAMA3], True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _Rules([_LLAMA3])),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), _Rules([_QWEN2])),
    "qwen35": _Rules([_QWEN35]),
    "tekken": _Rules([_TEKKEN], True),
    "gpt-4o": _Rules([_GPT4O]),
}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # ours, and GGUF's
# llama.cpp ends a reply at these, besides the three tokens that a file can name.
_KNOWN_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<｜end▁of▁sentence｜>"),
)
# In a model that is named Phi-3, all other added tokens swallow the spaces after them.
_PHI3_KEEPS_SPACES = ("<unk>", "<s>", "<|endoftext|>")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_LONGEST_MERGED = 1000  # characters; the search for its halves takes their square
_TO_BAR = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_LEADING_BAR = {"type": "Prepend", "prepend": "▁"}


# Writing


def vocabulary_metadata(tokenizer: Tokenizer, size: int, ends: Sequence[int]) -> dict[str, Any]:
    """The keys for a model with `size` embeddings, which ends a text at any of `ends`."""
    parts = json.loads(tokenizer.backend.to_str())
    model, is_byte_level = parts["model"], bool(_steps(parts["pre_tokenizer"], "ByteLevel"))
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] != "BPE" or has_affixes or not (is_byte_level or model["byte_fallback"]):
        raise _unknown_to_llama_cpp("it is neither byte-level BPE nor SentencePiece's BPE")
    chat, chat_ends = _sample_chat(tokenizer)
    roles = {f"{_ROLES[role]}_token_id": tokenizer._id_of(f"{role}_token") for role in _ROLES}
    if (
        max(x or 0 for x in (*model["vocab"].values(), *roles.values(), *chat, *chat_ends, *ends))
        >= size
    ):
        raise ZeroPointError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, and the model only {size:,} "
            "embeddings. In GGUF they must be as many."
        )
    # Gemma 3's text models have no embedding for the last token, which stands for an image.
    if beyond := [token["content"] for token in parts["added_tokens"] if token["id"] >= size]:
        notice(f"The model has no embedding for {listing(beyond)}, which the file leaves out.")
        parts["added_tokens"] = [token for token in parts["added_tokens"] if token["id"] < size]
    tokens, kinds = _tokens(parts, size, is_byte_level)
    values = {"tokens": tokens, "token_type": kinds, "clean_spaces": False}
    values |= _byte_level(parts) if is_byte_level else _sentencepiece(parts, tokens, kinds, chat)
    values |= roles | _markers(tokenizer, chat) | _end_keys([*ends[:1], *chat_ends, *ends], tokens)
    templates = {f"{_TEMPLATE}.{name}": text for name, text in tokenizer.named_templates.items()}
    return {
        "general.name": _name_for_stripping(parts["added_tokens"]),
        **{_PREFIX + key: value for key, value in values.items()},
        _TEMPLATE: tokenizer.chat_template,
        "tokenizer.chat_templates": list(tokenizer.named_templates) or None,
        **templates,
    }


def _unknown_to_llama_cpp(why: str) -> ZeroPointError:
    return ZeroPointError(
        f"This model's tokenizer is unknown to llama.cpp, which would read text wrongly: {why}."
    )


def _steps(part: Mapping[str, Any] | None, kind: str | None = None) -> list[Mapping[str, Any]]:
    """The steps of a normalizer or a pre-tokenizer, or those of one kind."""
    if part is None or part["type"] != "Sequence":
        return [part] if part and kind in (None, part["type"]) else []
    inner = part.get("normalizers") or part.get("pretokenizers") or []
    return [step for each in inner for step in _steps(each, kind)]


def _tokens(parts: Mapping[str, Any], size: int, is_byte_level: bool) -> tuple[list, list[int]]:
    """The text and the kind of each token, with a placeholder for each embedding that has none."""
    tokens, kinds = [f"[PAD{number}]" for number in range(size)], [_Kind.UNUSED] * size
    vocabulary = parts["model"]["vocab"]
    for text, number in vocabulary.items():
        tokens[number], kinds[number] = text, _Kind.NORMAL
    for added in parts["added_tokens"]:
        text, number = added["content"], added["id"]
        if added["special"] or "▁" not in text or text not in vocabulary:  # Else merges make it.
            tokens[number] = text
            kinds[number] = _Kind.CONTROL if added["special"] else _Kind.USER_DEFINED
    if not is_byte_level:
        kinds = [
            _Kind.BYTE if _BYTE.fullmatch(x) else k for x, k in zip(tokens, kinds, strict=True)
        ]
    return tokens, list(map(int, kinds))


def _sample_chat(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids of a chat's prompt, and those that end its reply. Without a template, none."""
    if tokenizer.chat_template is None:
        return [], []
    prompts, ends = tokenizer.chat_prompts([[{"role": "user", "content": "Hi"}]], None, None, None)
    return prompts[0], ends


def _byte_level(parts: Mapping[str, Any]) -> dict[str, Any]:
    normalizers = [step["type"] for step in _steps(parts["normalizer"])]
    if normalizers not in ([], ["NFC"]):
        raise _unknown_to_llama_cpp(f"it changes the text first, with {listing(normalizers)}")
    patterns = [pattern for step in _steps(parts["pre_tokenizer"]) for pattern in _patterns(step)]
    wanted = _Rules(patterns, parts["model"]["ignore_merges"])
    if not (names := [name for name, rules in _RULES.items() if rules.patterns == patterns]):
        raise _unknown_to_llama_cpp("it splits text into words by rules of its own")
    name = min(names, key=lambda name: _RULES[name] != wanted)
    if _RULES[name] != wanted:
        notice("llama.cpp doesn't follow this tokenizer's ignore_merges: rare words may differ.")
    if not (merges := [" ".join(pair) for pair in parts["model"]["merges"]]):
        raise _unknown_to_llama_cpp("it has no merges")
    nfc = bool(normalizers) or None
    return {"model": "gpt2", "pre": name, "merges": merges, "normalizer.nfc": nfc}


def _patterns(step: Mapping[str, Any]) -> list[str]:
    """What a step of a pre-tokenizer splits by. "" stands for anything but a pattern."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return [_GPT2] * step["use_regex"]
    if step["type"] == "Digits" and step["individual_digits"]:
        return [r"\p{N}"]
    # Each whole pattern matches all of a text, so to keep only its matches is to isolate them.
    if (step.get("behavior"), step.get("invert")) in (("Isolated", False), ("Removed", True)):
        return [step["pattern"].get("Regex", "")]
    return [""]


def _sentencepiece(
    parts: Mapping[str, Any], tokens: list[str], kinds: list[int], chat: list[int]
) -> dict[str, Any]:
    steps = [*_steps(parts["normalizer"]), *_steps(parts["pre_tokenizer"])]
    if _TO_BAR in steps:  # Then there is no space left to split at.
        steps = [x for x in steps if x["type"] != "Split" or x["pattern"] != {"String": " "}]
    if steps in ([_TO_BAR], [_LEADING_BAR, _TO_BAR]):
        scheme = "always" if _LEADING_BAR in steps else "never"
    elif [(x["type"], x.get("replacement"), x.get("split")) for x in steps] == [
        ("Metaspace", "▁", False)
    ]:
        scheme = steps[0]["prepend_scheme"]
    else:
        raise _unknown_to_llama_cpp("it changes or splits the text in a way of its own")
    if kinds.count(_Kind.BYTE) < 256:
        raise _unknown_to_llama_cpp("it lacks a token for some bytes")
    # llama.cpp puts a space before the text and after each special token, or nowhere.
    adds_space = scheme == "always"
    if scheme == "first" and chat and kinds[chat[0]] != _Kind.NORMAL:
        notice("To read chats as this model does, llama.cpp puts no space before a plain prompt.")
    elif scheme == "first":
        adds_space = True
        notice("llama.cpp puts a space after each special token, and this tokenizer doesn't.")
    merges = parts["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return {
        "model": "llama",
        "pre": "default",
        "scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "add_space_prefix": adds_space,
        "metaspace.prepend_scheme": "first" if scheme == "first" else None,
    }


def _markers(tokenizer: Tokenizer, chat: list[int]) -> dict[str, bool]:
    """Whether to put BOS before a prompt and EOS after it. llama.cpp does so for a chat too."""
    before, after = tokenizer.markers
    if before not in ([], [tokenizer.bos_token_id]) or after not in ([], [tokenizer.eos_token_id]):
        raise _unknown_to_llama_cpp("it puts other tokens than BOS and EOS around a text")
    if chat and (after or chat[: len(before)] != before):
        notice("To read chats as this model does, llama.cpp adds no marker that they lack.")
        before, after = before if chat[: len(before)] == before else [], []
    return {"add_bos_token": bool(before), "add_eos_token": bool(after)}


def _end_keys(ends: list[int], tokens: list[str]) -> dict[str, int]:
    if not ends:
        raise ZeroPointError("GGUF needs an end token, and this model names no eos_token.")
    first, *others = dict.fromkeys(ends)
    others.sort(key=lambda end: tokens[end] in _KNOWN_ENDS)
    if lost := [tokens[end] for end in others[2:] if tokens[end] not in _KNOWN_ENDS]:
        notice(f"GGUF names three end tokens, so llama.cpp won't stop at {listing(lost)}.")
    keys = ("eos_token_id", "eot_token_id", "eom_token_id")
    return dict(zip(keys, [first, *others], strict=False))


def _name_for_stripping(added: list[dict[str, Any]]) -> str | None:
    """GGUF has no key for tokens that swallow spaces. llama.cpp goes by the model's name."""
    after = {token["content"] for token in added if token["rstrip"]}
    is_phi3 = bool(after) and after == {x["content"] for x in added}.difference(_PHI3_KEEPS_SPACES)
    others = [x["content"] for x in added if x["lstrip"] or x["single_word"]]
    if unlike := others + sorted(() if is_phi3 else after):
        notice(f"llama.cpp may read the spaces around {listing(unlike)} as other tokens.")
    return "Phi3" if is_phi3 else None


# Reading


def tokenizer_files(metadata: Mapping[str, Any], where: str) -> tuple[dict[str, Any], list[int]]:
    """What the files of the same tokenizer would hold, by name, and the ids that end a text."""
    values = Settings(metadata, where)
    kind, name = values.get(_PREFIX + "model", "none"), values.get(_PREFIX + "pre", "default")
    if kind in ("none", "no_vocab"):
        return {}, []
    if kind not in ("gpt2", "llama", "gemma4") or (kind == "gpt2" and name not in list(_RULES)):
        known = "llama, gemma4, and gpt2 with the pre-tokenizers " + listing(_RULES, most=30)
        found = f"gpt2 with the pre-tokenizer {name!r:.60}" if kind == "gpt2" else f"{kind!r:.60}"
        raise ZeroPointError(f"{where} has an unknown tokenizer, {found}. ZeroPoint has {known}.")
    tokens = _array(values, "tokens", str)
    kinds = _array(values, "token_type", int, [_Kind.NORMAL] * len(tokens))
    usual = {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
    named = {
        role: tokens[values.integer(key, usual.get(role), least=0, most=len(tokens) - 1)]
        for role in (*_ROLES.values(), "eot", "eom")
        if (key := f"{_PREFIX}{role}_token_id") in metadata or role in usual
    }
    ends = [named[role] for role in ("eos", "eot", "eom") if role in named]
    ends += [token for token in _KNOWN_ENDS if token in tokens]
    if kind == "gpt2":
        parts = _byte_level_parts(values, _RULES[name])
    else:
        parts = _sentencepiece_parts(values, tokens)
    count = max((n + 1 for n, each in enumerate(kinds) if each != _Kind.UNUSED), default=0)
    vocabulary = {token: number for number, token in enumerate(tokens[:count])}
    parts["model"] |= {"type": "BPE", "vocab": vocabulary}
    parts["added_tokens"] = _added_tokens(values, tokens, kinds, ends)
    # Unless the file says otherwise, llama.cpp adds BOS for just these.
    adds_bos = kind != "gpt2" or _RULES[name].ignore_merges
    parts["post_processor"] = _post_processor(values, named, vocabulary, adds_bos)
    templates = {
        key.removeprefix(_TEMPLATE)[1:] or "default": text
        for key, text in metadata.items()
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": templates}
    for role, theirs in _ROLES.items():
        if named.get(theirs) in vocabulary:
            settings[f"{role}_token"] = named[theirs]
    files = {"tokenizer.json": parts, "tokenizer_config.json": settings}
    return files, list(dict.fromkeys(map(tokens.index, ends)))


def _array(values: Settings, key: str, kind: type, default: list | None = None) -> list:
    """A list of `kind`, as long as the `default` if there is one."""
    array = values.get(_PREFIX + key, *[default] * (default is not None))
    if not (isinstance(array, list) and array and isinstance(array[0], kind)) or (
        default is not None and len(array) != len(default)
    ):
        raise ZeroPointError(f"{_PREFIX}{key} in {values.where} is damaged. Get a new copy.")
    return array


def _listed_merges(values: Settings) -> list[tuple[str, str]]:
    cuts = ((merge, merge.find(" ", 1)) for merge in _array(values, "merges", str))
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _byte_level_parts(values: Settings, rules: _Rules) -> dict[str, Any]:
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rules.patterns
    ]
    steps = [*splits, byte_level | {"use_regex": False}]
    return {
        "normalizer": {"type": "NFC"} if values.flag(_PREFIX + "normalizer.nfc") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"merges": _listed_merges(values), "ignore_merges": rules.ignore_merges},
        "decoder": byte_level,
    }


def _sentencepiece_parts(values: Settings, tokens: list[str]) -> dict[str, Any]:
    is_scored = values.get(_PREFIX + "model") == "llama"
    merges = _scored_merges(values, tokens) if is_scored else _listed_merges(values)
    parts: dict[str, Any] = {"model": {"merges": merges, "byte_fallback": True}}
    adds_space = values.flag(_PREFIX + "add_space_prefix", is_scored)
    if values.get(_PREFIX + "metaspace.prepend_scheme", None) == "first":
        metaspace = {"replacement": "▁", "prepend_scheme": "first", "split": False}
        parts["pre_tokenizer"], adds_space = {"type": "Metaspace", **metaspace}, True
    else:
        normalizers = [*[_LEADING_BAR] * adds_space, _TO_BAR]
        parts["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space,
    ]
    return parts | {"decoder": {"type": "Sequence", "decoders": decoders}}


def _scored_merges(values: Settings, tokens: list[str]) -> list[tuple[str, str]]:
    """Any two tokens that join to a third are a merge, and the best score goes first."""
    scores = _array(values, "scores", float, [0.0] * len(tokens))
    kinds = _array(values, "token_type", int, [_Kind.NORMAL] * len(tokens))
    known = {x for x, kind in zip(tokens, kinds, strict=True) if kind != _Kind.UNUSED}
    ranked = (tokens[number] for number in sorted(range(len(tokens)), key=lambda n: -scores[n]))
    return [
        (token[:cut], token[cut:])
        for token in ranked
        if token in known and len(token) <= _LONGEST_MERGED
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in known and token[cut:] in known
    ]


def _added_tokens(
    values: Settings, tokens: list[str], kinds: list[int], ends: list[str]
) -> list[dict[str, Any]]:
    """The tokens that are matched whole, before any splitting."""
    is_phi3 = bool(re.search("phi-?3", str(values.get("general.name", "")), re.IGNORECASE))
    return [
        {
            "id": number,
            "content": token,
            "special": kind != _Kind.USER_DEFINED or token in ends[:1],
            "rstrip": is_phi3 and token not in _PHI3_KEEPS_SPACES,
            **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
        }
        for number, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)
    ]


def _post_processor(
    values: Settings, named: Mapping[str, str], vocabulary: Mapping[str, int], adds_bos: bool
) -> dict[str, Any] | None:
    before, after = (
        [named[role]] if values.flag(f"{_PREFIX}add_{role}_token", usual) and role in named else []
        for role, usual in (("bos", adds_bos), ("eos", False))
    )

    def marked(text: str) -> list[dict[str, Any]]:
        def markers(tokens: list[str]) -> list[dict[str, Any]]:
            return [{"SpecialToken": {"id": token, "type_id": 0}} for token in tokens]

        return [*markers(before), {"Sequence": {"id": text, "type_id": 0}}, *markers(after)]

    return {
        "type": "TemplateProcessing",
        "single": marked("A"),
        "pair": marked("A") + marked("B"),
        "special_tokens": {
            token: {"id": token, "ids": [vocabulary.get(token)], "tokens": [token]}
            for token in before + after
        },
    }
