"""Running, resuming, extending and verifying a comparison."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from zeropoint import ZeroPoint, ZeroPointError, audit
from zeropoint.audit import studies
from zeropoint.audit.report import checklist, verdicts
from zeropoint.audit.results import Results
from zeropoint.audit.training import token_losses
from zeropoint.audit.verdicts import interval, ratio_interval, student_quantile
from zeropoint.cli.commands import zeropoint

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def command(*words):
    return CliRunner().invoke(zeropoint, ["compare", *map(str, words)])


def test_a_stopped_comparison_ends_like_an_unbroken_one(
    original, documents, tmp_path, monkeypatch, two_arms
):
    train, calls = studies.train, []

    def interrupted_once(*arguments):
        calls.append(arguments)
        if len(calls) == 8:
            raise KeyboardInterrupt
        return train(*arguments)

    monkeypatch.setattr(studies, "train", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        audit.compare(tmp_path / "out", documents)
    assert "not finished" in (tmp_path / "out" / "report.md").read_text()
    assert "not finished" not in audit.compare(tmp_path / "out", documents).read_text()
    assert len(calls) == 1 + 2 * 2 * 6

    def without_times(folder):
        runs = [x for x in Results.read(folder).runs() if x.get("arm") in ("slots", "window")]
        return [run | {"cpu_seconds": 0, "software": 0} for run in runs]

    assert without_times(tmp_path / "out") == without_times(original)


def test_resuming_with_anything_else_is_refused(finished, documents):
    before = (finished / "results.json").read_bytes()
    with pytest.raises(ZeroPointError, match="other data"):
        audit.compare(finished, documents[1:])
    with pytest.raises(ZeroPointError, match="another plan"):
        audit.compare(finished, documents, quick=True)
    with pytest.raises(ZeroPointError, match="name of its own"):
        audit.compare(finished, documents, arms=[audit.Arm("slots")])
    with pytest.raises(ZeroPointError, match="num_slots"):
        audit.compare(finished, documents, arms=[audit.Arm("none", {"num_slots": 0})])
    assert (finished / "results.json").read_bytes() == before


def test_a_folder_with_other_work_is_left_alone(slot_model, documents, tmp_path):
    (tmp_path / "report.md").write_text("Mine")
    for folder in slot_model, tmp_path:
        with pytest.raises(ZeroPointError, match="Use a new folder"):
            audit.compare(folder, documents)
    assert (tmp_path / "report.md").read_text() == "Mine"


@pytest.mark.parametrize("name", ["", "a|b", "<b>", "[a](b)", "a\nb", 3])
def test_a_name_can_hold_no_markup(name):
    with pytest.raises(ZeroPointError, match="name"):
        audit.Arm(name)


def test_a_quick_run_on_one_file_concludes_nothing(documents, tmp_path, two_arms):
    (tmp_path / "all.txt").write_text("\n".join(documents))
    result = command("--quick", "--data", tmp_path / "all.txt", "--out", tmp_path / "out")
    text = Path(result.stdout.strip()).read_text()
    assert "supports no conclusion" in text
    assert "| Splits by document | **FAILED** |" in text
    assert "This study was not run" in text
    assert "| withheld |" in text
    assert not re.search(r"\| (better|worse|no difference shown) \|", text)


def edit(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


TAMPERING = {
    "a verdict": lambda f: edit(f / "report.md", b"| no difference shown |", b"| better |"),
    "a score": lambda f: edit(f / "results.json", b'"bits_per_byte": ', b'"bits_per_byte": 1'),
    "a number that isn't shown": lambda f: edit(f / "results.json", b'"leak": 0.0', b'"leak": 0'),
    "a lost key": lambda f: edit(f / "results.json", b'"parameters"', b'"other"'),
    "a plot": lambda f: (f / "recall.png").write_bytes((f / "language.png").read_bytes()),
    "no plot": lambda f: (f / "decoding.png").unlink(),
    "no results": lambda f: (f / "results.json").unlink(),
    "half the results": lambda f: (f / "results.json").write_text('{"plan": {'),
}


@pytest.mark.parametrize("tamper", TAMPERING.values(), ids=TAMPERING)
def test_verify_fails_on_any_difference(finished, tamper):
    assert command("--verify", finished).exit_code == 0
    tamper(finished)
    result = command("--verify", finished)
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: ")


@pytest.mark.parametrize(
    "extra, word",
    [([1, 1.1, 0.9], "better"), ([-1, -1.1, -0.9], "worse"), ([3, 1, 0.1], "no difference shown")],
)
def test_a_verdict_follows_its_interval(original, extra, word):
    results = Results.read(original)
    slots, window = (
        results.runs(study="language", purpose="final", arm=arm) for arm in ("slots", "window")
    )
    for own, other, more in zip(slots, window, extra, strict=True):
        other["test"]["bits_per_byte"] = own["test"]["bits_per_byte"] + more
    found = verdicts(results)
    assert [v.word for v in found if (v.measure, v.other) == ("Bits per byte", "window")] == [word]


def test_intervals_match_students_table():
    assert [student_quantile(n) for n in (1, 2, 9, 19)] == [12.706, 4.303, 2.262, 2.093]
    half = 4.303 / math.sqrt(3)
    assert interval([1, 2, 3]) == pytest.approx((2, 2 - half, 2 + half))
    assert interval([1]) == (1, -math.inf, math.inf)
    assert ratio_interval(np.array([1, 2, 3]), np.full(3, 4)) == pytest.approx(
        (0.5, 0.5 - half / 4, 0.5 + half / 4)
    )
    assert ratio_interval(np.array([1, 2, 3]), np.array([2, 4, 6])) == (0.5, 0.5, 0.5)


def test_token_losses_are_the_models_scores(slot_model, documents):
    model = ZeroPoint.from_pretrained(slot_model)
    ids = np.array([model.tokenizer.encode(documents[0])])
    np.testing.assert_allclose(token_losses(model, ids)[0], -model.score(documents[0]), atol=1e-3)


def test_the_manuals_own_arm_passes_the_audit(finished, documents, monkeypatch):
    page = (ROOT / "docs" / "comparison.md").read_text()
    compare = audit.compare
    monkeypatch.setattr(
        audit, "compare", lambda out, arms, quick: compare(finished, documents, arms=arms)
    )
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    results = Results.read(finished)
    assert len(json.loads((finished / "results.json").read_text())["arms"]) == 6
    assert [c.item for c in checklist(results) if not c.passed and c.at_fault != []] == []


def test_the_published_report_follows_from_its_results():
    assert command("--verify", ROOT / "model_cards" / "comparison").exit_code == 0
