"""What a resumed run compares with the stored one, and what it takes over from it."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest

from tests.models.bert import samples
from tests.tiny import PAIRS, PREFERENCES, TEMPLATE, tiny_model
from zeropoint import ZeroPoint, ZeroPointError

FROZEN = Path(__file__).parents[1] / "frozen"
PAIR_COLUMNS = {"text_column": "sentence1", "pair_column": "sentence2", "label_column": "label"}


def encoder():
    return samples.load("plain")


def stored_run(folder):
    return json.loads((folder / "trainer_state.json").read_text())["run"]


def test_other_base_weights_under_a_full_fine_tune_are_refused(tmp_path):
    tiny_model().finetune(PAIRS, out=tmp_path, steps=2)
    with pytest.raises(ZeroPointError, match="the base model's weights are not the same"):
        tiny_model(seed=1).finetune(PAIRS, out=tmp_path, steps=3, resume=True)


def test_another_run_on_the_same_base_is_not_that_base(tmp_path):
    tiny_model().finetune(PAIRS, out=tmp_path / "run", steps=2)
    (other := tiny_model()).finetune(PAIRS[1:], out=tmp_path / "other", steps=2)
    for model in (other, ZeroPoint.from_pretrained(tmp_path / "other")):
        with pytest.raises(ZeroPointError, match="weights are not the same"):
            model.finetune(PAIRS, out=tmp_path / "run", steps=3, resume=True)


def test_a_run_resumes_on_its_base_and_on_whatever_it_made_of_that(tmp_path):
    out, trained = tmp_path / "run", tiny_model()
    trained.finetune(PAIRS, out=out, steps=3, save_every=2)
    halfway = ZeroPoint.from_pretrained(out / "checkpoints/step-2")
    for steps, model in enumerate([tiny_model(), trained, halfway], start=4):
        assert len(model.finetune(PAIRS, out=out, steps=steps, resume=True)) == steps
    halfway.save_pretrained(tmp_path / "weights only")
    model = ZeroPoint.from_pretrained(tmp_path / "weights only")
    assert len(model.finetune(PAIRS, out=out, steps=7, resume=True)) == 7


def set_today(monkeypatch, day):
    class Today(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(2030, 1, day, 12, 0, 0, 5)

    for module in ("training.finetune", "text.chat_template"):
        monkeypatch.setattr(f"zeropoint.{module}.datetime", Today)


def dated_model():
    model = tiny_model()
    model.tokenizer.chat_template = "{{ strftime_now('%d %m %Y %f') }}" + TEMPLATE
    return model


def test_a_run_resumes_with_its_own_date(tmp_path, monkeypatch):
    set_today(monkeypatch, 1)
    whole = dated_model().finetune(PAIRS, out=tmp_path, steps=3, save_every=2)
    (tmp_path / "trainer_state.json").unlink()  # It goes on from step 2.
    set_today(monkeypatch, 2)
    assert dated_model().finetune(PAIRS, out=tmp_path, resume=True) == whole
    assert stored_run(tmp_path)["date"] == "2030-01-01T12:00:00"
    assert dated_model().finetune(PAIRS, steps=3) != whole


def test_no_date_is_stored_unless_the_template_asks_for_it(tmp_path, monkeypatch):
    for day in (1, 2):
        set_today(monkeypatch, day)
        tiny_model().finetune(PAIRS, out=tmp_path / str(day), steps=1)
    assert stored_run(tmp_path / "1") == stored_run(tmp_path / "2")


def test_only_settings_that_the_first_release_knows_are_in_the_recipe(tmp_path):
    tiny_model().finetune(PAIRS, out=tmp_path, steps=1, encoding="cp1252", dry_run=False)
    tiny_model().finetune(PAIRS, out=tmp_path, steps=2, resume=True)
    run = stored_run(tmp_path)
    assert run["later_settings"] == {"encoding": "cp1252"}
    assert not {"encoding", "dry_run"} & set(run["recipe"])


@pytest.mark.parametrize(
    ("make", "rows", "settings", "number"),
    [
        (tiny_model, PAIRS, {"encoding": "cp1252"}, 1),
        (tiny_model, PREFERENCES, {}, 2),
        (encoder, samples.ROWS, {"label_column": "topic"}, 1),
        (encoder, samples.PAIRS, {}, 2),
        (encoder, samples.LABELLED_PAIRS, PAIR_COLUMNS, 2),
    ],
)
def test_a_run_that_the_first_release_cannot_resume_has_format_2(
    make, rows, settings, number, tmp_path
):
    make().finetune(rows, out=tmp_path, steps=1, **settings)
    files = (tmp_path / name for name in ("trainer_state.json", "config.json"))
    assert [json.loads(path.read_text())["zeropoint_format"] for path in files] == [number, 1]


@pytest.fixture
def corrected(tmp_path, monkeypatch):
    """A run that the first release stopped after 3 of 6 steps, while it learned unwanted turns."""
    monkeypatch.chdir(shutil.copytree(FROZEN / "corrected", tmp_path / "corrected"))
    return lambda data, **settings: ZeroPoint.from_pretrained(FROZEN / "format1/llama").finetune(
        data, out="run", resume=True, **settings
    )


def test_a_released_run_goes_on_with_the_corrected_examples(corrected, caplog):
    history = corrected("chats.jsonl")
    assert [row["step"] for row in history] == [1, 2, 3, 4, 5, 6]
    assert np.isfinite(history[-1]["loss"])
    assert "the examples of the training data have changed" in caplog.text
    assert "assistant: wrong" in caplog.text and "[[right" in caplog.text
    caplog.clear()
    corrected("chats.jsonl", steps=7)  # From now on, it is a run of this release.
    assert "have changed" not in caplog.text
    with pytest.raises(ZeroPointError, match="the training data is not the same"):
        corrected(PAIRS, steps=8)


def test_a_released_run_on_fewer_examples_says_so_and_starts_the_next_epoch(corrected, caplog):
    assert len(corrected(PAIRS[:2])) == 6
    assert "It trained on 4, and now has 2" in caplog.text and "not the run's files" in caplog.text


def test_a_released_run_still_refuses_other_settings(corrected):
    with pytest.raises(ZeroPointError, match=r"lr is 0\.5 and was"):
        corrected("chats.jsonl", lr=0.5)
