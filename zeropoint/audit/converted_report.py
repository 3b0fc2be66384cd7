"""The third study's checks, measures, tables and plots, all from results.json."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from zeropoint.audit.checks import (
    LEAST_SEEDS,
    MOST_SPARE_STATE,
    Item,
    each_arm,
    extremes,
    same_state,
)
from zeropoint.audit.converted import (
    EVEN_SLOTS,
    EVEN_WINDOW,
    NAME,
    ORIGINAL,
    UNEVEN_WINDOW,
    slots_name,
)
from zeropoint.audit.haystacks import CODES, FACTS, KINDS, QUOTES
from zeropoint.audit.results import Results, Run
from zeropoint.audit.tables import Figure, points, spread, table
from zeropoint.audit.verdicts import Measure, ratio_interval

TEMPLATE = "converted_report.md.jinja"
MOST_GUESSED = 0.1
_DISTANCE_BINS = 8
_RIVALS = EVEN_WINDOW, UNEVEN_WINDOW, EVEN_SLOTS


def is_finished(results: Results) -> bool:
    return all(results.runs(study=NAME, **key) for key in results.facts(NAME)["planned"])


def readings(results: Results) -> Iterator[tuple[Mapping[str, Any], list[Run]]]:
    """Each part of the plan that has runs, and those runs: one for each text."""
    for reading in results.plan[NAME]["readings"]:
        if runs := results.runs(study=NAME, purpose="reading", length=reading["length"]):
            yield reading, runs


def _scores(runs: Sequence[Run], arm: str, key: str) -> np.ndarray:
    """That result of an arm, with a row for each run."""
    return np.array([run["arms"][arm][key] for run in runs])


def _text(results: Results, run: Run) -> Run:
    """What was recorded of the text of a run before it was read."""
    key = {name: run[name] for name in ("purpose", "length", "text", "index") if name in run}
    return next(text for text in results.facts(NAME)["texts"] if key.items() <= text.items())


# Checks


def items(results: Results, study: str) -> Iterator[Item]:
    for part in _conduct, _equal_state, _questions, _stream:
        yield from part(results)


def _conduct(results: Results) -> Iterator[Item]:
    planned, runs = results.facts(NAME)["planned"], results.runs(study=NAME)
    made = sum(bool(results.runs(study=NAME, **key)) for key in planned)
    yield "Every arm was run", made == len(planned), f"{made} of {len(planned)} runs"
    versions = {run["software"]["commit"] or run["software"]["zeropoint"] for run in runs}
    yield "One version made every run", len(versions) == 1, "; ".join(sorted(versions)), []
    read = [run for run in runs if run["purpose"] in ("reading", "stream")]
    yield each_arm(
        "The same targets are scored for every arm",
        [
            a
            for r in read
            for a, x in r["arms"].items()
            if x["targets"] != _text(results, r)["targets"]
        ],
        "hashes of each text and its questions, recorded before the first run",
    )
    turns = results.plan[NAME]["timed_turns"]
    yield "Speeds are from at least three interleaved turns", turns >= LEAST_SEEDS, str(turns), []


def _equal_state(results: Results) -> Iterator[Item]:
    facts, unequal, unlike, short, ratios = results.facts(NAME), [], [], [], []
    for reading, runs in readings(results):
        sizes = {arm: found["state_bytes"] for arm, found in runs[0]["arms"].items()}
        for count in reading["slot_counts"]:
            slots, (even, uneven, _) = slots_name(count), (x.format(count) for x in _RIVALS)
            others = [x.format(count) for x in _RIVALS if x.format(count) in sizes]
            unequal += [arm for arm in others if not same_state(sizes[arm], sizes[slots])]
            budgets = np.array(facts["budgets"][slots])
            rival = uneven if np.ptp(budgets) else even
            if rival not in sizes or np.ptp(facts["budgets"][rival] - budgets):
                unlike.append(slots)
            ratios.append(reading["length"] / (count + 2 * facts["config"]["block_size"]))
            short += [slots] * (ratios[-1] < 3)
    evidence = f"measured on its cache: as many, or up to {MOST_SPARE_STATE:.0%} more"
    yield each_arm("Each rival has its slots' state bytes", unequal, evidence)
    evidence = "head by head, plus the same few entries for each"
    yield each_arm("A window has the slots' budgets", unlike, evidence)
    evidence = f"{extremes(ratios, '.1f')} times a head's mean entries"
    yield each_arm("The context is at least three times the state", short, evidence)


def _questions(results: Results) -> Iterator[Item]:
    facts, plan = results.facts(NAME), results.plan[NAME]
    texts = [text for text in facts["texts"] if text["purpose"] == "reading"]
    margins: list[int] = []
    guesses: list[float] = []
    for reading, runs in readings(results):
        window = EVEN_WINDOW.format(max(reading["slot_counts"]))
        reach = max(facts["budgets"][window]) + 2 * facts["config"]["block_size"]
        for run in runs:
            margins += [min(each) - reach for each in _text(results, run)["distances"].values()]
            guesses += run["arms"][window][CODES] + run["arms"][window][FACTS]
    novelty = min(text["novelty"] for text in facts["texts"])
    yield (
        "Answers lie beyond the even window, in text that doesn't repeat",
        min(margins, default=-1) >= 0 and novelty >= 0.5,
        f"by at least {min(margins, default=0)} tokens; at least {novelty:.0%} of each text's "
        "8-token phrases are new",
    )
    yield (
        "Codes and facts can't be guessed",
        sum(guesses) <= MOST_GUESSED * len(guesses),
        f"the even window gets {sum(guesses):.0f} of {len(guesses)}, of {MOST_GUESSED:.0%} allowed",
    )
    wordings = plan["wordings"]
    yield "The wordings are those kept for the test", wordings == "test", f"the {wordings} set"
    own = sum(not text["is_joined"] for text in texts)
    # Joined texts share no token, so their differences can still be judged.
    yield "Each text is from one document", own == len(texts), f"{own} of {len(texts)}", []


def _stream(results: Results) -> Iterator[Item]:
    """No verdict is about the stream, so these items withhold none."""
    for run in results.runs(study=NAME, purpose="stream"):
        length, context = run["length"], results.facts(NAME)["context"]
        shares = np.histogram(_text(results, run)["distances"][FACTS], 4, (0, length))[0]
        yield (
            "The stream is longer than the original's context, and its facts are spread evenly",
            length > context and shares.min() >= 0.15 * shares.sum(),
            f"{length:,} tokens, for a context of {context:,}; "
            f"each quarter has {extremes(shares, 'd')} of the facts",
            [],
        )
        growth = [x["state_bytes"] - x["empty_state_bytes"] for x in run["arms"].values()]
        evidence = f"it grows by {extremes(growth, ',')} bytes from empty to the end"
        yield "The state stays flat through the stream", not any(growth), evidence, []


# Verdicts


def measures(results: Results) -> Iterator[Measure]:
    for reading, runs in readings(results):
        pairs = [
            (slots_name(count), other.format(count))
            for count in reading["slot_counts"]
            for other in (ORIGINAL, *_RIVALS)
        ]
        where, names = f"in {reading['length']:,} tokens", runs[0]["arms"]
        losses = {arm: dict(enumerate(_scores(runs, arm, "loss"))) for arm in names}
        yield Measure(NAME, f"Loss {where}", False, losses, pairs)
        for kind in KINDS:
            found = {a: dict(enumerate(100 * _scores(runs, a, kind).mean(axis=1))) for a in names}
            yield Measure(NAME, f"{kind.title()} {where}, %", True, found, pairs)
    for run in results.runs(study=NAME, purpose="timing"):
        length, speeds = results.plan[NAME]["timed_lengths"][-1], run["tokens_per_second"]
        original, slots = speeds
        for name, row in ("Prefill up to", 0), ("Decoding at", -1):
            found = {arm: dict(enumerate(rows[row])) for arm, rows in speeds.items()}
            name = f"{name} {length:,}, tokens a second"
            yield Measure(NAME, name, True, found, [(slots, original)])


# Tables


def quality(reading: Mapping[str, Any], runs: Sequence[Run]) -> str:
    """Each arm's scores on all the texts of one length, and then on each set of them."""
    sets = {text: [r for r in runs if r["text"] == text] for text in (r["text"] for r in runs)}
    windows = {
        arm: EVEN_WINDOW.format(count)
        for count in reading["slot_counts"]
        for arm in (slots_name(count), UNEVEN_WINDOW.format(count), EVEN_SLOTS.format(count))
    }
    rows = []
    for text, some in (({"all": runs} if len(sets) > 1 else {}) | sets).items():
        for arm in runs[0]["arms"]:
            loss, removed = _scores(some, arm, "loss"), ""
            if arm in windows:
                window, original = (_scores(some, x, "loss") for x in (windows[arm], ORIGINAL))
                removed = _share(window - loss, window - original)
            recall = [_recall(some, arm, kind) for kind in KINDS]
            rows.append(
                [f"{text} ({len(some)})", arm, f"{np.exp(loss.mean()):.2f}", removed, *recall]
            )
    return table(["Texts", "Arm", "Perplexity", "Gap removed", *map(str.title, KINDS)], rows)


def _recall(runs: Sequence[Run], arm: str, kind: str) -> str:
    own, original = (_scores(runs, name, kind) for name in (arm, ORIGINAL))
    score = f"{own.mean():.0%}" if kind == QUOTES else _count(own)
    share = arm != ORIGINAL and _share(own.sum(axis=1), original.sum(axis=1))
    return f"{score}; {share}" if share else score


def _count(hits: np.ndarray) -> str:
    return f"{hits.sum():.0f} of {hits.size}"


def _share(parts: np.ndarray, wholes: np.ndarray) -> str:
    """A percentage, with its interval if the texts differ. Empty if there is no whole."""
    if wholes.sum() <= 0:
        return ""
    ratio, low, high = (100 * x for x in ratio_interval(parts, wholes))
    return f"{ratio:.0f}%" + (f" ({low:.0f} to {high:.0f})" if 1e-6 < high - low < np.inf else "")


def costs(results: Results, runs: Sequence[Run]) -> str:
    rows = []
    for arm, found in runs[0]["arms"].items():
        budgets = results.facts(NAME)["budgets"][arm]
        ends = budgets and np.percentile(budgets, [0, 50, 100])
        slots = " / ".join(f"{x:,.0f}" for x in ends)
        sizes = (f"{found[key] / 1e6:.1f}" for key in ("empty_state_bytes", "state_bytes"))
        rows.append([arm, slots, *sizes, f"{found['flops']:,}"])
    header = ["Arm", "A head's slots: least / median / most", "State when empty, MB", "At the end"]
    return table([*header, "FLOPs a token"], rows)


def _by_distance(
    results: Results, runs: Sequence[Run], arm: str, bins: int
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Equal ranges of distance, and the hits on the facts that lie in each."""
    distances = np.array([_text(results, run)["distances"][FACTS] for run in runs])
    hits, width = _scores(runs, arm, FACTS), -(-runs[0]["length"] // bins)
    for start in range(0, bins * width, width):
        yield start, start + width, hits[(start <= distances) & (distances < start + width)]


def distances(results: Results, runs: Sequence[Run]) -> str:
    rows = []
    for arm in runs[0]["arms"]:
        bins = list(_by_distance(results, runs, arm, 4))
        counts = [_count(_scores(runs, arm, FACTS)), *(_count(hits) for _, _, hits in bins)]
        rows.append([arm, f"{np.exp(_scores(runs, arm, 'loss').mean()):.2f}", *counts])
    ranges = (f"{start:,} to {end:,} tokens back" for start, end, _ in bins)
    return table(["Arm", "Perplexity", "Facts", *ranges], rows)


def timing(results: Results, run: Run) -> str:
    speeds = {arm: np.array(rows) for arm, rows in run["tokens_per_second"].items()}
    rows = [[arm, *(spread(turns, 0) for turns in each)] for arm, each in speeds.items()]
    original, slots = speeds.values()
    rows.append(["ratio", *(spread(turns, 2) for turns in slots / original)])
    lengths = results.plan[NAME]["timed_lengths"]
    decoding = (f"Decoding at {length:,}" for length in lengths)
    return table(["Tokens a second", f"Prefill up to {lengths[-1]:,}", *decoding], rows)


def figures(results: Results) -> Iterator[Figure]:
    """The plots for which there are results."""
    for reading, runs in list(readings(results))[-1:]:
        losses = {arm: _scores(runs, arm, "by_position").mean(axis=0) for arm in runs[0]["arms"]}
        bins = len(losses[ORIGINAL])
        middles = (reading["length"] / 2 * (1 + (np.arange(bins) + 0.5) / bins)).tolist()
        curves = {arm: points(middles, each - losses[ORIGINAL]) for arm, each in losses.items()}
        yield Figure("converted.png", curves, "position", "extra loss, nats")
    for run in results.runs(study=NAME, purpose="stream"):
        curves = {
            arm: [
                ((start + end) / 2, 100 * hits.mean())
                for start, end, hits in _by_distance(results, [run], arm, _DISTANCE_BINS)
                if hits.size
            ]
            for arm in run["arms"]
        }
        yield Figure("stream.png", curves, "tokens back", "facts recalled, %")
    for run in results.runs(study=NAME, purpose="timing"):
        lengths, speeds = results.plan[NAME]["timed_lengths"], run["tokens_per_second"]
        curves = {arm: points(lengths, np.mean(rows[1:], axis=1)) for arm, rows in speeds.items()}
        yield Figure("decoding.png", curves, "tokens read", "tokens a second")
