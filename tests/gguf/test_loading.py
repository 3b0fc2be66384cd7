import json
import pickle
import shutil
import struct
import sys

import gguf
import numpy as np
import pytest

from tests.frozen.record import stop_after
from tests.gguf.samples import HELLO, command, contents, exportable, random_blocks, rewrite
from tests.tiny import PAIRS, random_ids
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.api import checkpoint
from zeropoint.api.export import export
from zeropoint.gguf.blocks import BLOCK_TYPES, decode

IDS = random_ids(1, 9)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_each_block_type_has_the_values_that_the_gguf_package_gives(kind):
    data, theirs = random_blocks(kind, 21, 512), gguf.GGMLQuantizationType[kind]
    matrix, expected = (
        decode(data, kind, gguf.GGML_QUANT_SIZES[theirs][1]),
        gguf.dequantize(data, theirs),
    )
    np.testing.assert_allclose(np.asarray(matrix), expected, 0, 2e-7 * np.abs(expected).max())
    assert matrix.bits == BLOCK_TYPES[kind].bits and len(np.unique(expected)) > 500


@pytest.fixture
def mix(tmp_path):
    """A model with the types of Q4_K_M."""
    model = exportable(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    export(model, path := tmp_path / "mix.gguf")
    kinds = {"attn_v": "Q6_K", "ffn_down": "Q6_K", "attn_output": "Q5_0"}
    tensors = {}
    for seed, (name, (_, values)) in enumerate(contents(path)[1].items()):
        if values.ndim == 2:
            kind = kinds.get(name.split(".")[-2], "Q4_K")
            tensors[name] = kind, random_blocks(kind, *values.shape, seed)
    rewrite(path, tensors=tensors)
    return path


def test_a_k_mix_stays_quantized_and_is_saved_so(mix, tmp_path, caplog):
    model, wide = ZeroPoint.from_pretrained(mix), ZeroPoint.from_pretrained(mix, dtype="float32")
    attention = model.model.layers[0].self_attn
    assert (attention.q_proj.weight.dtype.name, attention.v_proj.weight.dtype.name) == (
        "int4",
        "int8",
    )
    logits, exact = model(IDS).data, wide(IDS).data
    assert np.abs(logits - exact).max() < 0.05 * np.abs(exact).max()
    model.save_pretrained(tmp_path / "saved")
    for copy in ZeroPoint.from_pretrained(tmp_path / "saved"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(copy(IDS).data, logits)
    assert export(model, tmp_path / "again.gguf") == "F16" and not caplog.text
    export(model, tmp_path / "again.gguf", "Q4_0")
    assert "rounded a second time" in caplog.text


def test_a_type_with_no_integer_grid_is_widened_with_a_notice(mix, caplog):
    data = random_blocks("IQ2_XS", 256, 256)
    rewrite(mix, tensors={"blk.0.ffn_up.weight": ("IQ2_XS", data)})
    weight = ZeroPoint.from_pretrained(mix).model.layers[0].mlp.up_proj.weight
    np.testing.assert_array_equal(weight, gguf.dequantize(data, gguf.GGMLQuantizationType.IQ2_XS))
    assert "IQ2_XS, which ZeroPoint holds as float32" in caplog.text


def test_it_is_found_by_path_by_name_or_as_the_only_model(file, hub, tmp_path):
    reply = ZeroPoint.from_pretrained(file).chat(HELLO, max_new_tokens=4)
    hub.add_repo("them/two", dict.fromkeys(["a.gguf", "q/b.gguf", "c.gguf"], file.read_bytes()))
    blob = shutil.copy(file, tmp_path / "sha256-0123")
    for source, name in (tmp_path, None), (blob, None), ("them/two", "q/b.gguf"):
        assert (
            ZeroPoint.from_pretrained(source, gguf_file=name).chat(HELLO, max_new_tokens=4) == reply
        )
    assert "(auto)" in command("info", "them/two", "--gguf-file", "q/b.gguf")
    assert "a.gguf, c.gguf. Name one with --gguf-file" in command(
        "info", "them/two", succeeds=False
    )
    with pytest.raises(ZeroPointError, match=r"has no d\.gguf"):
        ZeroPoint.from_pretrained("them/two", gguf_file="d.gguf")
    with pytest.raises(ZeroPointError, match=r"There is no file them/two/a\.gguf"):
        ZeroPoint.from_pretrained("them/two/a.gguf")
    hub.go_offline()
    assert ZeroPoint.from_pretrained("them/two", gguf_file="q/b.gguf").context == 2048


@pytest.mark.parametrize("place", ["disk", "hub"])
def test_an_adapter_on_it_saves_reloads_and_resumes(place, hub, tmp_path):
    export(exportable(), path := tmp_path / "q4.gguf", "Q4_0")
    hub.add_repo("them/two", dict.fromkeys(["a.gguf", "b.gguf"], path.read_bytes()))
    where = {"source": path} if place == "disk" else {"source": "them/two", "gguf_file": "b.gguf"}
    model, run = ZeroPoint.from_pretrained(**where), tmp_path / "run"
    history = model.finetune(PAIRS, out=run, lora=2, steps=4, save_every=2)
    for base in {}, {"base": "them/two", "gguf_file": "a.gguf"}:
        loaded = ZeroPoint.from_pretrained(run, **base)
        np.testing.assert_array_equal(loaded(IDS).data, model(IDS).data)
    notes = json.loads((run / "adapter_base.json").read_text())
    assert notes["zeropoint_format"] == 2 and "PeftModel" not in (run / "README.md").read_text()
    stop_after(run, 2)
    resumed = ZeroPoint.from_pretrained(**where).finetune(PAIRS, out=run, resume=True, lora=2)
    assert [row["loss"] for row in resumed] == [row["loss"] for row in history]


def test_a_file_cut_anywhere_is_called_truncated(file):
    whole = file.read_bytes()
    for size in [0, 3, 10, 30, *range(100, 12000, 701), len(whole) // 2, len(whole) - 1]:
        file.write_bytes(whole[:size])
        with pytest.raises(ZeroPointError, match=r"tiny\.gguf is truncated"):
            ZeroPoint.from_pretrained(file)


def patch(path, after, skip, new):
    data = bytearray(path.read_bytes())
    at = data.index(after) + len(after) + skip
    data[at : at + len(new)] = new
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("after", "skip", "new", "message"),
    [
        (b"", 0, b"<html>", "not a GGUF file"),
        (b"GGUF", 0, b"\x09", "GGUF version 9"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "more than 50,000 tensors"),
        (b"ggml.token_type", 8, struct.pack("<Q", 2**60), "more than 5,000,000 values"),
        (b"ggml.tokens", 16, struct.pack("<Q", 2**63), "truncated or damaged"),
        (b"token_embd.weight", 20, b"\xc8", "unknown type, number 200"),
        (b"token_embd.weight", 20, b"\x18", r"unknown type, I8 \(token_embd"),
        (b"token_embd.weight", 4, struct.pack("<Q", 2**62), "truncated or damaged"),
        (b"token_embd.weight", 4, struct.pack("<Q", 0), "token_embd.weight is empty"),
        (b"token_embd.weight", 24, b"\x20", "damaged: token_embd.weight begins at byte"),
        (b"token_embd.weight", 20, b"\x02", "damaged: .* begins at byte"),
    ],
)
def test_a_damaged_header_names_its_fault(after, skip, new, message, file):
    patch(file, after, skip, new)
    with pytest.raises(ZeroPointError, match=message):
        ZeroPoint.from_pretrained(file)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"tokenizer.ggml.model": "rwkv"}, {}, "unknown tokenizer, 'rwkv'"),
        ({"tokenizer.ggml.pre": "novel"}, {}, "unknown tokenizer, gpt2 with the pre-tokenizer 'no"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "token_type in .* is damaged"),
        ({"tokenizer.ggml.eos_token_id": 999}, {}, "eos_token_id = 999"),
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'. ZeroPoint reads llama"),
        ({"general.type": "adapter"}, {}, "holds no model"),
        ({"split.count": 2}, {}, "part of a split model"),
        ({"llama.expert_count": 8}, {}, "mixture of experts"),
        ({"llama.block_count": None}, {}, "must give block_count"),
        ({"llama.rope.scaling.type": "novel"}, {}, "rope.scaling.type"),
        ({}, {"blk.1.ffn_up.weight": None}, r"missing: model\.layers\.1\.mlp\.up_proj"),
        ({}, {"blk.0.extra.weight": ("F32", np.ones(2, "f"))}, r"unexpected: blk\.0\.extra"),
    ],
)
def test_what_we_would_misread_is_refused(keys, tensors, message, file):
    rewrite(file, keys, tensors)
    with pytest.raises(ZeroPointError, match=message):
        ZeroPoint.from_pretrained(file)


def test_an_unknown_setting_is_named(file, caplog):
    rewrite(file, {"llama.attention.novelty": 2.0})
    ZeroPoint.from_pretrained(file)
    assert "doesn't use attention.novelty" in caplog.text


def test_a_file_that_is_replaced_during_the_load_is_noticed(file):
    found = checkpoint.find(file)
    export(exportable(seed=1), file)
    with pytest.raises(ZeroPointError, match="replaced while it was being read"):
        ZeroPoint._load(found, "auto", None)


def test_without_the_package_the_extra_is_named(file, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("zeropoint.gguf.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ZeroPointError, match="Install the `gguf` extra"):
        ZeroPoint.from_pretrained(file)
