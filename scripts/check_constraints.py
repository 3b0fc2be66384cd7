"""Sample JSON for random schemas, and have `jsonschema` judge each sample.

python scripts/check_constraints.py [--samples 2000] [--model MODEL]

Without a model it uses a tiny random one with SmolLM2's tokenizer, which knows no JSON, so that
only the constraint keeps it right. Tokens that close a value get a bias, for that model would
hardly ever choose one of them by itself.
"""

import argparse
import json
import random
import sys
from collections import Counter
from typing import Any

from benchmarks.workloads import MODEL, small_llama
from jsonschema import Draft202012Validator as Validator
from jsonschema import ValidationError

from zeropoint import ZeroPoint

KEYS = ["name", "id", "größe", "a b", "x/y", 'say "hi"', "type", "items", "猫", "$id", "total"]
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"]
PATTERNS = [r"^[A-Z]{2}-\d{3}$", r"^(ab|cd)+$", r"cat", r"^\w{1,8}@[a-z]+\.org$", r'^["\\é]{1,4}$']
VALUES = [None, True, 0, -1.5, 1e-7, "", "null", "é\n\\", "\U0001f408", [1, "a"], {"k": {}}]
TREE = {
    "type": "object",
    "properties": {
        "leaf": {"type": "boolean"},
        "children": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1},
    },
    "required": ["leaf"],
}
SAMPLES_OF_A_SCHEMA = 5


def scalar(rng: random.Random) -> dict[str, Any]:
    low, span = rng.randint(-1000, 1000), rng.choice([2, 7, 100, 10**6])
    return rng.choice(
        [
            {"type": rng.choice(["string", "integer", "number", "boolean", "null"])},
            {"type": rng.sample(["string", "integer", "boolean", "null"], 2)},
            {"type": "string", "minLength": rng.randint(0, 5), "maxLength": rng.randint(5, 20)},
            {"type": "string", "format": rng.choice(FORMATS)},
            {"type": "string", "pattern": rng.choice(PATTERNS)},
            {"type": "integer", "minimum": low, "maximum": low + span},
            {"type": "integer", "exclusiveMinimum": low, "exclusiveMaximum": low + span},
            {"type": "integer", "multipleOf": rng.randint(2, 9), "minimum": 0, "maximum": 999},
            {"type": "number", "minimum": low / 8, "exclusiveMaximum": low / 8 + span / 10},
            {"enum": rng.sample(VALUES, 4)},
            {"const": rng.choice(VALUES)},
        ]
    )


def schema(rng: random.Random, depth: int) -> dict[str, Any]:
    if not depth or rng.random() < 0.2:
        return scalar(rng)
    parts = [schema(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    keys, least = rng.sample(KEYS, len(parts)), rng.randint(0, 2)
    record = {"type": "object", "properties": dict(zip(keys, parts, strict=True))}
    tagged = [
        {"type": "object", "properties": {"kind": {"const": n}, "value": x}, "required": ["kind"]}
        for n, x in zip(keys, parts, strict=True)
    ]
    return rng.choice(
        [
            record | {"required": keys},
            record | {"required": keys[:1], "additionalProperties": False},
            {"type": "object", "additionalProperties": parts[0], "maxProperties": 2},
            {"type": "object", "patternProperties": {"^x_": parts[0]}, "maxProperties": 2},
            {"type": "array", "items": parts[0], "minItems": least, "maxItems": least + 1},
            {"type": "array", "prefixItems": parts, "items": False, "minItems": len(parts)},
            {"anyOf": parts},
            {"oneOf": tagged},
            {"allOf": [record, {"required": keys[-1:]}], "maxProperties": 9} | {"required": keys},
            {"$ref": "#/$defs/tree"},
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--model", help="a chat model to use in place of the random one")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unchecked := set(FORMATS) - set(Validator.FORMAT_CHECKER.checkers):
        sys.exit(f"To check {', '.join(sorted(unchecked))}, install jsonschema[format-nongpl].")
    model, bias = ZeroPoint.from_pretrained(arguments.model or MODEL), None
    if not arguments.model:
        config = small_llama(32, 49152) | {"num_hidden_layers": 1}
        model = ZeroPoint.from_config(config, tokenizer=model.tokenizer)
        strengths = {'"': 9.5, ",": 1.5, "]": 2, "}": 2, "<|im_end|>": 2}
        bias = {model.tokenizer.encode(text)[0]: x for text, x in strengths.items()}
    rng, counts, schemas = random.Random(arguments.seed), Counter(), set()
    while counts["valid"] + counts["invalid"] < arguments.samples:
        wanted = schema(rng, rng.randint(1, 3)) | {"$defs": {"tree": TREE}}
        schemas.add(json.dumps(wanted))
        judge = Validator(wanted, format_checker=Validator.FORMAT_CHECKER)
        chats = [
            [{"role": "user", "content": "Give a short example in JSON."}]
        ] * SAMPLES_OF_A_SCHEMA
        options = {"temperature": 1, "seed": len(schemas), "logit_bias": bias}
        for reply in model.complete(chats, json_schema=wanted, max_new_tokens=1000, **options):
            if reply.finish_reason == "length":
                counts["cut by the length limit"] += 1
                continue
            try:
                judge.validate(json.loads(reply.text))
                counts["valid"] += 1
            except (ValueError, ValidationError) as error:
                counts["invalid"] += 1
                print(f"{reply.text!r}: {error!s:.300}")
    print(f"{len(schemas)} different schemas: {dict(counts)}")
    sys.exit(bool(counts["invalid"]))


if __name__ == "__main__":
    main()
