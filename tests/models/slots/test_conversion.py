"""Converting tiny models with random weights."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from tests.hub.samples import snapshot
from zeropoint import Tensor, ZeroPoint, ZeroPointError, conversion
from zeropoint.cli.commands import zeropoint
from zeropoint.conversion import budgets, fitting, progress, texts
from zeropoint.conversion.fitting import fit_read, fit_write
from zeropoint.conversion.observer import Notes, Observer
from zeropoint.data import load_examples
from zeropoint.kernels.numpy.slots import Layout
from zeropoint.models.architectures import gpt2, llama
from zeropoint.models.slots import Slots
from zeropoint.text.new_tokenizer import train_tokenizer
from zeropoint.training.run_folder import RunFolder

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
    """Runs the command on a BF16 model in the folder `base`. The fit is cut short."""
    monkeypatch.setattr(fitting, "_GATE_STEPS", 20)
    monkeypatch.setattr(fitting, "_TERM_STEPS", 3)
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
    # Nothing is merged before the smallest head, of at least a block of slots, is full.
    np.testing.assert_allclose(model(ids).data[:, :24], expected[:, :24], atol=1e-4)

    window = conversion.equal_window(model)
    errors = [np.mean((arm(ids).data - expected) ** 2) for arm in (model, window)]
    assert errors[0] < errors[1]


LAYOUT = Layout(24, 8, 1, horizon=4096, frequencies=np.ones(8))


def look_ups(strides, o_proj):
    """Observations of heads that each ask for one of every `stride` tokens, which x marks."""
    rng, time, heads, seen = np.random.default_rng(0), 256, len(strides), []
    for _ in range(9):
        x, qkv = (rng.standard_normal((1, time, *s), np.float32) for s in [(8,), (3 * heads, 16)])
        for head, stride in enumerate(strides):
            x[0, :, head] = marked = np.arange(time) % stride == 1
            wanted = stride * (rng.random(time) * marked.cumsum()).astype(int) + 1
            qkv[0, :, head] = 4 * qkv[0, wanted, heads + head]
        notes = Notes(np.zeros(time, bool), np.ones(time, np.float32))
        Observer(heads, 16, LAYOUT, o_proj)(Tensor(qkv), Tensor(x), None, notes)
        seen.append(notes.observation)
    return seen


def test_a_layer_learns_to_keep_the_tokens_that_are_looked_up():
    *seen, held_out = look_ups([16], o_proj := np.eye(16, dtype=np.float32))

    def error():
        result = mixer(Tensor(held_out.qkv), Tensor(held_out.x[None]), None, None)
        return np.mean((result.data - held_out.result) ** 2)

    mixer = Slots(8, 1, 16, LAYOUT, gated=True)
    before = error()
    fit_write(mixer, seen, seed=0)
    fit_read(mixer, seen, LAYOUT, o_proj, seed=0)
    assert error() < before / 2
    assert mixer.gate_weight.data[0, 0] > 5 * np.abs(mixer.gate_weight.data[0, 1:]).max()


def test_slots_go_to_the_head_that_looks_up_many_tokens_and_is_heard():
    """The third head looks up as many as the first, but the output all but ignores it."""
    o_proj = np.diag(np.repeat([1, 1, 0.001], 16)).astype(np.float32)
    seen = look_ups([4, 32, 4], o_proj)
    [[many, few, unheard]] = budgets.allocate(budgets.worth_curves(seen, seen, LAYOUT)[None], 32, 1)
    assert many + few + unheard == 96
    assert many > 4 * few and unheard == 12


def test_no_head_gets_more_slots_than_the_text_aimed_at_has_tokens():
    curves = np.linspace(2, 1, 128) * np.array([1000] + [1] * 99).reshape(50, 2, 1)
    table = np.array(budgets.allocate(curves, 512, 4))
    assert table.mean() == 512 and 7800 < table[0, 0] <= 8192


@pytest.mark.parametrize("even", [False, True])
def test_budgets_are_fitted_unless_even_is_asked_for(run, even):
    run("--out", "small", "--parameters-only", *["--even"] * even)
    assert json.loads(Path("small/recipe.json").read_text())["zeropoint_format"] == 2 - even
    model = conversion.assemble("small")
    for mean in 16, 40:
        resized = conversion.with_settings(model, num_slots=mean)
        layouts = [layer.self_attn.mixer.layout for layer in resized.model.layers]
        slots = np.array([layout.slots_by_head(2) for layout in layouts])
        assert slots.mean() == mean and (slots == mean).all() == even
    assert ("slot_budgets" in model.config) != even
    assert "slot_budgets" not in conversion.equal_window(model).config


def stop_after(steps, run, monkeypatch):
    """Run the command into `out` until it has stored this many steps. Return all that it stores."""
    advance, stored = progress.Progress.advance, []

    def stopping(self, arrays):
        advance(self, arrays)
        stored.append(self.steps)
        if self.steps == steps:
            raise KeyboardInterrupt

    monkeypatch.setattr(progress.Progress, "advance", stopping)
    assert run("--out", "out").exit_code
    return stored


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_a_stopped_conversion_resumes_with_the_same_result(run, monkeypatch, steps):
    whole = run("--out", "whole")
    stored = stop_after(steps, run, monkeypatch)
    assert run("--out", "out").stdout == whole.stdout
    assert stored == [1, 2, 3, 4]
    assert snapshot(Path("out")) == snapshot(Path("whole"))
    assert not Path("out", progress.FOLDER).exists()


def test_unfinished_work_on_other_inputs_is_kept_or_replaced_as_asked(run, monkeypatch, tokenizer):
    stored = stop_after(1, run, monkeypatch)
    before = snapshot(Path("out"))
    assert "differ: seed" in run("--out", "out", "--seed", "1").stderr
    Path("text.txt").write_text(TEXT[1:], encoding="utf-8")
    make(tokenizer, seed=1).save_pretrained("base")
    assert "differ: model, data" in run("--out", "out").stderr
    assert snapshot(Path("out")) == before
    run("--out", "out", "--overwrite")
    assert stored == [1, 1]
    Path("out", progress.FOLDER, "progress.safetensors").write_bytes(b"cut")
    assert "truncated or damaged" in run("--out", "out").stderr


def test_a_folder_that_is_in_use_or_holds_another_config_is_refused(run):
    with RunFolder("out").claimed():
        assert "Another run is writing" in run("--out", "out").stderr
    Path("project").mkdir()
    Path("project/config.json").write_text('{"mine": true}')
    refused = run("--out", "project", "--overwrite")
    assert "is not a model's" in refused.stderr and "Fitting" not in refused.stderr


def test_an_adapter_is_converted_on_the_base_that_is_given(run):
    tuned = ZeroPoint.from_pretrained("base")
    tuned.finetune([TEXT[:200]], lora=2, steps=1, out="adapter")
    Path("base").rename("moved")
    Path("adapter").rename("base")
    result = run("--out", "out", "--base", "moved")
    assert result.exit_code == 0, result.output
    ids = [[5, 6, 7]]
    np.testing.assert_allclose(
        ZeroPoint.from_pretrained("out")(ids).data, tuned(ids).data, atol=1e-4
    )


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


def test_parameters_from_the_first_release_still_assemble():
    """That release wrote the folder, and in it the first logits of this last token."""
    frozen = Path(__file__).parents[2] / "frozen"
    model = conversion.assemble(frozen / "conversion", frozen / "format1/llama")
    expected = json.loads((frozen / "conversion/expected.json").read_text())
    np.testing.assert_allclose(model(np.arange(48)[None]).data[0, -1, :8], expected, atol=1e-4)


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
    planted, recalls = texts.plant(ids, tokenizer, np.random.default_rng(0))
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


def test_the_card_calls_it_a_conversion(run):
    run("--out", "out")
    assert "model, converted to memory slots\n" in Path("out/README.md").read_text()
