"""Teach a small chat model by DPO to write in lower case, and score it on unseen questions.

    python scripts/preferences.py TRAIN.csv TEST.csv OUT [--model REPO] [--rows 160] [--lr 5e-4]

The files have customers' questions in a column `text`, as Banking77's do. For each short one, the
first sentence of the model's own reply is rejected, and the same sentence in lower case is chosen.
No prompt mentions letter case. A stopped run resumes.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
from pathlib import Path

from zeropoint import ZeroPoint

SYSTEM = {"role": "system", "content": "You work at a bank."}
LONGEST_QUESTION = 50  # characters
LONGEST_REPLY = 32  # tokens


def questions(path, count, used=()):
    with path.open(encoding="utf-8", newline="") as file:
        texts = {row["text"].strip() for row in csv.DictReader(file)} - set(used)
    return random.Random(0).sample(sorted(x for x in texts if len(x) <= LONGEST_QUESTION), count)


def prompt(question):
    return [SYSTEM, {"role": "user", "content": question}]


def first_sentences(model, asked):
    """The start of each greedy reply."""
    replies = []
    for start in range(0, len(asked), 32):
        prompts = list(map(prompt, asked[start : start + 32]))
        replies += model.chat(prompts, max_new_tokens=LONGEST_REPLY, stop=[". ", "\n"])
    return [reply + "." * reply[-1:].isalnum() for reply in map(str.strip, replies)]


def write_preferences(path, model, asked):
    rows = (
        {"prompt": prompt(question), "chosen": reply.lower(), "rejected": reply}
        for question, reply in zip(asked, first_sentences(model, asked), strict=True)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def report(name, model, held_out, replies):
    command = [sys.executable, "-m", "zeropoint", "eval", model, "--data", held_out, "--json"]
    scores = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    words = [reply.split() for reply in replies]
    print(
        f"{name}: preference accuracy {scores['preference_accuracy']:.0%} of {scores['rows']} rows;"
        f" loss on the chosen replies {scores['loss']:.2f};"
        f" {sum(map(str.islower, replies))} of {len(replies)} replies in lower case,"
        f" {len(set(replies))} different ones, of {sum(map(len, words)) / len(words):.1f} words",
        *(f"  {reply}" for reply in replies[:8]),
        sep="\n",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in "train", "test", "out":
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=160)
    parser.add_argument("--lr", type=float, default=5e-4, help="high, as the run is short")
    parser.add_argument("--questions", type=int, default=100, help="how many to hold out")
    options = parser.parse_args()
    seen = questions(options.train, options.rows)
    unseen = questions(options.test, options.questions, seen)
    rows, held_out, run = (options.out / name for name in ("train.jsonl", "test.jsonl", "run"))

    model = ZeroPoint.from_pretrained(options.model)
    options.out.mkdir(parents=True, exist_ok=True)
    for path, asked in (rows, seen), (held_out, unseen):
        if not path.exists():
            write_preferences(path, model, asked)
    settings = {"lora": 8, "lr": options.lr, "epochs": 1, "val_fraction": 0, "save_every": 10}
    model.finetune(rows, out=run, resume=True, **settings)
    report("After", run, held_out, first_sentences(model, unseen))
    before = [json.loads(line)["rejected"] for line in held_out.read_text("utf-8").splitlines()]
    report("Before", options.model, held_out, before)


if __name__ == "__main__":
    main()
