"""The comparisons of int8 and int4 weights, each for a small model and a large one."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import processes, runtimes, workloads
from benchmarks.harness import Contender
from benchmarks.report import versus
from benchmarks.sections import Bench, Findings
from zeropoint import ZeroPoint

MODELS = {"135M": workloads.MODEL, "1.7B": workloads.LARGEST_MODEL}
# For each dtype, the kind of GGUF and the other runtime that have as many bits.
PEERS = {"int4": ("Q4_0", runtimes.NAMES["onnx"]), "int8": ("Q8_0", runtimes.NAMES["ctranslate2"])}


def decode(size: str, bench: Bench) -> Findings:
    from benchmarks import llama

    repo = MODELS[size]
    others = runtimes.contenders("decode", repo)
    for dtype, (kind, other) in PEERS.items():
        peers = llama.contenders("decode", [kind], repo) | {other: others[other]}
        results = bench.race(_ours("decode", repo, dtype) | peers)
        for peer in ("llama.cpp", other):
            yield versus(f"Decode, {size}, {dtype}", results, dtype, peer)
        yield f"Decode, {size}, {dtype}: peak {results[dtype].peak_bytes / 1e6:,.0f} MB."


def prefill(size: str, bench: Bench) -> Findings:
    from benchmarks import llama

    repo = MODELS[size]
    peers = llama.contenders("prefill", ["Q4_0", "Q8_0", "F16"], repo, length=512)
    peers |= runtimes.contenders("prefill", repo, length=512)
    results = bench.race(_ours("prefill", repo, *PEERS, length=512) | peers)
    for dtype, (_, other) in PEERS.items():
        for peer in ("llama.cpp", other):
            yield versus(f"Prefill of 512 tokens, {size}, {dtype}", results, dtype, peer)


def lora(size: str, bench: Bench) -> Findings:
    """PEFT in float32 needs a smaller batch for the large model."""
    repo, batch = MODELS[size], 4 if size == "135M" else 2
    step = {"config": None, "batch": batch, "length": 256, "steps": 1, "lora": True}
    peer = {"transformers with PEFT": Contender("pytorch.train", step | {"repo": repo})}
    results = bench.race(_ours("train", repo, *PEERS, **step) | peer)
    for dtype in PEERS:
        yield versus(f"LoRA rank 8, {size}, {dtype}, batch {batch} x 256", results, dtype, *peer)
    peaks = (f"{name} {result.peak_bytes / 1e6:,.0f} MB" for name, result in results.items())
    yield f"LoRA, {size}, peaks: {', '.join(peaks)}."


def laptop(bench: Bench) -> Findings:
    """The large model from a saved int4 checkpoint: start-up, and the memory of whole commands."""
    from benchmarks import llama

    repo = workloads.LARGEST_MODEL
    with tempfile.TemporaryDirectory() as folder:
        saved, rows = f"{folder}/int4", Path(folder, "rows.txt")
        ZeroPoint.from_pretrained(repo, dtype="int4").save_pretrained(saved, dtype="int4")
        files = {"zeropoint": saved, "llama.cpp": llama.converted("Q4_0", repo)}
        own, theirs = bench.race({x: processes.starting(x, files[x]) for x in files}).values()
        ratio = own.median / theirs.median
        yield f"1.7B in int4, to the first token: {own} s, {ratio:.2f} of llama.cpp's {theirs} s."
        rows.write_text(" ".join(map(str, range(4000))))
        tuning = ["finetune", saved, "--data", rows, "--out", f"{folder}/x", "--overwrite"]
        tuning += ["--lora", "8", "--seq-len", "512", "--batch-size", "4", "--steps", "2"]
        commands = {
            "chat": ["chat", saved],
            "chat, rounded on loading": ["chat", repo, "--dtype", "int4"],
            "LoRA on 4 x 512": tuning,
            "the same with --recompute": [*tuning, "--recompute"],
        }
        for name, words in commands.items():
            peak = processes.peak_of([sys.executable, "-m", "zeropoint", *words], "Explain rain.\n")
            yield f"1.7B in int4, {name}: peak {peak / 1e6:,.0f} MB."


def _ours(task: str, repo: str, *dtypes: str, **arguments: object) -> dict[str, Contender]:
    return {x: Contender(f"ours.{task}", {"repo": repo, "dtype": x, **arguments}) for x in dtypes}


SECTIONS: dict[str, Callable[[Bench], Findings]] = {
    f"{section.__name__}-{size}": partial(section, size)
    for section in (decode, prefill, lora)
    for size in MODELS
} | {"laptop": laptop}
