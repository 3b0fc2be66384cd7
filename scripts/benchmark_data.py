"""Measure the peak memory of tokenizing 10 MB and 100 MB of data, as text and as JSONL.

    python scripts/benchmark_data.py SOURCE.txt [--tokenizer MODEL] [--megabytes 10 100]

The data is SOURCE repeated. Each file is tokenized in a new process. Needs Linux or macOS.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path

from zeropoint.data import load_examples
from zeropoint.hub.source import open_source
from zeropoint.text.tokenizer_files import load_tokenizer


def write_data(path: Path, source: Path, size: float) -> None:
    """Repeat the lines of `source` up to `size` bytes. In JSONL, each is a row."""
    with source.open(encoding="utf-8") as file:
        lines = list(file)
    if path.suffix == ".jsonl":
        lines = [json.dumps({"text": line.strip()}) + "\n" for line in lines if line.strip()]
    with path.open("wb") as file:
        for line in cycle(lines):
            file.write(line.encode())
            if file.tell() >= size:
                break


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def measure(path: Path, model: str) -> str:
    """The cells of one table row: targets, memory before and at the peak, processor time."""
    tokenizer = load_tokenizer(open_source(model))
    if tokenizer is None:
        sys.exit(f"{model} has no tokenizer.")
    before, start = peak_megabytes(), time.process_time()
    examples = load_examples(path, tokenizer, seq_len=256)
    targets, seconds = examples.target_count, time.process_time() - start
    return f"{targets:,} | {before:.0f} MB | {peak_megabytes():.0f} MB | {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="a UTF-8 text file to repeat")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[10, 100])
    arguments = parser.parse_args()
    print("| Data | Targets | Peak before tokenizing | Peak | Processor time |")
    print("| --- | --- | --- | --- | --- |")
    fresh = multiprocessing.get_context("spawn")
    for suffix in (".txt", ".jsonl"):
        for megabytes in arguments.megabytes:
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, fresh) as pool:
                path = Path(folder, "data" + suffix)
                write_data(path, arguments.source, megabytes * 1e6)
                cells = pool.submit(measure, path, arguments.tokenizer).result()
            print(f"| {megabytes:g} MB `{suffix}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
