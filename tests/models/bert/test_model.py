import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from tests.models.bert.samples import (
    KINDS,
    REFERENCES,
    TEXTS,
    copy_of,
    expected,
    load,
    output,
    read,
    real_part,
    sentence_files,
)
from zeropoint import Bert, ZeroPoint, ZeroPointError


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)


def states(kind):
    record = expected(kind)
    return [x[m == 1] for x, m in zip(record["hidden"], record["attention_mask"], strict=True)]


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients_match_transformers(kind, backend):
    model, record = load(kind), expected(kind)
    assert_allclose(output(model), real_part(record["output"], record), atol=2e-5)
    result = model(record["input_ids"], record["attention_mask"], record["segments"])
    assert_allclose(*(real_part(x, record) for x in (result.data, record["segmented"])), atol=2e-5)
    (result * record["upstream"]).sum().backward()
    gradients = {
        f"gradient.{model._spec.names.stored(name)}": parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    assert gradients.keys() == {key for key in record if key.startswith("gradient.")}
    for key, gradient in gradients.items():
        assert gradient.dtype == np.float32
        assert_allclose(gradient, record[key], atol=2e-4, rtol=1e-3, err_msg=key)


def test_a_tokenizer_made_from_vocab_txt_matches_transformers():
    record, tokenizer = expected("plain"), load("plain").tokenizer
    ids = np.concatenate([tokenizer.encode(text) for text in TEXTS])
    assert_array_equal(ids, record["input_ids"][record["attention_mask"] == 1])


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_from_peft_loads_saves_and_merges(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(REFERENCES)
    model, record = load(f"{kind}/adapter"), expected(kind)
    model.save_pretrained(tmp_path)
    theirs = load_file(REFERENCES / kind / "adapter/adapter_model.safetensors")
    assert load_file(tmp_path / "adapter_model.safetensors").keys() == theirs.keys()
    merged = Bert.from_pretrained(tmp_path)
    merged.merge_adapter()
    for each in (model, merged):
        assert_allclose(output(each), real_part(record["adapted"], record), atol=5e-5)
        assert each.labels == load(kind).labels


def test_an_adapter_with_one_wrong_prefix_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = copy_of("labels", tmp_path) / "adapter/adapter_model.safetensors"
    tensors = load_file(file)
    tensors["stray.weight"] = tensors.pop(min(tensors))
    save_file(tensors, file)
    with pytest.raises(ZeroPointError, match=r"missing: .*query.*unexpected: stray\.weight"):
        Bert.from_pretrained(file.parent)


def with_old_names(weights):
    old = {
        "bert." * (not name.startswith(("bert.", "cls.")))
        + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in weights.items()
    }
    if "cls.predictions.bias" in old:
        old["cls.predictions.decoder.weight"] = old["bert.embeddings.word_embeddings.weight"]
        old["cls.predictions.decoder.bias"] = old.pop("cls.predictions.bias")
    return old | {
        "bert.embeddings.position_ids": np.arange(24)[None],
        "cls.seq_relationship.bias": np.zeros(2, np.float32),
    }


@pytest.mark.parametrize("kind", ["plain", "words"])
def test_old_tensor_names_load(kind, tmp_path):
    folder = copy_of(kind, tmp_path, {"architectures": None}, with_old_names)
    assert_array_equal(output(Bert.from_pretrained(folder)), output(load(kind)))


def test_a_missing_tensor_is_an_error(tmp_path):
    lost = "encoder.layer.1.output.LayerNorm.bias"
    folder = copy_of("plain", tmp_path, weights=lambda w: {k: w[k] for k in w if k != lost})
    with pytest.raises(ZeroPointError, match=f"missing: {lost}"):
        Bert.from_pretrained(folder)


@pytest.mark.parametrize(
    "config",
    [
        {"position_embedding_type": "relative_key"},
        {"is_decoder": True},
        {"hidden_act": "relu"},
        {"num_attention_heads": 3},
        {"model_type": "deberta-v2"},
        {"id2label": {"0": "a", "2": "b"}},
    ],
)
def test_a_config_that_changes_the_maths_is_refused(config, tmp_path):
    with pytest.raises(ZeroPointError, match=next(iter(config))):
        Bert.from_pretrained(copy_of("labels", tmp_path, config))


@pytest.mark.parametrize("kind", KINDS)
def test_saved_weights_have_the_names_and_values_of_transformers(kind, tmp_path):
    load(kind).save_pretrained(tmp_path)
    ours, theirs = (load_file(f / "model.safetensors") for f in (tmp_path, REFERENCES / kind))
    assert ours.keys() == theirs.keys() and all((ours[k] == theirs[k]).all() for k in ours)
    classes = [read(f / "config.json")["architectures"] for f in (tmp_path, REFERENCES / kind)]
    assert classes[0] == classes[1]


def test_fill_mask():
    model, record = load("words"), expected("words")
    chances = softmax(record["output"][0, 2])
    tokens, found = zip(*model.fill_mask(TEXTS[0], top_k=3), strict=True)
    assert [model.tokenizer.backend.token_to_id(t) for t in tokens] == [*np.argsort(-chances)[:3]]
    assert_allclose(found, np.sort(chances)[:-4:-1], atol=1e-5)


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_classify(problem, tmp_path):
    model = Bert.from_pretrained(copy_of("labels", tmp_path, {"problem_type": problem}))
    logits, results = expected("labels")["output"], model.classify(TEXTS)
    table = [[row[label] for label in ("red", "green", "blue")] for row in results]
    assert_allclose(table, 1 / (1 + np.exp(-logits)) if problem else softmax(logits), atol=1e-5)
    assert all([*row.values()] == sorted(row.values(), reverse=True) for row in results)
    assert model.classify([]) == []


def test_labels_keep_a_head_that_has_them_and_else_make_one(caplog):
    assert load("labels", labels=["red", "green", "blue"]).classify(TEXTS) == load(
        "labels"
    ).classify(TEXTS)
    for kind in KINDS:
        assert load(kind, labels=[0, 1]).classify("a") == [{"0": 0.5, "1": 0.5}]
    assert "a new one replaces it" in caplog.text and "Train it" in caplog.text


POOLINGS = [
    (None, lambda x: x.mean(0)),
    (sentence_files({"pooling_mode_cls_token": True}), lambda x: x[0]),
    (sentence_files({"pooling_mode": "lasttoken"}), lambda x: x[-1]),
    (
        sentence_files({"pooling_mode": "weightedmean"}),
        lambda x: np.arange(1, len(x) + 1) @ x / (len(x) * (len(x) + 1) / 2),
    ),
    (
        sentence_files({"pooling_mode_mean_tokens": True}, "Normalize"),
        lambda x: x.sum(0) / np.linalg.norm(x.sum(0)),
    ),
    (
        sentence_files(
            {"pooling_mode_mean_sqrt_len_tokens": True, "pooling_mode_max_tokens": True}
        ),
        lambda x: np.concatenate([x.max(0), x.sum(0) / np.sqrt(len(x))]),
    ),
]


@pytest.mark.parametrize(("files", "pool"), POOLINGS)
def test_embed_follows_the_repo_also_after_a_save(files, pool, tmp_path):
    Bert.from_pretrained(copy_of("plain", tmp_path, files=files)).save_pretrained(tmp_path / "new")
    for folder in ("plain", "new"):
        model = Bert.from_pretrained(tmp_path / folder)
        vectors = model.embed(TEXTS)
        assert_allclose(vectors, [pool(x) for x in states("plain")], atol=3e-5)
        assert vectors.dtype == np.float32 and model.embed([]).shape == (0, vectors.shape[1])


def test_embed_keeps_the_order_over_many_batches_and_ignores_training_mode():
    model, picks = load("plain").train(), np.random.default_rng(0).integers(3, size=400)
    means = np.array([x.mean(0) for x in states("plain")])
    assert_allclose(model.embed(TEXTS[n] for n in picks), means[picks], atol=2e-5)
    assert model.training


def test_embed_puts_the_default_prompt_first(tmp_path):
    general = {"prompts": {"query": "ask "}, "default_prompt_name": "query"}
    files = sentence_files({"pooling_mode": "mean"})
    files["config_sentence_transformers.json"] = general
    model = Bert.from_pretrained(copy_of("plain", tmp_path, files=files))
    assert_array_equal(model.embed("me"), load("plain").embed("ask me"))


def test_long_texts_are_cut_and_counted(tmp_path, caplog):
    files = sentence_files({"pooling_mode": "mean"}, max_seq_length=5)
    model = Bert.from_pretrained(copy_of("labels", tmp_path, files=files))
    vectors = model.embed(["a b c", "a b c d", "a b c " * 99])
    assert_allclose(vectors[1:], vectors[[0, 0]], atol=1e-6)
    assert "Cut 2 of 3 texts to this model's length of 5 tokens" in caplog.text
    model.classify(["a " * 22, "a " * 23])
    assert "Cut 1 of 2 texts to this model's length of 24 tokens" in caplog.text


def test_a_module_that_we_lack_stops_only_embedding(tmp_path):
    files = sentence_files({"pooling_mode": "mean"}, "Dense")
    model = Bert.from_pretrained(copy_of("labels", tmp_path, files=files))
    assert model.classify(TEXTS) == load("labels").classify(TEXTS)
    with pytest.raises(ZeroPointError, match="Dense"):
        model.embed(TEXTS)


def test_a_push_keeps_the_pooling_and_the_cards_example_runs(hub, tmp_path, capsys):
    hub.log_in("me")
    files = sentence_files({"pooling_mode": "cls"}, "Normalize")
    for kind in KINDS:
        model = Bert.from_pretrained(copy_of(kind, tmp_path, files=files))
        model.push_to_hub(f"me/{kind}")
        card, scope = hub.files(f"me/{kind}")["README.md"].decode(), {}
        exec(card.split("```python")[1].split("```")[0], scope)
        assert capsys.readouterr().out and os.fspath(tmp_path) not in card
        assert_array_equal(scope["model"].embed(TEXTS), model.embed(TEXTS))


@pytest.mark.parametrize(
    ("kind", "call", "advice"),
    [
        ("words", lambda m: m.fill_mask("no <mask> here"), r"\[MASK\] once, and has it 0"),
        ("words", lambda m: m.fill_mask("[MASK] [MASK]"), "has it 2 times"),
        ("words", lambda m: m.fill_mask("a " * 30 + "[MASK]"), "Shorten"),
        ("words", lambda m: m.fill_mask("[MASK]", top_k=0), "top_k"),
        ("words", lambda m: m.classify("a"), "and label_column"),
        ("words", lambda m: m.generate("a", max_new_tokens=3), "fill_mask, embed or classify"),
        ("words", lambda m: m.chat([]), "ZeroPoint.from_pretrained"),
        ("labels", lambda m: m.fill_mask("[MASK]"), "Use embed or classify"),
        ("plain", lambda m: m.embed(["a", None]), "Text 2 must be a string"),
        ("plain", lambda m: m.embed({"text": "a"}), "list of strings"),
        ("plain", lambda m: m([[5] * 25]), "from 1 to 24"),
        ("plain", lambda m: m([[5]], [[0]]), "from 1 to 24"),
        ("plain", lambda m: m.set_labels("yes,no"), "at least two"),
        ("plain", lambda m: m.set_labels([1, "1"]), "more than once"),
    ],
)
def test_a_mistake_gets_advice(kind, call, advice):
    with pytest.raises(ZeroPointError, match=advice):
        call(load(kind))


def test_a_model_of_the_wrong_kind_names_the_right_one(base):
    with pytest.raises(ZeroPointError, match=r"Bert\.from_pretrained, and use fill_mask"):
        ZeroPoint.from_pretrained(REFERENCES / "words")
    with pytest.raises(ZeroPointError, match=r"ZeroPoint\.from_pretrained, and use generate"):
        Bert.from_pretrained(base)
    with pytest.raises(ZeroPointError, match=r"Bert\.from_pretrained"):
        ZeroPoint.from_pretrained(base).embed(TEXTS)
    with pytest.raises(ZeroPointError, match="and completion_column"):
        ZeroPoint.from_pretrained(base).finetune([{"text": "a"}], label_column="topic")
