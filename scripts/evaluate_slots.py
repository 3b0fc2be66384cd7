"""The figures of the slot model that `zeropoint compare` doesn't give.

python scripts/evaluate_slots.py converted MODEL PROSE    a conversion, at 2,048 tokens
python scripts/evaluate_slots.py stream TEXT              the reference model on one long text
python scripts/evaluate_slots.py facts TEXT               its recall of facts through that text
python scripts/evaluate_slots.py recall                   small models from scratch, on eight pairs
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from benchmarks.harness import peak_bytes

from zeropoint import ZeroPoint, conversion, no_grad, optim
from zeropoint import functional as F
from zeropoint.audit import converted, converted_report, plan
from zeropoint.audit.corpus import PYTHON_DOCS, Corpus
from zeropoint.audit.haystacks import FACTS, examine, plant, read
from zeropoint.audit.wordings import WORDINGS
from zeropoint.data.loading import read_documents
from zeropoint.models.cache import Cache
from zeropoint.training.batches import RowBatches
from zeropoint.training.loop import Loop
from zeropoint.training.workers import LossOutput

STREAM = 32768
STRETCH = 1024  # tokens of a stream that are scored together
RECALL_MODEL = {
    "model_type": "zeropoint",
    "vocab_size": 192,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_slots": 16,
    "block_size": 8,
    "max_position_embeddings": 128,
}
RECALL_ARMS = {
    "full attention": {"mixer": "full"},
    "slots": {},
    "slots, gate fixed": {"slot_gate": False},
    "window with a sink": {"mixer": "window", "num_sinks": 1},
}


def short_texts(model: Path, prose: Path) -> None:
    """The audit's shorter texts and their questions. The table is printed again after each text."""
    reading = replace(plan.FULL.converted.readings[0], even_slots=False)
    texts = {"Python's documentation": Corpus(PYTHON_DOCS).test, "prose": read_documents(prose)}
    only = replace(plan.FULL.converted, readings=(reading,))
    study, runs = converted.ConvertedStudy(only, converted.load(model), texts), []
    for key, measure in study._runs:
        if key["purpose"] == "reading":
            runs.append(key | measure())
            print(converted_report.quality(asdict(reading), runs), end="\n\n", flush=True)
    for arm, found in runs[0]["arms"].items():
        print(f"{arm}: {found['state_bytes'] / 1e6:.1f} MB of state")


def first_tokens(model: ZeroPoint, path: Path, count: int) -> list[int]:
    ids = model.tokenizer.encode(path.read_text(encoding="utf-8")[: 10 * count])[:count]
    if len(ids) < count:
        sys.exit(f"{path} has fewer than {count:,} tokens.")
    return ids


def facts(text: Path, length: int, settings: dict, wordings: str, shared: bool, seed: int) -> None:
    """Plant 48 facts evenly, and ask for each at the end."""
    model = conversion.with_settings(converted.load(converted.REFERENCE), **settings)
    words = WORDINGS[wordings] if shared else WORDINGS[wordings].distinct()
    haystack = plant(first_tokens(model, text, length), model.tokenizer, words, facts=48, seed=seed)
    found = examine(model, haystack)
    distances, hits = [question.distance for question in haystack.questions], found[FACTS]
    asked, ends = np.histogram(distances, 4, (0, length))
    recalled = np.histogram(distances, ends, weights=hits)[0]
    for end, count, total in zip(ends[1:], recalled, asked, strict=True):
        print(f"Up to {end:,.0f} tokens back: {count:.0f} of {total}")
    print(f"In all {sum(hits):.0f} of {len(hits)}. Perplexity {np.exp(found['loss']):.2f}.")
    sizes = found["empty_state_bytes"], found["state_bytes"]
    print("State: {:.1f} MB when empty, {:.1f} MB at the end.".format(*np.divide(sizes, 1e6)))


def stream(text: Path) -> None:
    """After each quarter of a text, compare with a fresh start. Then time decoding."""
    model = converted.load(converted.REFERENCE)
    ids = first_tokens(model, text, STREAM)
    print("tokens, perplexity, the same after 1,024 tokens only, state MB, peak MB, ms a token")
    cache = model.new_cache()
    for end in range(STREAM // 4, STREAM + 1, STREAM // 4):
        unread, clock = ids[cache.lengths[0] : end - STRETCH - 1], time.perf_counter()
        read(model, unread, cache)
        pace = 1000 * (time.perf_counter() - clock) / len(unread)
        fresh = cache_after(model, ids[end - 2 * STRETCH : end - STRETCH - 1])
        scores = [perplexity(model, ids[end - STRETCH - 1 : end], each) for each in (cache, fresh)]
        row = end, *scores, cache.nbytes / 1e6, peak_bytes() / 1e6, pace
        print("".join(f"{round(number, 2):10}" for number in row), flush=True)

    original = conversion.with_settings(model, mixer="full")
    starts = {
        "The original at 640": (original, cache_after(original, ids[:576])),
        "Slots at 640": (model, cache_after(model, ids[:576])),
        f"Slots after {STREAM:,}": (model, cache),
    }
    time_decoding(starts, ids[576:704])


def cache_after(model: ZeroPoint, ids: list[int]) -> Cache:
    cache = model.new_cache()
    cache.reserve(STRETCH)
    read(model, ids, cache)
    return cache


def perplexity(model: ZeroPoint, ids: list[int], cache: Cache) -> float:
    return float(np.exp(F.cross_entropy(model([ids[:-1]], cache=cache), [ids[1:]]).item()))


def time_decoding(starts: dict[str, tuple[ZeroPoint, Cache]], ids: list[int]) -> None:
    """The speed of each over that of the first, in interleaved turns."""
    rates: dict[str, list[float]] = {name: [] for name in starts}
    for _ in range(6):
        for name, (model, start) in starts.items():
            cache, clock = start.copy(), time.perf_counter()
            for token in ids:
                model._predictor.next_logits([[token]], cache)
            rates[name].append(len(ids) / (time.perf_counter() - clock))
    for name, found in rates.items():  # The first turn warms up.
        ratios = np.divide(found[1:], next(iter(rates.values()))[1:])
        spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"{name}: {np.median(found[1:]):.1f} tokens/s, {spread} of the original's")


def recall() -> None:
    """Train small models from scratch to give the value that followed each of 8 scattered keys."""
    ids, labels = recall_examples(np.random.default_rng(1000), 1000)
    for name, changes in RECALL_ARMS.items():
        for seed in range(3):
            model = ZeroPoint.from_config(RECALL_MODEL | changes, seed=seed)
            train_recall(model, seed, steps=400)
            with no_grad():
                hits = model(ids).data[:, 112::2].argmax(axis=-1) == labels[:, 113::2]
            print(f"{name}, seed {seed}: {hits.mean():.1%}", flush=True)


def train_recall(model: ZeroPoint, seed: int, steps: int) -> None:
    ids, labels = recall_examples(np.random.default_rng(seed), 32 * steps)

    def objective(rows: np.ndarray) -> LossOutput:
        return LossOutput(model.loss(ids[rows], labels[rows]) * len(rows), len(rows))

    batches = RowBatches(np.full(len(ids), 128), 32, None, 4096)
    updater = optim.Updater(optim.AdamW(model.parameters(), lr=3e-3), clip_norm=1.0)
    Loop(model, objective, batches, updater, steps).run()


def recall_examples(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Ids and labels. Keys are 0 to 63, values 64 to 127, and the rest is filler."""
    ids, labels = rng.integers(128, 192, (count, 128)), np.full((count, 128), -100)
    for row, targets in zip(ids, labels, strict=True):
        keys, values = rng.choice(64, 8, replace=False), rng.integers(64, 128, 8)
        places, asked = rng.choice(np.arange(16, 64, 2), 8, replace=False), rng.permutation(8)
        row[places], row[places + 1] = keys, values
        row[112::2], row[113::2], targets[113::2] = keys[asked], values[asked], values[asked]
    return ids, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    studies = parser.add_subparsers(required=True)

    def study(name: str, run: Callable[..., None], *paths: str) -> argparse.ArgumentParser:
        own = studies.add_parser(name, help=run.__doc__)
        own.set_defaults(run=run)
        for path in paths:
            own.add_argument(path, type=Path)
        return own

    study("converted", short_texts, "model", "prose")
    study("stream", stream, "text")
    flag = study("facts", facts, "text").add_argument
    flag("--length", type=int, default=STREAM)
    flag("--settings", type=json.loads, default={}, help="changes to the config, as JSON")
    flag("--wordings", choices=WORDINGS, default="test")
    flag("--shared", action="store_true", help="four facts share each predicate, as in the audit")
    flag("--seed", type=int, default=0)
    study("recall", recall)
    options = vars(parser.parse_args())
    options.pop("run")(**options)


if __name__ == "__main__":
    main()
