"""Files that other libraries wrote, and using one model from several places."""

import copy
import json
import pickle
import threading

import pytest
from numpy.testing import assert_array_equal

from tests.models.bert.samples import KINDS, REFERENCES, TEXTS, copy_of, load, output, read
from zeropoint import Bert, ZeroPointError

MODULES = ["base.modules.Transformer", "modules.Pooling", "base.modules.Normalize"]
TEXT_OUTPUT = {"method": "forward", "method_output_name": "last_hidden_state"}


def version_6(folder, changes=None):
    """A repo as sentence-transformers 6 saves it, with changes to the keys of its files."""
    paths = zip(MODULES, ["", "1_Pooling", "2_Normalize"], strict=True)
    files = {
        "modules.json": [{"type": f"sentence_transformers.{m}", "path": p} for m, p in paths],
        "1_Pooling/config.json": {"embedding_dimension": 16, "pooling_mode": "mean"},
        "2_Normalize/config.json": {"module_input_name": "sentence_embedding"},
        "sentence_bert_config.json": {
            "transformer_task": "feature-extraction",
            "modality_config": {"text": TEXT_OUTPUT},
            "module_output_name": "token_embeddings",
        },
        "config_sentence_transformers.json": {
            "model_type": "SentenceTransformer",
            "prompts": {"query": "", "document": ""},
            "similarity_fn_name": "cosine",
        },
        "tokenizer_config.json": {"model_max_length": 10**30},
    }
    for name, values in (changes or {}).items():
        files[name] |= values
    return copy_of("plain", folder, files=files)


def test_the_length_and_width_of_sentence_transformers_6_hold_also_after_a_save(tmp_path, caplog):
    changes = {
        "tokenizer_config.json": {"model_max_length": 5},
        "config_sentence_transformers.json": {"truncate_dim": 6},
    }
    whole = Bert.from_pretrained(version_6(tmp_path / "whole"))
    model = Bert.from_pretrained(version_6(tmp_path, changes))
    model.save_pretrained(tmp_path / "copy")
    assert caplog.text == ""
    for each in (model, Bert.from_pretrained(tmp_path / "copy")):
        assert_array_equal(each.embed("a b c d e"), whole.embed("a b c")[:, :6])
        assert each.embed([]).shape == (0, 6)


@pytest.mark.parametrize(
    ("file", "values"),
    [
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 4}}}),
        ("sentence_bert_config.json", {"modality_config": {"message": TEXT_OUTPUT}}),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}),
        ("1_Pooling/config.json", {"an_option_of_next_year": 1}),
    ],
)
def test_a_key_of_those_files_that_is_not_honoured_is_named(file, values, tmp_path, caplog):
    model = Bert.from_pretrained(version_6(tmp_path, {file: values}))
    try:
        model.embed(TEXTS)
        said = caplog.text
    except ZeroPointError as error:
        said = str(error)
    assert next(iter(values)) in said and file in said


def test_what_transformers_and_peft_write_loads_in_silence(monkeypatch, caplog):
    monkeypatch.chdir(REFERENCES)
    assert all(load(f"{kind}/{part}") for kind in KINDS for part in ("", "adapter"))
    assert caplog.text == ""


def test_a_config_beside_an_adapter_gives_its_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = copy_of("labels", tmp_path)
    config = read(folder / "config.json") | {"id2label": dict(enumerate("xyz")), "label2id": None}
    expected = output(Bert.from_pretrained(folder / "adapter"))
    (folder / "adapter/config.json").write_text(json.dumps(config))
    model = Bert.from_pretrained(folder / "adapter")
    assert model.labels == ["x", "y", "z"]
    assert_array_equal(output(model), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_loaded_model_can_be_copied(duplicate, hub, tmp_path):
    hub.add_repo("me/bert", version_6(tmp_path))
    for model in (Bert.from_pretrained("me/bert"), load("words"), load("labels")):
        vectors = model.embed(TEXTS)
        assert_array_equal(duplicate(model).embed(TEXTS), vectors)
        assert_array_equal(output(duplicate(model)), output(model))


@pytest.mark.parametrize(
    ("kind", "call"), [("plain", "embed"), ("labels", "classify"), ("words", "fill_mask")]
)
def test_another_thread_keeps_its_mode_during_a_call(kind, call):
    model, seen = load(kind).train(), []
    layer = model.model.layers[0]

    def look(*arguments):
        other = threading.Thread(target=lambda: seen.append(layer.training))
        other.start()
        other.join()
        seen.append(layer.training)
        return type(layer).forward(layer, *arguments)

    layer.forward = look
    getattr(model, call)(TEXTS[0])
    assert seen == [True, False]
