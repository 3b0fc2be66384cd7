"""From runs and checks to statements of which arm is better, with Student's intervals."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zeropoint.audit import arms
from zeropoint.audit.checks import Check
from zeropoint.audit.results import Results


class Measure(NamedTuple):
    """`values[arm][unit]`, where arms are paired by a unit such as a seed or a text."""

    study: str
    name: str
    higher_is_better: bool
    values: Mapping[str, Mapping[int, float]]
    pairs: Sequence[tuple[str, str]]  # the arms to compare


@dataclass(frozen=True)
class Verdict:
    """The mean of `arm` minus `other`, with its 95% interval."""

    study: str
    measure: str
    arm: str
    other: str
    difference: float
    low: float
    high: float
    word: str


def judge(results: Results, measures: Iterable[Measure], checks: Sequence[Check]) -> list[Verdict]:
    """One for each measure, and each pair of arms that has it."""
    found = []
    for study, name, higher_is_better, values, pairs in measures:
        for pair in pairs:
            own, other = (values.get(arm, {}) for arm in pair)
            if not (units := sorted(own.keys() & other.keys())):
                continue
            mean, low, high = interval([own[unit] - other[unit] for unit in units])
            if results.plan["is_quick"] or any(check.withholds(study, pair) for check in checks):
                word = "withheld"
            elif low <= 0 <= high:
                word = "no difference shown"
            else:
                word = "better" if (mean > 0) == higher_is_better else "worse"
            found.append(Verdict(study, name, *pair, mean, low, high, word))
    return found


def test_scores(results: Results, study: str, key: str) -> dict[str, dict[int, Any]]:
    """That score of each final run, by arm and seed."""
    scores: dict[str, dict[int, Any]] = {}
    for run in results.good(study=study, purpose="final"):
        scores.setdefault(run["arm"], {})[run["seed"]] = run["test"][key]
    return scores


def trained_measures(results: Results) -> Iterator[Measure]:
    """Those of the two studies of new models."""
    standard = [arm.name for arm in arms.STANDARD]
    own = [name for name in results.values["arms"] if name not in standard]
    pairs = [(arm, other) for arm in (arms.SLOTS, *own) for other in standard if other != arm]
    for name, key in ("Bits per byte", ""), ("Bits per byte past the training length", "_beyond"):
        scores = test_scores(results, "language", f"bits_per_byte{key}")
        yield Measure("language", name, False, scores, pairs)
    accuracy = test_scores(results, "recall", "accuracy")
    for index, count in enumerate(results.plan["recall"]["counts"]):
        percent = {a: {s: 100 * x[index] for s, x in each.items()} for a, each in accuracy.items()}
        yield Measure("recall", f"Recall of {count} pairs, %", True, percent, pairs)


def interval(differences: Sequence[float]) -> tuple[float, float, float]:
    """The mean, and the ends of its 95% interval, which one difference alone can't bound."""
    mean, count = float(np.mean(differences)), len(differences)
    if count < 2:
        return mean, -math.inf, math.inf
    half = student_quantile(count - 1) * float(np.std(differences, ddof=1)) / math.sqrt(count)
    return mean, mean - half, mean + half


def ratio_interval(parts: np.ndarray, wholes: np.ndarray) -> tuple[float, float, float]:
    """The ratio of two paired sums, and its 95% interval by the delta method."""
    ratio = float(parts.sum() / wholes.sum())
    _, low, high = interval(((parts - ratio * wholes) / wholes.mean()).tolist())
    return ratio, ratio + low, ratio + high


def student_quantile(freedom: int) -> float:
    """The t that 95% of Student's distribution lies within."""
    # With t = sqrt(freedom) * tan(angle), the density of the angle is cos(angle)^(freedom - 1).
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return round(math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:])), 3)
