"""Tiny configs with awkward settings, all of which llama.cpp can compute."""

SMALL = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}
# llama.cpp's context is a multiple of 256 tokens, so it can pick either set of LongRoPE's factors.
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [1.2, 3.0, 7.0],
    "partial_rotary_factor": 0.75,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 50.0,
    "factor": 16.0,
    "original_max_position_embeddings": 64,
}
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

_CONFIGS = {
    "mistral": {"head_dim": 16, "sliding_window": None, "rope_parameters": YARN},
    "smollm3": {"num_hidden_layers": 4, "head_dim": 4},
    "phi3": {"original_max_position_embeddings": 256, "rope_parameters": LONGROPE},
    "phi3 long": {"original_max_position_embeddings": 16, "rope_parameters": LONGROPE},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "intermediate_size": 8,
        "head_dim": 4,
        "query_pre_attn_scalar": 4,
        "sliding_window": 7,
        "final_logit_softcapping": 3.0,
        "rope_parameters": {
            FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
            SLIDING: {"rope_type": "default", "rope_theta": 20.0},
        },
    },
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", FULL, "conv"],
        "block_ffn_dim_multiplier": 1.3,
        "block_multiple_of": 8,
    },
    "qwen3_5_text": {
        "num_hidden_layers": 3,
        "layer_types": [LINEAR, FULL, LINEAR],
        "head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
        "rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    },
    "gemma4_text": {
        "num_hidden_layers": 4,
        "intermediate_size": 8,
        "layer_types": [SLIDING, FULL] * 2,
        "sliding_window": 7,
        "head_dim": 4,
        "global_head_dim": 16,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 4,
        "vocab_size_per_layer_input": 40,
        "final_logit_softcapping": 3.0,
    },
}
CONFIGS = {
    name.replace(" ", "-"): SMALL | {"model_type": name.split()[0]} | config
    for name, config in _CONFIGS.items()
}
