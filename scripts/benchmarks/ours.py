"""ZeroPoint as a contender, through the calls that a user makes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.harness import rate
from zeropoint import ZeroPoint, no_grad, optim
from zeropoint.inference.generation import Generation
from zeropoint.inference.sampling import Options
from zeropoint.training.batches import RowBatches, micro_batch_tokens
from zeropoint.training.loop import Loop
from zeropoint.training.objectives.base import token_bytes
from zeropoint.training.workers import LossOutput

Measure = Callable[[], float]


def decode(
    dtype: str = "auto", batch: int = 1, new_tokens: int = workloads.NEW_TOKENS, lora: bool = False
) -> Measure:
    """New tokens a second after the first, with the choice of each and its text included."""
    model = ZeroPoint.from_pretrained(workloads.MODEL, dtype=dtype)
    if lora:
        model.add_adapter(**workloads.LORA)
    options = Options(max_new_tokens=new_tokens, min_new_tokens=new_tokens)
    prompts = [workloads.PROMPT_IDS] * batch

    def measure() -> float:
        run = Generation(
            model._predictor, model._require_tokenizer(), prompts, options, model._end_tokens()
        )
        run.texts()
        return (run.new_tokens - batch) / run.decode_seconds

    return measure


def prefill(length: int, dtype: str = "auto") -> Measure:
    model = ZeroPoint.from_pretrained(workloads.MODEL, dtype=dtype)
    prompts, options = workloads.random_ids(1, length).tolist(), Options(max_new_tokens=1)
    return rate(
        lambda: Generation(
            model._predictor, model._require_tokenizer(), prompts, options, []
        ).texts(),
        length,
    )


def train(
    config: dict[str, Any] | None,
    batch: int,
    length: int,
    steps: int,
    lora: bool = False,
    repo: str = workloads.MODEL,
    recompute: bool = False,
) -> Measure:
    """Tokens a second through the training loop: forward, backward, clipping and AdamW."""
    model = ZeroPoint.from_config(config) if config else ZeroPoint.from_pretrained(repo)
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
