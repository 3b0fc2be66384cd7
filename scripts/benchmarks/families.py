"""The families whose layers differ most from Llama's, with random weights of their real shapes."""

import itertools
from typing import Any

from benchmarks import workloads
from benchmarks.harness import Contender
from benchmarks.report import versus
from benchmarks.runtimes import CACHE
from benchmarks.sections import Bench, Findings
from zeropoint import ZeroPoint

SHAPES: dict[str, dict[str, Any]] = {
    "Gemma 3 270M": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    "LFM2-350M": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
}
WORK = {
    "Decode": ("decode", {"new_tokens": 32}),
    "Prefill of 512 tokens": ("prefill", {"length": 512}),
}


def families(bench: Bench) -> Findings:
    """transformers runs in float32 and in BF16, as which is faster depends on the CPU."""
    for name in SHAPES:
        for work, (task, sizes) in WORK.items():
            arguments = {"repo": checkpoint(name), **sizes}
            peers = {
                f"transformers {dtype}": Contender(f"pytorch.{task}", arguments | {"dtype": dtype})
                for dtype in ("float32", "bfloat16")
            }
            ours = {
                label: Contender(f"ours.{task}", arguments | {"dtype": dtype})
                for label, dtype in (("BF16", "bfloat16"), ("int8", "int8"))
            }
            results = bench.race(ours | peers)
            for label, peer in itertools.product(ours, peers):
                yield versus(f"{work}, {name}, {label}", results, label, peer)


def checkpoint(name: str) -> str:
    """A folder that both libraries load, which is kept. Any tokenizer serves to make text."""
    if not (folder := CACHE / name.replace(" ", "-")).exists():
        tokenizer = ZeroPoint.from_pretrained(workloads.MODEL).tokenizer
        model = ZeroPoint.from_config(SHAPES[name], tokenizer=tokenizer)
        model.save_pretrained(folder, dtype="bfloat16")
    return str(folder)
