"""ZeroPoint as a contender, through the calls that a user makes."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.harness import rate
from zeropoint import ZeroPoint, no_grad, optim
from zeropoint.inference.generation import in_order
from zeropoint.training.batches import RowBatches, micro_batch_tokens
from zeropoint.training.loop import Loop
from zeropoint.training.objectives.base import token_bytes
from zeropoint.training.workers import LossOutput

Measure = Callable[[], float]


def decode(
    dtype: str = "auto",
    batch: int = 1,
    new_tokens: int = workloads.NEW_TOKENS,
    lora: bool = False,
    repo: str = workloads.MODEL,
) -> Measure:
    """New tokens a second after the first, with the choice of each and its text included."""
    model = ZeroPoint.from_pretrained(repo, dtype=dtype)
    if lora:
        model.add_adapter(**workloads.LORA)
    options: Any = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens}

    def measure() -> float:
        engine = model._engine(batch)
        replies = [model._reply(list(workloads.PROMPT_IDS), options) for _ in range(batch)]
        for reply in replies:
            engine.add(reply.request)
        while not all(reply.token_count for reply in replies):
            engine.step(), [reply.read() for reply in replies]
        started, before = time.perf_counter(), sum(reply.token_count for reply in replies)
        while engine.is_busy:
            engine.step(), [reply.read() for reply in replies]
        return (batch * new_tokens - before) / (time.perf_counter() - started)

    return measure


def prefill(length: int, dtype: str = "auto", repo: str = workloads.MODEL) -> Measure:
    model = ZeroPoint.from_pretrained(repo, dtype=dtype)
    [ids] = workloads.random_ids(1, length).tolist()
    return rate(
        lambda: list(in_order(model._engine(1), [model._reply(ids, {"max_new_tokens": 1})])), length
    )


def train(
    config: dict[str, Any] | None,
    batch: int,
    length: int,
    steps: int,
    lora: bool = False,
    repo: str = workloads.MODEL,
    recompute: bool = False,
    dtype: str = "auto",
) -> Measure:
    """Tokens a second through the training loop: forward, backward, clipping and AdamW."""
    model = (
        ZeroPoint.from_config(config) if config else ZeroPoint.from_pretrained(repo, dtype=dtype)
    )
    model.model.recompute = recompute
    if lora:
        model.add_adapter(**workloads.LORA)
    ids = workloads.random_ids(batch, length, model.config["vocab_size"])

    def objective(rows: np.ndarray) -> LossOutput:
        targets = len(rows) * (length - 1)
        return LossOutput(model.loss(ids[rows]) * targets, targets)

    most = micro_batch_tokens(token_bytes(model.model))
    optimizer = optim.AdamW(model.parameters(), workloads.LEARNING_RATE)
    batches = RowBatches(np.full(batch, length), batch, 0, most)
    loop = Loop(model, objective, batches, optim.Updater(optimizer, clip_norm=1.0))

    def work() -> None:
        loop.steps = loop.position.step + steps
        loop.run()

    return rate(work, steps * batch * length)


def perplexity(dtype: str, path: str, windows: int, length: int) -> float:
    """On the first `windows` windows of `length` tokens of a text."""
    model = ZeroPoint.from_pretrained(workloads.MODEL, dtype=dtype)
    text = Path(path).read_text(encoding="utf-8")[: windows * length * 10]
    ids = model._require_tokenizer().encode(text)
    with no_grad():
        rows = np.reshape(ids[: windows * length], (windows, 1, length))
        return float(np.exp(np.mean([model.loss(row).item() for row in rows])))
