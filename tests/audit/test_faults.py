"""Planted faults, each of which the audit must catch."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from zeropoint import audit
from zeropoint.audit import arms, plan, studies
from zeropoint.audit.corpus import Corpus
from zeropoint.audit.report import checklist, verdicts
from zeropoint.audit.results import Results

pytestmark = pytest.mark.slow


def failures(results, study="language"):
    return {c.item: c.at_fault for c in checklist(results) if c.study == study and not c.passed}


def withheld(results, study="language"):
    found = [v for v in verdicts(results) if v.study == study]
    assert found
    return {(v.arm, v.other) for v in found if v.word == "withheld"}


def run(folder, documents, *own):
    audit.compare(folder, documents, arms=own)
    return Results.read(folder)


class Peeker(audit.Mixer):
    """Hands each token the value of the next."""

    def __init__(self, config, kv_heads, head_dim):
        pass

    def new_state(self, batch_size):
        return SimpleNamespace(nbytes=0, rewinds=False, reserve=lambda length: None)

    def forward(self, qkv, x, span, state):
        following = np.roll(np.arange(qkv.shape[1]), -1)
        return qkv[:, following, -1]


class Detached(Peeker):
    """Causal, with a part of its gradient missing."""

    def forward(self, qkv, x, span, state):
        return qkv[:, :, -1] * qkv[:, :, 0].detach()


@pytest.mark.parametrize("study", ["language", "recall", "converted"])
def test_a_sound_comparison_passes(original, study):
    results = Results.read(original)
    assert failures(results, study) == {}
    assert withheld(results, study) == set()


def test_a_future_leak(finished, documents):
    results = run(finished, documents, audit.Arm("peeker", mixer=Peeker))
    found = failures(results)
    assert found["A later token leaves earlier logits alone"] == ["peeker"]
    assert found["Loss on random tokens stays at log(vocabulary)"] == ["peeker"]
    assert found["Chunked and stepwise logits agree"] == ["peeker"]
    assert withheld(results) == {("peeker", arm.name) for arm in arms.STANDARD}
    assert "**FAILED**" in (finished / "report.md").read_text()


def test_a_wrong_gradient(finished, documents):
    found = failures(run(finished, documents, audit.Arm("detached", mixer=Detached)))
    assert found["Gradients match finite differences, routing frozen"] == ["detached"]
    assert "A later token leaves earlier logits alone" not in found


def test_test_text_in_the_training_set(tmp_path, documents, two_arms):
    copies = [f"A copy. {text}" for text in Corpus(documents).test + Corpus(documents).validation]
    results = run(tmp_path / "out", documents + copies)
    assert "At most 10% of held-out 13-word phrases are in training" in failures(results)
    assert withheld(results) == {("slots", "window")}
    assert withheld(results, "recall") == set()


def test_an_unequal_token_budget(finished, documents, monkeypatch):
    train = studies.train

    def for_longer(model, examples, batch_size, steps, rate, seed):
        return train(model, examples, batch_size, steps + 1, rate, seed)

    monkeypatch.setattr(studies, "train", for_longer)
    results = run(finished, documents, audit.Arm("favoured"))
    assert failures(results)["One token budget"] == ["favoured"]
    assert withheld(results) == {("favoured", arm.name) for arm in arms.STANDARD}


def test_an_unequal_parameter_budget(finished, documents):
    results = run(finished, documents, audit.Arm("wide", {"intermediate_size": 136}))
    assert failures(results)["Parameters within 1%"] == ["wide"]


def test_an_arm_with_other_positions(finished, documents):
    results = run(finished, documents, audit.Arm("turned less", {"rotary_fraction": 0.25}))
    assert failures(results)["One backbone, tokenizer and data"] == ["turned less"]


def test_a_missing_run_of_the_converted_model(original):
    results = Results.read(original)
    results.values["runs"].remove(results.runs(purpose="reading")[0])
    assert "Every arm was run" in failures(results, "converted")


def test_a_best_rate_on_the_edge(tmp_path, documents, monkeypatch, two_arms):
    timid = dataclasses.replace(plan.FULL.language, rates=(1e-6, 1e-5, 1e-4))
    monkeypatch.setattr(plan, "FULL", dataclasses.replace(plan.FULL, language=timid))
    results = run(tmp_path / "out", documents)
    assert failures(results) == {"The best learning rate is inside the grid": ["window", "slots"]}
    assert withheld(results) == {("slots", "window")}


def first(results, **key):
    return results.runs(**{"study": "language", "arm": "window", "purpose": "final"} | key)[0]


EDITS = {
    "Every arm was run": lambda r: r.values["arms"].update(absent={}),
    "The window has": lambda r: r.runs(arm="window", study="language")[-1].update(state_bytes=1),
    "One backbone": lambda r: first(r)["hashes"].update(tokenizer="other"),
    "One batch order": lambda r: first(r).update(batch_order="other"),
    "FLOPs": lambda r: r.runs(arm="window", study="language")[-1].update(flops=None),
    "The same targets": lambda r: first(r)["test"].update(targets="other"),
    "The context is": lambda r: r.plan["language"]["config"].update(num_slots=16),
    "The same learning rates": lambda r: first(r, purpose="tune").update(rate=2e-5),
    "Tuning on validation": lambda r: first(r).update(rate=1e-5),
    "At least three paired": lambda r: first(r).update(failure="It diverged."),
    "Splits by document": lambda r: r.facts("language").update(is_cut=True),
    "The tokenizer saw": lambda r: r.facts("language")["tokenizer_documents"].append("other"),
    "Equal to full": lambda r: first(r, purpose="probe").update(gap_after_merge=0),
    "Loss is shown": lambda r: first(r)["test"]["by_position"].append(float("nan")),
    "Past its training": lambda r: r.runs(arm=arms.FULL, study="language")[-1]["test"].update(
        bits_per_byte=1
    ),
    "Pairs are scattered": lambda r: r.facts("recall").update(share_by_quarter=[1, 0, 0, 0]),
    "Pairs lie beyond": lambda r: r.facts("recall").update(least_distance=5),
    "Their number is swept": lambda r: r.plan["recall"].update(counts=[2, 4]),
}


@pytest.mark.parametrize("item", EDITS)
def test_every_other_item_can_fail(original, item):
    results = Results.read(original)
    EDITS[item](results)
    failed = [check.item for check in checklist(results) if not check.passed]
    assert any(name.startswith(item) for name in failed), failed


def arm(results, name, purpose="reading"):
    return results.runs(purpose=purpose)[0]["arms"][name]


def text(results, index=0):
    return results.facts("converted")["texts"][index]


def budgets(results):
    return results.facts("converted")["budgets"]


CONVERTED_EDITS = [
    ("One version", lambda r: r.runs(purpose="stream")[0]["software"].update(commit="other")),
    ("The same targets", lambda r: arm(r, "24 slots").update(targets="other")),
    ("Speeds are", lambda r: r.plan["converted"].update(timed_turns=2)),
    ("Each rival has", lambda r: arm(r, "uneven window for 24").update(state_bytes=1)),
    ("Each rival has", lambda r: arm(r, "24 slots").update(state_bytes=10**6)),
    ("A window has", lambda r: budgets(r)["uneven window for 24"].reverse()),
    ("The context is", lambda r: r.facts("converted")["config"].update(block_size=64)),
    ("Answers lie beyond", lambda r: text(r).update(novelty=0.1)),
    ("Answers lie beyond", lambda r: text(r)["distances"].update(quotes=[5])),
    ("Codes and facts can't", lambda r: arm(r, "even window for 24").update(facts=[1])),
    ("The wordings are", lambda r: r.plan["converted"].update(wordings="validation")),
    ("Each text is from", lambda r: text(r).update(is_joined=True)),
    ("The stream is longer", lambda r: r.facts("converted").update(context=1024)),
    ("The stream is longer", lambda r: text(r, -1)["distances"].update(facts=[1, 2, 3, 4])),
    ("The state stays flat", lambda r: arm(r, "24 slots", "stream").update(empty_state_bytes=0)),
    ("Equal to full", lambda r: r.runs(arm="uneven window for 24")[0].update(gap_before_merge=1)),
]


@pytest.mark.parametrize("item, edit", CONVERTED_EDITS)
def test_every_item_of_the_converted_study_can_fail(original, item, edit):
    results = Results.read(original)
    edit(results)
    assert any(name.startswith(item) for name in failures(results, "converted"))
