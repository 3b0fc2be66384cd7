import json
import shutil

import pytest

from tests.tiny import run_command
from zeropoint import ZeroPoint

QUICK = ["--steps", 4, "--batch-size", 2, "--seq-len", 40, "--save-every", 2]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 30)
    return tmp_path / "text.txt"


def test_with_no_data_it_trains_a_tiny_slot_model_offline(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run_command("train", "--out", tmp_path, *QUICK, "--val-fraction", 0)
    model = ZeroPoint.from_pretrained(tmp_path)
    assert model.config["model_type"] == "zeropoint"
    assert sum(parameter.size for parameter in model.parameters()) <= 850_000
    assert model.config["num_slots"] + 2 * model.config["block_size"] <= 96
    assert len(model.generate("The", min_new_tokens=200, max_new_tokens=200)) == 200


@pytest.mark.slow
def test_a_transformer_with_bpe_resumes_with_or_without_its_flags(text, tmp_path):
    (config := tmp_path / "changes.json").write_text(json.dumps({"num_hidden_layers": 1}))
    design = ["--arch", "transformer", "--tokenizer", "bpe", "--vocab-size", 270]
    whole, common = tmp_path / "whole", ["train", "--data", text, "--out"]
    run_command(*common, whole, *design, "--config", config, *QUICK)
    made = ZeroPoint.from_pretrained(whole).config
    assert (made["model_type"], made["vocab_size"], made["num_hidden_layers"]) == ("llama", 270, 1)
    for name, flags in {"bare": [], "same": [*design, "--config", config]}.items():
        shutil.copytree(whole / "checkpoints/step-2", tmp_path / name / "checkpoints/step-2")
        run_command(*common, tmp_path / name, "--resume", *flags)
        weights = [(out / "model.safetensors").read_bytes() for out in (whole, tmp_path / name)]
        assert weights[0] == weights[1]
    other = run_command(*common, whole, "--resume", *design, succeeds=False)
    assert "the model (or its dtype) is not the same" in other.stderr


def test_only_unknown_config_keys_are_queried(text, tmp_path):
    known = {"num_hidden_layers": 1, "slot_horizon": 64, "qkv_bias": True, "head_norms": True}
    (config := tmp_path / "changes.json").write_text(json.dumps(known | {"num_slot": 8}))
    done = run_command(
        "train", "--data", text, "--out", tmp_path / "run", "--config", config, *QUICK
    )
    (query,) = [line for line in done.stderr.splitlines() if "Check the spelling" in line]
    assert "num_slot" in query and not any(key in query for key in known)


def test_a_slot_models_key_is_queried_for_a_transformer(text, tmp_path):
    (config := tmp_path / "changes.json").write_text('{"num_hidden_layers": 1, "qkv_bias": true}')
    design = ["--arch", "transformer", "--config", config]
    done = run_command("train", "--data", text, "--out", tmp_path / "run", *design, *QUICK)
    assert "Check the spelling of qkv_bias" in done.stderr


def test_the_tokenizer_of_another_model(base, text, tmp_path):
    run_command("train", "--data", text, "--out", tmp_path / "run", "--tokenizer", base, *QUICK)
    ours, theirs = (ZeroPoint.from_pretrained(path).tokenizer for path in (tmp_path / "run", base))
    assert ours.encode("Zebra 7!") == theirs.encode("Zebra 7!")
