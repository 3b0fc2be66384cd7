"""The recorded tiny models, and rows that they can learn."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from zeropoint import Bert

REFERENCES = Path(__file__).with_name("references")
KINDS = ["plain", "words", "labels"]
TEXTS = ["A [MASK] sat on the mat.", "No.", "Été is over"]
ROWS = [
    {"text": f"{word} {other} {word}", "topic": topic}
    for topic, word in (("fruit", "fig"), ("pet", "cat"), ("sky", "sun"))
    for other in ("a", "be", "ox", "jazz", "my", "very", "k", "quiz")
]
PAIRS = [
    {"anchor": anchor, "positive": positive}
    for anchor, positive in zip(
        ("fig", "a cat", "sun", "my ox", "jazz", "k", "be very", "quiz"),
        ("eat it", "pet", "sky", "yoke", "horn", "letter", "so", "ask"),
        strict=True,
    )
]
LABELLED_PAIRS = [
    {"sentence1": first, "sentence2": second, "label": int(second == "sun")}
    for first in ("fig", "sun", "my ox", "a")
    for second in ("sun", "cat", "be")
]


def load(kind, **options):
    return Bert.from_pretrained(REFERENCES / kind, **options)


def expected(kind):
    return load_file(REFERENCES / kind / "expected.safetensors")


def copy_of(kind, folder, config=None, weights=None, files=None):
    """A recorded model with changes to its config, a function of its weights, and more files."""
    folder = shutil.copytree(REFERENCES / kind, folder / kind)
    files = {"config.json": read(folder / "config.json") | (config or {}), **(files or {})}
    for name, values in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(values))
    if weights:
        save_file(weights(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def sentence_files(pooling, *more, **text):
    kinds = [("Transformer", ""), ("Pooling", "1_Pooling"), *((kind, kind) for kind in more)]
    modules = [{"type": f"sentence_transformers.models.{k}", "path": path} for k, path in kinds]
    return {
        "modules.json": modules,
        "1_Pooling/config.json": pooling,
        "sentence_bert_config.json": text,
    }


def read(path):
    return json.loads(path.read_text())


def output(model, kind="plain"):
    """What `model` makes of the recorded batch, without the padding."""
    record = expected(kind)
    return real_part(model(record["input_ids"], record["attention_mask"]).data, record)


def real_part(values, record):
    return values[record["attention_mask"] == 1] if np.ndim(values) == 3 else values
