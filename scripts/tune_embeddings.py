"""Tune embeddings on pairs of texts that share a label, and score nearest neighbours.

    python scripts/tune_embeddings.py banking77-train.csv banking77-test.csv --out tuned

The files have the columns `text` and `category`. A test text counts as right if the training text
nearest to it has its category. Run it again to resume.
"""

import argparse
import csv
import random
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from zeropoint import Bert

Rows = list[dict[str, str]]


def read(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def pairs(rows: Rows) -> Rows:
    """Each text once, with another of its category."""
    groups = defaultdict(list)
    for row in random.Random(0).sample(rows, len(rows)):
        groups[row["category"]].append(row["text"])
    return [
        {"anchor": anchor, "positive": positive}
        for texts in groups.values()
        for anchor, positive in zip(texts[::2], texts[1::2], strict=False)
    ]


def accuracy(model: Bert, train: Rows, test: Rows) -> float:
    known, asked = (model.embed(row["text"] for row in rows) for rows in (train, test))
    nearest = (asked @ (known / np.linalg.norm(known, axis=1, keepdims=True)).T).argmax(axis=1)
    found = zip(nearest, test, strict=True)
    return sum(train[index]["category"] == row["category"] for index, row in found) / len(test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--out", required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    arguments = parser.parse_args()
    train, test = read(arguments.train), read(arguments.test)
    model = Bert.from_pretrained(arguments.model)
    print(f"Before: {accuracy(model, train, test):.2%} of {len(test):,}", flush=True)
    started = time.process_time()
    history = model.finetune(pairs(train), out=arguments.out, resume=True, epochs=1)
    print(f"{len(history)} steps in {time.process_time() - started:.0f} s of processor time")
    print(f"After: {accuracy(Bert.from_pretrained(arguments.out), train, test):.2%}")


if __name__ == "__main__":
    main()
