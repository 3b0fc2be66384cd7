"""The comparisons of int8 and int4 weights, each for a small model and a large one."""

from collections.abc import Callable
from functools import partial

from benchmarks import runtimes, workloads
from benchmarks.harness import Contender
from benchmarks.report import versus
from benchmarks.sections import Bench, Findings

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


def _ours(task: str, repo: str, *dtypes: str, **arguments: object) -> dict[str, Contender]:
    return {x: Contender(f"ours.{task}", {"repo": repo, "dtype": x, **arguments}) for x in dtypes}


SECTIONS: dict[str, Callable[[Bench], Findings]] = {
    f"{section.__name__}-{size}": partial(section, size)
    for section in (decode, prefill, lora)
    for size in MODELS
}
