"""What the engine adds to plain decoding: speculation, saved documents and bulk runs."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import processes, workloads
from benchmarks.harness import Contender
from benchmarks.report import versus
from benchmarks.sections import Bench, Findings
from zeropoint import ZeroPoint

_CODE = '''def total_price(items, discount):
    """The price of all items, with tax, after the discount."""
    total = 0
    for item in items:
        if item.quantity <= 0:
            raise ValueError(f"The quantity of {item.name} must be positive")
        total += item.price * item.quantity
    if discount is not None:
        total -= total * discount.percent / 100
    return round(total * (1 + TAX_RATE), 2)
'''
_NOTE = (
    "The library on Mill Street will close at four on Friday, so that the heating can be repaired. "
    "Books that are due that day may be returned on Monday without a fine. The reading group will "
    "meet in the town hall instead, at the usual time, and the children's story hour moves to "
    "Saturday morning. We are sorry for the trouble, and hope to see you in a warmer building."
)
ERRANDS = {
    "copying a note": f"Repeat this note exactly.\n\n{_NOTE}",
    "editing code": f"Rename `items` to `lines` in this code.\n\n```python\n{_CODE}```",
    "a story": "Write a short story about a lighthouse keeper.",
    "an explanation": "Explain how vaccines work.",
}
DOCUMENT_TOKENS = 8000


def speculation(bench: Bench) -> Findings:
    for name, prompt in ERRANDS.items():
        results = bench.race(
            {
                label: Contender("engine.reply", {"prompt": prompt, "speculate": speculate})
                for label, speculate in (("ours", True), ("no speculation", False))
            }
        )
        yield versus(f"Speculation, 360M, {name}", results, "ours", "no speculation")


def reply(prompt: str, speculate: bool) -> Callable[[], float]:
    """New tokens a second, after the first piece of text."""
    model = ZeroPoint.from_pretrained(workloads.LARGER_MODEL)
    chat = [{"role": "user", "content": prompt}]

    def measure() -> float:
        pieces = model.chat(chat, stream=True, max_new_tokens=100, speculate=speculate)
        next(pieces)
        started, before = time.perf_counter(), pieces.reply.token_count
        list(pieces)
        return (pieces.reply.token_count - before) / (time.perf_counter() - started)

    return measure


def document(bench: Bench) -> Findings:
    if bench.text is None:
        yield "A saved document needs --text."
        return
    tokenizer = ZeroPoint.from_pretrained(workloads.MODEL).tokenizer
    ids = tokenizer.encode(Path(bench.text).read_text(encoding="utf-8")[: 10 * DOCUMENT_TOKENS])
    with tempfile.TemporaryDirectory() as folder:
        text, cache = Path(folder, "document.txt"), Path(folder, "document.cache")
        text.write_text(tokenizer.decode(ids[:DOCUMENT_TOKENS]), encoding="utf-8")
        chat = ["-m", "zeropoint", "chat", workloads.MODEL, "--max-new-tokens", "32"]
        chat += ["--file", str(text)]
        commands = {"read": chat, "saved": [*chat, "--cache", str(cache)]}  # Warming up saves it.
        question = "What is this file about?\n"
        read, saved = bench.race(
            {
                name: Contender("processes.first_byte", {"arguments": x, "typed": question})
                for name, x in commands.items()
            }
        ).values()
        size = cache.stat().st_size
    yield (
        f"Process start to an answer on {DOCUMENT_TOKENS:,} tokens: {saved} s from a cache of "
        f"{size / 1e6:,.0f} MB, or {saved.median / read.median:.1%} of {read} s."
    )


def bulk(bench: Bench) -> Findings:
    """Each is run once: peaks hardly vary."""
    for count in 2_000, 20_000:
        with tempfile.TemporaryDirectory() as folder:
            rows, out = Path(folder, "rows.jsonl"), Path(folder, "out.jsonl")
            rows.write_text("".join(f"{json.dumps({'text': f'{n},'})}\n" for n in range(count)))
            command = [sys.executable, "-m", "zeropoint", "generate", workloads.MODEL]
            command += ["--data", rows, "--out", out, "--dtype", "int8", "--max-new-tokens", "2"]
            peak = processes.peak_of(command)
            assert len(out.read_bytes().splitlines()) == count
        yield f"`generate --data` on {count:,} rows: peak {peak / 1e6:,.0f} MB."
