"""Live against transformers and PEFT: real models from the Hub, and the folders that we write."""

import copy

import numpy as np
import pytest

from tests.tiny import PAIRS, random_ids, tiny_model
from zeropoint import ZeroPoint, no_grad
from zeropoint.kernels.dispatch import using_backend
from zeropoint.models.architectures import model_types
from zeropoint.models.multimodal import TEXT_TYPES
from zeropoint.nn import lora

pytestmark = pytest.mark.peers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The tide tables for 1923 list two high waters a day, each about fifty minutes later. " * 5
SHARED_TYPES = [name for name in model_types() if name != "zeropoint"]
# Our largest error against float64 may be this many times that of PyTorch in float32.
ROUNDING_RATIO = 4


def theirs(source):
    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.requires_grad_(False), report


def their_logits(model, ids):
    import torch

    return model(torch.tensor(ids)).logits.detach().numpy()


@pytest.mark.parametrize("repo", ["openai-community/gpt2", "distilbert/distilgpt2", SMOL])
def test_hub_models(repo, tmp_path):
    from transformers import AutoTokenizer

    reference, tokenizer = theirs(repo)[0], AutoTokenizer.from_pretrained(repo)
    ids, prompt = (
        [tokenizer(TEXT).input_ids],
        tokenizer("The capital of France is", return_tensors="pt"),
    )
    logits = their_logits(reference, ids)
    greedy = reference.generate(**prompt, max_new_tokens=30, do_sample=False)[0, 5:]
    exact = their_logits(reference.double(), ids)
    their_error = abs(logits - exact).max()
    assert exact.dtype == np.float64
    for backend in ("numpy", "numba"):
        with using_backend(backend), no_grad():
            model = ZeroPoint.from_pretrained(repo)
            ours = model([model.tokenizer.encode(TEXT)]).data
            text = model.generate("The capital of France is", max_new_tokens=30)
        error = abs(ours - exact).max()
        print(f"{repo} on {backend}: {error:.1e} from float64, and PyTorch {their_error:.1e}")
        assert error < ROUNDING_RATIO * their_error
        # gpt2's logits pass 300, so its rounding is judged against float64 alone.
        assert repo == "openai-community/gpt2" or abs(ours - logits).max() < 2e-3
        # No log-probability can differ by more than the range of its position's differences.
        assert np.ptp(ours - logits, axis=-1).max() < 2e-3
        assert text == tokenizer.decode(greedy, skip_special_tokens=True)
    model.save_pretrained(tmp_path)
    reloaded, report = theirs(tmp_path)
    assert not report["unexpected_keys"]
    np.testing.assert_allclose(their_logits(reloaded, ids), logits, atol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("model_type", SHARED_TYPES)
def test_transformers_loads_what_we_make(model_type, tied, tmp_path):
    model, ids = tiny_model(model_type, tie_word_embeddings=tied), random_ids(2, 20)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    reference, report = theirs(tmp_path)
    assert not report["unexpected_keys"]
    np.testing.assert_allclose(their_logits(reference, ids), model(ids).data, atol=1e-4)


@pytest.mark.filterwarnings("error:.*(adapter keys|Unexpected keyword)")
@pytest.mark.parametrize("model_type", SHARED_TYPES)
def test_peft_loads_our_adapters(model_type, tmp_path):
    from peft import AutoPeftModelForCausalLM

    model, ids = tiny_model(model_type), random_ids(2, 20)
    model.save_pretrained(tmp_path / "base")
    before = model(ids).data
    model.finetune(PAIRS, out=tmp_path / "run", lora=2, steps=3, lr=0.02)
    assert abs(model(ids).data - before).max() > 0.1
    reference = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run")
    np.testing.assert_allclose(their_logits(reference, ids), model(ids).data, atol=1e-4)


@pytest.mark.filterwarnings("error:.*(adapter keys|Unexpected keyword)")
@pytest.mark.parametrize("model_type", TEXT_TYPES)
def test_the_text_model_of_a_multimodal_checkpoint(model_type, tmp_path):
    import peft
    import transformers

    from scripts.record_references import MODELS, shake

    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1}
    tower |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=copy.deepcopy(MODELS[TEXT_TYPES[model_type]][0]) | {"pad_token_id": 0},
        vision_config=tower | {"out_hidden_size": 16, "position_embedding_size": 16},
    )
    if model_type == "gemma3":  # With towers, transformers leaves its cap out.
        config.text_config.final_logit_softcapping = None
    whole, ids = transformers.AutoModelForImageTextToText.from_config(config), random_ids(2, 20) % 9
    shake(whole.eval(), 0.2)
    whole.save_pretrained(base := tmp_path / "base")
    model, logits = ZeroPoint.from_pretrained(base), their_logits(whole, ids)
    np.testing.assert_allclose(model(ids).data, logits, atol=1e-4)

    model.add_adapter(2)
    for adapter in lora.adapters(model).values():
        adapter.lora_B.data += 0.05
    model.save_pretrained(tmp_path / "ours")
    opened = theirs(base)[0] if model_type == "qwen3_5" else copy.deepcopy(whole)
    adapted = their_logits(peft.PeftModel.from_pretrained(opened, tmp_path / "ours"), ids)
    assert abs(adapted - logits).max() > 0.01
    np.testing.assert_allclose(model(ids).data, adapted, atol=1e-4)

    shake(tuned := peft.get_peft_model(whole, peft.LoraConfig(target_modules="all-linear")), 0.05)
    tuned.save_pretrained(tmp_path / "theirs")
    found = ZeroPoint.from_pretrained(tmp_path / "theirs", base=base)(ids).data
    np.testing.assert_allclose(found, their_logits(tuned, ids), atol=1e-4)

    ZeroPoint.from_pretrained(base).save_pretrained(tmp_path / "text")
    np.testing.assert_allclose(their_logits(theirs(tmp_path / "text")[0], ids), logits, atol=1e-4)
