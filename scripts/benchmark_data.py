"""Measure the peak memory of tokenizing 10 MB and 100 MB of data, as text, JSONL and Parquet.

    python scripts/benchmark_data.py SOURCE.txt [--tokenizer MODEL] [--megabytes 10 100]
        [--formats txt jsonl parquet]

The data is SOURCE repeated. Each file is tokenized in a new process. Needs Linux or macOS.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path

from zeropoint.data import load_examples
from zeropoint.hub.source import open_source
from zeropoint.text.tokenizer_files import load_tokenizer

FORMATS = ("txt", "jsonl", "parquet")


def write_data(path: Path, source: Path, size: float) -> None:
    """Repeat the lines of `source` up to `size` bytes. In JSONL, each is a row.

    Parquet has the rows of that JSONL in one row group, the worst case for a streaming reader.
    """
    if path.suffix == ".parquet":
        import pyarrow.json
        import pyarrow.parquet

        write_data(rows := path.with_suffix(".jsonl"), source, size)
        table = pyarrow.json.read_json(rows)
        pyarrow.parquet.write_table(table, path, row_group_size=len(table), use_dictionary=False)
        return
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


def in_new_process(function: Callable[..., object], *arguments: object) -> object:
    """A child starts with its parent's peak memory, so the parent must do no large work."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="a UTF-8 text file to repeat")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[10, 100])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    print("| Data | Targets | Peak before tokenizing | Peak | Processor time |")
    print("| --- | --- | --- | --- | --- |")
    for suffix in arguments.formats:
        for megabytes in arguments.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"data.{suffix}")
                in_new_process(write_data, path, arguments.source, megabytes * 1e6)
                cells = in_new_process(measure, path, arguments.tokenizer)
            print(f"| {megabytes:g} MB `.{suffix}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
