"""report.md, which follows from results.json alone: writing it, and verifying it."""

import difflib
import functools
import hashlib
from os import PathLike
from pathlib import Path

import jinja2

from zeropoint.audit import converted, tables
from zeropoint.audit.checks import TRAINED, checklist
from zeropoint.audit.results import RESULTS, Results
from zeropoint.audit.verdicts import verdicts
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.optional import is_installed
from zeropoint.hub.folders import checked_path, staged
from zeropoint.plots import plot_curves

REPORT = "report.md"


def report(results: Results) -> str:
    """The text of report.md."""
    checks = checklist(results)
    software = {tuple(run["software"].items()): None for run in results.runs()}
    return _template().render(
        results=results,
        plan=results.plan,
        tables=tables,
        checks=checks,
        verdicts=verdicts(results, checks),
        missing=_is_unfinished(results),
        failed=[run for run in results.runs() if "failure" in run],
        software=[dict(items) for items in software],
        plots=results.values.get("plots", {}),
        digest=hashlib.sha256(results.text().encode()).hexdigest(),
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["commas"] = "{:,}".format
    return environment.from_string(Path(__file__).with_name("report.md.jinja").read_text("utf-8"))


def _is_unfinished(results: Results) -> bool:
    """Whether the comparison was stopped before its end."""
    if results.facts(converted.NAME) and not results.runs(purpose="decoding"):
        return True
    for study in TRAINED:
        for arm in results.values["arms"]:
            plan, key = results.plan[study], {"study": study, "arm": arm}
            finals = len(plan["seeds"]) if results.good(purpose="tune", **key) else 0
            if len(results.runs(**key)) < 1 + len(plan["rates"]) + finals:
                return True
    return False


def write(folder: Path, results: Results, with_plots: bool = False) -> None:
    """Write the results and their report, together or not at all."""
    with staged(folder) as staging:
        plots = results.values["plots"] = {}
        for figure in tables.figures(results) if with_plots and is_installed("matplotlib") else ():
            plot_curves(staging / figure.name, figure.curves, figure.x, figure.y)
            plots[figure.name] = _digest(staging / figure.name)
        (staging / RESULTS).write_bytes(results.text().encode())
        (staging / REPORT).write_bytes(report(results).encode())


def verify(folder: str | PathLike[str]) -> None:
    """Raise a ZeroPointError unless the report and plots in `folder` are those of its results."""
    folder = checked_path(folder)
    for name in RESULTS, REPORT:
        if not (folder / name).is_file():
            raise ZeroPointError(f"{folder} has no {name}. Give the output folder of a comparison.")
    results = Results.read(folder)
    try:
        expected = report(results).splitlines()
        plots = dict(results.values["plots"])
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ZeroPointError(f"{folder / RESULTS} is damaged: {error!r}.") from None
    found = (folder / REPORT).read_text(encoding="utf-8", errors="replace").splitlines()
    if found != expected:
        changes = difflib.unified_diff(found, expected, "written", "recomputed", n=0, lineterm="")
        shown = "\n".join(list(changes)[:20])
        raise ZeroPointError(f"{folder / REPORT} does not follow from {RESULTS}:\n{shown}")
    present = {path.name: _digest(path) for path in folder.glob("*.png")}
    for name, digest in plots.items():
        if present.get(name) != digest:
            raise ZeroPointError(
                f"{name} in {folder} is missing, or is not the plot that was drawn."
            )


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
