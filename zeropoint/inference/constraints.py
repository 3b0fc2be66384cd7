"""Constrained decoding: at each step, llguidance says which tokens keep the text in a grammar.

A `Grammar` is made of a JSON schema, a regex or choices, and knows no model. Compiled for a
vocabulary it is a `Constraint`, and each sequence advances its own copy of that.
"""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import size_text
from zeropoint.base.optional import require
from zeropoint.base.settings import TOO_DEEP, parse_json
from zeropoint.text.token_bytes import token_bytes
from zeropoint.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance
else:
    llguidance = require("llguidance", "A JSON schema, a regex or a list of choices")

MAX_GRAMMAR_BYTES = 200_000
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)

# JSON is written as `json.dumps` writes it, and as training does. With free white space, a small
# model may never write anything else, and fewer tokens are forced.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SUBSCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_EXACT = 2**53
# Python's classes in the regex syntax of llguidance, except that a digit is one of 0 to 9.
_CLASSES = {
    **{r"\d": "[0-9]", r"\w": r"[\p{L}\p{N}_]", r"\W": r"[^\p{L}\p{N}_]"},
    **{r"\s": r"[\s\x1c-\x1f]", r"\S": r"[^\s\x1c-\x1f]", r"\Z": r"\z"},
    **{r"\<": "<", r"\>": ">"},
}


@dataclass(frozen=True)
class Grammar:
    """The texts that may be written, in the Lark syntax of llguidance."""

    lark: str
    subject: str  # what the user calls it
    literals: tuple[str, ...] = ()  # texts that the vocabulary must be able to spell

    def __post_init__(self) -> None:
        if len(self.lark.encode(errors="replace")) > MAX_GRAMMAR_BYTES:
            raise ZeroPointError(
                f"{self.subject} is past the limit of {size_text(MAX_GRAMMAR_BYTES)}. Shorten it."
            )
        if any("\ud800" <= character <= "\udfff" for character in set(self.lark)):
            raise ZeroPointError(f"{self.subject} has half of a character, so it isn't Unicode.")
        _, faults = llguidance.LLMatcher.validate_grammar_with_warnings(self.lark, limits=_LIMITS)
        if faults:
            raise ZeroPointError(f"{self.subject} can't be enforced: {_cause(faults[0])}")

    def compile(self, tokenizer: Tokenizer, end_tokens: Iterable[int]) -> Constraint:
        """The constraint at the start of a text."""
        vocabulary = _vocabulary(tokenizer, tuple(dict.fromkeys(end_tokens)))
        if lacking := [repr(text) for text in self.literals if not vocabulary.spells(text)]:
            raise ZeroPointError(f"This model's tokens can't spell {listing(lacking):.200}.")
        matcher = llguidance.LLMatcher(vocabulary.trie, self.lark, log_level=0, limits=_LIMITS)
        constraint = Constraint(matcher, self.subject)
        constraint.copy().mask()  # A grammar that no text can begin fails here, before any work.
        return constraint


class Constraint:
    """Where one sequence stands in a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, subject: str) -> None:
        self._matcher, self._subject = matcher, subject
        self._check()

    def copy(self) -> Constraint:
        return Constraint(self._matcher.deep_copy(), self._subject)

    def is_finished(self) -> bool:
        """Whether the text matches, and nothing more can follow."""
        return self._matcher.is_stopped()

    def mask(self) -> np.ndarray:
        """True for each token that can come next. An end token can if the text so far matches."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, bitorder="little").view(bool)

    def forced(self) -> list[int]:
        """The tokens that must come next, which needn't be sampled."""
        tokens = self._matcher.compute_ff_tokens()
        self._check()
        return tokens

    def advance(self, token: int) -> None:
        self._matcher.consume_token(int(token))
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = _cause(self._matcher.get_error())
            if "NoExtensionBias" in cause or "forced bytes" in cause:
                cause = "no text that this model's tokens can spell goes on to match it."
            raise ZeroPointError(f"{self._subject} can't be enforced: {cause}")


def compile_constraint(tokenizer: Tokenizer, end_tokens: list[int], **option: Any) -> Constraint:
    """The constraint for one of `json_schema`, `regex` and `choices`."""
    grammar = grammar_of(**option)
    assert grammar is not None
    return grammar.compile(tokenizer, end_tokens)


def grammar_of(json_schema: Any = None, regex: Any = None, choices: Any = None) -> Grammar | None:
    """The grammar of whichever of these is given."""
    options = {"json_schema": json_schema, "regex": regex, "choices": choices}
    given = [checks.option(name) for name, value in options.items() if value is not None]
    if len(given) > 1:
        raise ZeroPointError(f"Give only one of {listing(given)}.")
    if not given:
        return None
    [subject] = given
    if json_schema is not None:
        return Grammar(f"start: {json_rule(json_schema, subject)}", subject)
    if regex is not None:
        return Grammar(f"start: /{_regex_body(regex, subject)}/", subject)
    is_list = isinstance(choices, Iterable) and not isinstance(choices, str | Mapping)
    texts = tuple(choices) if is_list else ()
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise ZeroPointError(
            f"{subject} must be a list of one or more strings, none empty, not {choices!r:.80}."
        )
    return Grammar(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, texts))}", subject, texts)


def literal(text: str) -> str:
    """The Lark for just this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_rule(schema: Any, subject: str) -> str:
    """The Lark for JSON that fits `schema`: a dict, or a class with `model_json_schema`."""
    schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
    checks.instance(subject, schema, Mapping, "a dict, or a class with model_json_schema()")
    try:
        schema = parse_json(json.dumps(dict(schema), allow_nan=False), subject)
    except RecursionError:
        raise ZeroPointError(f"{subject} {TOO_DEEP}.") from None
    except (TypeError, ValueError) as error:
        raise ZeroPointError(f"{subject} must be plain JSON: {error}.") from None
    parts = list(_parts(schema))
    for part in parts:
        if fault := _inexact(part):
            raise ZeroPointError(f"{subject} can't be enforced: {fault}.")
        for key in _BOUNDS:  # A bound past 2**53 would be rounded, perhaps outwards.
            if _is_number(part.get(key)):
                part[key] = min(max(part[key], -_EXACT), _EXACT)
    if not any(map(_intersects, parts)):
        for part in filter(_lists_its_keys, parts):
            part.setdefault("additionalProperties", False)
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE}, ensure_ascii=False)}"


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """A schema and all those inside it."""
    if isinstance(schema, dict):
        yield schema
        inner = [schema.get(key) for key in _SUBSCHEMAS]
        inner += [[*x.values()] for k in _NAMED_SUBSCHEMAS if isinstance(x := schema.get(k), dict)]
        yield from _parts(inner)
    elif isinstance(schema, list):
        for item in schema:
            yield from _parts(item)


def _list(part: dict[str, Any], key: str) -> list[Any]:
    return part[key] if isinstance(part.get(key), list) else []


def _inexact(part: dict[str, Any]) -> str | None:
    """What llguidance would accept of this schema, and then not hold a text to."""
    # It counts a repeated key twice, where a parser of the text counts it once.
    least = part.get("minProperties")
    if _is_number(least) and least > max(len(_list(part, "required")), 1):
        return "minProperties is above 1. List the keys as required"
    # It holds numbers as float64.
    exact = [part.get(key) for key in ("const", "enum", "multipleOf")]
    exact += [x for key, side in _BOUNDS.items() if _is_number(x := part.get(key)) and x * side > 0]
    numbers: list[str] = []
    json.loads(json.dumps(exact), parse_int=numbers.append, parse_float=numbers.append)
    if large := [number for number in numbers if abs(float(number)) >= _EXACT]:
        return f"{large[0]:.40} is too large to be held exactly. Write it as a string"
    return None


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float)


def _lists_its_keys(part: dict[str, Any]) -> bool:
    """Such an object gets no other keys unless it asks for them: a model would make some up."""
    keys = part.get("properties")
    is_listed = isinstance(keys, dict) and all(key in [*keys] for key in _list(part, "required"))
    return is_listed and bool(keys) and not part.keys() & {"const", "enum", "patternProperties"}


def _intersects(part: dict[str, Any]) -> bool:
    """Whether a value must fit, or not fit, several schemas, so that none can be narrowed alone."""
    shapes = {"properties", "required", "items", "prefixItems", "const", "enum", "anyOf", "$ref"}
    refers = part.keys() & {"anyOf", "$ref"} and len(part.keys() & shapes) > 1
    return bool(refers or part.keys() & {"allOf", "oneOf"})


def _regex_body(regex: Any, subject: str) -> str:
    checks.instance(subject, regex, str, "a string")
    try:
        re.compile(regex)
    except (re.error, RecursionError, OverflowError) as error:
        raise ZeroPointError(f"{subject} is not a valid regular expression: {error}.") from None
    body = re.sub(r"(?s)\\.", lambda found: _CLASSES.get(found[0], found[0]), regex)
    return llguidance.regex_to_lark(f"(?:{body})", "")


def _cause(message: str) -> str:
    """llguidance's message on one line, without its places in the Lark and its own options."""
    lines = [line for line in message.splitlines() if not re.match(r"\s*(\d*\s*\||\^|<)", line)]
    text = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: ", "", " ".join(lines))
    text = re.sub(r"oneOf constraints are .*", "the cases of oneOf may overlap. Use anyOf.", text)
    return " ".join(text.split())[:300]


class _Vocabulary:
    """A tokenizer in the shape that llguidance takes."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_ids: tuple[int, ...]) -> None:
        self._tokenizer = tokenizer
        end_ids = end_ids or (tokenizer.vocab_size,)  # llguidance needs one.
        spelled = dict(enumerate(token_bytes(tokenizer))) | dict.fromkeys(end_ids, b"")
        # No UTF-8 text has the byte 0xFF, so llguidance marks the tokens that are no text with it.
        texts = (spelled.get(token, b"") for token in range(max(spelled) + 1))
        self.tokens = [x if x and x[0] != 0xFF else b"\xff<%d>" % n for n, x in enumerate(texts)]
        self._ids = {data: token for token, data in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))
        self.eos_token_id = end_ids[0]
        wrapper = llguidance.TokenizerWrapper(copy.copy(self))  # A cycle through Rust would leak.
        self.trie = llguidance.LLTokenizer(wrapper, eos_token=list(end_ids))

    def __call__(self, data: bytes) -> list[int]:
        """The tokens of forced text: the tokenizer's own, if those spell just these bytes."""
        for before in ("", "\n"):  # Some tokenizers put a space before a text.
            ids = self._encode(before + data.decode())[len(self._encode(before)) :]
            if self._joined(ids) == data:
                return ids
        ids = []
        while data:
            starts = (data[:length] for length in range(self._longest, 0, -1))
            if (start := next(filter(self._ids.__contains__, starts), None)) is None:
                break
            ids.append(self._ids[start])
            data = data.removeprefix(start)
        return ids

    def spells(self, text: str) -> bool:
        return self._joined(self(text.encode())) == text.encode()

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.backend.encode(text, add_special_tokens=False).ids

    def _joined(self, ids: list[int]) -> bytes:
        return b"".join(self.tokens[token] for token in ids)


_vocabulary = lru_cache(maxsize=8)(_Vocabulary)
