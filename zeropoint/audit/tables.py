"""Markdown tables and the curves of plots, and those of the two studies of new models."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from zeropoint.audit import arms
from zeropoint.audit.results import Results
from zeropoint.audit.verdicts import test_scores, trained_measures
from zeropoint.plots import Curve


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def scores(results: Results, study: str, digits: int) -> str:
    """The mean of each measure over the seeds, with the lowest and the highest."""
    found = [measure for measure in trained_measures(results) if measure.study == study]
    rows = [
        [arm, *(spread(list(measure.values[arm].values()), digits) for measure in found)]
        for arm in found[0].values
    ]
    return table(["Arm", *(measure.name for measure in found)], rows)


def costs(results: Results, study: str) -> str:
    rows = []
    for arm in results.values["arms"]:
        if runs := results.good(study=study, purpose="final", arm=arm):
            flops, seconds = runs[0]["flops"], np.median([run["cpu_seconds"] for run in runs])
            sizes = runs[0]["parameters"], flops, runs[0]["state_bytes"], round(seconds)
            rows.append([arm, *("not known" if x is None else f"{x:,}" for x in sizes)])
    return table(["Arm", "Parameters", "FLOPs a token", "State bytes", "CPU seconds a run"], rows)


def tuning(results: Results, study: str) -> str:
    rates, rows = results.plan[study]["rates"], []
    for arm in results.values["arms"]:
        runs = {run["rate"]: run for run in results.runs(study=study, purpose="tune", arm=arm)}
        losses = [runs[rate].get("validation_loss") if rate in runs else "" for rate in rates]
        rows.append([arm, *("failed" if x is None else x and f"{x:.4f}" for x in losses)])
    return table(["Validation loss at the rate", *(f"{rate:g}" for rate in rates)], rows)


def spread(values: Sequence[float], digits: int) -> str:
    return "{:.{d}f} ({:.{d}f} to {:.{d}f})".format(
        np.mean(values), min(values), max(values), d=digits
    )


class Figure(NamedTuple):
    name: str
    curves: Mapping[str, Curve]
    x: str
    y: str


def figures(results: Results) -> Iterator[Figure]:
    """The plots for which there are results."""
    losses = _means(results, "language", "by_position")
    if arms.FULL in losses:
        length = results.plan["language"]["length"]
        x = f"position (trained on {length:,}; then full attention slides)"
        yield Figure("language.png", above(losses, arms.FULL, 2 * length), x, "extra loss, nats")
    if accuracy := _means(results, "recall", "accuracy"):
        counts = results.plan["recall"]["counts"]
        slots = results.plan["recall"]["config"]["num_slots"]
        curves = {arm: points(counts, 100 * each) for arm, each in accuracy.items()}
        yield Figure("recall.png", curves, f"pairs to remember, with {slots} slots", "recalled, %")


def _means(results: Results, study: str, key: str) -> dict[str, np.ndarray]:
    scores = test_scores(results, study, key)
    return {arm: np.mean(list(by_seed.values()), axis=0) for arm, by_seed in scores.items()}


def above(losses: Mapping[str, np.ndarray], base: str, length: int) -> dict[str, Curve]:
    middles = (np.arange(len(losses[base])) + 0.5) * length / len(losses[base])
    return {arm: points(middles.tolist(), each - losses[base]) for arm, each in losses.items()}


def points(xs: Sequence[float], ys: np.ndarray) -> Curve:
    return list(zip(xs, ys.tolist(), strict=True))
