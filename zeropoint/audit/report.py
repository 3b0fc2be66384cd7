"""report.md, which follows from results.json alone: writing it, and verifying it."""

import difflib
import functools
import hashlib
import itertools
from os import PathLike
from pathlib import Path
from types import ModuleType

import jinja2

from zeropoint.audit import checks, converted, converted_report, passkey_report, tables
from zeropoint.audit.checks import TRAINED, Check
from zeropoint.audit.results import RESULTS, Results
from zeropoint.audit.verdicts import Verdict, judge, trained_measures
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.optional import is_installed
from zeropoint.hub.folders import checked_path, staged
from zeropoint.plots import plot_curves

REPORT = "report.md"


def _third(results: Results) -> ModuleType:
    """The module that reports the third study, in the form that it was stored in."""
    return passkey_report if passkey_report.applies(results) else converted_report


def checklist(results: Results) -> list[Check]:
    """The checks of each study that has begun."""
    third = checks.of_study(results, converted.NAME, _third(results).items, checks.probed)
    return checks.of_trained(results) + third


def verdicts(results: Results) -> list[Verdict]:
    measures = [*trained_measures(results), *_third(results).measures(results)]
    return judge(results, measures, checklist(results))


def report(results: Results) -> str:
    """The text of report.md."""
    software = {tuple(run["software"].items()): None for run in results.runs()}
    return _template().render(
        results=results,
        plan=results.plan,
        tables=tables,
        third=_third(results),
        checks=checklist(results),
        verdicts=verdicts(results),
        missing=_is_unfinished(results),
        failed=[run for run in results.runs() if "failure" in run],
        software=[dict(items) for items in software],
        plots=results.values.get("plots", {}),
        digest=hashlib.sha256(results.text().encode()).hexdigest(),
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["commas"] = "{:,}".format
    return environment.get_template("report.md.jinja")


def _is_unfinished(results: Results) -> bool:
    """Whether the comparison was stopped before its end."""
    if results.facts(converted.NAME) and not _third(results).is_finished(results):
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
        figures = itertools.chain(tables.figures(results), _third(results).figures(results))
        for figure in figures if with_plots and is_installed("matplotlib") else ():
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
