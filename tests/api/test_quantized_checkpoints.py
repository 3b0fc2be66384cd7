"""Checkpoints in int8 and int4: they load as they were held, and nothing is rounded unannounced."""

import json
import pickle
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.models.bert import samples
from tests.tiny import PAIRS, change_json, random_ids, tiny_model
from zeropoint import Bert, ZeroPoint, ZeroPointError
from zeropoint.kernels.dispatch import using_backend
from zeropoint.kernels.formats import QuantizedMatrix

IDS = random_ids(1, 9)


@pytest.fixture(autouse=True)
def without_compiling():
    with using_backend("numpy"):
        yield


def stored(model):
    """Every array that the model holds, as it holds it."""
    return {
        (name, part): (array.dtype, array.tobytes())
        for name, weight in model.named_parameters()
        for part, array in getattr(weight.data, "arrays", lambda x=weight.data: {"": x})().items()
    }


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("model_type", ["llama", "qwen2", "gpt2", "zeropoint"])
def test_it_loads_as_the_model_that_loading_rounds(model_type, dtype, tmp_path, caplog):
    (wide := tiny_model(model_type)).save_pretrained(tmp_path / "wide")
    wide.save_pretrained(tmp_path / "narrow", dtype=dtype, max_shard_size=9000)
    rounded = ZeroPoint.from_pretrained(tmp_path / "wide", dtype=dtype)
    for asked in "auto", dtype, "int8":
        loaded = ZeroPoint.from_pretrained(tmp_path / "narrow", dtype=asked)
        assert stored(loaded) == stored(rounded)
    np.testing.assert_array_equal(loaded(IDS).data, rounded(IDS).data)
    assert stored(pickle.loads(pickle.dumps(loaded))) == stored(rounded) and not caplog.text
    config = json.loads((tmp_path / "narrow/config.json").read_text())
    assert (config["zeropoint_format"], config["quantization_config"]["dtype"]) == (2, dtype)


def test_an_encoder_is_saved_quantized_too(tmp_path):
    samples.load("plain").save_pretrained(tmp_path, dtype="int8")
    rounded = Bert.from_pretrained(samples.REFERENCES / "plain", dtype="int8")
    assert stored(Bert.from_pretrained(tmp_path)) == stored(rounded)


def test_mixed_formats_are_saved_as_they_are(base, tmp_path):
    model, rng = ZeroPoint.from_pretrained(base, dtype="int4"), np.random.default_rng(0)
    weight = model.model.layers[0].self_attn.v_proj.weight
    scales, offsets = rng.normal(0, 0.01, (2, len(weight), 2)).astype(np.float32)
    weight.data = QuantizedMatrix.pack(rng.integers(-99, 99, weight.shape), scales, offsets)
    for dtype in None, "int4", "int8":
        model.save_pretrained(tmp_path / "mixed", dtype=dtype)
        assert stored(ZeroPoint.from_pretrained(tmp_path / "mixed")) == stored(model)
    assert "model.layers.0.self_attn.v_proj.weight.offsets" in load_file(
        tmp_path / "mixed/model.safetensors"
    )


def test_loading_copies_no_matrix_and_every_line_of_codes_is_aligned(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128}
    tiny_model(**sizes).save_pretrained(tmp_path, dtype="int8")
    ZeroPoint.from_pretrained(tmp_path)  # Imports take memory too.
    tracemalloc.start()
    model = ZeroPoint.from_pretrained(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * (tmp_path / "model.safetensors").stat().st_size
    assert {p.data.codes.ctypes.data % 64 for p in model.parameters() if p._quantizable} == {0}


def test_saving_over_the_mapped_file_leaves_the_model_as_it_was(base):
    ZeroPoint.from_pretrained(base).save_pretrained(base, dtype="int4")
    before = stored(model := ZeroPoint.from_pretrained(base))
    tiny_model(seed=1).save_pretrained(base, dtype="int4")
    assert stored(model) == before != stored(ZeroPoint.from_pretrained(base))


def test_without_a_dtype_only_a_model_rounded_to_int8_on_loading_is_saved_in_floats(base, tmp_path):
    def saved(model):
        model.save_pretrained(tmp_path / "saved")
        config = json.loads((tmp_path / "saved/config.json").read_text())
        return config["zeropoint_format"], config.get("quantization_config", config)["dtype"]

    assert saved(ZeroPoint.from_pretrained(base, dtype="int8")) == (1, "float32")
    assert saved(ZeroPoint.from_pretrained(base, dtype="int4")) == (2, "int4")
    ZeroPoint.from_pretrained(base).save_pretrained(base, dtype="int8")
    assert saved(ZeroPoint.from_pretrained(base)) == (2, "int8")
    assert saved(ZeroPoint.from_pretrained(base, dtype="float32")) == (1, "float32")


def test_a_second_rounding_is_named(base, tmp_path, caplog):
    ZeroPoint.from_pretrained(base).save_pretrained(base, dtype="int8")
    ZeroPoint.from_pretrained(base, dtype="float32")
    assert not caplog.text
    ZeroPoint.from_pretrained(base, dtype="int4")
    ZeroPoint.from_pretrained(base).save_pretrained(tmp_path / "again", dtype="int4")
    assert caplog.text.count("int4 rounds it a second time") == 2


def test_it_is_pushed_and_loaded_from_the_hub(base, hub):
    hub.log_in("me")
    ZeroPoint.from_pretrained(base).push_to_hub("me/small", dtype="int4")
    loaded = ZeroPoint.from_pretrained("me/small")
    assert stored(loaded) == stored(ZeroPoint.from_pretrained(base, dtype="int4"))
    loaded.push_to_hub("me/copy")
    assert hub.files("me/copy")["model.safetensors"] == hub.files("me/small")["model.safetensors"]


def test_an_adapter_on_it_reloads_and_knows_its_base(base, tmp_path):
    ZeroPoint.from_pretrained(base).save_pretrained(base, dtype="int4")
    model = ZeroPoint.from_pretrained(base)
    model.finetune(PAIRS, out=tmp_path / "run", lora=2, steps=2)
    assert stored(ZeroPoint.from_pretrained(tmp_path / "run")) == stored(model)
    ZeroPoint.from_pretrained(tmp_path / "run", dtype="float32")
    with pytest.raises(ZeroPointError, match="For int4, merge it first"):
        model.save_pretrained(tmp_path / "both", dtype="int4")
    tiny_model(seed=1).save_pretrained(base, dtype="int4")
    with pytest.raises(ZeroPointError, match="trained on other weights"):
        ZeroPoint.from_pretrained(tmp_path / "run")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"[96, 32]", b"[96, 64]", "is not a quantized matrix of shape"),
        (b"[96, 32]", b"[95, 32]", r"is \(95, 32\), not \(96, 32\)"),
        (b"[96, 32]", b"[96, {}]", "damaged"),
        (b"tokens.weight.scales", b"tokens.weight.scalez", "damaged"),
        (b"zeropoint_quantized", b"zeropoint_quantizes", "don't match"),
    ],
)
def test_a_damaged_header_is_refused(old, new, message, base):
    ZeroPoint.from_pretrained(base).save_pretrained(base, dtype="int4")
    file = base / "model.safetensors"
    file.write_bytes(file.read_bytes().replace(old, new, 1))
    with pytest.raises(ZeroPointError, match=message):
        ZeroPoint.from_pretrained(base)


def test_values_that_no_scale_can_hold_are_refused(tmp_path):
    (model := tiny_model()).model.layers[0].mlp.up_proj.weight.data[0, 0] = np.nan
    with pytest.raises(ZeroPointError, match=r"up_proj\.weight has values that are NaN"):
        model.save_pretrained(tmp_path / "out", dtype="int4")
    assert not list(tmp_path.iterdir())


def test_another_librarys_quantization_is_still_refused(base):
    change_json(base / "config.json", quantization_config={"quant_method": "zeropoint", "bits": 3})
    with pytest.raises(ZeroPointError, match="quantization_config"):
        ZeroPoint.from_pretrained(base)
