"""Whatever is drawn from a constraint's masks matches, as `re` and `jsonschema` judge it."""

import json
import re
import sys

import jsonschema
import numpy as np
import pydantic
import pytest

from tests.text import small_tokenizers
from tests.tiny import tiny_model
from zeropoint import ZeroPointError
from zeropoint.inference.constraints import compile_constraint, grammar_of
from zeropoint.text.token_bytes import token_bytes

TOKENIZERS = {"bytes": small_tokenizers.byte_level(), "metaspace": small_tokenizers.metaspace()}
WORD = {"type": "string", "maxLength": 4}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    is_tame: bool
    friend: "Pet | None" = None


def draw(tokenizer, count=10, **option):
    """Texts of random allowed tokens, each with the number of tokens that had to be drawn."""
    rng, end = np.random.default_rng(0), tokenizer.eos_token_id
    start = compile_constraint(tokenizer, [end], **option)
    for _ in range(count):
        constraint, decoder = start.copy(), tokenizer.decoder(tokenizer.encode("Answer:"))
        text, draws = "", 0
        while not constraint.is_finished():
            if not (tokens := constraint.forced()):
                tokens, draws = [int(rng.choice(np.flatnonzero(constraint.mask())))], draws + 1
            if tokens == [end]:
                break
            for token in tokens:
                constraint.advance(token)
                text += decoder.push(token)
        yield text + decoder.flush(), draws


@pytest.fixture(params=TOKENIZERS)
def tokenizer(request):
    return TOKENIZERS[request.param]


def test_the_bytes_of_tokens_join_to_their_text(tokenizer):
    text = "The cat: é, 猫 and \U0001f408\n"
    ids = tokenizer.encode(f"a{text}")
    assert b"".join(token_bytes(tokenizer)[token] for token in ids).endswith(text.encode())
    assert token_bytes(tokenizer)[tokenizer.eos_token_id] == b""


def test_choices_are_written_exactly(tokenizer):
    choices = ["cat", "cat sat", " yes", 'é"\\/\n\x7f\U0001f408', "<|endoftext|></s>", "a|b.*"]
    assert {text for text, _ in draw(tokenizer, 150, choices=choices)} == set(choices)


@pytest.mark.parametrize(
    "regex", [r"\d{3}-\w\W\S/x\/", r"^(yes|no)\.?$", r"(?i)cat\s[^a-y]", "a\nb{1,3}", r"\<é\>\Z"]
)
def test_a_regex_is_matched_as_python_reads_it(tokenizer, regex):
    assert all(re.fullmatch(regex, text) for text, _ in draw(tokenizer, regex=regex))


@pytest.mark.parametrize(
    "schema",
    [
        Pet,
        {"type": "array", "items": {"anyOf": [WORD, DIGIT, {"type": "null"}]}, "maxItems": 3},
        {"type": "object", "properties": {"a/b é": WORD, "n": DIGIT}, "required": ["n"]},
        {"allOf": [{"properties": {"a": DIGIT}, "required": ["a"]}, {"const": {"a": 1, "b": 2}}]},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "string", "pattern": "^[a-c]{2}$"},
        {"enum": [1.5, "x", None, [1]], "x-guidance": {"lenient": True, "item_separator": "!"}},
    ],
)
def test_json_is_valid(tokenizer, schema):
    plain = schema.model_json_schema() if schema is Pet else schema
    validator = jsonschema.Draft202012Validator(plain)
    for text, _ in draw(tokenizer, json_schema=schema):
        validator.validate(json.loads(text))


def test_forced_tokens_are_not_drawn_and_no_keys_are_made_up(tokenizer):
    schema = {"type": "object", "properties": {"the cat sat": DIGIT}, "required": ["the cat sat"]}
    for text, draws in draw(tokenizer, json_schema=schema):
        assert re.fullmatch(r'\{"the cat sat": \d\}', text) and draws <= 2
    assert "additionalProperties" not in schema


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"regex": "a", "choices": ["a"]}, "only one of regex, choices"),
        ({"choices": "yes"}, "list of one or more strings"),
        ({"choices": []}, "list of one or more strings"),
        ({"choices": ["a", 1]}, "list of one or more strings"),
        ({"choices": ["\ud800"]}, "half of a character"),
        ({"choices": [f"intent {n}" for n in range(20_000)]}, "limit of 200 kB"),
        ({"regex": "a)|(b"}, "not a valid regular expression"),
        ({"regex": "a(?=b)"}, "look-ahead"),
        ({"regex": 1}, "must be a string"),
        ({"json_schema": "{}"}, "must be a dict"),
        ({"json_schema": {"const": {1, 2}}}, "plain JSON"),
        ({"json_schema": json.loads('{"items":' * 70 + "{}" + "}" * 70)}, "nested deeper"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"oneOf": [DIGIT, {"type": "number"}]}}, "Use anyOf"),
        ({"json_schema": DIGIT | {"minimum": 10}}, "Unsatisfiable"),
        ({"json_schema": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"json_schema": {"items": {"enum": [2**53 + 1]}}}, "too large"),
        ({"json_schema": {"$ref": "other.json"}}, "does not fetch"),
    ],
)
def test_what_cant_be_enforced_is_refused(option, cause):
    with pytest.raises(ZeroPointError, match=cause):
        grammar_of(**option)


@pytest.mark.parametrize("option", [{"choices": ["yes", "sí"]}, {"json_schema": Pet}])
def test_a_vocabulary_that_lacks_a_character_is_named(option):
    with pytest.raises(ZeroPointError, match=r"tokens can(no|')?t? spell"):
        list(draw(small_tokenizers.characters(), **option))


def test_without_llguidance_the_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "zeropoint.inference.constraints", raising=False)
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ZeroPointError, match="Install the `constraints` extra"):
        tiny_model().generate("a", choices=["b"])
