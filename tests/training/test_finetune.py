import copy
import importlib
import json
import os
import re
import sys

import numpy as np
import pytest

from tests.models.bert import samples as bert_samples
from tests.tiny import PAIRS, run_command, tiny_model, write_rows
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.base import machine
from zeropoint.base.threads import using_threads
from zeropoint.nn.module import watching
from zeropoint.training.batches import Memory, RowBatches
from zeropoint.training.config import TrainConfig
from zeropoint.training.run_folder import RunFolder


def trained(**settings):
    model = tiny_model()
    return model, model.finetune(PAIRS, **settings)


def test_it_learns_the_answers_and_to_stop():
    model = tiny_model(initializer_range=0.05)
    model.finetune(PAIRS, steps=250, lr=0.01, batch_size=7)
    for row in PAIRS:
        assert model.chat([{"role": "user", "content": row["prompt"]}]) == row["completion"]
    assert not model.training


@pytest.mark.parametrize(("batch_size", "accumulate", "threads"), [(1, 7, 1), (2, 4, 2), (7, 1, 3)])
def test_grouping_and_threads_change_only_rounding(batch_size, accumulate, threads):
    settings = {"steps": 2, "optimizer": "sgd", "lr": 0.1}
    with using_threads(1):
        whole, expected = trained(batch_size=7, **settings)
    with using_threads(threads):
        model, history = trained(batch_size=batch_size, accumulate=accumulate, **settings)
    assert history == [pytest.approx(row, rel=1e-4) for row in expected]
    for name, values in whole.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[name], values, atol=1e-6)


@pytest.mark.parametrize(
    ("batch_size", "accumulate", "epochs", "updates"), [(3, 2, 2, 4), (7, 4, 1, 1)]
)
def test_the_last_group_of_an_epoch_is_an_update(batch_size, accumulate, epochs, updates):
    _, history = trained(batch_size=batch_size, accumulate=accumulate, epochs=epochs)
    assert [row["step"] for row in history] == list(range(1, updates + 1))
    assert len({row["lr"] for row in history}) == updates


@pytest.mark.parametrize("lora", [None, 2])
def test_recomputing_runs_each_block_again_and_changes_no_weight(lora):
    def run(recompute):
        model, calls = tiny_model(), []
        with watching(lambda module, inputs, result: calls.append(module) or result):
            model.finetune(PAIRS, steps=3, lora=lora, recompute=recompute)
        return model, sum(module is model.model.layers[-1] for module in calls)

    with using_threads(1):
        (plain, once), (frugal, twice) = run(False), run(True)
    assert twice - 1 == 2 * (once - 1) > 0  # One more call checks the final weights.
    np.testing.assert_equal(frugal.state_dict(), plain.state_dict())


def test_micro_batches_hold_every_row_once_and_stay_small():
    lengths = np.random.default_rng(0).integers(2, 100, 50)
    batches = RowBatches(lengths, 16, seed=0, max_tokens=200)
    parts = [part for batch in batches.epoch(0) for part in batches.divide([batch], 2)]
    assert sorted(np.concatenate(parts)) == list(range(50))
    assert max(lengths[part].sum() for part in parts) <= 300
    assert next(batches.epoch(0)).tolist() != next(batches.epoch(1)).tolist()


def test_one_long_row_does_not_pad_many_short_ones():
    lengths = np.array([128] + [6] * 63)
    parts = RowBatches(lengths, 64, None, 256).divide([np.arange(64)], 2)
    assert max(len(part) * lengths[part].max() for part in parts) <= 512


def test_evaluation_is_weighted_by_tokens():
    model, texts = tiny_model(), ["A row.", "A row that is a good deal longer.", "The third row."]
    scores = np.concatenate([model.score(text + "<|endoftext|>") for text in texts])
    for batch_size in (1, 2, 3):
        results = model._evaluate(texts, TrainConfig(batch_size=batch_size))
        assert results["tokens"] == len(scores)
        assert results["loss"] == pytest.approx(-scores.mean(), rel=1e-5)


def test_the_folder_of_a_run(base, tmp_path, caplog):
    out = tmp_path / "run"
    history = ZeroPoint.from_pretrained(base).finetune(
        PAIRS, out=out, steps=11, save_every=3, val_fraction=0.3
    )
    assert list(map(json.loads, (out / "history.jsonl").read_text().splitlines())) == history
    assert [row["step"] for row in history if "val_loss" in row] == [3, 6, 9, 11]
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["step-6", "step-9"]
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert f"{history[-1]['val_loss']:.6g}" in (out / "README.md").read_text()
    assert "Memory: about" in caplog.text


def test_a_merged_run_is_a_whole_model_and_can_be_resumed(base, tmp_path):
    out = tmp_path / "run"
    ZeroPoint.from_pretrained(base).finetune(PAIRS, out=out, steps=2, lora=2)
    ZeroPoint.from_pretrained(base).finetune(PAIRS, out=out, resume=True, merge=True)
    model = ZeroPoint.from_pretrained(base)
    assert len(model.finetune(PAIRS, out=out, steps=3, resume=True)) == 3
    assert not list(out.glob("adapter*"))
    np.testing.assert_equal(ZeroPoint.from_pretrained(out).state_dict(), model.state_dict())


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(tmp_path):
    settings = {"optimizer": "adamw", "lr": 1, "weight_decay": 1e5, "steps": 19, "save_every": 1}
    with pytest.raises(ZeroPointError, match=r"(is nan|not finite).*last good checkpoint is"):
        trained(out=tmp_path, **settings)
    kept = ZeroPoint.from_pretrained(RunFolder(tmp_path).periodic()[0])
    assert np.isfinite(kept.score("Say a")).all()
    assert not (tmp_path / "config.json").exists()


def test_a_used_folder_is_refused_until_overwrite_is_given(tmp_path):
    trained(out=tmp_path, steps=10, save_every=1)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ZeroPointError, match="overwrite=True"):
        trained(out=tmp_path, steps=1)
    with pytest.raises(ZeroPointError, match=r"absent.txt"):
        tiny_model().finetune(tmp_path / "absent.txt", out=tmp_path, overwrite=True)
    assert [path.name for path in RunFolder(tmp_path).periodic()] == ["step-10", "step-9"]
    assert len(trained(out=tmp_path, steps=1, save_every=1, overwrite=True)[1]) == 1
    assert [path.name for path in RunFolder(tmp_path).periodic()] == ["step-1"]
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize(
    ("dtype", "lora", "message"), [("auto", 2, "adapter's base"), ("int8", None, "rounding")]
)
def test_a_run_that_would_spoil_its_base_is_refused_first(base, dtype, lora, message):
    before = {path: path.read_bytes() for path in base.iterdir()}
    with pytest.raises(ZeroPointError, match=message):
        ZeroPoint.from_pretrained(base, dtype=dtype).finetune(
            PAIRS, out=base, overwrite=True, lora=lora
        )
    assert {path: path.read_bytes() for path in base.iterdir()} == before


def test_a_run_killed_before_its_first_save_is_not_taken_for_its_bases(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    trained(out=first, steps=2)
    second.mkdir()
    (second / "history.jsonl").write_text('{"step": 1, "loss": 9}\n')
    history = ZeroPoint.from_pretrained(first).finetune(
        PAIRS, out=second, steps=1, lr=0.1, resume=True
    )
    assert len(history) == 1 and history[0]["loss"] != 9


def test_a_run_inside_its_data_folder_is_not_read_as_data(tmp_path):
    write_rows(tmp_path / "rows.jsonl")
    for steps in (1, 2):
        history = tiny_model().finetune(tmp_path, out=tmp_path / "run", steps=steps, resume=True)
    assert len(history) == 2


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path).claimed(), pytest.raises(ZeroPointError, match="Another run"):
        trained(out=tmp_path)


def test_a_run_that_fits_only_by_recomputing_does_so(monkeypatch, tmp_path, caplog):
    def recomputes(name, free, **settings):
        monkeypatch.setattr(machine, "free_memory", lambda: free)
        tiny_model(num_hidden_layers=12).finetune(rows, out=tmp_path / name, steps=1, **settings)
        state = json.loads((tmp_path / name / "trainer_state.json").read_text())
        return state["run"]["recipe"].get("recompute")

    rows, needs, fits = [{"text": "a few words " * 4}] * 4, [], Memory.fits
    monkeypatch.setattr(Memory, "fits", lambda *x: needs.append(sum(x[0][1:])) or fits(*x))
    assert recomputes("roomy", 10**12) is None and "is slower" not in caplog.text
    assert recomputes("tight", needs[0] - 1) and "is slower" in caplog.text
    assert recomputes("told", needs[0] - 1, recompute=False) is False


def test_a_run_that_cannot_fit_is_refused_and_leaves_the_model_alone(monkeypatch):
    model = tiny_model()
    monkeypatch.setattr(machine, "free_memory", lambda: 100_000)
    with pytest.raises(ZeroPointError, match=r"needs at least .* Try lora=8"):
        model.finetune(PAIRS, lora=2)
    assert not any("adapter" in name for name in model.state_dict())
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 0}, "steps"),
        ({"steps": 1, "epochs": 1}, "not both"),
        ({"lr": float("nan")}, "lr"),
        ({"learning_rate": 1}, "no setting learning_rate"),
        ({"optimizer": "adamm"}, "adamw"),
        ({"seq_len": 5000}, "context"),
        ({"seq_len": 4}, "answer"),
        ({"merge": True}, "with lora"),
        ({"optimizer": "sgd", "weight_decay": 0.1}, "sgd has none"),
        ({"push": "me/x"}, "output folder"),
        ({"val_fraction": 0.5, "val_data": PAIRS}, "not both"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(ZeroPointError, match=message):
        trained(**settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5, "batch_size": 2}, "batch_size is 2 and was 4; lr is 0.5 and was 0.001"),
        ({"data": PAIRS[1:]}, "the training data is not the same"),
        ({"val_data": PAIRS}, "the validation data is not the same"),
        ({"steps": 1}, "steps is 1, and 2 have been made"),
        ({"model_seed": 1}, "the model .* is not the same"),
    ],
)
def test_resuming_says_what_differs(base, tmp_path, change, message):
    out = tmp_path / "run"
    ZeroPoint.from_pretrained(base).finetune(
        write_rows(tmp_path / "a.jsonl"), out=out, steps=2, lora=2
    )
    settings = {"data": PAIRS, "model_seed": 0} | change
    tiny_model(seed=settings.pop("model_seed")).save_pretrained(base)
    with pytest.raises(ZeroPointError, match=message):
        ZeroPoint.from_pretrained(base).finetune(out=out, resume=True, **settings)


def test_a_run_shows_its_first_example(caplog):
    trained(steps=1)
    assert "user: Say a<|endoftext|>assistant: [[a!<|endoftext|>]]" in caplog.text
    assert "Say be" not in caplog.text


def test_a_dry_run_shows_several_and_changes_nothing(base, tmp_path, capsys):
    model, files = ZeroPoint.from_pretrained(base), sorted(tmp_path.rglob("*"))
    before = copy.deepcopy((model.state_dict(), model.generation_config))
    rows = [{"text": "Plain text."}, *PAIRS]
    for out in (None, tmp_path / "new/run"):
        assert model.finetune(rows, out=out, lora=2, dry_run=True, push="me/x") == []
        shown = capsys.readouterr().out
        assert "P[[lain text.<|endoftext|>]]" in shown and "[[be!be!<|endoftext|>]]" in shown
    assert model.finetune(rows, out=base, overwrite=True, dry_run=True) == []
    np.testing.assert_equal((model.state_dict(), model.generation_config), before)
    assert sorted(tmp_path.rglob("*")) == files


def test_a_dry_run_shows_each_kind_of_row(capsys):
    rows = [*PAIRS, {"text": "Plain"}, PAIRS[0] | {"system": "Terse"}, PAIRS[0] | {"system": "Too"}]
    tiny_model().finetune(rows, dry_run=True)
    shown = capsys.readouterr().out
    assert re.findall(r"Example (\d+) of 10", shown) == list("1234589") and "Terse" in shown


@pytest.mark.parametrize(
    ("out", "overwrite", "error"),
    [
        ("base", False, "already holds a model"),
        ("base", True, "holds the adapter's base model"),
        ("project/config.json", False, "Can't write in"),
        ("project", True, "is not a model's"),
    ],
)
def test_a_dry_run_refuses_the_folders_that_a_run_does(base, tmp_path, out, overwrite, error):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/config.json").write_text('{"port": 1}')
    model = ZeroPoint.from_pretrained(base)
    for dry_run in (True, False):
        with pytest.raises(ZeroPointError, match=error):
            model.finetune(PAIRS, out=tmp_path / out, overwrite=overwrite, lora=2, dry_run=dry_run)


def test_a_rank_is_refused_with_its_own_limit():
    with pytest.raises(ZeroPointError, match=r"4,?096"):
        tiny_model().finetune(PAIRS, lora=True)


@pytest.mark.parametrize(
    ("settings", "marked"),
    [
        ({"label_column": "topic"}, r"Label: \[\[\w+\]\]"),
        ({}, r"To guess: .*\[\["),
    ],
)
def test_a_dry_run_of_bert(settings, marked, capsys):
    model = bert_samples.load("words")
    before = model.state_dict(), model.labels
    rows = [{"text": "my cat", "topic": "pets"}, {"text": "a fig", "topic": "fruit"}]
    model.finetune(rows, dry_run=True, **settings)
    assert len(re.findall(marked, capsys.readouterr().out)) == 2
    np.testing.assert_equal((model.state_dict(), model.labels), before)


def test_only_a_dry_run_needs_no_folder(base, tmp_path):
    arguments = ["finetune", base, "--data", write_rows(tmp_path / "rows.jsonl")]
    assert "[[a!" in run_command(*arguments, "--dry-run").stdout
    assert "Missing option '--out'" in run_command(*arguments, succeeds=False).stderr


@pytest.mark.parametrize("name", ["a" * 300, "new/" + "a" * 300, "file/run", "loop/run"])
def test_a_folder_that_cannot_be_reached_gets_one_message(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    for resume in (False, True):
        with pytest.raises(ZeroPointError, match=r"Can't (open|write)"):
            trained(out=tmp_path / name, resume=resume)
    assert not (tmp_path / "new").exists()


def test_a_folder_that_may_not_be_entered_gets_one_message(tmp_path):
    model, user = trained(steps=1)[0], os.geteuid()
    (tmp_path / "closed").mkdir(mode=0)
    os.seteuid(user or 65534)  # Root may enter any folder.
    try:
        with pytest.raises(ZeroPointError, match="Permission denied"):
            model.finetune(PAIRS, out=tmp_path / "closed/run")
    finally:
        os.seteuid(user)
        (tmp_path / "closed").rmdir()


def test_a_folder_is_locked_on_a_system_without_flock(tmp_path, monkeypatch):
    importlib.import_module("filelock")  # It has its own way to lock on each system.
    monkeypatch.setitem(sys.modules, "fcntl", None)
    with RunFolder(tmp_path).claimed(), pytest.raises(ZeroPointError, match="Another run"):
        trained(out=tmp_path)
    assert len(trained(out=tmp_path, steps=1)[1]) == 1
