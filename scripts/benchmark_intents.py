"""The worked example's adapter names intents through `choices=`, beside transformers' `generate`.

python scripts/benchmark_intents.py intents test.jsonl [--sample 308] [--alone]
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import intents
from benchmarks.harness import Contender, race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("adapter")
    parser.add_argument("data", help="rows of system, prompt and completion")
    parser.add_argument("--sample", type=int, default=0, help="use this many rows, evenly spread")
    parser.add_argument("--alone", action="store_true", help="leave transformers out")
    parser.add_argument("--dtypes", nargs="+", default=["auto", "int8"], help="ZeroPoint's")
    parser.add_argument("--batch-size", type=int, default=64, help="transformers'")
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    entries = {f"ZeroPoint, {x}": ("intents.ours", {"dtype": x}) for x in arguments.dtypes}
    for dtype in () if arguments.alone else ("float32", "bfloat16"):
        options = {"dtype": dtype, "batch_size": arguments.batch_size}
        entries[f"transformers, {dtype}"] = "intents.transformers", options
    _, expected, names = intents.read(arguments.data, arguments.sample)
    shared = {"adapter": arguments.adapter, "data": arguments.data, "count": arguments.sample}
    with tempfile.TemporaryDirectory() as folder:
        contenders = {
            name: Contender(function, shared | options | {"out": f"{folder}/{name}"})
            for name, (function, options) in entries.items()
        }
        print(f"| {len(expected):,} rows | Rows a second | Real intents | Right | Peak memory |")
        print("| --- | --- | --- | --- | --- |")
        for name, result in race(contenders, arguments.repeats).items():
            answers = json.loads(Path(folder, name).read_bytes())
            right = sum(x == y for x, y in zip(answers, expected, strict=True)) / len(expected)
            real, peak = sum(map(names.__contains__, answers)), result.peak_bytes / 1e6
            print(f"| {name} | {result} | {real:,} | {right:.1%} | {peak:,.0f} MB |")


if __name__ == "__main__":
    main()
