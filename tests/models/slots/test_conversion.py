"""Converting tiny models with random weights."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from zeropoint import Tensor, ZeroPoint, ZeroPointError, conversion
from zeropoint.cli.commands import zeropoint
from zeropoint.conversion import texts
from zeropoint.conversion.fitting import fit_layer
from zeropoint.conversion.observer import Observer
from zeropoint.data import load_examples
from zeropoint.kernels.numpy.slots import Layout
from zeropoint.models.architectures import gpt2, llama
from zeropoint.models.slots import Slots
from zeropoint.text.new_tokenizer import train_tokenizer

TEXT = Path(json.decoder.__file__).read_text(encoding="utf-8")
PLAN = conversion.Plan(slots=16, block=8, sequences=4, seq_len=128)
FLAGS = ["--slots", "16", "--block", "8", "--sequences", "2", "--seq-len", "128"]


@pytest.fixture(scope="module")
def tokenizer():
    return train_tokenizer([TEXT], "bpe", 300)


def make(tokenizer, model_type="llama", seed=0):
    config = llama.EXAMPLE | {"model_type": model_type, "vocab_size": 300, "initializer_range": 0.2}
    model = ZeroPoint.from_config(config, tokenizer=tokenizer, seed=seed)
    rng = np.random.default_rng(0)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # so that a lost bias or norm shows
            parameter.data += rng.normal(0, 0.1, parameter.shape).astype(np.float32)
    return model


@pytest.fixture
def run(tokenizer, tmp_path, monkeypatch):
    """Runs the command on a BF16 model in the folder `base`."""
    monkeypatch.chdir(tmp_path)
    make(tokenizer).save_pretrained("base", dtype="bfloat16")
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    start = ["convert", "base", "--data", "text.txt", *FLAGS]
    return lambda *flags: CliRunner().invoke(zeropoint, [*start, *flags])


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_the_weights_stay_and_slots_beat_a_window(tokenizer, model_type):
    base, ids = make(tokenizer, model_type), np.array([tokenizer.encode(TEXT)[-128:]])
    weights, expected = base.state_dict(), base(ids).data
    model = conversion.convert(base, [TEXT[:-600]], PLAN).model
    state = model.state_dict()
    for name, values in weights.items():
        np.testing.assert_array_equal(state[name], values)
    np.testing.assert_allclose(model(ids).data[:, :32], expected[:, :32], atol=1e-4)

    window = conversion.equal_window(model)
    errors = [np.mean((arm(ids).data - expected) ** 2) for arm in (model, window)]
    assert errors[0] < errors[1]


def test_a_layer_learns_to_keep_the_tokens_that_are_looked_up():
    """One token in 16 is marked in x, and every query asks for one of the marked so far."""
    rng, time, head_dim = np.random.default_rng(0), 256, 16
    layout = Layout(24, 8, 1, horizon=4096, frequencies=np.ones(head_dim // 2))
    observer = Observer(1, head_dim, layout, np.zeros((9, time), bool))
    for _ in range(9):
        x, qkv = (rng.standard_normal((1, time, *s), np.float32) for s in [(8,), (3, head_dim)])
        x[0, :, 0] = marked = np.arange(time) % 16 == 1
        wanted = 16 * (rng.random(time) * marked.cumsum()).astype(int) + 1
        qkv[0, :, 0] = 4 * qkv[0, wanted, 1]
        observer(Tensor(qkv), Tensor(x), None, None)
    *seen, held_out = observer.observations

    def error():
        result = mixer(Tensor(held_out.qkv), Tensor(held_out.x[None]), None, None)
        return np.mean((result.data - held_out.result) ** 2)

    mixer = Slots(8, 1, head_dim, layout, gated=True)
    before = error()
    fit_layer(mixer, seen, np.eye(head_dim, dtype=np.float32), seed=0)
    assert error() < before / 2
    assert mixer.gate_weight.data[0, 0] > 5 * np.abs(mixer.gate_weight.data[0, 1:]).max()


def test_the_command_writes_a_model_that_its_parameters_rebuild(run):
    whole, small = run("--out", "whole"), run("--out", "small", "--parameters-only")
    assert whole.exit_code == 0, whole.output
    assert whole.stdout == small.stdout
    assert all(arm in whole.stdout for arm in ("original", "window", "slot model"))
    assert sorted(p.name for p in Path("small").iterdir()) == ["recipe.json", "slots.safetensors"]
    assert json.loads(Path("whole/config.json").read_text())["dtype"] == "bfloat16"
    conversion.assemble("small").save_pretrained("rebuilt")
    for name in "model.safetensors", "config.json":
        assert Path("rebuilt", name).read_bytes() == Path("whole", name).read_bytes()
    assert ZeroPoint.from_pretrained("whole").context is None


def test_parameters_refuse_another_base(run, tokenizer):
    run("--out", "small", "--parameters-only")
    make(tokenizer, seed=1).save_pretrained("other")
    with pytest.raises(ZeroPointError, match="fitted to other weights"):
        conversion.assemble("small", "other")


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--out", "base"], "--overwrite"),
        (["--out", "text.txt"], "it is a file"),
        (["--out", "new", "--slots", "4"], "above num_sinks"),
        (["--out", "new", "--slots", "200"], "need at least 224"),
        (["--out", "new", "--block", "0"], "--block must be a whole number"),
        (["--out", "new", "--seq-len", "4096"], "context of 2048"),
    ],
)
def test_mistakes_are_explained(run, flags, message):
    result = run(*flags)
    assert result.exit_code == 1
    assert message in result.stderr


def test_unusable_data_and_models_are_refused(tokenizer):
    with pytest.raises(ZeroPointError, match="at least 256"):
        conversion.convert(make(tokenizer), [TEXT[:200]], PLAN)
    other = ZeroPoint.from_config({"model_type": "gpt2", **gpt2.ARCHITECTURE.example})
    with pytest.raises(ZeroPointError, match="type gpt2 can't be converted"):
        conversion.convert(other, [TEXT], PLAN)


def test_stretches_cover_short_rows_without_overlap(tokenizer):
    examples = load_examples(TEXT.split("\n\n"), tokenizer, seq_len=64)
    stream = np.concatenate([examples[row][0] for row in range(len(examples))])
    expected = stream[: len(stream) // 64 * 64].reshape(-1, 64)
    found = texts.cut(examples, 64, 10**6, np.random.default_rng(0))
    assert sorted(found.tolist()) == sorted(expected.tolist())


def test_each_recalled_sentence_stands_far_earlier(tokenizer):
    ids = np.array(tokenizer.encode(TEXT)[:2048])
    planted, recalls = texts.plant_codes(ids, tokenizer, np.random.default_rng(0))
    edges = np.flatnonzero(np.diff(recalls, append=False)).reshape(-1, 2) + 1
    assert len(planted) == 2048
    assert len(edges) >= 3
    for first, last in edges.tolist():
        sentence = tokenizer.decode(planted[first:last].tolist())
        assert sentence not in TEXT
        assert sentence in tokenizer.decode(planted[: first - 128].tolist())


@pytest.mark.peers
def test_the_reference_model_recalls_what_a_window_forgets():
    model = conversion.assemble(Path(__file__).parents[3] / "model_cards" / "ZeroPoint")
    model = conversion.with_settings(model, num_slots=128)
    prompt = f"The door's number is 48213.\n\n{TEXT[:2000]}\n\nThe door's number is"
    assert "48213" in model.generate(prompt, max_new_tokens=7)
    assert "48213" not in conversion.equal_window(model).generate(prompt, max_new_tokens=7)
