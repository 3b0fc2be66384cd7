"""Input past each limit of docs/limits.md is refused, under a cap on memory and time."""

import gzip
import json

import pytest

from tests.tiny import change_json
from zeropoint import Model, Sequential, ZeroPoint, ZeroPointError, nn
from zeropoint.data.loading import read_texts
from zeropoint.keras import description
from zeropoint.text.chat_template import render_chat_template

DEEP = "[" * 65 + "]" * 65
SHARDS = {f"w{n}": f"{n}.safetensors" for n in range(10_001)}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ({"hidden_size": 2**30}, "hidden_size"),
        ({"model_type": "zeropoint", "head_dim": 2**20, "num_hidden_layers": 1024}, "head_dim"),
        ({"head_dim": 2**14, "num_attention_heads": 2**20}, "at most 1048576 wide"),
        ({"model_type": "zeropoint", "num_slots": 10**9}, "num_slots"),
        ({"vocab_size": 2**31 - 1}, "needs at least .* of memory"),
        ({"rms_norm_eps": 1e299}, "below 1"),
    ],
)
def test_config_values(base, capped, values, message):
    change_json(base / "config.json", **values)
    with capped(), pytest.raises(ZeroPointError, match=message):
        ZeroPoint.from_pretrained(base)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", lambda: f'{{"a": {DEEP}}}', "64 levels"),
        ("generation_config.json", lambda: "[" * 100_000, "64 levels"),
        ("config.json", lambda: '{"a": [' + "[]," * 20_000_000 + "1]}", "5,000,000 commas"),
        ("model.safetensors.index.json", lambda: json.dumps({"weight_map": SHARDS}), "is 10000"),
        (
            "model.safetensors.index.json",
            lambda: json.dumps({"weight_map": {"w": "../outside.safetensors"}}),
            "same folder",
        ),
    ],
)
def test_json_files(base, capped, name, content, message):
    (base / "model.safetensors").rename(base.parent / "outside.safetensors")
    (base / name).write_text(content())
    with capped(), pytest.raises(ZeroPointError, match=f"{name} in .*{message}"):
        ZeroPoint.from_pretrained(base)


def test_a_huge_tokenizer_is_not_read(base, capped):
    with (base / "tokenizer.json").open("wb") as file:
        file.truncate(2 * 10**9)
    with capped(), pytest.raises(ZeroPointError, match="past the limit of 100 MB"):
        ZeroPoint.from_pretrained(base)


@pytest.mark.parametrize(
    "expression",
    [
        "'a' | center(10000000000)",
        "'a'.ljust(10**10)",
        "'%10000000000s' % 'a'",
        "'%*s' % (10**10, 'a')",
        "'%.9999999999f' | format(1.0)",
        "'{:10000000000}'.format('a')",
        "'{:{}}'.format('a', 10**10)",
        "('a\n' * 9999) | indent(10**6)",
        "[1] | batch(10**9, 'x') | list",
        "[1] | slice(10**9) | list",
        "[[1]] | tojson(indent=10**10)",
        "range(99999) | map('center', 10**7) | list",
        "long.replace('x', long)",
        "long | replace('x', long)",
        "range(9999) | join(long)",
        "long.join(range(9999) | map('string'))",
        "[long] * 9999",
        pytest.param(" ~ ".join(["long"] * 500), id="long ~ long"),
        "doubled([1], 60)",
    ],
)
def test_what_a_template_makes(capped, expression):
    template = (
        "{% set long = 'x' * 10**7 %}"
        "{% macro doubled(a, n) %}{{ doubled([a, a], n - 1) if n else a }}{% endmacro %}"
        f"{{{{ {expression} }}}}"
    )
    with capped(), pytest.raises(ZeroPointError, match="more than 20,000,000 characters"):
        render_chat_template(template, [{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    ("name", "start", "unit", "message"),
    [
        ("a.jsonl", '\n{"text": "', "a", "50,000,000 characters"),
        ("a.jsonl", '\n{"text": "a", "b": [', "1,", "5,000,000 commas"),
        ("a.jsonl", '\n{"text": "a", "b": ', "[", "64 levels"),
        ("a.csv", "text,b\n", "ab,", "5,000,000 delimiters"),
        ("a.csv", "text,b\n", '"' + "a" * 9999 + '\n",', "50,000,000 characters"),
        ("a.csv", f'messages,b\n"{DEEP}",1\n', "", "64 levels"),
    ],
    ids=["long", "many values", "deep", "many cells", "many lines", "deep cell"],
)
def test_rows_of_data(tmp_path, capped, name, start, unit, message):
    path = tmp_path / f"{name}.gz"
    size = 51 if "characters" in message else 18
    megabyte = gzip.compress((unit * (10**6 // max(len(unit), 1))).encode())
    path.write_bytes(gzip.compress(start.encode()) + megabyte * size)
    with capped(), pytest.raises(ZeroPointError, match=f"line 2: .*limit of {message}"):
        list(read_texts(path))


def nested_twice(entries):
    """Each model runs the one before it twice, 60 deep, and the last is called on the input."""
    for _ in range(60):
        inner = {"entry": len(entries) - 1}
        entries.append(entries[2] | {"args": [[inner, inner]]})
    entries.append({"call": {"entry": len(entries) - 1}, "args": [{"entry": 0}], "kwargs": {}})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entries: entries.extend([entries[1]] * 20_000), "20,000 layers and calls"),
        (nested_twice, "20,000 layers and calls"),
        (lambda entries: entries[0].update(args=[{"tuple": [10**8]}]), "50,000,000 values"),
        (lambda entries: entries[1].update(args=json.loads(DEEP)), "64 levels"),
    ],
)
def test_saved_graphs(tmp_path, capped, change, message):
    Sequential([nn.Input(4), nn.Dense(4)]).save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    change(config["model"]["entries"])
    change_json(tmp_path / "config.json", **config)
    with capped(), pytest.raises(ZeroPointError, match=message):
        Model.load(tmp_path)


def test_a_graph_that_could_not_be_loaded_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(description, "MAX_CALLS", 5)
    with pytest.raises(ZeroPointError, match=r"Can't save.*limit of 5 layers"):
        Sequential([nn.Input(4), nn.Dense(4), nn.Dense(4)]).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_a_graph_makes_no_more_weights_than_are_stored(tmp_path, capped):
    Sequential([nn.Input(4), nn.Dense(4)]).save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["model"]["entries"][1]["args"] = [10**8]
    change_json(tmp_path / "config.json", **config)
    with capped(), pytest.raises(ZeroPointError, match="far more weights than the 20 that"):
        Model.load(tmp_path)
