"""The comparisons. Each yields rows of the speed table, and Markdown for its other figures."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks import limits, ours, processes, workloads
from benchmarks.harness import Contender, Result, race
from benchmarks.report import Row, table, versus
from zeropoint import ZeroPoint

Findings = Iterator[Row | str]


@dataclass
class Bench:
    repeats: int
    text: str | None
    rows: str | None

    def race(self, contenders: dict[str, Contender]) -> dict[str, Result]:
        return race(contenders, self.repeats)


def decode(bench: Bench) -> Findings:
    """A race for each form keeps a contender's turn close in time to its peer's."""
    from benchmarks import llama

    peers = {"transformers": Contender("pytorch.decode")} | llama.contenders("decode", ["F16"])
    memory = []
    for work, dtype, backend, size, peer in (
        ("Decode, NumPy only", "float32", "numpy", 4, "transformers"),
        ("Decode, BF16", "bfloat16", "numba", 2, "llama.cpp F16"),
    ):
        rivals = {name: each for name, each in peers.items() if name.startswith(peer)}
        results = bench.race({dtype: Contender("ours.decode", {"dtype": dtype}, backend)} | rivals)
        yield versus(work, results, dtype, peer, token=limits.decoding(_config(), size))
        model = ZeroPoint.from_pretrained(workloads.MODEL, dtype=dtype)
        held = sum(parameter.data.nbytes for parameter in model.parameters())
        memory.append([work, _megabytes(held), _megabytes(results[dtype].peak_bytes)])
    yield table(["Work", "Weights as held", "Peak memory"], memory)


def adapter(bench: Bench) -> Findings:
    for name, dtype in ("BF16", "bfloat16"), ("int8", "int8"):
        plain, adapted = (
            Contender("ours.decode", {"dtype": dtype, "lora": x}) for x in (False, True)
        )
        results = bench.race({"ours": adapted, "no adapter": plain})
        yield versus(f"Decode, {name}, unmerged rank-8 adapter", results, "ours", "no adapter")


def prefill(bench: Bench) -> Findings:
    from benchmarks import llama

    peers = llama.contenders("prefill", ["F16"], length=512)
    results = bench.race(_pair("prefill", "transformers", length=512) | peers)
    token = limits.prefill(_config(), 512)
    yield versus(
        "Prefill of 512 tokens, BF16", results, "ours", "transformers", "llama", token=token
    )


def batch(bench: Bench) -> Findings:
    results = bench.race(_pair("decode", "transformers", batch=8, new_tokens=32))
    token = limits.decoding(_config(), 2, batch=8)
    yield versus("Decode a batch of 8", results, "ours", "transformers", token=token)


def small(bench: Bench) -> Findings:
    config = workloads.small_llama(128, 65)
    results = _train_small(bench, config, batch=12, length=64, steps=20)
    for peer in ("PyTorch eager", "torch.compile"):
        token = limits.training(config, 32)
        yield versus("Train width 128, batch 12 x 64", results, "ours", peer, token=token)


def medium(bench: Bench) -> Findings:
    config = workloads.small_llama(256, 4096)
    results = _train_small(bench, config, batch=8, length=256, steps=3)
    work, token = "Train width 256, batch 8 x 256", limits.training(config, 128)
    yield versus(work, results, "ours", "PyTorch eager", "torch.compile", token=token)


def lora(bench: Bench) -> Findings:
    return _tune(bench, "LoRA rank 8, batch 4 x 256", "transformers with PEFT", lora=True)


def full(bench: Bench) -> Findings:
    return _tune(bench, "All weights, batch 4 x 256", "transformers", lora=False)


def slots(bench: Bench) -> Findings:
    config, shape = workloads.small_llama(256, 4096), {"batch": 2, "length": 2048, "steps": 1}
    slotted = config | {"model_type": "zeropoint", "num_slots": 128, "block_size": 64}
    configs = {"ours": slotted, "our Transformer": config}
    results = bench.race(
        {n: Contender("ours.train", shape | {"config": c}) for n, c in configs.items()}
    )
    work, token = "Train slots, width 256, batch 2 x 2,048", limits.training(slotted, 224)
    yield versus(work, results, "ours", "our Transformer", token=token)


def memory(bench: Bench) -> Findings:
    """Each is run once: peaks hardly vary."""
    tuning = {"config": None, "batch": 2, "length": 1024, "steps": 1, "lora": True}
    contenders = {
        f"A prompt of {n:,} tokens": Contender("ours.prefill", {"length": n}) for n in (800, 8000)
    }
    contenders["LoRA on SmolLM2-360M, 2 x 1,024, --recompute"] = Contender(
        "ours.train", tuning | {"repo": workloads.LARGER_MODEL, "recompute": True}
    )
    peaks = [
        [name, _megabytes(race({name: c}, 0)[name].peak_bytes)] for name, c in contenders.items()
    ]
    yield table(["Work", "Peak memory"], peaks)


def quality(bench: Bench) -> Findings:
    if bench.text is None:
        yield "Perplexity needs --text."
        return
    exact, narrow = (ours.perplexity(dtype, bench.text, 16, 1024) for dtype in ("float32", "int8"))
    yield (
        f"Perplexity on the first 16 windows of 1,024 tokens of {Path(bench.text).name}: "
        f"float32 {exact:.3f}, int8 {narrow:.3f} ({narrow / exact - 1:+.2%})."
    )


def startup(bench: Bench) -> Findings:
    programs = ("zeropoint", "transformers")
    results = bench.race({program: processes.starting(program) for program in programs})
    own, theirs = results.values()
    share = own.median / theirs.median
    yield f"Process start to first token: {own} s, or {share:.1%} of transformers' {theirs} s."


def install(bench: Bench) -> Findings:
    yield f"The core install takes {_megabytes(processes.core_install_bytes())} without bytecode."


def _pair(task: str, peer: str, **arguments: Any) -> dict[str, Contender]:
    return {
        "ours": Contender(f"ours.{task}", arguments),
        peer: Contender(f"pytorch.{task}", arguments),
    }


def _train_small(bench: Bench, config: dict[str, Any], **shape: int) -> dict[str, Result]:
    compiled = Contender("pytorch.train", {"config": config, "compiled": True, **shape})
    return bench.race(
        _pair("train", "PyTorch eager", config=config, **shape) | {"torch.compile": compiled}
    )


def _tune(bench: Bench, work: str, peer: str, lora: bool) -> Findings:
    results = bench.race(_pair("train", peer, config=None, batch=4, length=256, steps=1, lora=lora))
    yield versus(work, results, "ours", peer, token=limits.training(_config(), 128, lora))
    own, theirs = (result.peak_bytes for result in results.values())
    yield f"{work}: peak {_megabytes(own)}, or {own / theirs:.1%} of {_megabytes(theirs)}."


def _config() -> dict[str, Any]:
    return json.loads(Path(hf_hub_download(workloads.MODEL, "config.json")).read_bytes())


def _megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"
