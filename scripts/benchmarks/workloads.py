"""What every contender is given."""

from typing import Any

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGEST_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROMPT = "Monday, Tuesday, Wednesday,"
PROMPT_IDS = [32210, 28, 14801, 28, 15083, 28]
ANSWER_ID = 14963  # " Thursday", which even the plainest 4-bit model knows
NEW_TOKENS = 128
LORA = {"rank": 8, "alpha": 16}
LEARNING_RATE = 1e-4


def small_llama(width: int, vocab_size: int) -> dict[str, Any]:
    """The config of a 4-layer Llama."""
    return {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": True,
    }


def random_ids(batch: int, length: int, vocab_size: int = 49152) -> np.ndarray:
    return np.random.default_rng(0).integers(vocab_size, size=(batch, length))
