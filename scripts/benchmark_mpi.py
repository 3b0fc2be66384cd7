"""The figures of docs/mpi.md. Run it on an idle machine, as

mpiexec -n 2 python scripts/benchmark_mpi.py
"""

import argparse
import sys
import time
from typing import Any

import numpy as np
from benchmarks import workloads
from benchmarks.harness import Result

from zeropoint import ZeroPoint, optim
from zeropoint.base.notices import size_text
from zeropoint.base.threads import using_threads
from zeropoint.distributed import world
from zeropoint.distributed.group import ALONE, ProcessGroup
from zeropoint.training.batches import RowBatches, micro_batch_tokens
from zeropoint.training.loop import Loop
from zeropoint.training.objectives.base import token_bytes
from zeropoint.training.workers import LossOutput

LENGTH = 256


def new_loop(model: ZeroPoint, batch: int, ranks: ProcessGroup) -> Loop:
    """Forward, backward, clipping and AdamW, on `batch` rows of random ids over all ranks."""
    ids = workloads.random_ids(batch, LENGTH, model.config["vocab_size"])

    def objective(rows: np.ndarray) -> LossOutput:
        targets = len(rows) * (LENGTH - 1)
        return LossOutput(model.loss(ids[rows]) * targets, targets)

    most = micro_batch_tokens(token_bytes(model.model))
    optimizer = optim.AdamW(model.parameters(), workloads.LEARNING_RATE)
    batches = RowBatches(np.full(batch, LENGTH), batch, 0, most)
    return Loop(model, objective, batches, optim.Updater(optimizer, clip_norm=1.0), ranks=ranks)


def step_seconds(loop: Loop, steps: int, threads: int) -> float:
    """The time of a step, on `threads` threads of each of the loop's ranks."""

    def measure() -> float:
        loop.steps = loop.position.step + steps
        loop.ranks.gather("starting the clock", None)
        started = time.perf_counter()
        with using_threads(threads):
            loop.run()
        return (time.perf_counter() - started) / steps

    return world().on_rank_0("timing one rank", measure) if loop.ranks is ALONE else measure()


def state_bytes(loop: Loop) -> int:
    states = loop.updater.optimizer.states.values()
    return sum(array.nbytes for state in states for array in state.values())


def speed(ranks: ProcessGroup, repeats: int) -> list[list[Any]]:
    """One rank against all, in turns, on the width-256 model."""
    config, batch, size = workloads.small_llama(256, 4096), 8, ranks.size
    setups = [(ALONE, 1), (ranks, 1), (ALONE, size)]
    loops = [new_loop(ZeroPoint.from_config(config), batch, used) for used, _ in setups]
    results = [Result() for _ in setups]
    for turn in range(repeats + 1):  # The first turn warms up.
        for loop, (_, threads), result in zip(loops, setups, results, strict=True):
            seconds = step_seconds(loop, 3 if turn else 1, threads)
            result.values += [batch * LENGTH / seconds] * bool(turn)
    table: list[list[Any]] = [["Ranks x threads", "Tokens/s", "Speed-up", "State on each rank"]]
    for loop, (used, threads), result in zip(loops, setups, results, strict=True):
        ratios = Result(list(np.divide(result.values, results[0].values)))
        held = ", ".join(map(size_text, used.gather("counting bytes", state_bytes(loop))))
        table.append([f"{used.size} x {threads}", result, ratios, held])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    arguments, ranks = parser.parse_args(), world()
    if ranks.size == 1:
        sys.exit("Start this with mpiexec -n 2.")
    head, *rows = speed(ranks, arguments.repeats)
    for row in [head, ["---"] * len(head), *rows] if ranks.rank == 0 else []:
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    main()
