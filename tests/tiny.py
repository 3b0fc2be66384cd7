"""Tiny models and data for the tests."""

import json
import string
import subprocess
import sys

import numpy as np

from zeropoint import ZeroPoint
from zeropoint.base.settings import Settings
from zeropoint.models.architectures import find_architecture
from zeropoint.text.new_tokenizer import train_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
PAIRS = [
    {"prompt": f"Say {word}", "completion": f"{word}!" * (1 + index % 3)}
    for index, word in enumerate(["a", "be", "sea", "deer", "eagle", "fossil", "granite"])
]
PREFERENCES = [
    {"prompt": pair["prompt"], "chosen": pair["completion"], "rejected": "No, sir."[: 2 + index]}
    for index, pair in enumerate(PAIRS)
]


def tiny_model(model_type="llama", seed=0, **config):
    """A random model whose weights are large enough for every part to matter."""
    tokenizer = train_tokenizer([string.ascii_letters + string.digits + " \n.,:!?"], "char")
    tokenizer.chat_template = TEMPLATE
    example = find_architecture(Settings({"model_type": model_type}, "")).example
    config = {"model_type": model_type, **example, "initializer_range": 0.2, **config}
    return ZeroPoint.from_config(config, tokenizer=tokenizer, seed=seed)


def random_ids(*shape):
    return np.random.default_rng(0).integers(1, 60, shape)


def replay_of(cache):
    """The decoding step that was last recorded on a cache."""
    [recordings] = cache.recordings.values()
    return list(recordings.replays.values())[-1]


def write_rows(path, rows=PAIRS):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def change_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def command_line(*arguments):
    return [sys.executable, "-m", "zeropoint", *map(str, arguments)]


def run_command(*arguments, succeeds=True, **options):
    """Run `zeropoint` in a process of its own."""
    done = subprocess.run(command_line(*arguments), capture_output=True, text=True, **options)
    assert (done.returncode == 0) == succeeds and "Traceback" not in done.stderr, done.stderr
    return done
