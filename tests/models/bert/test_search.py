"""Prompts, Dense modules, pairs, rerank and tag."""

import pickle

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.models.bert.samples import REFERENCES, TEXTS, copy_of, expected, load, read
from tests.tiny import write_rows
from zeropoint import Bert, ZeroPointError
from zeropoint.cli.commands import zeropoint
from zeropoint.text.entities import entities, windows


def test_prompts_and_dense_modules_match_sentence_transformers_wherever_they_go(
    hub, tmp_path, caplog
):
    hub.log_in("me")
    model, record = load("sentences"), expected("sentences")
    assert caplog.text == ""
    model.save_pretrained(tmp_path / "copy")
    model.push_to_hub("me/dense")
    copies = map(Bert.from_pretrained, (tmp_path / "copy", "me/dense"))
    for each in (model, pickle.loads(pickle.dumps(model)), *copies):
        assert_allclose(each.embed(TEXTS), record["default"], atol=1e-5)
        assert_allclose(each.embed(TEXTS, prompt_name="query"), record["query"], atol=1e-5)
        assert_allclose(each.embed(TEXTS, prompt="q "), record["query"], atol=1e-5)
        assert_allclose(each.embed(TEXTS, prompt=""), record["none"], atol=1e-5)
    load("plain").save_pretrained(tmp_path / "copy")
    assert not [*(tmp_path / "copy").glob("*Dense/*")]


def test_the_command_takes_a_prompt(tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])
    flags = ["--data", data, "--out", tmp_path / "a.npy", "--prompt-name", "query"]
    CliRunner().invoke(zeropoint, list(map(str, ["embed", REFERENCES / "sentences", *flags])))
    assert_allclose(np.load(tmp_path / "a.npy"), expected("sentences")["query"], atol=1e-5)


def test_a_usual_prompt_name_that_the_repo_lacks_adds_nothing_and_says_so(caplog):
    model = load("plain")
    assert_array_equal(model.embed(TEXTS, prompt_name="query"), model.embed(TEXTS))
    assert "no prompt named 'query'" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        {"in_features": 95},
        {"activation_function": "mine.Tanh"},
        {"activation_function": "torch.nn.Mish"},
        {"module_input_name": "token_embeddings"},
        {"bias": False},
    ],
)
def test_a_dense_module_that_cannot_be_followed_is_named(change, tmp_path):
    files = {"2_Dense/config.json": read(REFERENCES / "sentences/2_Dense/config.json") | change}
    model = Bert.from_pretrained(copy_of("sentences", tmp_path, files=files))
    with pytest.raises(ZeroPointError, match=next(iter(change))):
        model.embed(TEXTS)


def test_pairs_match_transformers_also_when_they_are_cut(caplog):
    model, record = load("reranker"), read(REFERENCES / "reranker/expected.json")
    chances = [row["LABEL_0"] for row in model.classify(map(tuple, record["pairs"]))]
    assert_allclose(chances, 1 / (1 + np.exp(-np.array(record["logits"]))), atol=1e-5)
    assert "Cut 5 of 8" in caplog.text
    mixed = model.classify(["a cat", record["pairs"][0]])
    assert mixed == [pytest.approx(x) for x in (*model.classify("a cat"), {"LABEL_0": chances[0]})]


def test_rerank_gives_logits_with_the_best_first():
    model, record = load("reranker"), read(REFERENCES / "reranker/expected.json")
    logits, documents = record["logits"][:4], [document for _, document in record["pairs"][:4]]
    best = [(n, pytest.approx(logits[n], abs=1e-5)) for n in np.argsort(logits)[::-1]]
    assert model.rerank("a cat", documents) == best
    assert model.rerank("a cat", iter(documents), top_k=2) == best[:2]
    assert model.rerank("a cat", []) == []


def test_tag_matches_transformers():
    model, record = load("tagger"), read(REFERENCES / "tagger/expected.json")
    text = record["text"]
    assert len(record["entities"]) > 2
    found = [
        {"label": label, "text": text[a:b], "start": a, "end": b, "score": pytest.approx(p, 1e-4)}
        for label, a, b, p in record["entities"]
    ]
    assert model.tag(text) == found
    assert model.tag(["", text, " "]) == [[], found, []]
    assert model.labels[:2] == ["O", "B-PER"]


def test_tag_reads_all_of_a_long_text():
    model, text = load("tagger"), "Ed Ox of Rio, Al. " * 20
    model.tagger.classifier.bias.data[1] = 99  # Every word begins a name.
    assert [x["text"] for x in model.tag(text)] == ["Ed", "Ox", "of", "Rio", ",", "Al", "."] * 20


@pytest.mark.parametrize("size", [1, 2, 16, 40])
def test_windows_keep_each_token_once_and_away_from_a_cut(size):
    for count in range(90):
        tokens, parts = np.arange(count), list(windows(count, size))
        assert [token for seen, kept in parts for token in tokens[seen][kept]] == [*tokens]
        assert all(len(tokens[seen]) == min(size, count) for seen, _ in parts)
        assert all(kept.start >= size // 8 for _, kept in parts[1:])


def test_sentencepiece_words_end_at_punctuation_and_at_chinese_characters():
    pieces = ["▁Ann", "a", "▁Bo", "▁", "Rio", ".", "去", "北", "京"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    text, labels = "Anna Bo Rio. 去北京", ["O", "S-PER", "I-PER", "B-LOC", "E-LOC"]
    chances = np.eye(5)[[1, 0, 2, 0, 3, 0, 0, 0, 3, 4]]
    found = [(x["label"], x["text"]) for x in entities(text, backend.encode(text), chances, labels)]
    assert found == [("PER", "Anna"), ("PER", "Bo"), ("LOC", "Rio"), ("LOC", "北京")]


@pytest.mark.parametrize(
    ("kind", "call", "advice"),
    [
        ("sentences", lambda m: m.embed("a", prompt_name="qeury"), "'qeury', only 'query'"),
        ("sentences", lambda m: m.embed("a", prompt=3), "prompt must be a string"),
        ("plain", lambda m: m.embed([("a", "b")]), "Text 1 must be a string,"),
        ("labels", lambda m: m.classify([("a", "b", "c")]), "or a pair of strings"),
        ("labels", lambda m: m.rerank("a", ["b"]), "3 labels"),
        ("plain", lambda m: m.rerank("a", ["b"]), "Load a reranker"),
        ("reranker", lambda m: m.rerank(["a"], ["b"]), "query must be a string"),
        ("reranker", lambda m: m.rerank("a", [{"text": "b"}]), "Text 1"),
        ("reranker", lambda m: m.rerank("a", ["b"], top_k=0), "top_k"),
        ("reranker", lambda m: m.tag("a"), "no tagger.*embed or classify"),
        ("tagger", lambda m: m.classify("a"), "no classifier.*embed or tag"),
    ],
)
def test_a_mistake_gets_advice(kind, call, advice):
    with pytest.raises(ZeroPointError, match=advice):
        call(load(kind))
