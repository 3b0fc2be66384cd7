"""`zeropoint quantize`: what it saves, and that the loss which it prints is the true one."""

import re

import numpy as np
import pytest
from click.testing import CliRunner

from tests.tiny import PAIRS, random_ids, tiny_model, write_rows
from zeropoint import ZeroPoint
from zeropoint.api import checkpoint
from zeropoint.cli.commands import zeropoint
from zeropoint.kernels.formats import INT4, QuantizedMatrix, quantize
from zeropoint.models.architectures import model_types
from zeropoint.quantization import rounding, run, texts

TEXT = " ".join(f"{pair['prompt']}, {n * n}." for n, pair in enumerate(PAIRS * 30))
FEW = "--sequences", 16, "--seq-len", 32


def invoke(*words, succeeds=True):
    result = CliRunner().invoke(zeropoint, ["quantize", *map(str, words)], catch_exceptions=False)
    assert (result.exit_code == 0) == succeeds, result.stderr
    return result


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model().save_pretrained("model")
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path


def test_calibrated_rounding_halves_the_error_on_inputs_that_go_together():
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((64, 64)) * 0.9 ** np.arange(64)[:, None]
    seen, unseen = (rng.standard_normal((2, 2000, 64)) @ mixing).astype(np.float32)
    weight = rng.standard_normal((40, 64), np.float32)
    matrices = (
        rounding.calibrated(weight, rounding.Inputs(seen, seen), INT4),
        quantize(weight, INT4),
    )
    ours, plain = (np.square(unseen @ (np.asarray(x) - weight).T).mean() for x in matrices)
    assert ours < plain / 2 and matrices[0].nbytes == matrices[1].nbytes


def test_a_few_tokens_that_miss_by_far_do_not_steer_the_drift():
    rng = np.random.default_rng(0)
    seen, weight = rng.standard_normal((2, 500, 64), np.float32)
    exact = seen + 0.01 * rng.standard_normal(seen.shape, np.float32)
    exact[:2] *= 100
    assert np.abs(rounding.Inputs(exact, seen).drift(weight)).max() < 0.03


def test_an_input_that_is_nearly_silent_in_the_data_takes_no_large_error():
    rng = np.random.default_rng(0)
    seen, weight = rng.standard_normal((2, 500, 64), np.float32)
    seen[:, 0] *= 0.1
    exact = seen + 0.3 * rng.standard_normal(seen.shape, np.float32)
    drift = rounding.Inputs(exact, seen).drift(weight)
    assert drift[:, 0].std() < drift[:, 1:].std()


def test_a_model_with_a_template_is_judged_in_a_chat():
    model = tiny_model()
    model.tokenizer.set_templates({"default": "say {{ messages[0].content }}:"})
    rows, given = texts.written_by(model, 0)
    assert {model.tokenizer.decode(row[:given].tolist()) for row in rows} == {"say Write a story.:"}
    model.tokenizer.set_templates({"default": "{{ raise_exception('No system prompt') }}"})
    assert len(set(texts.written_by(model, 0)[0][:, 1])) > 1


def test_harm_on_other_text_is_named(folder, monkeypatch, caplog):
    invoke("model", "--out", "good", "--data", "text.txt", *FEW)
    assert "did harm" not in caplog.text
    monkeypatch.setattr(rounding.Inputs, "drift", lambda _, weight: -weight[::-1] / 2)
    assert "KL of plain" in invoke("model", "--out", "bad", "--data", "text.txt", *FEW).stdout
    assert "did harm" in caplog.text


@pytest.mark.parametrize("model_type", model_types())
def test_the_divergence_is_that_of_the_saved_model(model_type, tmp_path, monkeypatch):
    (original := tiny_model(model_type)).save_pretrained(tmp_path / "model")
    ids = random_ids(4, 12)
    monkeypatch.setattr(texts, "from_data", lambda *_: (random_ids(8, 16), ids))
    monkeypatch.setattr(texts, "written_by", lambda *_: (ids[:2, :7], 1))
    data = None if model_type == "gemma4_text" else [{"text": TEXT}]
    model, found = run.quantize_model(checkpoint.find(tmp_path / "model"), data, run.Plan())
    model.save_pretrained(tmp_path / "out", dtype="int4")
    saved = ZeroPoint.from_pretrained(tmp_path / "out")
    plain = ZeroPoint.from_pretrained(tmp_path / "model", dtype="int4")

    def divergence(model, rows):
        logits = (np.vstack(x(rows).data[:, :-1]) for x in (original, model))
        return pytest.approx(run.divergence([(*logits, rows[:, 1:].ravel())]), rel=0.05)

    assert found.written == divergence(saved, ids[:2, :7])
    assert found.written_if_plain == (data and divergence(plain, ids[:2, :7]))
    assert found.held_out == (data and divergence(saved, ids))
    assert all(isinstance(p.data, QuantizedMatrix) for p in saved.parameters() if p._quantizable)


def test_calibration_brings_the_model_nearer_on_such_text(folder):
    printed = invoke("model", "--out", "calibrated", "--data", "text.txt", *FEW).stdout
    assert re.search(r"bytes.*held-out tokens.*KL to the original +0\.\d+", printed, re.DOTALL)
    assert "tokens that the model wrote" in invoke("model", "--out", "plain").stdout
    models = [ZeroPoint.from_pretrained(name) for name in ("model", "calibrated", "plain")]
    ids = np.reshape(models[0].tokenizer.encode(TEXT)[-256:], (8, 32))
    exact, *rounded = (model(ids).data for model in models)
    calibrated, plain = (np.square(logits - exact).mean() for logits in rounded)
    assert calibrated < 0.8 * plain


def test_data_that_is_short_of_the_sequences_gets_a_notice(folder, caplog):
    invoke("model", "--out", "enough", "--data", "text.txt", *FEW)
    assert "short of" not in caplog.text
    invoke("model", "--out", "short", "--data", "text.txt", "--sequences", 200, "--seq-len", 32)
    assert "short of the 6,400" in caplog.text


def test_an_adapter_is_merged_before_the_rounding(folder):
    model = ZeroPoint.from_pretrained("model")
    before = model(ids := random_ids(2, 9)).data
    model.finetune(write_rows(folder / "rows.jsonl"), out="run", lora=2, steps=8, lr=0.03)
    invoke("run", "--bits", 8, "--out", "out", "--data", "text.txt", *FEW)
    after, found = model(ids).data, ZeroPoint.from_pretrained("out")(ids).data
    assert np.abs(found - after).mean() < 0.2 * np.abs(before - after).mean()


def test_what_cannot_be_done_is_refused_and_leaves_no_folder(folder):
    invoke("model", "--out", "once")
    tiny_model("gemma4_text").save_pretrained("gemma")
    (folder / "word.txt").write_text("Hello")
    for words, message in [
        (("model", "--out", "once"), "holds a model"),
        (("once", "--out", "out"), "in int4 already"),
        (("model", "--out", "out", "--data", "word.txt"), "too few"),
        (("model", "--out", "out", "--sequences", 0), "--sequences must be"),
        (("model", "--out", "out", "--sequences", 32), "--sequences goes with --data"),
        (("gemma", "--out", "out", "--data", "text.txt"), "can't be calibrated"),
    ]:
        assert message in invoke(*words, succeeds=False).stderr
    assert not (folder / "out").exists()
