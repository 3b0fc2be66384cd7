"""Reports the third study as format 1 stored it: even budgets, perplexity and passkeys.

Nothing makes such runs any more. This has converted_report.py's interface, and its text must not
change, or the folders that hold them would fail to verify.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from zeropoint.audit import arms
from zeropoint.audit.checks import MOST_SPARE_STATE, Item, agree, each_arm, long_context, same_state
from zeropoint.audit.converted import NAME, ORIGINAL, slots_name
from zeropoint.audit.results import Results, Run
from zeropoint.audit.tables import Figure, above, points, spread, table
from zeropoint.audit.verdicts import Measure

TEMPLATE = "passkey_report.md.jinja"
NO_STUDY: dict[str, Any] = {"slot_counts": [], "passkey_texts": []}  # the least that format 1 needs


def applies(results: Results) -> bool:
    return "passkey_texts" in results.plan.get(NAME, {})


def is_finished(results: Results) -> bool:
    return bool(results.runs(purpose="decoding"))


def _window_name(count: int) -> str:
    return f"window for {count}"


def _planned_runs(plan: Mapping[str, Any], texts: Sequence[str]) -> list[Run]:
    """The key of every run. Only the last set of texts was scored at all the slot counts."""
    counts = sorted(plan["slot_counts"])
    asked = [ORIGINAL, *map(slots_name, counts), _window_name(counts[-1])]
    keys: list[Run] = [{"arm": slots_name(count), "purpose": "probe"} for count in counts]
    for length, _ in plan["passkey_texts"]:
        keys += [{"arm": arm, "purpose": "passkeys", "length": length} for arm in asked]
    for text in texts:
        sizes = counts if text == texts[-1] else counts[:1]
        names = [ORIGINAL, *(name(n) for n in sizes for name in (_window_name, slots_name))]
        keys += [{"arm": arm, "purpose": "perplexity", "text": text} for arm in names]
    return [{"study": NAME, **key} for key in [*keys, {"arm": "all", "purpose": "decoding"}]]


def items(results: Results, study: str) -> Iterator[Item]:
    facts, plan = results.facts(study), results.plan[study]
    scored, asked = (results.runs(study=study, purpose=p) for p in ("perplexity", "passkeys"))
    planned = _planned_runs(plan, list(facts["texts"]))
    made = sum(bool(results.runs(**key)) for key in planned)
    yield "Every arm was run", made == len(planned), f"{made} of {len(planned)} runs"
    sizes = {run["arm"]: run["state_bytes"] for run in scored}
    pairs = [(_window_name(n), slots_name(n)) for n in plan["slot_counts"]]
    unequal = [w for w, s in pairs if not same_state(sizes.get(w, 0), sizes.get(s, 0))]
    evidence = f"or up to {MOST_SPARE_STATE:.0%} more"
    yield each_arm("Each window has its slots' state bytes", unequal, evidence)
    same = agree(scored, lambda r: r["targets"], "text")
    same &= agree(asked, lambda r: r["targets"], "length")
    yield "The same targets are scored for every arm", same, "hashes of the sequences"
    yield long_context(plan["length"], arms.entries(facts["configs"][pairs[-1][1]]))
    widest = arms.entries(facts["configs"][pairs[-1][0]])
    yield (
        "Passkeys lie beyond the largest window, in text that doesn't repeat",
        facts["least_distance"] >= widest and facts["least_novelty"] >= 0.5,
        f"at least {facts['least_distance']} tokens back, for a window of {widest}; at least "
        f"{facts['least_novelty']:.0%} of each text's 8-token phrases are new",
    )


def measures(results: Results) -> Iterator[Measure]:
    plan = results.plan[NAME]
    pairs = [(slots_name(n), x) for n in plan["slot_counts"] for x in (ORIGINAL, _window_name(n))]
    for text in results.facts(NAME).get("texts", ()):
        runs = results.runs(study=NAME, purpose="perplexity", text=text)
        losses = {run["arm"]: dict(enumerate(run["losses"])) for run in runs}
        yield Measure(NAME, f"Loss on {text}", False, losses, pairs)
    for length, _ in plan["passkey_texts"]:
        runs = results.runs(study=NAME, purpose="passkeys", length=length)
        hits = {run["arm"]: dict(enumerate(100 * np.ravel(run["hits"]))) for run in runs}
        yield Measure(NAME, f"Passkeys in {length:,} tokens, %", True, hits, pairs)
    for run in results.runs(study=NAME, purpose="decoding"):
        speeds = {arm: dict(enumerate(x[-1])) for arm, x in run["tokens_per_second"].items()}
        name = f"Tokens a second at {plan['decoding_lengths'][-1]:,}"
        yield Measure(NAME, name, True, speeds, pairs)


def perplexities(results: Results) -> str:
    study, facts = NAME, results.facts(NAME)
    runs = {(r["arm"], r["text"]): r for r in results.runs(study=study, purpose="perplexity")}
    loss = {key: float(np.mean(run["losses"])) for key, run in runs.items()}
    counts = results.plan[study]["slot_counts"]
    windows = {slots_name(count): _window_name(count) for count in counts}

    def cell(arm: str, text: str) -> str:
        if (arm, text) not in loss:
            return ""
        shown = f"{np.exp(loss[arm, text]):.2f}"
        if arm in windows:  # Its window and the original were scored before it.
            window, original = loss[windows[arm], text], loss[ORIGINAL, text]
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
    for run in results.runs(study=NAME, purpose="passkeys"):
        hits = np.array(run["hits"])
        total = f"{hits.sum()} of {hits.size} ({hits.mean():.0%})"
        rows.append([f"{run['length']:,}", run["arm"], total, *hits.sum(axis=0)])
    return table(["Tokens", "Arm", "Recalled", "Farthest quarter", "2nd", "3rd", "Nearest"], rows)


def decoding(results: Results) -> str:
    rows = [
        [
            arm,
            *(f"{spread(x, 0)}; {size / 1e6:.0f} MB" for x, size in zip(each, sizes, strict=True)),
        ]
        for run in results.runs(study=NAME, purpose="decoding")
        for arm, each in run["tokens_per_second"].items()
        for sizes in [run["state_bytes"][arm]]
    ]
    lengths = results.plan[NAME]["decoding_lengths"]
    return table(["Tokens a second, and state, at", *(f"{length:,}" for length in lengths)], rows)


def figures(results: Results) -> Iterator[Figure]:
    plan = results.plan[NAME]
    for text in list(results.facts(NAME).get("texts", ()))[-1:]:
        if runs := results.runs(purpose="perplexity", text=text):
            losses = {run["arm"]: np.array(run["by_position"]) for run in runs}
            curves = above(losses, ORIGINAL, plan["length"])
            yield Figure("converted.png", curves, f"position in {text}", "extra loss, nats")
    for run in results.runs(purpose="decoding"):
        speeds = {arm: np.mean(each, axis=1) for arm, each in run["tokens_per_second"].items()}
        curves = {arm: points(plan["decoding_lengths"], each) for arm, each in speeds.items()}
        yield Figure("decoding.png", curves, "tokens read", "tokens a second")
