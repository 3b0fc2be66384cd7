"""results.json: every run, kept as soon as it ends."""

from __future__ import annotations

import functools
import importlib.metadata
import json
import platform
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.base.optional import is_installed
from zeropoint.base.threads import thread_count
from zeropoint.base.version import __version__
from zeropoint.hub.layout import FORMAT, FORMAT_KEY
from zeropoint.hub.source import open_source
from zeropoint.kernels.dispatch import backend

RESULTS = "results.json"
Run = dict[str, Any]


class Results:
    """The content of results.json, in `values`. `save` is called after each change."""

    def __init__(self, values: dict[str, Any], save: Callable[[Results], None] | None = None):
        self.values, self._save = values, save

    @classmethod
    def read(cls, folder: Path, save: Callable[[Results], None] | None = None) -> Results:
        """Those in `folder`, or empty ones."""
        values = open_source(folder).read_json(RESULTS)
        if values is None:
            return cls({FORMAT_KEY: FORMAT, "plan": {}, "arms": {}, "facts": {}, "runs": []}, save)
        if not {FORMAT_KEY, "plan", "arms", "facts", "runs"} <= values.keys():
            raise ZeroPointError(f"{folder / RESULTS} is not from zeropoint compare.")
        return cls(values, save)

    @property
    def plan(self) -> dict[str, Any]:
        return self.values["plan"]

    def facts(self, study: str) -> dict[str, Any]:
        """What is known of a study's data. It is empty if the study has not begun."""
        return self.values["facts"].get(study, {})

    def runs(self, **key: Any) -> list[Run]:
        """The runs that have these values, failed ones included."""
        return [run for run in self.values["runs"] if key.items() <= run.items()]

    def good(self, **key: Any) -> list[Run]:
        """The same, without those that failed."""
        return [run for run in self.runs(**key) if "failure" not in run]

    def keep_plan(self, plan: dict[str, Any]) -> None:
        for part, value in plan.items():
            users = self.runs(study=part) if isinstance(value, dict) else self.runs()
            _keep(self.plan, part, value, users, f"another plan (such as {option('quick', True)})")

    def keep_study(
        self, study: str, plan: dict[str, Any], facts: dict[str, Any], replace: bool
    ) -> None:
        """Note what a study is run with. With `replace`, runs made otherwise are set aside."""
        earlier = {"plan": self.plan.get(study), "facts": self.facts(study)}
        runs = self.runs(study=study)
        is_other_study = earlier != _plain({"plan": plan, "facts": facts})
        commits = {run["software"].get("commit") for run in runs}
        if replace and runs and (is_other_study or commits != {_software()["commit"]}):
            self.values.setdefault("replaced", []).append(earlier | {"runs": runs})
            self.values["runs"] = [run for run in self.runs() if run["study"] != study]
            notice(f'The {len(runs)} earlier runs of the {study} study are kept as "replaced".')
        self.keep_plan({study: plan})
        self.keep_facts(study, facts)

    def keep_arm(self, name: str, description: dict[str, Any]) -> None:
        users = self.runs(arm=name)
        _keep(self.values["arms"], name, description, users, f'another arm named "{name}"')

    def keep_facts(self, study: str, facts: dict[str, Any]) -> None:
        difference = f"other data or models in its {study} study"
        _keep(self.values["facts"], study, facts, self.runs(study=study), difference)

    def once(self, measure: Callable[[], Run], **key: Any) -> Run:
        """The run with this `key`, which `measure` makes if there is none yet."""
        if found := self.runs(**key):
            return found[0]
        name, started = ", ".join(map(str, key.values())), time.perf_counter()
        run = _plain({**key, **measure(), "software": _software()})
        self.values["runs"].append(run)
        if self._save:
            self._save(self)
        outcome = run.get("failure", f"{time.perf_counter() - started:.0f} s")
        notice(f"Run {len(self.values['runs'])} ({name}): {outcome}")
        return run

    def text(self) -> str:
        """JSON, with a line for each run."""
        runs = ",\n".join(f"  {json.dumps(run)}" for run in self.values["runs"])
        others = (f' "{k}": {json.dumps(v)},\n' for k, v in self.values.items() if k != "runs")
        return f'{{\n{"".join(others)} "runs": [\n{runs}\n ]\n}}\n'


def _keep(values: dict[str, Any], key: str, new: Any, users: list[Run], difference: str) -> None:
    """Store `new`, unless it differs from the value that the runs in `users` were made with."""
    if users and values.get(key) != _plain(new):
        raise ZeroPointError(
            f"The output folder holds a comparison with {difference}. Give what that one was "
            "given, or use another folder."
        )
    values[key] = _plain(new)


def _plain(value: Any) -> Any:
    """`value` as it will be when it is read back."""
    try:
        return json.loads(json.dumps(value))
    except TypeError as error:
        raise ZeroPointError(f"Can't write {RESULTS}: {error}. Use plain values.") from None


@functools.cache
def _software() -> dict[str, Any]:
    packages = filter(is_installed, ("numpy", "numba", "tokenizers"))
    return {
        "zeropoint": __version__,
        "commit": _commit(),
        "python": platform.python_version(),
        **{package: importlib.metadata.version(package) for package in packages},
        "machine": f"{platform.system()} {platform.machine()}",
        "backend": backend(),
        "threads": thread_count(),
    }


def _commit() -> str | None:
    """The git commit, if the package runs from a clone, with "-dirty" after changes."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(command, cwd=root, text=True).strip()
    return None
