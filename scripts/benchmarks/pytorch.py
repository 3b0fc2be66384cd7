"""transformers and PEFT as contenders, in float32 unless told otherwise."""

import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks import workloads
from benchmarks.harness import rate

Measure = Callable[[], float]

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _pretrained(repo: str = workloads.MODEL, dtype: str = "float32") -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=getattr(torch, dtype))


class _Clock:
    """A streamer that notes when the prompt, and then each new token, is there."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        """transformers requires this method."""


def decode(batch: int = 1, new_tokens: int = workloads.NEW_TOKENS, **source: str) -> Measure:
    model, ids = _pretrained(**source), torch.tensor([workloads.PROMPT_IDS] * batch)

    @torch.inference_mode()
    def measure() -> float:
        clock = _Clock()
        model.generate(ids, max_new_tokens=new_tokens, min_new_tokens=new_tokens, streamer=clock)
        return batch * (new_tokens - 1) / (clock.times[-1] - clock.times[1])

    return measure


def prefill(length: int, **source: str) -> Measure:
    model, ids = _pretrained(**source), torch.from_numpy(workloads.random_ids(1, length))
    return torch.inference_mode()(rate(lambda: model(ids, logits_to_keep=1), length))


def train(
    config: dict[str, Any] | None,
    batch: int,
    length: int,
    steps: int,
    lora: bool = False,
    compiled: bool = False,
    repo: str = workloads.MODEL,
) -> Measure:
    if config:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config)
        )
    else:
        model = _pretrained(repo)
    ids = torch.from_numpy(workloads.random_ids(batch, length, model.config.vocab_size))
    if lora:
        import peft

        rank, alpha = workloads.LORA["rank"], workloads.LORA["alpha"]
        adapter = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear")
        model = peft.get_peft_model(model, adapter)
    params = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(params, workloads.LEARNING_RATE, weight_decay=0, fused=True)
    forward = torch.compile(model) if compiled else model

    def step() -> None:
        forward(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return rate(step, batch * length, steps)
