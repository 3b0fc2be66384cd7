"""A comparison small enough for tests, which is run once."""

import dataclasses
import shutil

import numpy as np
import pytest

from zeropoint import ZeroPoint, audit, conversion, train_tokenizer
from zeropoint.audit import arms, converted, plan
from zeropoint.conversion.assembly import fitted_parameters, slot_settings
from zeropoint.models.architectures import llama

CONFIG = plan.FULL.recall.config | {"hidden_size": 32, "num_attention_heads": 1}
CONFIG |= {"num_hidden_layers": 1, "num_slots": 8, "block_size": 4}
BUDGETS = [[5, 14], [6, 7]]
TRAINING = plan.Training(CONFIG, 48, 4, 12, rates=(1e-5, 1e-2, 10.0), scored=10)
TINY = plan.Plan(
    language=dataclasses.replace(TRAINING, config=CONFIG | {"vocab_size": 260}),
    recall=plan.RecallTraining(
        **vars(TRAINING) | {"length": 104}, counts=(4, 16), stretch=64, gap=24, questions=8
    ),
    converted=plan.Converted(
        (plan.Reading(384, (24,), 1, 1, even_slots=True),),
        plan.Stream(1024, 4, ({"num_slots": 24}, {"num_slots": 24, "slot_decay": 0})),
        timed_lengths=(16, 32, 48),
        timed_turns=3,
    ),
)


@pytest.fixture(scope="session")
def documents():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefgh"), 4)) for _ in range(200)]
    return [" ".join(rng.choice(words, 150)) for _ in range(20)]


@pytest.fixture(scope="session")
def slot_model(documents, tmp_path_factory):
    tokenizer = train_tokenizer(documents, "bpe", 260)
    config = llama.EXAMPLE | {"model_type": "llama", "vocab_size": 260, "initializer_range": 0.2}
    base = ZeroPoint.from_config(
        config | {"head_dim": 64, "max_position_embeddings": 512}, tokenizer=tokenizer
    )
    model = conversion.with_settings(base, **slot_settings(base, 8, 4), slot_budgets=BUDGETS)
    for parameter in fitted_parameters(model).values():
        parameter.data = np.full(parameter.shape, 0.1, np.float32)
    model.save_pretrained(folder := tmp_path_factory.mktemp("converted"))
    return folder


def shrink(patch, tmp_path):
    patch.setattr(plan, "FULL", TINY)
    patch.setattr(plan, "QUICK", dataclasses.replace(TINY, is_quick=True))
    patch.setattr(converted, "REFERENCE", tmp_path / "absent")
    patch.setenv("ZEROPOINT_THREADS", "1")


@pytest.fixture(autouse=True)
def tiny_plan(monkeypatch, tmp_path):
    shrink(monkeypatch, tmp_path)


@pytest.fixture
def two_arms(monkeypatch):
    """Spares a test that starts afresh half of the runs."""
    monkeypatch.setattr("zeropoint.audit.comparison.STANDARD", arms.STANDARD[1:3])


@pytest.fixture(scope="session")
def original(documents, slot_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch, folder)
        audit.compare(folder, documents, converted=slot_model, prose=documents[5:])
    return folder


@pytest.fixture
def finished(original, tmp_path):
    """A folder with a whole comparison, which a test may change."""
    return shutil.copytree(original, tmp_path / "comparison")
