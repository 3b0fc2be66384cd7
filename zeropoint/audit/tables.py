"""The report's tables of measurements, in Markdown, and the curves of its plots."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from zeropoint.audit import arms, converted
from zeropoint.audit.results import Results
from zeropoint.audit.verdicts import measures, test_scores
from zeropoint.plots import Curve


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def scores(results: Results, study: str, digits: int) -> str:
    """The mean of each measure over the seeds, with the lowest and the highest."""
    found = [measure for measure in measures(results) if measure.study == study]
    rows = [
        [arm, *(_spread(list(measure.values[arm].values()), digits) for measure in found)]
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


def perplexities(results: Results) -> str:
    study, facts = converted.NAME, results.facts(converted.NAME)
    runs = {(r["arm"], r["text"]): r for r in results.runs(study=study, purpose="perplexity")}
    loss = {key: float(np.mean(run["losses"])) for key, run in runs.items()}
    counts = results.plan[study]["slot_counts"]
    windows = {converted.slots_name(count): converted.window_name(count) for count in counts}

    def cell(arm: str, text: str) -> str:
        if (arm, text) not in loss:
            return ""
        shown = f"{np.exp(loss[arm, text]):.2f}"
        if arm in windows:  # Its window and the original were scored before it.
            window, original = loss[windows[arm], text], loss[converted.ORIGINAL, text]
            if window > original:
                shown += f" ({(window - loss[arm, text]) / (window - original):.0%})"
        return shown

    sizes = {
        arm: [f"{r['state_bytes'] / 1e6:.1f}", f"{r['flops']:,}"] for (arm, _), r in runs.items()
    }
    rows = [[arm, *(cell(arm, text) for text in facts["texts"]), *sizes[arm]] for arm in sizes]
    texts = [f"Perplexity on {text}" for text in facts["texts"]]
    return table(["Arm", *texts, "State, MB", "FLOPs a token"], rows)


def passkeys(results: Results) -> str:
    rows = []
    for run in results.runs(study=converted.NAME, purpose="passkeys"):
        hits = np.array(run["hits"])
        total = f"{hits.sum()} of {hits.size} ({hits.mean():.0%})"
        rows.append([f"{run['length']:,}", run["arm"], total, *hits.sum(axis=0)])
    return table(["Tokens", "Arm", "Recalled", "Farthest quarter", "2nd", "3rd", "Nearest"], rows)


def decoding(results: Results) -> str:
    rows = [
        [
            arm,
            *(f"{_spread(x, 0)}; {size / 1e6:.0f} MB" for x, size in zip(each, sizes, strict=True)),
        ]
        for run in results.runs(study=converted.NAME, purpose="decoding")
        for arm, each in run["tokens_per_second"].items()
        for sizes in [run["state_bytes"][arm]]
    ]
    lengths = results.plan[converted.NAME]["decoding_lengths"]
    return table(["Tokens a second, and state, at", *(f"{length:,}" for length in lengths)], rows)


def _spread(values: Sequence[float], digits: int) -> str:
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
        yield Figure("language.png", _above(losses, arms.FULL, 2 * length), x, "extra loss, nats")
    if accuracy := _means(results, "recall", "accuracy"):
        counts = results.plan["recall"]["counts"]
        slots = results.plan["recall"]["config"]["num_slots"]
        curves = {arm: _points(counts, 100 * each) for arm, each in accuracy.items()}
        yield Figure("recall.png", curves, f"pairs to remember, with {slots} slots", "recalled, %")

    plan = results.plan[converted.NAME]
    for text in list(results.facts(converted.NAME).get("texts", ()))[-1:]:
        if runs := results.runs(purpose="perplexity", text=text):
            losses = {run["arm"]: np.array(run["by_position"]) for run in runs}
            curves = _above(losses, converted.ORIGINAL, plan["length"])
            yield Figure("converted.png", curves, f"position in {text}", "extra loss, nats")
    for run in results.runs(purpose="decoding"):
        speeds = {arm: np.mean(each, axis=1) for arm, each in run["tokens_per_second"].items()}
        curves = {arm: _points(plan["decoding_lengths"], each) for arm, each in speeds.items()}
        yield Figure("decoding.png", curves, "tokens read", "tokens a second")


def _means(results: Results, study: str, key: str) -> dict[str, np.ndarray]:
    scores = test_scores(results, study, key)
    return {arm: np.mean(list(by_seed.values()), axis=0) for arm, by_seed in scores.items()}


def _above(losses: Mapping[str, np.ndarray], base: str, length: int) -> dict[str, Curve]:
    middles = (np.arange(len(losses[base])) + 0.5) * length / len(losses[base])
    return {arm: _points(middles.tolist(), each - losses[base]) for arm, each in losses.items()}


def _points(xs: Sequence[float], ys: np.ndarray) -> Curve:
    return list(zip(xs, ys.tolist(), strict=True))
