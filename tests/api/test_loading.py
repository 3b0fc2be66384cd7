"""Loading gives the model that the files describe, or names what it leaves out."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from tests.tiny import PAIRS, change_json, random_ids, tiny_model
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.cli.commands import zeropoint

IDS = random_ids(1, 12)
REFERENCES = Path(__file__).parents[1] / "references"


def logits(source, **options):
    return ZeroPoint.from_pretrained(source, **options)(IDS).data


@pytest.fixture
def adapter(base, tmp_path, caplog):
    model = ZeroPoint.from_pretrained(base)
    model.finetune(PAIRS, lora=2, steps=2, lr=0.05)
    model.save_pretrained(tmp_path / "adapter")
    assert np.abs(model(IDS).data - logits(base)).max() > 0.1
    caplog.clear()
    return tmp_path / "adapter"


def test_an_adapter_in_the_folder_of_a_model_is_applied_to_it(base, adapter, tmp_path):
    expected, both = logits(adapter), base.rename(tmp_path / "both")
    for file in adapter.glob("adapter_*"):
        shutil.copy(file, both)
    model = ZeroPoint.from_pretrained(both)
    assert_array_equal(model(IDS).data, expected)
    model.merge_adapter()
    model.save_pretrained(both)
    assert_allclose(logits(both), expected, atol=1e-4)  # The adapter is not applied twice.


def test_an_adapter_with_a_config_beside_it_loads_on_its_base(base, adapter, caplog):
    expected = logits(adapter)
    shutil.copy(base / "config.json", adapter)
    change_json(adapter / "config.json", use_cache=False, dtype="float16")
    assert_array_equal(logits(adapter), expected)
    assert not caplog.text
    change_json(adapter / "config.json", rms_norm_eps=0.1)
    assert_array_equal(logits(adapter), expected)
    assert "differs from the base model's in rms_norm_eps." in caplog.text


def test_an_adapter_on_a_quantized_base_loads_on_the_original(base, adapter, hub):
    expected = logits(adapter)
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    hub.add_repo("them/tiny-bnb-4bit", {"config.json": json.dumps(config).encode()})
    hub.add_repo("them/tiny", base)
    change_json(adapter / "adapter_config.json", base_model_name_or_path="them/tiny-bnb-4bit")
    with pytest.raises(ZeroPointError, match=r"base model, them/tiny-bnb-4bit, was .* with base;"):
        ZeroPoint.from_pretrained(adapter)
    model = ZeroPoint.from_pretrained(adapter, base="them/tiny")
    assert_array_equal(model(IDS).data, expected)
    model.save_pretrained(adapter)
    assert_array_equal(logits(adapter), expected)


def test_commands_take_another_base(base, adapter, tmp_path):
    text = ZeroPoint.from_pretrained(adapter).generate("Say", max_new_tokens=5)
    moved, run = str(base.rename(tmp_path / "moved")), CliRunner().invoke
    assert "with --base" in run(zeropoint, ["info", str(adapter)]).stderr
    assert moved in run(zeropoint, ["info", str(adapter), "--base", moved]).stdout
    command = ["generate", str(adapter), "Say", "--max-new-tokens", "5", "--base", moved]
    assert text and text in run(zeropoint, command).stdout


def test_a_given_base_may_have_other_weights_and_needs_an_adapter(base, adapter, tmp_path, caplog):
    tiny_model(seed=1).save_pretrained(other := tmp_path / "other")
    assert not np.allclose(logits(adapter, base=other), logits(adapter), atol=0.1)
    assert "trained on other weights" in caplog.text
    with pytest.raises(ZeroPointError, match="base is for an adapter"):
        ZeroPoint.from_pretrained(base, base=other)


@pytest.mark.parametrize(
    ("values", "tensors"),
    [
        ({"target_modules": ["lm_head"]}, {"lm_head.lora_A.weight": (2, 32)}),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, {"lm_head.weight": (98, 32)}),
        ({}, {"model.embed_tokens.weight": (98, 32), "lm_head.weight": (98, 32)}),
        ({"trainable_token_indices": [3, 4]}, {}),
    ],
)
def test_an_adapter_for_the_vocabulary_is_refused_as_that(adapter, values, tensors):
    change_json(adapter / "adapter_config.json", **values)
    file = adapter / "adapter_model.safetensors"
    more = {f"base_model.model.{key}": np.ones(shape, "f4") for key, shape in tensors.items()}
    save_file(load_file(file) | more, file)
    with pytest.raises(ZeroPointError, match=r"embeddings or the output layer.*merge_and_unload"):
        ZeroPoint.from_pretrained(adapter)


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"attention_chunk_size": 4}, "attention_chunk_size"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ({"rope_parameters": {"rope_type": "default", "mscale": 2}}, "rope_parameters.mscale"),
        ({"an_option_of_next_year": False}, "an_option_of_next_year"),
    ],
)
def test_a_config_key_that_is_not_honoured_is_named(base, values, name, caplog):
    change_json(base / "config.json", **values)
    try:
        ZeroPoint.from_pretrained(base)
        said = caplog.text
    except ZeroPointError as error:
        said = str(error)
    assert name in said


def test_a_repos_own_generation_code_is_named(base, caplog):
    (base / "custom_generate").mkdir()
    (base / "custom_generate/generate.py").touch()
    ZeroPoint.from_pretrained(base)
    assert "doesn't run custom_generate" in caplog.text


def test_what_transformers_and_peft_and_we_write_loads_in_silence(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(REFERENCES)
    for mixer in ("slots", "window", "full"):
        tiny_model("zeropoint", mixer=mixer).save_pretrained(tmp_path / mixer)
    folders = [*tmp_path.iterdir(), *(file.parent for file in REFERENCES.rglob("*config.json"))]
    for folder in set(folders):
        ZeroPoint.from_pretrained(folder)
    assert len(set(folders)) > 10 and caplog.text == ""


def test_generation_keys_in_config_json_count_if_there_is_no_other_file(base):
    plain = ZeroPoint.from_pretrained(base)
    expected = plain.generate("Say", max_new_tokens=40, repetition_penalty=3.0)
    assert expected != plain.generate("Say", max_new_tokens=40)
    change_json(base / "config.json", repetition_penalty=3.0)
    assert ZeroPoint.from_pretrained(base).generate("Say", max_new_tokens=40) == expected
    (base / "generation_config.json").write_text("{}")
    assert ZeroPoint.from_pretrained(base).generation_config == {}


def test_a_keyword_of_another_library_gets_a_list_of_ours(base):
    with pytest.raises(ZeroPointError, match=r"no keyword device_map, torch_dtype. It has dtype, "):
        ZeroPoint.from_pretrained(base, torch_dtype="auto", device_map="cpu")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("source", ["me/tiny", "adapter"])
def test_a_loaded_model_can_be_copied(base, adapter, hub, source, duplicate, tmp_path):
    hub.add_repo("me/tiny", base)
    model = ZeroPoint.from_pretrained(adapter if source == "adapter" else source)
    messages = [{"role": "user", "content": "Hi"}]
    reply, expected = model.chat(messages, max_new_tokens=5), model(IDS).data
    twin = duplicate(model)
    assert twin.chat(messages, max_new_tokens=5) == reply
    twin.finetune(PAIRS, steps=1, lr=0.05, out=tmp_path / "run")
    assert not np.allclose(logits(tmp_path / "run"), expected, atol=0.01)
    assert_array_equal(model(IDS).data, expected)


def test_a_change_to_the_config_of_an_adapter_s_base_is_named(base, adapter, caplog):
    change_json(base / "config.json", use_cache=False, transformers_version="9")
    ZeroPoint.from_pretrained(adapter)
    assert not caplog.text
    change_json(base / "config.json", rms_norm_eps=0.1)
    ZeroPoint.from_pretrained(adapter)
    assert "trained with other values of rms_norm_eps than" in caplog.text


def test_an_adapter_s_weights_without_their_config_are_named(base, adapter, caplog):
    shutil.copy(adapter / "adapter_model.safetensors", base)
    ZeroPoint.from_pretrained(base)
    assert f"adapter_model.safetensors in {base} is not applied" in caplog.text


@pytest.mark.parametrize(
    ("key", "fitting", "contradicting"),
    [("layers_to_transform", list(range(9)), 0), ("exclude_modules", ["other"], ["q_proj"])],
)
def test_weights_that_an_adapter_s_config_leaves_out_are_named(
    adapter, key, fitting, contradicting, caplog
):
    for value in (fitting, contradicting):
        change_json(adapter / "adapter_config.json", **{key: value})
        ZeroPoint.from_pretrained(adapter)
        assert (f"{key} in adapter_config.json" in caplog.text) == (value == contradicting)


def test_a_revision_of_a_folder_is_named(base, caplog):
    ZeroPoint.from_pretrained(base, revision="v2")
    assert "the revision 'v2' is not used" in caplog.text


def test_a_generation_key_that_is_set_later_is_named_once(base, caplog):
    model = ZeroPoint.from_pretrained(base)
    model.generation_config["no_repeat_ngram_size"] = 2
    for _ in range(2):
        model.generate("Say", max_new_tokens=1)
    assert caplog.text.count("asks for no_repeat_ngram_size") == 1
