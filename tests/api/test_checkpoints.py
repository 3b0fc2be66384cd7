import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from tests.tiny import PAIRS, change_json, random_ids, tiny_model
from zeropoint import ZeroPoint, ZeroPointError, load_optimizer, optim
from zeropoint.base import machine
from zeropoint.kernels.dispatch import using_backend

IDS = random_ids(1, 12)
EMBEDDING, NORM = "model.embed_tokens.weight", "model.norm.weight"


def change_tensors(path, change):
    tensors = load_file(path)
    save_file({k: v for k, v in (tensors | change(tensors)).items() if v is not None}, path)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "mamba"}, 'model_type = "mamba".*"llama"'),
        ({"model_type": None}, "must give model_type"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "linear"}}, "must give factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"hidden_size": "32"}, "whole number"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "missing: model.layers.2"),
        ({"num_hidden_layers": 1}, "unexpected: model.layers.1"),
        ({"vocab_size": 97}, r"embed_tokens.weight is \(96, 32\), not \(97, 32\)"),
        ({"vocab_size": 2**31 - 1, "hidden_size": 2**20}, "needs at least .* of memory"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"zeropoint_format": 3}, "Upgrade"),
    ],
)
def test_a_config_that_cannot_be_honoured(base, values, message):
    change_json(base / "config.json", **values)
    with pytest.raises(ZeroPointError, match=message):
        ZeroPoint.from_pretrained(base)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "model.safetensors"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS"),
        (lambda path: path.rename(path.with_name("pytorch_model.bin")), "pickle"),
        (lambda path: path.with_name("config.json").unlink(), "Found there: .*model.safetensors"),
        (lambda path: change_tensors(path, lambda t: {NORM: None}), f"missing: {NORM}"),
        (lambda path: change_tensors(path, lambda t: {NORM: t[NORM].astype("i1")}), "as int8"),
    ],
)
def test_damaged_weights(base, damage, message):
    damage(base / "model.safetensors")
    with pytest.raises(ZeroPointError, match=message):
        ZeroPoint.from_pretrained(base)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_download(base, hub, monkeypatch):
    hub.add_repo("me/tiny", base)
    monkeypatch.setattr(machine, "free_memory", lambda: 50_000)
    with pytest.raises(ZeroPointError, match=r"50 kB is free. Try dtype int8"):
        ZeroPoint.from_pretrained("me/tiny", dtype="float32")
    assert not any("safetensors" in str(request) for request in hub.requests)
    assert ZeroPoint.from_pretrained("me/tiny", dtype="int8").lm_head.weight.dtype == np.int8


def test_bf16_values_are_exact_and_stay_narrow_only_for_the_kernels(base, backend):
    values = np.resize([1.0, -2.5, 131072.0], (96, 32))
    change_tensors(
        base / "model.safetensors", lambda t: {EMBEDDING: values.astype(ml_dtypes.bfloat16)}
    )
    model = ZeroPoint.from_pretrained(base)
    np.testing.assert_array_equal(model.state_dict()[EMBEDDING], values)
    assert model.model.embed_tokens.weight.dtype.itemsize == {"numpy": 4, "numba": 2}[backend]
    with pytest.raises(ZeroPointError, match="too large for float16"):
        model.save_pretrained(base, dtype="float16")


@pytest.mark.parametrize(
    ("change", "stays_tied"),
    [
        (lambda t: {"lm_head.weight": t[EMBEDDING]}, True),
        (lambda t: {"lm_head.weight": t[EMBEDDING], EMBEDDING: None}, True),
        (lambda t: {}, False),
    ],
)
def test_a_tied_config_with_a_stored_head(base, change, stays_tied):
    change_json(base / "config.json", tie_word_embeddings=True)
    change_tensors(base / "model.safetensors", change)
    model = ZeroPoint.from_pretrained(base)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == stays_tied
    assert np.array_equal(
        model.lm_head.weight, load_file(base / "model.safetensors")["lm_head.weight"]
    )


def test_gpt2_as_first_published_has_no_prefix_and_stores_its_mask(tmp_path):
    model, path = tiny_model("gpt2"), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    tensors = {key.removeprefix("transformer."): x for key, x in load_file(path).items()}
    save_file(tensors | {"h.0.attn.bias": np.ones((1, 1, 4, 4), bool)}, path)
    np.testing.assert_array_equal(ZeroPoint.from_pretrained(tmp_path)(IDS).data, model(IDS).data)


def test_saving_over_the_loaded_folder_loses_no_precision(base):
    ZeroPoint.from_pretrained(base).save_pretrained(base, dtype="bfloat16", max_shard_size="20KB")
    model = ZeroPoint.from_pretrained(base)
    model.finetune(PAIRS, steps=1)
    model.save_pretrained(base)
    np.testing.assert_equal(ZeroPoint.from_pretrained(base).state_dict(), model.state_dict())
    assert [path.name for path in base.glob("model*")] == ["model.safetensors"]
    assert safe_open(base / "model.safetensors", "np").metadata() == {"format": "pt"}


def test_an_optimizer_comes_back_from_the_hub_bound_by_name(hub):
    def step(model, optimizer):
        model.loss(IDS).backward()
        optimizer.step()
        optimizer.zero_grad()

    hub.log_in()
    model = tiny_model()
    optimizer = optim.AdamW(model.parameters()[::-1], lr=0.01, weight_decay=0.1)
    step(model, optimizer)
    model.push_to_hub("me/tiny", optimizer=optimizer)
    again = ZeroPoint.from_pretrained("me/tiny")
    assert not any("resolve" in str(r) and "optimizer" in str(r) for r in hub.requests)
    step(model, optimizer)
    step(again, load_optimizer("me/tiny", again))
    np.testing.assert_equal(again.state_dict(), model.state_dict())
    with pytest.raises(ZeroPointError, match=r"mlp.down_proj.weight is \(32, 64\), not \(32, 8\)"):
        load_optimizer("me/tiny", tiny_model(intermediate_size=8))
    with pytest.raises(ZeroPointError, match=r"has no lm_head.weight"):
        load_optimizer("me/tiny", tiny_model(tie_word_embeddings=True))


@pytest.fixture
def adapter(base, tmp_path):
    ZeroPoint.from_pretrained(base).finetune(PAIRS, out=tmp_path / "adapter", lora=2, steps=1)
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    "values",
    [
        {"use_dora": True},
        {"rank_pattern": {"q_proj": 4}},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"base_model_name_or_path": None},
    ],
)
def test_an_adapter_that_cannot_be_honoured(adapter, values):
    change_json(adapter / "adapter_config.json", **values)
    with pytest.raises(ZeroPointError, match=next(iter(values))):
        ZeroPoint.from_pretrained(adapter)


@pytest.mark.parametrize("wrong", ["model.layers.0.mlp.up_proj", "base_model.model.model.norm"])
def test_unmatched_adapter_weights_are_listed(adapter, wrong):
    key = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
    change_tensors(
        adapter / "adapter_model.safetensors",
        lambda t: {key: None, f"{wrong}.lora_A.weight": t[key]},
    )
    with pytest.raises(ZeroPointError, match=f"missing: {key}; unexpected: {wrong}"):
        ZeroPoint.from_pretrained(adapter)


def test_an_adapter_refuses_a_base_that_has_changed(adapter, base):
    tiny_model(seed=1).save_pretrained(base)
    with pytest.raises(ZeroPointError, match="trained on other weights"):
        ZeroPoint.from_pretrained(adapter)


def test_a_slot_models_adapter_keeps_its_slots_and_a_merge_thaws_only_what_it_froze(tmp_path):
    tiny_model("zeropoint").save_pretrained(tmp_path / "base")
    model = ZeroPoint.from_pretrained(tmp_path / "base", num_slots=4)
    trainable = [parameter.requires_grad for parameter in model.parameters()]
    model.finetune(PAIRS, out=tmp_path / "run", lora=2, steps=1)
    assert ZeroPoint.from_pretrained(tmp_path / "run").config["num_slots"] == 4
    model.merge_adapter()
    assert [p.requires_grad for p in model.parameters()] == trainable and not all(trainable)


def test_a_save_loses_neither_the_only_tokenizer_nor_a_projects_config(base):
    model = ZeroPoint.from_pretrained(base)
    model.tokenizer = None
    model.save_pretrained(base)
    assert ZeroPoint.from_pretrained(base).tokenizer.chat_template
    (base / "config.json").write_text('{"database": "mine"}')
    with pytest.raises(ZeroPointError, match="not a model's"):
        model.save_pretrained(base)


def test_an_adapter_never_names_a_base_that_has_other_weights(base, tmp_path):
    model = ZeroPoint.from_pretrained(base)
    model.finetune(PAIRS, steps=1)
    with pytest.raises(ZeroPointError, match="not stored anywhere"):
        model.finetune(PAIRS, out=tmp_path / "run", lora=2, steps=1)
    model.save_pretrained(tmp_path / "tuned")
    model.finetune(PAIRS, out=tmp_path / "run", lora=2, steps=1)
    np.testing.assert_array_equal(
        ZeroPoint.from_pretrained(tmp_path / "run")(IDS).data, model(IDS).data
    )


def test_numpy_holds_short_rows_by_columns_until_they_are_trained(base):
    with using_backend("numpy"):
        model, ids = ZeroPoint.from_pretrained(base), random_ids(1, 9)
        fused = model.model.layers[0].mlp._gate_and_up
        assert fused.weight().data.flags.f_contiguous
        np.testing.assert_allclose(model(ids).data, tiny_model()(ids).data, atol=1e-4)
        model.finetune(PAIRS, steps=1)
        assert fused.weight().data.flags.c_contiguous
