"""A whole comparison: the three studies, in a folder that it can be resumed from."""

import dataclasses
import functools
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from zeropoint.api.language_model import ZeroPoint
from zeropoint.api.presets import python_manual
from zeropoint.audit import converted as third
from zeropoint.audit import passkey_report, report
from zeropoint.audit import plan as plans
from zeropoint.audit.arms import STANDARD, Arm, build, describe
from zeropoint.audit.corpus import PYTHON_DOCS, Corpus
from zeropoint.audit.results import Results
from zeropoint.audit.studies import Language, Recall, Study, run_study
from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.base.optional import is_installed
from zeropoint.data import Data
from zeropoint.data.files import select_data
from zeropoint.data.loading import read_documents
from zeropoint.hub.layout import checkpoint_files
from zeropoint.training.run_folder import RunFolder


def compare(
    out: str | PathLike[str],
    data: Data | None = None,
    *,
    arms: Sequence[Arm] = (),
    converted: str | PathLike[str] | None = None,
    prose: Data | None = None,
    quick: bool = False,
    encoding: str | None = None,
    replace_converted: bool = False,
) -> Path:
    """Make the runs that the folder `out` lacks, and return the path of its report.

    `arms` join the standard four in the first two studies. The third scores the model `converted`
    on the test documents of `data`, and on `prose` if that is given. `encoding` is that of their
    files, where it is not recognised. With `replace_converted`, a third study in `out` that had
    another model, plan, text or commit is run anew.
    """
    plan, compared = plans.QUICK if quick else plans.FULL, [*STANDARD, *arms]
    if not all(isinstance(arm, Arm) for arm in arms):
        raise ZeroPointError("arms must be a list of zeropoint.audit.Arm.")
    if len({arm.name for arm in compared}) < len(compared):
        taken = "; ".join(arm.name for arm in STANDARD)
        raise ZeroPointError(f"Each arm needs a name of its own. These are taken: {taken}.")
    folder = RunFolder(out)
    with folder.claimed():
        save = functools.partial(report.write, folder.path)
        results = Results.read(folder.path, save)
        is_foreign = not results.runs() and (folder.path / report.REPORT).exists()
        if is_foreign or checkpoint_files(folder.path):
            raise ZeroPointError(
                f"{folder.path} holds a model or another report. Use a new folder."
            )
        # The third study's plan is stored when it begins.
        stored = results.plan.get(third.NAME, passkey_report.NO_STUDY)
        results.keep_plan(dataclasses.asdict(plan) | {third.NAME: stored})
        corpus = Corpus(_default_data(quick) if data is None else select_data(data, None, encoding))
        studies: list[Study] = [Language(plan.language, corpus), Recall(plan.recall)]
        for study in studies:
            results.keep_facts(study.name, study.facts())
        for arm in compared:  # Build each now, so that a bad arm fails before any run.
            build(arm, studies[0].config, 0)
            results.keep_arm(arm.name, describe(arm))
        converted_study = None
        if passkey_report.is_finished(results) and not replace_converted:
            notice(
                "The study of a converted model is of an earlier release's design, and stays as it "
                f"is. To run today's, give {option('replace_converted', True)}."
            )
        elif model := third.load(converted) if converted else _reference(replace_converted):
            texts = {"the test documents": corpus.test}
            if prose is not None:
                texts["the prose"] = read_documents(select_data(prose, None, encoding))
            converted_study = third.ConvertedStudy(plan.converted, model, texts)
            converted_study.enter(results, replace_converted or passkey_report.applies(results))

        if done := len(results.runs()):
            notice(f"Resuming after the {done} runs in {folder.path}.")
        if converted_study:
            converted_study.run(results)
        for study in studies:
            run_study(study, compared, results)
        save(results, with_plots=True)
    if not is_installed("matplotlib"):
        notice("For plots, install the `plot` extra and run this again: no run is repeated.")
    return folder.path / report.REPORT


def _default_data(quick: bool) -> Data:
    if quick:
        return python_manual()
    if not PYTHON_DOCS.is_dir():
        raise ZeroPointError(
            f"Give {option('data')}, a folder of long documents. Or install Debian's "
            "python3.11-doc, whose sources are the default text."
        )
    return PYTHON_DOCS


def _reference(is_needed: bool) -> ZeroPoint | None:
    """The project's own converted model, where the package runs from a clone."""
    reason = f"No model was given with {option('converted')}."
    if third.REFERENCE.is_dir():
        try:
            return third.load(third.REFERENCE)
        except ZeroPointError as error:
            reason = str(error)
    if is_needed:
        raise ZeroPointError(f"The study of a converted model can't be replaced. {reason}")
    notice(f"The study of a converted model is left out. {reason}")
    return None
