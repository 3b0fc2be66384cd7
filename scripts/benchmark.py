"""ZeroPoint beside transformers, PEFT and llama.cpp, on this machine. Prints Markdown.

pip install ".[benchmark]"
python scripts/benchmark.py --text wikitext2-valid.txt --plot speed.png [SECTION...]
"""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import embedding, engine, families, limits, quantized, report, sections

# A section is a function of a `sections.Bench` that yields `report.Row`s and strings of Markdown.
SECTIONS = {
    section.__name__: section
    for section in (
        sections.decode,
        sections.adapter,
        sections.prefill,
        sections.batch,
        families.families,
        sections.small,
        sections.medium,
        sections.lora,
        sections.full,
        sections.slots,
        engine.speculation,
        engine.document,
        engine.bulk,
        embedding.embed,
        embedding.cosines,
        sections.memory,
        sections.quality,
        sections.startup,
        sections.install,
    )
} | quantized.SECTIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--text", help="a text file of 100 kB or more, for perplexity")
    parser.add_argument("--rows", help="a CSV or JSONL file with a column of texts to embed")
    parser.add_argument("--plot", help="where to draw the ratios")
    parser.add_argument("--keep", type=Path, help="a JSON file of results, to stop and go on from")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")

    keep = arguments.keep
    kept = json.loads(keep.read_bytes()) if keep and keep.exists() else {}
    bench = sections.Bench(arguments.repeats, arguments.text, arguments.rows)
    for name in arguments.sections or [name for name in SECTIONS if name not in kept]:
        print(f"Measuring {name}", file=sys.stderr)
        # A shared machine has slow minutes, so its limit is the best of many tries.
        kept["limit"] = list(map(max, kept.get("limit", (0, 0)), limits.machine()))
        kept[name] = [x if isinstance(x, str) else vars(x) for x in SECTIONS[name](bench)]
        if keep:
            keep.write_text(json.dumps(kept, indent=1))

    findings = [finding for name in SECTIONS for finding in kept.get(name, [])]
    rows = [report.Row(**finding) for finding in findings if isinstance(finding, dict)]
    limit = limits.Work(*kept["limit"])
    print(f"Limits: {limit.operations / 1e9:.0f} GFLOP/s, {limit.bytes_read / 1e9:.1f} GB/s.\n")
    notes = [finding for finding in findings if isinstance(finding, str)]
    print(*[report.speed_table(rows, limit)] * bool(rows), *notes, sep="\n\n")
    if arguments.plot:
        report.plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
