"""Loading, beside transformers and PEFT, and on real repos."""

import shutil
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from zeropoint import Bert, ZeroPoint, ZeroPointError

pytestmark = pytest.mark.peers

LLAMA = Path(__file__).parents[1] / "references/llama"


@pytest.mark.parametrize(
    ("kind", "repo"),
    [
        (ZeroPoint, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        (ZeroPoint, "openai-community/gpt2"),
        (ZeroPoint, "distilbert/distilgpt2"),
        (Bert, "google-bert/bert-base-uncased"),
        (Bert, "sentence-transformers/all-MiniLM-L6-v2"),
    ],
)
def test_an_ordinary_model_loads_with_no_notice(kind, repo, caplog):
    kind.from_pretrained(repo)
    assert [record.message for record in caplog.records if record.name == "zeropoint"] == []


def test_a_folder_with_a_model_and_an_adapter_gives_the_logits_of_transformers(tmp_path):
    import torch
    import transformers

    both, ids = shutil.copytree(LLAMA, tmp_path / "both"), [[3, 1, 4, 1, 5]]
    shutil.copytree(LLAMA / "adapter", both, dirs_exist_ok=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(both, dtype=torch.float32)
    expected = theirs(torch.tensor(ids)).logits.detach().numpy()
    assert_allclose(ZeroPoint.from_pretrained(both)(ids).data, expected, atol=1e-4)
    assert abs(ZeroPoint.from_pretrained(LLAMA)(ids).data - expected).max() > 0.01


@pytest.mark.parametrize(
    ("options", "added_tokens"),
    [
        ({"target_modules": ["lm_head"]}, 0),
        ({"target_modules": ["embed_tokens"]}, 0),
        ({"modules_to_save": ["lm_head"]}, 0),
        ({"trainable_token_indices": [1]}, 0),
        ({}, 2),
    ],
)
def test_pefts_adapters_for_the_vocabulary_are_refused_as_that(options, added_tokens, tmp_path):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(LLAMA)
    model.resize_token_embeddings(model.config.vocab_size + added_tokens)
    peft.get_peft_model(model, peft.LoraConfig(**options)).save_pretrained(tmp_path)
    with pytest.raises(ZeroPointError, match="embeddings or the output layer"):
        ZeroPoint.from_pretrained(tmp_path)
