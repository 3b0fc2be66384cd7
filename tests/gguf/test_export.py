import shutil

import numpy as np
import pytest

from tests.gguf.samples import HELLO, command, contents, exportable
from tests.text import small_tokenizers
from tests.tiny import PAIRS, random_ids, tiny_model
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.api.export import export

IDS = random_ids(1, 9)


@pytest.fixture
def base(tmp_path):
    exportable().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def values(model):
    return {name: np.asarray(weight, np.float32) for name, weight in model.named_parameters()}


def kinds(path):
    return {name: kind for name, (kind, _) in contents(path)[1].items()}


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "gpt2"])
def test_an_int4_model_is_written_with_no_second_rounding(model_type, tmp_path, caplog):
    sizes = {"head_dim": 8} if model_type == "qwen3" else {}
    exportable(model_type, **sizes).save_pretrained(tmp_path / "int4", dtype="int4")
    out = tmp_path / "a.gguf"
    assert "Q4_0" in command("export", tmp_path / "int4", "--out", out)
    before, after = (values(ZeroPoint.from_pretrained(x)) for x in (tmp_path / "int4", out))
    np.testing.assert_equal(after, before)
    found = kinds(out)
    assert (found["token_embd.weight"], found["blk.0.ffn_up.weight"]) == ("Q8_0", "Q4_0")
    assert found["output_norm.weight"] == "F32" and not caplog.text


@pytest.mark.parametrize(("kind", "error"), [("f16", 5e-4), ("q8_0", 5e-3), ("q4_0", 0.12)])
def test_each_type_is_as_near_as_its_grid_allows(kind, error, base, tmp_path):
    command("export", base, "--out", out := tmp_path / "new/a.gguf", "--type", kind)
    found, written = contents(out)[1]["blk.1.ffn_down.weight"]
    original = ZeroPoint.from_pretrained(base).model.layers[1].mlp.down_proj.weight.data
    assert found == kind.upper() and 0 < np.abs(written - original).max() < error


def test_int8_keeps_its_codes_and_a_second_rounding_is_named(base, tmp_path, caplog):
    model, out = ZeroPoint.from_pretrained(base, dtype="int8"), tmp_path / "a.gguf"
    assert export(model, out) == "Q8_0" and not caplog.text
    for ours, back in zip(
        model.parameters(), ZeroPoint.from_pretrained(out).parameters(), strict=True
    ):
        if ours._quantizable:
            np.testing.assert_array_equal(back.data.unpack()[0], ours.data.unpack()[0])
    export(model, out, "Q4_0")
    assert "14 matrices were quantized before, and are rounded a second time" in caplog.text


def test_rows_that_fill_no_block_stay_in_f16(tmp_path, caplog):
    export(exportable(intermediate_size=40), out := tmp_path / "a.gguf", "Q4_0")
    assert kinds(out)["blk.0.ffn_down.weight"] == "F16" and "2 matrices" in caplog.text


def test_an_adapter_is_merged_by_export_and_by_merge(base, tmp_path):
    model, run = ZeroPoint.from_pretrained(base), tmp_path / "run"
    model.finetune(PAIRS, out=run, lora=2, steps=3, lr=0.02)
    tuned, plain = model(IDS).data, ZeroPoint.from_pretrained(base)(IDS).data
    command("export", run, "--out", tmp_path / "tuned.gguf")
    command("merge", run, "--out", tmp_path / "whole")
    assert "--overwrite" in command("merge", run, "--out", run, succeeds=False)
    assert "no adapter" in command("merge", base, "--out", tmp_path / "no", succeeds=False)
    shutil.rmtree(base)
    assert np.abs(tuned - plain).max() > 0.5
    for name, error in ("tuned.gguf", 0.03), ("whole", 1e-4):
        loaded = ZeroPoint.from_pretrained(tmp_path / name)
        np.testing.assert_allclose(loaded(IDS).data, tuned, atol=error)
        assert loaded.tokenizer.encode_chat(HELLO) == model.tokenizer.encode_chat(HELLO)


def test_end_tokens_templates_and_sampling_go_along(tmp_path, caplog):
    model = exportable()
    model.tokenizer.named_templates = {"tool_use": small_tokenizers.NATIVE_TOOLS}
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.1}
    model.generation_config = sampling | {"eos_token_id": [7, 8]}
    export(model, out := tmp_path / "a.gguf")
    loaded, end_of_turn = ZeroPoint.from_pretrained(out), model.tokenizer.encode("<|end|>")[0]
    assert loaded.generation_config == sampling | {"eos_token_id": [0, 7, 8, end_of_turn]}
    assert loaded.tokenizer.chat_template == small_tokenizers.CHATML and not caplog.text
    assert loaded.tokenizer.named_templates == model.tokenizer.named_templates
    model.generation_config["eos_token_id"] += [9]
    export(model, out)
    assert "llama.cpp won't stop at" in caplog.text


def test_a_window_that_llama_cpp_lacks_becomes_the_context(tmp_path, caplog):
    window = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
    export(exportable("qwen2", **window), out := tmp_path / "a.gguf")
    assert ZeroPoint.from_pretrained(out).context == 16 and "no sliding window" in caplog.text


def too_large():
    (model := exportable()).lm_head.weight.data[3, 3] = 1e6
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: exportable("zeropoint"), "slot model can't be written as GGUF"),
        (tiny_model, "tokenizer is unknown to llama.cpp"),
        (lambda: exportable(tokenizer=small_tokenizers.word_piece()), "neither byte-level"),
        (lambda: exportable(tokenizer=small_tokenizers.grouped_digits()), "rules of its own"),
        (lambda: exportable(vocab_size=96), "only 96 embeddings"),
        (lambda: exportable("gpt2", activation_function="gelu"), "activation_function"),
        (lambda: exportable("gpt2", scale_attn_weights=False), "scale_attn_weights"),
        (lambda: exportable("qwen2", head_dim=16), "head_dim = 16, but llama.cpp's qwen2"),
        (lambda: exportable("qwen3", attention_bias=True), "attention_bias"),
        (too_large, "output.weight has values that are NaN or too large for F16"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_and_no_file_changes(make, message, tmp_path):
    (out := tmp_path / "a.gguf").write_text("earlier")
    with pytest.raises(ZeroPointError, match=message):
        export(make(), out)
    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "earlier"


@pytest.mark.parametrize("lacking", [1, 9000])
def test_a_disk_that_fills_even_at_the_last_byte_leaves_the_earlier_file(lacking, tmp_path):
    resource = pytest.importorskip("resource")
    export(model := exportable(tie_word_embeddings=True), out := tmp_path / "a.gguf")
    whole, usual = out.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) - lacking, usual[1]))
    try:
        with pytest.raises(ZeroPointError, match="File too large"):
            export(model, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert list(tmp_path.iterdir()) == [out] and out.read_bytes() == whole


def test_a_mistaken_command_leaves_nothing(base, tmp_path):
    out = "--out", tmp_path / "a.gguf"
    assert "ends in .gguf" in command("export", base, "--out", tmp_path / "a.txt", succeeds=False)
    assert "goes with --push" in command("export", base, *out, "--private", succeeds=False)
    for name in "merge", "quantize":
        assert "zeropoint export" in command(name, base, *out, succeeds=False)
    assert list(tmp_path.iterdir()) == [base]


def test_the_file_that_a_model_or_its_base_came_from_is_not_replaced(file, tmp_path):
    whole, run = file.read_bytes(), tmp_path / "run"
    ZeroPoint.from_pretrained(file).finetune(PAIRS, out=run, lora=2, steps=1)
    for model in file, run:
        assert "would be lost" in command("export", model, "--out", file, succeeds=False)
    assert file.read_bytes() == whole


def test_a_push_adds_the_file_and_loses_nothing(base, hub, tmp_path):
    hub.log_in("me")
    out = tmp_path / "tiny.gguf"
    command("export", base, "--out", out, "--push", "me/alone")
    assert "zeropoint export" in command("push", out, "me/alone", succeeds=False)
    assert set(hub.files("me/alone")) == {".gitattributes", "README.md", "tiny.gguf"}
    assert b"llama-server -hf me/alone" in hub.files("me/alone")["README.md"]
    assert ZeroPoint.from_pretrained("me/alone").tokenizer.chat_template

    ZeroPoint.from_pretrained(base).push_to_hub("me/both")
    before = hub.files("me/both")
    for kind in "f16", "q8_0":  # The second replaces our own file.
        command("export", base, "--out", out, "--type", kind, "--push", "me/both")
    assert hub.files("me/both") == before | {"tiny.gguf": out.read_bytes()}

    hub.add_repo("me/theirs", {"tiny.gguf": b"mine"})
    again = ("export", base, "--out", out, "--push", "me/theirs")
    assert "did not write" in command(*again, succeeds=False)
    command(*again, "--overwrite")
    assert hub.files("me/theirs")["tiny.gguf"] == out.read_bytes()
