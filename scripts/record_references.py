"""Have transformers and PEFT write tiny random models, with what they compute on them.

    python scripts/record_references.py tests/references

The default tests read these records, and so need no PyTorch. The `peers` tests record them anew.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import save_file

LLAMA = {
    "model_type": "llama",
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 40, "n_embd": 16, "n_layer": 2, "n_head": 2}
GPT2 |= {"n_positions": 128, "bos_token_id": None, "eos_token_id": None}

# For each: the config, the dtype it is stored in, and the largest shard.
MODELS: dict[str, tuple[dict[str, Any], torch.dtype, str]] = {
    "llama": (LLAMA | {"rope_theta": 1e6}, torch.float32, "40KB"),
    "llama3-rope": (
        LLAMA | {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
        torch.bfloat16,
        "1GB",
    ),
    "linear-rope": (
        LLAMA
        | {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}
        | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 2},
        torch.float16,
        "1GB",
    ),
    "qwen2": (LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True}, torch.bfloat16, "1GB"),
    "qwen3": (
        LLAMA
        | {
            "model_type": "qwen3",
            "head_dim": 8,
            "num_attention_heads": 6,
            "num_key_value_heads": 2,
        },
        torch.bfloat16,
        "1GB",
    ),
    "qwen2-window": (
        LLAMA
        | {"model_type": "qwen2", "use_sliding_window": True}
        | {"sliding_window": 7, "max_window_layers": 1},
        torch.bfloat16,
        "1GB",
    ),
    "gpt2": (GPT2, torch.float32, "1GB"),
    "gpt2-scaled": (
        GPT2 | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
        torch.bfloat16,
        "1GB",
    ),
    "gpt2-exact-gelu": (
        GPT2 | {"activation_function": "gelu", "tie_word_embeddings": False, "n_inner": 24},
        torch.float16,
        "1GB",
    ),
}
ADAPTERS: dict[str, dict[str, Any]] = {
    "llama": {"r": 4, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj", "down_proj"]},
    "qwen2": {"r": 16, "lora_alpha": 16, "use_rslora": True, "target_modules": r".*\.k_proj"},
    "gpt2": {"r": 2, "target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
}


def record(name: str, folder: Path) -> None:
    config, dtype, shard_size = MODELS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config)
    )
    shake(model, 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)

    ids = torch.randint(config["vocab_size"], (2, 70))
    with torch.no_grad():
        model = _load(folder)
        expected = {"ids": ids, "logits": model(ids).logits}
        expected["greedy"] = model.generate(ids[:1, :5], max_new_tokens=20, do_sample=False)
    if name in ADAPTERS:
        adapted = peft.get_peft_model(_load(folder), peft.LoraConfig(**ADAPTERS[name]))
        shake(adapted, 0.05)
        adapted.peft_config["default"].base_model_name_or_path = name
        adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
        (folder / "adapter" / "README.md").unlink()
        expected["adapted_logits"] = adapted.eval()(ids).logits.detach()

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
    losses = []
    for step in range(20):
        loss = model(ids, labels=ids).loss
        loss.backward()
        if step == 0:
            expected |= {f"gradient.{n}": p.grad.clone() for n, p in model.named_parameters()}
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    expected |= {"losses": torch.stack(losses), "trained_logits": model(ids[:1]).logits.detach()}
    save_file({key: x.contiguous() for key, x in expected.items()}, folder / "expected.safetensors")


def _load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def shake(model: Any, spread: float) -> None:
    """Move biases, norms and LoRA's B off their first values, which would hide mistakes."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += spread * torch.randn_like(parameter)


if __name__ == "__main__":
    for model_name in MODELS:
        shutil.rmtree(target := Path(sys.argv[1], model_name), ignore_errors=True)
        record(model_name, target)
