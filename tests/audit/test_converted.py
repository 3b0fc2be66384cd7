"""The study of a converted model: its arms and figures, resuming it, and replacing it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from zeropoint import ZeroPoint, ZeroPointError, audit, conversion
from zeropoint.audit import arms, converted, haystacks, plan, report
from zeropoint.audit.results import Results

# What commit 2232602 wrote for conftest.py's documents, with two arms and its own tiny plan.
FORMAT1 = Path(__file__).with_name("format1")


def runs(folder, converted_study):
    return [
        r for r in Results.read(folder).runs() if (r["study"] == "converted") == converted_study
    ]


def test_the_uneven_window_has_the_budgets_and_bytes_of_the_slots(slot_model):
    found = converted.rivals(ZeroPoint.from_pretrained(slot_model), 24, even_slots=True)
    slots, even, uneven, even_slots = map(arms.budgets, found.values())
    assert sum(slots) == 4 * 24 and max(slots) > 2 * min(slots)
    assert (even, uneven, even_slots) == ([25] * 4, [n + 1 for n in slots], [24] * 4)
    assert [model.config["mixer"] for model in found.values()] == [
        "slots",
        "window",
        "window",
        "slots",
    ]
    sizes = [arms.state_bytes(model, 100) for model in found.values()]
    assert sizes == [4 * entries * (2 * 64 + 4) * 4 for entries in (32, 33, 33, 32)]


def test_the_table_follows_from_the_scores(original):
    results = Results.read(original)
    for run, gap in zip(results.runs(purpose="reading"), (1, 3), strict=True):
        run["arms"]["original"].update(loss=0, codes=[1], facts=[1], quotes=[0.8])
        run["arms"]["even window for 24"].update(loss=gap)
        run["arms"]["24 slots"].update(loss=gap / 4, codes=[1], facts=[gap // 3], quotes=[0.6])
    row = (
        "| all (2) | 24 slots | 1.65 | 75% | 2 of 2; 100% | 1 of 2; 50% (-585 to 685) | 60%; 75% |"
    )
    assert row in report.report(results)


def test_a_stopped_study_goes_on_and_replaces_nothing_else(
    finished, documents, slot_model, monkeypatch
):
    def compare(**options):
        return audit.compare(finished, documents, converted=slot_model, **options).read_text()

    def interrupted_once(model, haystack):
        calls.append(model)
        if len(calls) == 6:  # in the second run that reads a text
            raise KeyboardInterrupt
        return examine(model, haystack)

    examine, calls, others, earlier = (
        haystacks.examine,
        [],
        runs(finished, False),
        runs(finished, True),
    )
    with pytest.raises(ZeroPointError, match="other data or models in its converted study"):
        compare()
    monkeypatch.setattr(haystacks, "examine", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        compare(replace_converted=True)
    assert "not finished" in (finished / "report.md").read_text()
    audit.verify(finished)
    text = compare(replace_converted=True)
    assert "not finished" not in text and f"replaces one of {len(earlier)} runs" in text
    assert len(calls) == 5 + 1 + 2 and runs(finished, False) == others
    assert [each["runs"] for each in Results.read(finished).values["replaced"]] == [earlier]
    assert runs(finished, True)[3]["arms"] == earlier[3]["arms"]  # the same first text
    audit.verify(finished)


@pytest.mark.parametrize(("commit", "left"), [("old", 1), ("new", 0)])
def test_the_runs_of_another_commit_are_replaced(commit, left, monkeypatch):
    run = {"study": "a", "software": {"commit": "old"}}
    results = Results({"plan": {"a": {}}, "facts": {"a": {}}, "runs": [run]})
    monkeypatch.setattr("zeropoint.audit.results._software", lambda: {"commit": commit})
    results.keep_study("a", {}, {}, replace=True)
    assert len(results.runs()) == left


def test_there_is_nothing_to_replace_it_with(finished, documents):
    with pytest.raises(ZeroPointError, match=r"can't be replaced\. No model was given"):
        audit.compare(finished, documents, replace_converted=True)


def test_an_even_model_on_short_documents(slot_model, documents):
    model = conversion.with_settings(ZeroPoint.from_pretrained(slot_model), slot_budgets=None)
    study = converted.ConvertedStudy(
        plan.FULL.converted, model, {"notes": [text[:150] for text in documents[:4]]}
    )
    results = Results({"plan": {}, "facts": {}, "runs": []})
    study.enter(results, replace=False)
    study.run(results)
    assert not results.runs(purpose="stream")
    assert [*results.runs(purpose="reading")[0]["arms"]] == [
        "original",
        "24 slots",
        "even window for 24",
    ]
    assert results.facts("converted")["texts"][0]["is_joined"]


@pytest.fixture
def released(tmp_path, two_arms):
    return shutil.copytree(FORMAT1, tmp_path / "released")


def without_last_run(folder, study):
    results = Results.read(folder)
    results.values["runs"].remove(lost := results.runs(study=study)[-1])
    report.write(folder, results)
    return lost


def test_a_released_folder_verifies_and_resumes(released, documents, slot_model, caplog):
    audit.verify(released)
    earlier, lost = runs(released, True), without_last_run(released, "recall")
    text = audit.compare(released, documents, converted=slot_model).read_text()
    assert "replace_converted=True" in caplog.text
    assert "not finished" not in text and "Passkeys in 400 tokens" in text
    assert runs(released, True) == earlier
    np.testing.assert_allclose(
        runs(released, False)[-1]["validation_loss"], lost["validation_loss"], 0.01
    )
    assert json.loads((released / "results.json").read_text())["zeropoint_format"] == 1
    audit.verify(released)


@pytest.mark.parametrize("is_finished", [True, False])
def test_a_released_folder_gets_todays_study(released, documents, slot_model, is_finished):
    if not is_finished:
        without_last_run(released, "converted")
    earlier, others = runs(released, True), runs(released, False)
    page = audit.compare(released, documents, converted=slot_model, replace_converted=is_finished)
    assert "uneven window for 24" in page.read_text() and "not finished" not in page.read_text()
    values = Results.read(released).values
    assert runs(released, False) == others and values["replaced"][0]["runs"] == earlier
    assert values["zeropoint_format"] == 2
    audit.verify(released)
