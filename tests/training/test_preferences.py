"""DPO: its maths beside TRL's, its reference, and its runs."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_equal
from safetensors.numpy import load_file

from tests.models.bert import samples
from tests.tiny import PAIRS, PREFERENCES, tiny_model, write_rows
from zeropoint import Bert, ZeroPoint, ZeroPointError
from zeropoint.cli.commands import zeropoint
from zeropoint.training import reference
from zeropoint.training.config import TrainConfig
from zeropoint.training.objectives.preferences import Preferences

ROOT = Path(__file__).parents[2]
RUN = {"batch_size": 2, "lr": 1e-2, "save_every": 2, "val_data": PREFERENCES[:3]}


def compare_with_trl(folder, case):
    """TRL's policy is another model than its reference, so that no reward is zero."""
    expected, rows = load_file(folder / f"{case}.safetensors"), folder / f"{case}.jsonl"

    def objective_of(model):
        if case == "strings":  # TRL puts only messages through a template.
            model.tokenizer.chat_template = None
        objective = Preferences(model, model.tokenizer, model.tokenizer.eos_token_id)
        return objective, objective.examples(rows, TrainConfig(seq_len=128, beta=0.3))

    objective, examples = objective_of(ZeroPoint.from_pretrained(folder / "reference"))
    values = objective.reference(examples, numbers := np.arange(len(examples)))
    policy, base = ("adapter", folder / "reference") if case == "lora" else ("policy", None)
    model = ZeroPoint.from_pretrained(folder / policy, base=base)
    objective, examples = objective_of(model)
    output = objective.loss(examples, numbers, values)
    (output.loss / output.weight).backward()

    assert output.loss.item() / output.weight == pytest.approx(expected.pop("loss"), rel=1e-4)
    for ours, theirs in ("reward_accuracy", "accuracies"), ("reward_margin", "margins"):
        mean = output.metrics[ours] / output.weight
        assert mean == pytest.approx(expected.pop(theirs), abs=1e-4)
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    gradients = {name.replace(".adapter.", "."): parameter.grad for name, parameter in trained}
    assert gradients.keys() == expected.keys()
    for name, gradient in expected.items():
        assert_allclose(gradients[name], gradient, atol=1e-4 * abs(gradient).max(), err_msg=name)


@pytest.mark.parametrize("case", ["strings", "messages", "lora"])
def test_the_loss_and_gradients_are_trls(case, backend):
    compare_with_trl(ROOT / "tests/training/dpo", case)


@pytest.mark.peers
def test_they_are_those_of_the_installed_trl(tmp_path):
    from scripts.record_dpo_references import record

    record(tmp_path)
    for case in "strings", "messages", "lora":
        compare_with_trl(tmp_path, case)


@pytest.mark.parametrize(
    ("model_type", "config", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"lora": 4}),
        ("zeropoint", {}, {}),
        ("gpt2", {"resid_pdrop": 0.5, "attn_pdrop": 0.5}, {"recompute": True}),
    ],
)
def test_a_run_starts_at_its_reference_and_learns_the_preference(model_type, config, settings):
    model = tiny_model(model_type, **config)
    before = model._evaluate(PREFERENCES, TrainConfig())["preference_accuracy"]
    history = model.finetune(PREFERENCES, steps=12, batch_size=7, lr=2e-2, **settings)
    assert history[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert history[-1]["loss"] < 0.2 and history[-1]["reward_accuracy"] == 1
    assert before < 0.5 < model._evaluate(PREFERENCES, TrainConfig())["preference_accuracy"]


def test_the_reference_is_the_model_with_the_adapter_that_it_came_with():
    model = tiny_model()
    model.finetune(PAIRS, lora=2, steps=3, lr=0.05)
    assert model.finetune(PREFERENCES, steps=1)[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)


def test_beta_scales_the_rewards():
    margins = [
        tiny_model().finetune(PREFERENCES, steps=2, batch_size=7, lr=1e-3, **beta)[1]
        for beta in ({}, {"beta": 0.5})
    ]
    assert margins[1]["reward_margin"] == pytest.approx(5 * margins[0]["reward_margin"], rel=1e-2)


@pytest.fixture
def measured(monkeypatch):
    """The numbers of the examples whose reference has been computed."""
    rows, measure = [], Preferences.reference

    def noted(self, examples, numbers):
        rows.extend(numbers)
        return measure(self, examples, numbers)

    monkeypatch.setattr(Preferences, "reference", noted)
    return rows


@pytest.mark.parametrize("settings", [{}, {"lora": 2}])
def test_a_run_resumes_from_the_hub_without_its_reference_model(
    settings, base, hub, tmp_path, measured
):
    model = ZeroPoint.from_pretrained(base)
    history = model.finetune(
        PREFERENCES, out=tmp_path / "run", steps=6, beta=0.2, **RUN, **settings
    )
    assert sorted(measured) == sorted([*range(7), *range(3)])
    hub.log_in("me")
    push = ["push", str(tmp_path / "run/checkpoints/step-4"), "me/half", "--with-optimizer"]
    assert CliRunner().invoke(zeropoint, push).exit_code == 0
    resumed = ZeroPoint.from_pretrained("me/half", base=base if settings else None)
    assert resumed.finetune(PREFERENCES, resume=True, **RUN) == history[4:]
    assert_equal(resumed.state_dict(), model.state_dict())
    assert len(measured) == 10
    with pytest.raises(ZeroPointError, match=r"beta is 0\.1 and was 0\.2"):
        resumed.finetune(PREFERENCES, resume=True, beta=0.1, **RUN)


def test_a_short_run_on_much_data_measures_only_its_own_rows(base, tmp_path, measured, monkeypatch):
    monkeypatch.setattr(reference, "_FEW_TOKENS", 0)
    run = {"out": tmp_path / "run", "batch_size": 1, "resume": True}
    ZeroPoint.from_pretrained(base).finetune(PREFERENCES, steps=1, **run)
    assert len(measured) == 1
    with pytest.raises(ZeroPointError, match="only the model that the run began with"):
        ZeroPoint.from_pretrained(tmp_path / "run").finetune(PREFERENCES, steps=7, **run)
    ZeroPoint.from_pretrained(base).finetune(PREFERENCES, steps=7, **run)
    assert sorted(measured) == list(range(7))
    ZeroPoint.from_pretrained(base).finetune(PREFERENCES, steps=7, out=tmp_path / "whole")
    lengthened, whole = (
        load_file(tmp_path / name / "reference_log_probs.safetensors")["training"]
        for name in ("run", "whole")
    )
    assert_allclose(lengthened, whole, rtol=1e-5)


def test_a_run_that_began_without_dpo_resumes_without_it(base, tmp_path):
    rows = [pair | {"chosen": "a", "rejected": "b"} for pair in PAIRS]
    model = ZeroPoint.from_pretrained(base)
    history = model.finetune(PAIRS, out=tmp_path / "run", steps=4, save_every=2)
    resumed = ZeroPoint.from_pretrained(tmp_path / "run/checkpoints/step-2")
    assert resumed.finetune(rows, resume=True) == history[2:]


def test_eval_scores_the_chosen_answers_and_compares_both(base, tmp_path):
    def scores(name, rows):
        data = str(write_rows(tmp_path / name, rows))
        result = CliRunner().invoke(zeropoint, ["eval", str(base), "--data", data, "--json"])
        return json.loads(result.stdout)

    def log_prob(row, side):
        found = scores("one.jsonl", [{"prompt": row["prompt"], "completion": row[side]}])
        return -found["loss"] * found["tokens"]

    rows = [*PREFERENCES[:2], {"prompt": "Well?", "chosen": "No", "rejected": "Not at all"}]
    wins = [log_prob(row, "chosen") > log_prob(row, "rejected") for row in rows]
    chosen = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    expected = scores("chosen.jsonl", chosen) | {"preference_accuracy": np.mean(wins), "rows": 3}
    assert 0 < sum(wins) < 3 and scores("both.jsonl", rows) == pytest.approx(expected)


def test_a_new_model_learns_the_chosen_answers(tmp_path, caplog):
    data = str(write_rows(tmp_path / "rows.jsonl", PREFERENCES))
    result = CliRunner().invoke(zeropoint, ["train", "--data", data, "--dry-run"])
    assert result.exit_code == 0 and "Rejected" not in result.stdout
    assert "7 rows with a rejected answer, which is not used" in caplog.text


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (PAIRS, {"beta": 0.1}, "expects prompt, chosen and rejected"),
        (PREFERENCES, {"val_data": PAIRS}, "expects prompt, chosen and rejected"),
        (PREFERENCES, {"beta": 0}, "beta must be a number above 0"),
        (PREFERENCES, {"beta": 0.1, "completion_column": "chosen"}, "no use for"),
        (PREFERENCES, {"seq_len": 8}, "prompt alone fills"),
    ],
)
def test_what_cannot_be_dpo_is_refused(data, settings, message):
    with pytest.raises(ZeroPointError, match=message):
        tiny_model().finetune(data, **settings)


def test_an_encoder_has_no_beta():
    model = Bert.from_pretrained(samples.REFERENCES / "words")
    with pytest.raises(ZeroPointError, match="language model's preferences"):
        model.finetune(PREFERENCES, beta=0.1)
