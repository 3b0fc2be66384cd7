"""Where a run's results go, and what it finds there. Of several ranks, only the lead looks."""

import shlex
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.hub.layout import STATE
from zeropoint.hub.source import Source
from zeropoint.training.run_folder import RunFolder
from zeropoint.training.saving import read_state


@dataclass(frozen=True)
class Output:
    """Where a run's results go."""

    out: str | PathLike[str] | None = None
    resume: bool = False
    overwrite: bool = False
    push: str | None = None
    private: bool | None = None


def claim_output(output: Output, folder: RunFolder | None, stack: ExitStack) -> None:
    """Check that the results can go where they should, and hold the folder."""
    if output.out is None and output.push:
        raise ZeroPointError("A run that pushes needs an output folder, in case the push fails.")
    if output.private and not output.push:
        raise ZeroPointError("--private is for the repo of --push, which was not given.")
    if output.push:
        from zeropoint.hub.push import check_push

        check_push(output.push, private=output.private)
    if folder:
        stack.enter_context(folder.claimed())


def find_checkpoint(
    output: Output, folder: RunFolder | None, loaded: Source | None
) -> Source | None:
    """What to resume, given where the model was `loaded` from. None allows a new run."""
    if output.resume and (newest := folder and folder.newest()):
        return newest
    # A run that was killed before its first checkpoint has left a history and nothing else.
    if folder and folder.is_used(or_begun=not output.resume) and not output.overwrite:
        raise ZeroPointError(
            f"{folder.path} already holds a model or a run. Choose another folder, or pass "
            f"{'' if output.resume else '--resume to continue it or '}"
            "--overwrite to replace it."
        )
    if folder and loaded and Path(loaded.name).resolve() in map(Path.resolve, folder.periodic()):
        raise ZeroPointError(f"A new run there would delete {loaded.name}. Use another folder.")
    # A history from step 1 is that of a new run on the model, not of the model's own run.
    may_go_on = output.resume and not (folder and folder.began_afresh())
    if may_go_on and loaded and loaded.has(STATE) and read_state(loaded).get("run", None):
        return loaded
    if output.resume:
        notice("There is no checkpoint to resume, so the run starts from the beginning.")
    return None


def push_output(folder: Path, output: Output) -> None:
    """Push the result, if that was asked for."""
    if not (repo_id := output.push):
        return
    from zeropoint.hub.push import push_folder

    try:
        commit = push_folder(folder, repo_id, private=output.private)
    except ZeroPointError as error:
        flags = ["--private"] * bool(output.private)
        retry = shlex.join(["zeropoint", "push", str(folder), repo_id, *flags])
        raise ZeroPointError(
            f"{error}\nThe result in {folder} is whole. To try again:\n  {retry}"
        ) from error
    notice(f"Pushed: {commit.commit_url}")
