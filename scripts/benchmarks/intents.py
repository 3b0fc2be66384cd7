"""Contenders that name the intent of each row, and write their answers to a file."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import rate

MOST_TOKENS = 16  # more than any intent has


def read(path: str, count: int) -> tuple[list[list[dict[str, str]]], list[str], list[str]]:
    """The chats and answers of `count` rows spread evenly over the file, and all its intents."""
    rows = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
    intents = sorted({row["completion"] for row in rows})
    rows = [rows[n * len(rows) // count] for n in range(count)] if count else rows
    chats = [
        [{"role": "system", "content": row["system"]}, {"role": "user", "content": row["prompt"]}]
        for row in rows
    ]
    return chats, [row["completion"] for row in rows], intents


def ours(adapter: str, data: str, count: int, out: str, dtype: str) -> Callable[[], float]:
    from zeropoint import ZeroPoint

    chats, _, intents = read(data, count)
    model = ZeroPoint.from_pretrained(adapter, dtype=dtype)
    return _measure(lambda chats: model.chat(chats, choices=intents), chats, out)


def transformers(
    adapter: str, data: str, count: int, out: str, dtype: str, batch_size: int
) -> Callable[[], float]:
    """Its best case: merged, with no constraint, and batches of rows of like length."""
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    chats, _, _ = read(data, count)
    tokenizer = AutoTokenizer.from_pretrained(adapter, padding_side="left")
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    model = model.merge_and_unload().to(getattr(torch, dtype))

    def answer(chats: list) -> list[str]:
        answers = {}
        order = sorted(range(len(chats)), key=lambda row: len(chats[row][-1]["content"]))
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            inputs = tokenizer.apply_chat_template(
                [chats[row] for row in rows],
                add_generation_prompt=True,
                padding=True,
                return_tensors="pt",
            )
            ids = model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)
            new = ids[:, inputs["input_ids"].shape[1] :]
            answers |= zip(rows, tokenizer.batch_decode(new, skip_special_tokens=True), strict=True)
        return [answers[row] for row in sorted(answers)]

    return _measure(answer, chats, out)


def _measure(answer: Callable[[list], list[str]], chats: list, out: str) -> Callable[[], float]:
    """Rows a second. The turn that warms up has only some of the rows."""
    turns = itertools.chain([chats[:40]], itertools.repeat(chats))
    return rate(lambda: Path(out).write_text(json.dumps(answer(next(turns)))), len(chats))
