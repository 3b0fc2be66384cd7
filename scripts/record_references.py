"""Have transformers and PEFT write tiny random models, with what they compute on them.

    python scripts/record_references.py tests/references [NAME...]

The default tests read these records, and so need no PyTorch. The `peers` tests record them anew.
"""

import copy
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
YARN = {
    "rope_type": "yarn",
    "rope_theta": 50.0,
    "factor": 4.0,
    "original_max_position_embeddings": 32,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.3, 1.6],
    "long_factor": [1.2, 2.0, 3.5, 7.0],
}
# The families below have heads whose width is not the model's, and no token for padding, as
# PyTorch gives that one's embedding no gradient.
SMALL = LLAMA | {"hidden_size": 16, "intermediate_size": 24, "head_dim": 16, "pad_token_id": None}
FULL, SLIDING = "full_attention", "sliding_attention"
GEMMA3 = SMALL | {
    "model_type": "gemma3_text",
    "sliding_window": 7,
    "layer_types": [SLIDING, FULL],
    "query_pre_attn_scalar": 5,
    "final_logit_softcapping": 2.0,
    "rope_parameters": {
        FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
        SLIDING: {"rope_type": "default", "rope_theta": 20.0},
    },
}
LFM2 = SMALL | {
    "model_type": "lfm2",
    "num_hidden_layers": 3,
    "full_attn_idxs": [1],
    "conv_bias": True,
    "block_ffn_dim_multiplier": 1.3,
    "block_multiple_of": 8,
}
QWEN3_5 = SMALL | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "attention_bias": True,
    "rms_norm_eps": 0.01,  # A head's output may be near zero, where a norm magnifies rounding.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 8,
    "rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
GEMMA4 = SMALL | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "sliding_window": 7,
    "head_dim": 8,
    "num_key_value_heads": 2,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "rms_norm_eps": 0.1,  # With less, twenty steps of training magnify rounding a thousandfold.
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": 40,
    "final_logit_softcapping": 3.0,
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
    **{
        config["model_type"]: (config, torch.bfloat16, "1GB")
        for config in (
            SMALL | {"model_type": "mistral", "sliding_window": 7, "rope_parameters": YARN},
            SMALL
            | {"model_type": "smollm3", "no_rope_layers": [0, 1]}
            | {"use_sliding_window": True, "sliding_window": 9},
            SMALL
            | {"model_type": "phi3", "hidden_size": 32, "sliding_window": 11}
            | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
            *(GEMMA3, LFM2, QWEN3_5, GEMMA4),
        )
    },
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
    **{
        name: {"r": 2, "target_modules": "all-linear"}
        for name in ("lfm2", "qwen3_5_text", "gemma4_text")
    },
}


def record(name: str, folder: Path) -> None:
    config, dtype, shard_size = MODELS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**copy.deepcopy(config))
    )
    shake(model, 0.2)
    for key, values in model.state_dict().items():
        if key.endswith("layer_scalar"):
            values.uniform_(0.5, 1.5)
        elif key.endswith("A_log"):  # Some heads must remember from one chunk to the next.
            values.uniform_(-5, 2)
        elif key.endswith("q_norm.weight") and name == "gemma4_text":
            values *= 0.3  # Its scores have no other scale, and sharp ones magnify rounding.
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
    for model_name in sys.argv[2:] or MODELS:
        shutil.rmtree(target := Path(sys.argv[1], model_name), ignore_errors=True)
        record(model_name, target)
