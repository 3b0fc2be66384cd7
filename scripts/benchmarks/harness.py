"""Timing contenders side by side.

Each contender lives in a process of its own, so that thread pools and peak memory are its alone.
They take turns, so that a slow minute of the machine hits them all.
"""

import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parents[1]


@dataclass
class Contender:
    """`prepare` is "module.function", which returns a function that measures once."""

    prepare: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    backend: str = "numba"


@dataclass
class Result:
    values: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        digits = 0 if self.median >= 200 else 1 if self.median >= 10 else 2
        low, middle, high = (
            f"{x:,.{digits}f}" for x in (min(self.values), self.median, max(self.values))
        )
        return f"{middle} ({low} to {high})"


def race(contenders: Mapping[str, Contender], repeats: int) -> dict[str, Result]:
    """Measure each contender `repeats` times, after one turn that warms it up."""
    processes: dict[str, subprocess.Popen[str]] = {}
    results = {name: Result() for name in contenders}
    try:
        for turn in range(repeats + 1):
            for name, contender in contenders.items():
                if name not in processes:
                    processes[name] = _start(contender)
                value, results[name].peak_bytes = _ask(processes[name], name)
                if turn:
                    results[name].values.append(value)
                time.sleep(0.1)  # Its threads spin for a moment after the work.
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
    return results


def rate(work: Callable[[], object], amount: float, times: int = 1) -> Callable[[], float]:
    """A measurement of how much `work` does in a second, when each call does `amount`."""

    def measure() -> float:
        started = time.perf_counter()
        for _ in range(times):
            work()
        return amount * times / (time.perf_counter() - started)

    return measure


def _start(contender: Contender) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", __name__, contender.prepare, json.dumps(contender.arguments)]
    paths = os.pathsep.join(map(str, (SCRIPTS, SCRIPTS.parent)))
    environment = os.environ | {"ZEROPOINT_BACKEND": contender.backend, "PYTHONPATH": paths}
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    )


def _ask(process: subprocess.Popen[str], name: str) -> tuple[float, int]:
    assert process.stdin and process.stdout
    print(file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        sys.exit(f"{name} failed; its error is above.")
    return json.loads(line)


def peak_bytes() -> int:
    # On Linux, ru_maxrss starts at the parent's peak.
    if sys.platform == "linux":
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _serve(prepare: str, arguments: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    module, function = prepare.split(".")
    measure = getattr(importlib.import_module(f"benchmarks.{module}"), function)(
        **json.loads(arguments)
    )
    for _ in sys.stdin:
        print(json.dumps([measure(), peak_bytes()]), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
