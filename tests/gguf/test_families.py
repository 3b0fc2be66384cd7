"""Each family against a file of llama.cpp's converter, and llama.cpp's own logits for it."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.gguf.configs import CONFIGS, FULL, LONGROPE, SLIDING, YARN
from tests.gguf.samples import REFERENCES, contents, rewrite, with_any_tokenizer
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.api.export import export

RUN = REFERENCES / "run"
IDS = np.random.default_rng(0).integers(40, size=(1, 24))
WIDE = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
# The converter joins these, and llama.cpp also takes them apart.
JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def random_model(name, **changes):
    config = CONFIGS[name] | {"initializer_range": 0.2} | changes
    return with_any_tokenizer(ZeroPoint.from_config(config, seed=0))


@pytest.mark.parametrize("name", CONFIGS)
def test_its_file_gives_llama_cpps_logits(name, caplog):
    expected = load_file(RUN / f"{name}.safetensors")
    logits = ZeroPoint.from_pretrained(RUN / f"{name}.gguf")(expected["ids"][None]).data[0]
    np.testing.assert_allclose(logits, expected["logits"], atol=5e-3)
    assert not caplog.text


@pytest.mark.parametrize("name", CONFIGS)
def test_we_write_the_converters_tensors(name, tmp_path):
    model = with_any_tokenizer(ZeroPoint.from_pretrained(RUN / f"{name}.gguf"))
    export(model, tmp_path / "a.gguf", "F32")
    ours = {key: x for key, (_, x) in contents(tmp_path / "a.gguf")[1].items()}
    for key, (_, theirs) in contents(RUN / f"{name}.gguf")[1].items():
        whole = next((x for x in JOINED if x in key), "")
        parts = [ours.pop(key.replace(whole, part)) for part in JOINED.get(whole, [""])]
        np.testing.assert_allclose(np.concatenate(parts), theirs, 1e-5, 1e-6, err_msg=key)
    assert not ours


@pytest.mark.parametrize("name", CONFIGS)
def test_we_write_the_converters_settings(name, tmp_path):
    export(random_model(name), tmp_path / "a.gguf")
    ours, theirs = contents(tmp_path / "a.gguf")[0], contents(RUN / f"{name}.gguf")[0]
    family = theirs["general.architecture"]
    assert family == ours["general.architecture"]
    keys = [key for key in theirs if key.startswith(family) and "vocab_size" not in key]
    expected = {key: theirs[key] for key in keys if not key.endswith("full_attention_interval")}
    assert {key: ours.get(key) for key in expected} == expected


PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.5}
WHOLE_LONGROPE = LONGROPE | {"partial_rotary_factor": 1, "original_max_position_embeddings": 16}
VARIANTS = [
    ("mistral", {"rope_parameters": YARN | {"attention_factor": 0.8}}),
    ("mistral", {"rope_parameters": PROPORTIONAL}),
    ("mistral", {"head_dim": 6, "rope_parameters": WHOLE_LONGROPE}),
    ("gemma3_text", {"sliding_window_pattern": 2, "final_logit_softcapping": None}),
    ("gemma3_text", {"num_hidden_layers": 2}),
    ("gemma3_text", {"sliding_window_pattern": 1}),
    ("gemma4_text", {"num_kv_shared_layers": 0, "final_logit_softcapping": None}),
    ("gemma4_text", {"attention_k_eq_v": False, "hidden_size_per_layer_input": 0}),
    ("gemma4_text", {"rope_parameters": {FULL: {"rope_type": "linear", "factor": 3}}}),
    ("qwen3_5_text", {"rope_parameters": None}),
]


@pytest.mark.parametrize(("name", "changes"), [(name, {}) for name in CONFIGS] + VARIANTS)
def test_a_model_comes_back_with_its_logits_and_can_be_saved(name, changes, tmp_path):
    export(model := random_model(name, **changes), tmp_path / "a.gguf", "F32")
    ZeroPoint.from_pretrained(tmp_path / "a.gguf").save_pretrained(tmp_path / "saved")
    back = ZeroPoint.from_pretrained(tmp_path / "saved")
    np.testing.assert_allclose(back(IDS).data, model(IDS).data, atol=1e-4)


def test_reordered_heads_keep_their_codes_unless_a_block_would_break(tmp_path):
    random_model("qwen3_5_text", **WIDE).save_pretrained(tmp_path / "wide", dtype="int4")
    export(
        model := ZeroPoint.from_pretrained(tmp_path / "wide"), out := tmp_path / "a.gguf", "Q4_0"
    )
    nets = [x.model.layers[0].linear_attn for x in (model, ZeroPoint.from_pretrained(out))]
    np.testing.assert_array_equal(*(net.out_proj.weight.data.unpack()[0] for net in nets))
    np.testing.assert_array_equal(*(np.asarray(net.out_proj.weight.data) for net in nets))
    narrow = random_model("qwen3_5_text", linear_key_head_dim=16, linear_value_head_dim=16)
    narrow.save_pretrained(tmp_path / "narrow", dtype="int4")
    with pytest.raises(ZeroPointError, match="linear_value_head_dim is no multiple of 32"):
        export(ZeroPoint.from_pretrained(tmp_path / "narrow"), out)
    export(narrow, out, "Q8_0")
    back = ZeroPoint.from_pretrained(out)
    np.testing.assert_allclose(back(IDS).data, narrow(IDS).data, atol=0.1)


def test_layers_that_only_draft_tokens_are_passed_over(tmp_path):
    path = shutil.copy(RUN / "qwen3_5_text.gguf", tmp_path)
    logits = ZeroPoint.from_pretrained(path)(IDS).data
    keys = {"block_count": 4, "nextn_predict_layers": 1}
    keys["attention.recurrent_layers"] = [True, False, True, False]
    draft = {"blk.3.nextn.enorm.weight": ("F32", np.ones(16, "f"))}
    rewrite(path, {f"qwen35.{key}": x for key, x in keys.items()}, draft)
    np.testing.assert_array_equal(ZeroPoint.from_pretrained(path)(IDS).data, logits)


@pytest.mark.parametrize(("name", "notice"), [("mistral", "no sliding"), ("phi3", "LongRoPE's")])
def test_where_llama_cpp_needs_a_short_context_a_notice_says_so(name, notice, tmp_path, caplog):
    export(model := random_model(name, sliding_window=24), tmp_path / "a.gguf", "F32")
    back = ZeroPoint.from_pretrained(tmp_path / "a.gguf")
    assert back.context == 24 and notice in caplog.text
    np.testing.assert_allclose(back(IDS).data, model(IDS).data, atol=1e-4)


LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        ("mistral", {"rope_parameters": YARN | {"beta_fast": 8}}, "beta_fast"),
        ("mistral", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ("smollm3", {"rope_parameters": LLAMA3}, "rope_type"),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 1]}, None),
        ("smollm3", {"no_rope_layer_interval": 2}, None),
        ("smollm3", {"mlp_bias": True}, None),
        ("phi3", {"head_dim": 16, "rope_parameters": None}, None),
        ("gemma3_text", {"query_pre_attn_scalar": 5}, None),
        ("gemma3_text", {"attention_bias": True}, None),
        ("gemma3_text", {"rope_parameters": {SLIDING: YARN}}, "rope_type"),
        ("lfm2", {"conv_bias": True}, None),
        ("lfm2", {"conv_L_cache": 1}, None),
        ("lfm2", {"layer_types": ["conv"] * 3}, None),
        ("qwen3_5_text", {"linear_value_head_dim": 8}, None),
        ("qwen3_5_text", {"layer_types": [FULL] * 3}, None),
        ("qwen3_5_text", {"rms_norm_eps": 0.01}, None),
        ("gemma4_text", {"layer_types": [FULL] * 4}, None),
        ("gemma4_text", {"vocab_size_per_layer_input": 50}, None),
        ("gemma4_text", {"layer_types": [FULL, SLIDING, SLIDING, FULL]}, "num_kv_shared_layers"),
        ("gemma4_text", {"rope_parameters": {FULL: YARN}}, "rope_type"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_named(name, changes, key, tmp_path):
    model = random_model(name, **changes)
    with pytest.raises(ZeroPointError, match=f"has {key or next(iter(changes))} = .* llama.cpp's"):
        export(model, tmp_path / "a.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("lfm2", "lfm2.attention.head_count_kv", [0, 1]),
        ("lfm2", "lfm2.attention.sliding_window", 8),
        ("lfm2", "lfm2.attention.causal", False),
        ("smollm3", "smollm3.rope.dimension_count", 2),
        ("phi3", "phi3.rope.scaling.factor", 2.0),
        ("gemma3_text", "gemma3.attention.key_length_swa", 8),
        ("gemma4_text", "gemma4.attention.sliding_window_pattern", [True] * 4),
        ("gemma4_text", "gemma4.attention.head_count_kv", [2, 1, 1, 1]),
        ("qwen3_5_text", "qwen35.nextn_predict_layers", 3),
    ],
)
def test_what_we_would_compute_differently_is_named(name, key, value, tmp_path):
    rewrite(path := shutil.copy(RUN / f"{name}.gguf", tmp_path), {key: value})
    with pytest.raises(ZeroPointError, match=f"has {key.partition('.')[2]} = "):
        ZeroPoint.from_pretrained(path)
