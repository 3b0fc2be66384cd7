"""Tuning embeddings on pairs, and classifiers of pairs."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

from tests.models.bert.samples import LABELLED_PAIRS, PAIRS, REFERENCES, copy_of, load, read
from zeropoint import Bert, ZeroPointError
from zeropoint.base import threads
from zeropoint.cli.commands import zeropoint
from zeropoint.training import finetune
from zeropoint.training.config import TrainConfig

ANCHORS, POSITIVES = ([row[key] for row in PAIRS] for key in ("anchor", "positive"))
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def loss_of(anchors, candidates, left_out=()):
    """Row n's positive is candidate n."""
    logits = 20 * unit(anchors).astype(float) @ unit(candidates).T
    for place in left_out:
        logits[place] = -np.inf
    return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits.diagonal())


def test_the_loss_is_against_all_other_texts_with_the_models_prompts():
    model, negatives = load("sentences"), ["no", "not so", "never"]
    rows = [{"query": row["anchor"], "positive": row["positive"]} for row in PAIRS]
    rows[1]["negative"], rows[4]["negative"], rows[5]["negative"] = negatives[0], negatives[1:], ""
    anchors = model.embed(ANCHORS, prompt_name="query")
    candidates = model.embed(POSITIVES + negatives, prompt_name="document")
    found = model._evaluate(rows, TrainConfig())
    assert (found["loss"], found["rows"]) == (pytest.approx(loss_of(anchors, candidates), 1e-4), 8)


def test_rows_with_a_column_of_plain_text_are_for_masked_words():
    rows = [row | {"text": row["anchor"] * 4} for row in PAIRS]
    assert "perplexity" in load("words")._evaluate(rows, TrainConfig())


def test_a_text_is_no_negative_for_what_it_is_paired_with():
    model, pairs = load("plain"), [("a", "b"), ("a", "c"), ("d", "b"), ("e", "d")]
    anchors, positives = map(model.embed, zip(*pairs, strict=True))
    left_out = [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 3)]
    found = model._evaluate([{"anchor": a, "positive": p} for a, p in pairs], TrainConfig())
    assert found["loss"] == pytest.approx(loss_of(anchors, positives, left_out), 1e-4)


def test_rows_that_are_sorted_by_topic_are_scored_in_mixed_batches():
    """In their own order, each batch would hold one pair twice, which leaves nothing to miss."""
    model, rows = load("plain"), [row for row in PAIRS for _ in range(2)]
    scored = model._evaluate(rows, TrainConfig(batch_size=2))["loss"]
    history = model.finetune(PAIRS, val_data=rows, batch_size=2, steps=1, lr=1e-12)
    assert scored > 0.1
    assert history[-1]["val_loss"] == pytest.approx(scored, 1e-4)


def test_a_step_follows_the_gradient_of_the_whole_batch_however_it_is_cut(tmp_path, monkeypatch):
    folder = copy_of("sentences", tmp_path, NO_DROPOUT)
    reference = Bert.from_pretrained(folder)
    task = reference._task(PAIRS, None)
    task.find_data(config := TrainConfig(batch_size=8))
    (task.read(config)[0].objective(np.arange(8)).loss / 8).backward()
    slopes = {n: p.grad for n, p in reference.named_parameters() if p.grad is not None}
    norm, before = np.sqrt(sum((x**2).sum() for x in slopes.values())), reference.state_dict()
    monkeypatch.delenv("ZEROPOINT_THREADS", raising=False)
    for count, tokens, accumulate in (1, 999, 1), (3, 999, 1), (2, 30, 1), (1, 30, 4):
        monkeypatch.setattr(threads, "_cores", lambda count=count: count)
        monkeypatch.setattr(finetune, "micro_batch_tokens", lambda _, tokens=tokens: tokens)
        model, options = Bert.from_pretrained(folder), {"batch_size": 8 // accumulate}
        [row] = model.finetune(
            PAIRS, steps=1, optimizer="sgd", lr=1, accumulate=accumulate, **options
        )
        assert row["grad_norm"] == pytest.approx(norm, 1e-4)
        for name, slope in slopes.items():
            moved = before[name] - model.state_dict()[name]
            assert_allclose(moved, row["lr"] * slope / max(norm, 1), atol=2e-5, err_msg=name)


def test_a_graph_that_is_made_again_has_the_same_dropout(monkeypatch):
    monkeypatch.setattr(finetune, "micro_batch_tokens", lambda _: 30)
    model, seen = load("plain"), []
    forward = model.model.forward
    model.model.forward = lambda *x: seen.append(hidden := forward(*x)) or hidden
    model.finetune(PAIRS, steps=1, lr=0)
    trained = [x.data.tobytes() for x in seen if x.requires_grad]
    assert len(trained) > 2 and set(trained) <= {
        x.data.tobytes() for x in seen if not x.requires_grad
    }


@pytest.mark.parametrize(
    ("kind", "lora"), [("sentences", None), ("labels", 4), ("mpnet/words", None)]
)
def test_embeddings_are_learned_resumed_and_reloaded(kind, lora, tmp_path):
    model, settings = load(kind), {"steps": 20, "lr": 0.02, "save_every": 18, "lora": lora}
    before = model._evaluate(PAIRS, TrainConfig())["loss"]
    model.finetune(PAIRS, out=tmp_path, **settings)
    assert model._evaluate(PAIRS, TrainConfig())["loss"] < before * 0.95
    assert model.labels is None and read(tmp_path / "modules.json")[1]["path"] == "1_Pooling"
    assert_array_equal(Bert.from_pretrained(tmp_path).embed(ANCHORS), model.embed(ANCHORS))
    (tmp_path / "trainer_state.json").unlink()
    stopped = Bert.from_pretrained(tmp_path / "checkpoints/step-18")
    for again, out in (stopped, None), (load(kind), tmp_path):
        assert again.finetune(PAIRS, out=out, resume=True)[-2]["step"] == 19
        assert_array_equal(again.embed(ANCHORS), model.embed(ANCHORS))


def test_the_command_takes_other_columns_and_says_what_it_skips(tmp_path, caplog):
    lines = ["q,a,Negative 2", *(f"{a},{p}," for a, p in zip(ANCHORS, POSITIVES, strict=True))]
    (tmp_path / "a.csv").write_text("\n".join([lines[0], "x,y,z", *lines[1:], "alone,,"]))
    flags = ["--data", tmp_path / "a.csv", "--text-column", "q", "--pair-column", "a"]
    command = ["finetune", REFERENCES / "plain", *flags, "--steps", 1, "--out", tmp_path / "run"]
    said = CliRunner().invoke(zeropoint, list(map(str, command))).stderr + caplog.text
    assert "1 row skipped for an empty anchor or positive" in said
    assert "[CLS] x [SEP]\nNear: [[[CLS] y [SEP]]]\nFar: [CLS] z [SEP]" in said
    done = CliRunner().invoke(
        zeropoint, list(map(str, ["eval", tmp_path / "run", *flags, "--json"]))
    )
    assert json.loads(done.stdout)["rows"] == 9


@pytest.mark.parametrize(
    ("rows", "options", "advice"),
    [
        (PAIRS, {"batch_size": 1}, "nothing to tell its positive from"),
        ([*PAIRS, {"anchor": "a"}], {}, "item 9: expected 'anchor' and 'positive'"),
        (PAIRS, {"pair_column": "answer"}, "'answer'.* but it has 'anchor', 'positive'"),
        ([{"anchor": "a", "positive": " "}], {}, "no row with both"),
        ([{"anchor": "a", "positive": {"b": 1}}], {}, "item 1.*positive"),
    ],
)
def test_a_refused_run_changes_nothing(rows, options, advice):
    model = load("labels")
    with pytest.raises(ZeroPointError, match=advice):
        model.finetune(rows, **options)
    assert model.labels


@pytest.mark.parametrize(
    ("kind", "options"),
    [("plain", {}), ("reranker", {"lora": 4}), ("modernbert/words", {"label_column": "label"})],
)
def test_a_classifier_of_pairs_learns_and_reranks(kind, options, tmp_path):
    load(kind).finetune(LABELLED_PAIRS, out=tmp_path, steps=40, lr=0.02, **options)
    model = Bert.from_pretrained(tmp_path)
    assert model.rerank("fig", ["cat", "sun", "be"])[0][0] == 1
    pairs = [(row["sentence1"], row["sentence2"]) for row in LABELLED_PAIRS]
    chances = np.array([row[model.labels[-1]] for row in model.classify(pairs)])
    right = np.where([row["label"] for row in LABELLED_PAIRS], chances, 1 - chances)
    found = model._evaluate(LABELLED_PAIRS, TrainConfig())
    assert found["loss"] == pytest.approx(-np.log(right).mean(), abs=1e-5)
