"""From runs and checks to statements of which arm is better, with Student's intervals."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from zeropoint.audit import arms, converted
from zeropoint.audit.checks import Check
from zeropoint.audit.results import Results


class Measure(NamedTuple):
    """`values[arm][unit]`, where arms are paired by the unit: a seed, text, passkey or turn."""

    study: str
    name: str
    higher_is_better: bool
    values: Mapping[str, Mapping[int, float]]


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


def verdicts(results: Results, checks: Sequence[Check]) -> list[Verdict]:
    """One for each measure, and each pair of arms that has it."""
    found = []
    for study, name, higher_is_better, values in measures(results):
        for pair in _pairs(results, study):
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


def measures(results: Results) -> Iterator[Measure]:
    """Every measure that gets a verdict."""
    for name, key in ("Bits per byte", ""), ("Bits per byte past the training length", "_beyond"):
        scores = test_scores(results, "language", f"bits_per_byte{key}")
        yield Measure("language", name, False, scores)
    accuracy = test_scores(results, "recall", "accuracy")
    for index, count in enumerate(results.plan["recall"]["counts"]):
        percent = {a: {s: 100 * x[index] for s, x in each.items()} for a, each in accuracy.items()}
        yield Measure("recall", f"Recall of {count} pairs, %", True, percent)

    study, plan = converted.NAME, results.plan[converted.NAME]
    for text in results.facts(study).get("texts", ()):
        runs = results.runs(study=study, purpose="perplexity", text=text)
        losses = {run["arm"]: dict(enumerate(run["losses"])) for run in runs}
        yield Measure(study, f"Loss on {text}", False, losses)
    for length, _ in plan["passkey_texts"]:
        runs = results.runs(study=study, purpose="passkeys", length=length)
        hits = {run["arm"]: dict(enumerate(100 * np.ravel(run["hits"]))) for run in runs}
        yield Measure(study, f"Passkeys in {length:,} tokens, %", True, hits)
    for run in results.runs(study=study, purpose="decoding"):
        speeds = {arm: dict(enumerate(x[-1])) for arm, x in run["tokens_per_second"].items()}
        yield Measure(study, f"Tokens a second at {plan['decoding_lengths'][-1]:,}", True, speeds)


def _pairs(results: Results, study: str) -> list[tuple[str, str]]:
    if study == converted.NAME:
        return [
            (converted.slots_name(count), other)
            for count in results.plan[study]["slot_counts"]
            for other in (converted.ORIGINAL, converted.window_name(count))
        ]
    standard = [arm.name for arm in arms.STANDARD]
    own = [name for name in results.values["arms"] if name not in standard]
    return [(arm, other) for arm in (arms.SLOTS, *own) for other in standard if other != arm]


def interval(differences: Sequence[float]) -> tuple[float, float, float]:
    """The mean, and the ends of its 95% interval, which one difference alone can't bound."""
    mean, count = float(np.mean(differences)), len(differences)
    if count < 2:
        return mean, -math.inf, math.inf
    half = student_quantile(count - 1) * float(np.std(differences, ddof=1)) / math.sqrt(count)
    return mean, mean - half, mean + half


def student_quantile(freedom: int) -> float:
    """The t that 95% of Student's distribution lies within."""
    # With t = sqrt(freedom) * tan(angle), the density of the angle is cos(angle)^(freedom - 1).
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return round(math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:])), 3)
