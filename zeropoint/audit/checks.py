"""Checks, and those of the two studies of new models. Each follows from results.json alone."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from zeropoint.audit import arms
from zeropoint.audit.corpus import OVERLAP_WORDS
from zeropoint.audit.results import Results, Run
from zeropoint.audit.studies import best_rate

TRAINED = ("language", "recall")
LEAST_SEEDS = 3
MOST_OVERLAP = 0.1
# A window's keys and values match the slots' bytes, and it keeps four more numbers for each entry.
MOST_SPARE_STATE = 0.07

# For each item: its text, the key of the probe's result, and the most that a sound mixer shows.
_PROBE_LIMITS = (
    ("A later token leaves earlier logits alone", "leak", 1e-5),
    ("Loss on random tokens stays at log(vocabulary)", "random_loss_offset", 0.05),
    ("Chunked and stepwise logits agree", "stepwise_gap", 5e-3),
    ("Gradients match finite differences, routing frozen", "gradient_gap", 1e-4),
    ("Equal to full attention until the first merge", "gap_before_merge", 1e-3),
)


@dataclass(frozen=True)
class Check:
    """A failure withholds its study's verdicts on the arms `at_fault`, or if None, on all."""

    study: str
    item: str
    passed: bool
    evidence: str
    at_fault: Sequence[str] | None = None

    def withholds(self, study: str, pair: Iterable[str]) -> bool:
        touches = self.at_fault is None or bool(set(self.at_fault) & set(pair))
        return not self.passed and study == self.study and touches


Item = tuple[str, bool, str] | tuple[str, bool, str, Sequence[str]]
Part = Callable[[Results, str], Iterator[Item]]


def of_study(results: Results, study: str, *parts: Part) -> list[Check]:
    """The items of these parts, if the study has begun."""
    begun = parts if results.facts(study) else ()
    return [Check(study, *item) for part in begun for item in part(results, study)]


def of_trained(results: Results) -> list[Check]:
    return [
        *of_study(results, "language", _fairness, _tuning, _splits, probed, _positions),
        *of_study(results, "recall", _fairness, _tuning, probed, _pairs),
    ]


def each_arm(item: str, faulty: Iterable[str], evidence: str) -> Item:
    """An item that each arm passes or fails by itself."""
    names = list(dict.fromkeys(faulty))
    return item, not names, evidence + f"; failed by {'; '.join(names)}" * bool(names), names


def agree(runs: Iterable[Run], value: Callable[[Run], Any], group: str = "study") -> bool:
    """Whether there are runs, and those with the same `group` have the same value."""
    pairs = {(run[group], repr(value(run))) for run in runs}
    return 0 < len(pairs) == len(dict(pairs))


def same_state(window: int, slots: int) -> bool:
    return 0 < slots <= window <= slots * (1 + MOST_SPARE_STATE)


def _fairness(results: Results, study: str) -> Iterator[Item]:
    finals = results.good(study=study, purpose="final")
    runs, by_arm = results.good(study=study, purpose="tune") + finals, {r["arm"]: r for r in finals}
    missing = [name for name in results.values["arms"] if name not in by_arm]
    yield each_arm("Every arm was run", missing, f"{len(by_arm)} arms have results")
    window, slots = (by_arm.get(n, {}).get("state_bytes", 0) for n in (arms.WINDOW, arms.SLOTS))
    evidence = f"{window:,} and {slots:,} bytes"
    yield (
        "The window has the slots' state bytes",
        same_state(window, slots),
        evidence,
        [arms.WINDOW],
    )

    usual = {run["seed"]: run for run in runs if run["arm"] == arms.SLOTS}

    def unlike_slots(key: str) -> list[str]:
        return [run["arm"] for run in runs if run[key] != usual.get(run["seed"], run)[key]]

    evidence = "hashes of the settings, the first weights and the data, seed by seed"
    yield each_arm("One backbone, tokenizer and data", unlike_slots("hashes"), evidence)
    evidence = "a hash of every batch read, seed by seed"
    yield each_arm("One batch order", unlike_slots("batch_order"), evidence)
    tokens = extremes([run["tokens"] for run in runs], ",")
    yield each_arm("One token budget", unlike_slots("tokens"), f"{tokens} tokens a run")
    sizes = {name: run["parameters"] for name, run in by_arm.items()}
    unequal = [n for n, size in sizes.items() if abs(size / sizes.get(arms.SLOTS, size) - 1) > 0.01]
    yield each_arm("Parameters within 1%", unequal, extremes(sizes.values(), ","))
    # No verdict is about costs, so this item withholds none.
    unknown = [n for n, run in by_arm.items() if not (run["flops"] and run["state_bytes"])]
    evidence = f"not known for {'; '.join(unknown)}" if unknown else "in the study's table"
    yield "FLOPs, time and state bytes are reported", bool(by_arm) and not unknown, evidence, []
    same = agree(finals, lambda run: run["test"]["targets"])
    yield "The same targets are scored for every arm", same, "a hash of the test sequences"
    plan = results.plan[study]
    yield long_context(plan["length"], arms.entries(plan["config"]))


def long_context(length: int, entries: int) -> Item:
    evidence = f"{length:,} tokens, {entries} entries"
    return "The context is at least three times the state", length >= 3 * entries, evidence


def _tuning(results: Results, study: str) -> Iterator[Item]:
    plan, names = results.plan[study], list(results.values["arms"])
    grid = sorted(plan["rates"])
    tuning = {name: results.runs(study=study, purpose="tune", arm=name) for name in names}
    finals = {name: results.good(study=study, purpose="final", arm=name) for name in names}
    best = {name: best_rate(runs) for name, runs in tuning.items()}
    yield each_arm(
        "The same learning rates and number of trials",
        [name for name in names if sorted(run["rate"] for run in tuning[name]) != grid],
        ", ".join(f"{rate:g}" for rate in grid),
    )
    yield each_arm(
        "The best learning rate is inside the grid",
        [name for name in names if best[name] not in grid[1:-1]],
        "best: " + extremes(filter(None, best.values()), "g"),
    )
    peeked = [name for name in names if any("test" in run for run in tuning[name])]
    ignored = [name for name in names if any(run["rate"] != best[name] for run in finals[name])]
    evidence = "no trial has a test score, and each arm has its best rate on validation"
    yield each_arm("Tuning on validation only", peeked + ignored, evidence)
    seeds = {name: {run["seed"] for run in runs} for name, runs in finals.items()}
    paired = {name: len(seeds[name] & seeds[arms.SLOTS]) for name in names}
    failed = len(results.runs(study=study)) - len(results.good(study=study))
    yield each_arm(
        "At least three paired seeds, for an interval",
        [name for name in names if paired[name] < LEAST_SEEDS],
        f"{extremes(paired.values(), 'd')} seeds; {failed} runs failed",
    )


def _splits(results: Results, study: str) -> Iterator[Item]:
    facts = results.facts(study)
    train, validation, test = (facts[part]["documents"] for part in ("train", "validation", "test"))
    everything = train + validation + test
    evidence = f"{len(train)}, {len(validation)} and {len(test)} "
    evidence += "pieces of too few documents" if facts["is_cut"] else "documents"
    is_apart = len(set(everything)) == len(everything) and not facts["is_cut"]
    yield "Splits by document", is_apart, evidence
    is_clean = set(facts["tokenizer_documents"]) <= set(train)
    yield "The tokenizer saw only training text", is_clean, "hashes of its documents"
    shares = [facts[part]["overlap"] for part in ("validation", "test")]
    yield (
        f"At most {MOST_OVERLAP:.0%} of held-out {OVERLAP_WORDS}-word phrases are in training",
        max(shares) <= MOST_OVERLAP,
        "validation {:.1%}, test {:.1%}".format(*shares),
    )


def probed(results: Results, study: str) -> Iterator[Item]:
    runs = results.runs(study=study, purpose="probe")
    found = [(run["arm"], run) for run in runs]
    found += [(run["arm"], run["probes"]) for run in results.good(study=study, purpose="final")]
    broken = [run["arm"] for run in runs if "failure" in run]
    for item, key, most in _PROBE_LIMITS:
        values = [(arm, abs(probe[key])) for arm, probe in found if key in probe]
        faulty = broken + [arm for arm, value in values if not value <= most]
        if key == "gap_before_merge":  # A layer that never merged would pass for no good reason.
            faulty += [arm for arm, p in found if p.get("gap_after_merge", math.inf) <= most]
        if values:
            worst = max(value for _, value in values)
            yield each_arm(item, faulty, f"off by at most {worst:.1g}, of {most:g} allowed")
        elif study in TRAINED:
            yield item, False, "not measured"


def _positions(results: Results, study: str) -> Iterator[Item]:
    finals, length = results.good(study=study, purpose="final"), results.plan[study]["length"]
    yield each_arm(
        "Loss is shown by position",
        [r["arm"] for r in finals if not all(map(math.isfinite, r["test"]["by_position"]))],
        f"up to {2 * length:,} tokens",
    )
    limited = {run["arm"]: run["test"] for run in finals if run["config"]["mixer"] == "full"}
    rises = {a: t["bits_per_byte_beyond"] / t["bits_per_byte"] - 1 for a, t in limited.items()}
    yield each_arm(
        "Past its training length the Transformer gets a sliding window, and holds up",
        [a for a, test in limited.items() if test["sliding_window"] != length or rises[a] > 0.1],
        f"of {length:,} tokens; loss changes by {extremes(rises.values(), '+.1%')}, of 10% allowed",
    )


def _pairs(results: Results, study: str) -> Iterator[Item]:
    facts, counts = results.facts(study), results.plan["recall"]["counts"]
    quarters, filler = facts["share_by_quarter"], facts["least_filler"]
    yield (
        "Pairs are scattered among filler",
        min(quarters) >= 0.15 and filler >= 0.2 and facts["first_place"] >= 4,
        f"each quarter of their stretch has {extremes(quarters, '.0%')} of them, it is at least "
        f"{filler:.0%} filler, and none is before token {facts['first_place']}",
    )
    windows = [run["config"] for run in results.runs(study=study, arm=arms.WINDOW, purpose="tune")]
    # The token shift lets each layer see one token further.
    reach = max((c["num_hidden_layers"] * (arms.entries(c) + 1) for c in windows), default=math.inf)
    yield (
        "Pairs lie beyond the window's reach over all layers",
        facts["least_distance"] > reach,
        f"at least {facts['least_distance']} tokens back, for a reach of {reach}",
    )
    slots = results.plan[study]["config"]["num_slots"]
    is_swept = 2 * min(counts) <= slots <= max(counts) / 2
    yield (
        "Their number is swept past the slots'",
        is_swept,
        f"{extremes(counts, 'd')}, {slots} slots",
    )


def extremes(numbers: Iterable[float], form: str) -> str:
    ordered = sorted(numbers)
    return " to ".join(dict.fromkeys(format(x, form) for x in ordered[:1] + ordered[-1:])) or "none"
