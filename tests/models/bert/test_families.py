"""Each family against what transformers computed, in scripts/record_encoder_references.py."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

from tests.models.bert.samples import REFERENCES, ROWS, TEXTS, copy_of, expected, load, read
from zeropoint import Bert, ZeroPointError

FAMILIES = ["roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert"]
MODELS = sorted(
    (family, path.parent.name)
    for family in FAMILIES
    for path in (REFERENCES / family).glob("*/config.json")
)


def results(model, record):
    output = model(record["input_ids"], record["attention_mask"]).data
    return output[record["attention_mask"]][::9] if output.ndim == 3 else output


@pytest.mark.parametrize(("family", "head"), MODELS)
def test_results_and_saved_files_match_transformers(family, head, tmp_path, caplog):
    model, record, theirs = load(f"{family}/{head}"), expected(family), REFERENCES / family / head
    assert caplog.text == ""
    assert_allclose(results(model, record), record[head], atol=3e-5)
    model.save_pretrained(tmp_path)
    saved, original = (load_file(folder / "model.safetensors") for folder in (tmp_path, theirs))
    assert saved.keys() == original.keys() and all((saved[k] == original[k]).all() for k in saved)
    ours = read(tmp_path / "config.json")
    assert ours["architectures"] == read(theirs / "config.json")["architectures"]
    assert ours["zeropoint_format"] == 2


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_match_transformers(family, recompute):
    model, record = load(f"{family}/labels"), expected(family)
    model.model.recompute = recompute
    logits = model(record["input_ids"], record["attention_mask"])
    logits.backward(np.cos(logits.data))
    for name, parameter in model.named_parameters():
        key = f"gradient.{model._spec.names.stored(name)}"
        assert_allclose(parameter.grad, record[key], atol=1e-4, rtol=1e-3, err_msg=key)


def test_the_first_modernbert_repos_spell_their_layers_and_rope_otherwise(tmp_path, caplog):
    old = {"layer_types": None, "rope_parameters": None, "local_rope_theta": 50}
    old |= {"global_attn_every_n_layers": 2, "layer_norm_eps": 1e-5}
    model, record = (
        Bert.from_pretrained(copy_of("modernbert/plain", tmp_path, old)),
        expected("modernbert"),
    )
    assert caplog.text == ""
    assert_allclose(results(model, record), record["plain"], atol=3e-5)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("roberta", {"pad_token_id": 143}),
        ("distilbert", {"n_heads": 3}),
        ("distilbert", {"activation": "relu"}),
        ("mpnet", {"relative_attention_num_buckets": 8}),
        ("modernbert", {"layer_types": ["full_attention"]}),
        ("modernbert", {"num_attention_heads": 8}),
        ("modernbert", {"classifier_pooling": "max"}),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(family, config, tmp_path):
    with pytest.raises(ZeroPointError, match=next(iter(config))):
        Bert.from_pretrained(copy_of(f"{family}/plain", tmp_path, config))


def test_a_family_that_we_lack_is_named_beside_ours(tmp_path):
    with pytest.raises(ZeroPointError, match="deberta-v2") as error:
        Bert.from_pretrained(copy_of("plain", tmp_path, {"model_type": "deberta-v2"}))
    assert all(family in str(error.value) for family in FAMILIES)


def test_positions_that_start_after_the_padding_shorten_the_context():
    for family, context in ("roberta", 142), ("mpnet", 142), ("distilbert", 144):
        model = load(f"{family}/plain")
        assert model.context == context and np.isfinite(model.embed("a " * 200)).all()


@pytest.mark.parametrize("family", ["roberta", "distilbert", "mpnet", "modernbert"])
@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("words", {"label_column": "topic", "lora": 2}),
        ("tags", {"label_column": "topic"}),
        ("words", {"lora": 2}),
        ("tags", {}),
    ],
)
def test_a_tuned_model_reloads(family, head, options, tmp_path):
    model, record = load(f"{family}/{head}"), expected(family)
    model.finetune(ROWS, out=tmp_path, steps=2, lr=0.01, val_fraction=0, **options)
    again = Bert.from_pretrained(tmp_path)
    assert_array_equal(results(again, record), results(model, record))
    assert again.labels == (["fruit", "pet", "sky"] if "label_column" in options else None)


def test_modernberts_classifier_starts_from_the_head_for_masked_words():
    stored = load_file(REFERENCES / "modernbert/words/model.safetensors")
    model = load("modernbert/words", labels=["a", "b"])
    assert_array_equal(model.pooler.transform.dense_proj.weight.data, stored["head.dense.weight"])


def test_an_adapter_that_would_lose_its_new_head_is_refused():
    with pytest.raises(ZeroPointError, match="couldn't hold a new one"):
        load("roberta/plain").finetune(ROWS, lora=2)


@pytest.mark.parametrize("family", FAMILIES)
def test_int8_stays_close(family):
    exact, rounded = (load(f"{family}/words", dtype=x).embed(TEXTS) for x in ("float32", "int8"))
    assert 0 < abs(exact - rounded).max() < 0.05
