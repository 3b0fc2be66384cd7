"""The run under `finetune`, `train` and `fit`: its folders, what it resumes, and its saves."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.distributed import world
from zeropoint.distributed.data_parallel import broadcast_checkpoint
from zeropoint.hub.layout import STATE
from zeropoint.hub.source import Source
from zeropoint.nn import Module
from zeropoint.optim.updater import NotFinite
from zeropoint.training.callbacks import Checkpoint, Interruption, ProgressBar
from zeropoint.training.loop import Callback, Loop
from zeropoint.training.saving import Snapshot, read_state


class Run(ExitStack):
    """One training job on `model`, which saves into the folders of its `checkpoints`.

        with Run(model, checkpoints, resume) as run:
            with run.open() as resumed:
                run.refuse(differences)  # and then load `resumed`, if there is one
            run.train(loop, callbacks)
            run.save_result(snapshot)

    Every rank makes these calls, and only rank 0 touches the folders. An error on one rank is
    raised on all. Nothing in a folder changes before `train`.
    """

    def __init__(self, model: Module, checkpoints: Sequence[Checkpoint], resume: bool) -> None:
        super().__init__()
        self.model, self.checkpoints, self.resume = model, checkpoints, resume
        self.ranks = world()
        self.resumed: Source | None = None
        self._to_clear: list[Checkpoint] = []  # those whose folders hold a run to be overwritten
        self.enter_context(self.ranks.together())

    @contextmanager
    def open(
        self, loaded_from: Source | None = None, with_optimizer: bool = False, claim: bool = True
    ) -> Iterator[Source | None]:
        """Claim the folders, and find the checkpoint to resume, which lasts for this block.

        If no folder has one, the model's own source, `loaded_from`, may hold a run. Other ranks
        get a copy, without the optimizer's state unless it is asked for.
        """

        def find() -> Source | None:
            for checkpoint in self.checkpoints if claim else ():
                self.enter_context(checkpoint.folder.claimed())
            found = [self._find(checkpoint, loaded_from) for checkpoint in self.checkpoints]
            return next(filter(None, reversed(found)), None) or self._own_run(loaded_from)

        with broadcast_checkpoint(self.ranks, find, with_optimizer) as self.resumed:
            yield self.resumed

    def refuse(self, differences: Sequence[str]) -> None:
        """Raise if anything differs from the run that is being resumed."""
        if differences:
            name = self.resumed.name if self.resumed else "the run so far"
            raise ZeroPointError(
                f"Can't resume {name}: {'; '.join(differences)}. Give what that run was given, "
                f"or start a new run without {option('resume', True)}."
            )

    def train(self, loop: Loop, callbacks: Sequence[Callback], bar: ProgressBar | None) -> None:
        """Run `loop` to its end. Checkpoints are saved after the `callbacks` have seen a step."""
        self.ranks.gather("ready to train", None)  # An earlier run is kept until all are ready.
        self.ranks.on_rank_0("clearing a folder", self._clear)
        if self.resumed:
            notice(f"Resuming from step {loop.position.step}, in {self.resumed.name}.")
        try:
            loop.run([Interruption(), *callbacks, *self.checkpoints, *filter(None, [bar])])
        except NotFinite as error:
            raise NotFinite(f"{error}{self._last_good_checkpoint()}") from None
        except (KeyboardInterrupt, SystemExit):
            for checkpoint in self.checkpoints if loop.stopped else ():
                if (path := checkpoint.folder.checkpoint(loop.position.step)).exists():
                    notice(
                        f"Saved in {path}. Add {option('resume', True)} and run it again to go on."
                    )
            raise
        loop.check_weights()

    def save_result(self, snapshot: Snapshot) -> None:
        """Put the final model at the top of each folder."""
        for checkpoint in self.checkpoints:
            snapshot.save(checkpoint.folder.path)

    def _find(self, checkpoint: Checkpoint, loaded_from: Source | None) -> Source | None:
        """The newest checkpoint in one folder. With none to resume, a new run must be allowed."""
        folder = checkpoint.folder
        if self.resume and (newest := folder.newest()):
            return newest
        if checkpoint._owner is self.model:  # A second fit adds to the folder of the first.
            return None
        # A run that was killed before its first checkpoint has left only a history.
        has_history = checkpoint._keeps_history and folder.history.exists()
        if (folder.holds_model() or (has_history and not self.resume)) and not checkpoint.overwrite:
            go_on = "" if self.resume else f"{option('resume', True)} to continue it or "
            raise ZeroPointError(
                f"{folder.path} already holds a model or a run. Choose another folder, or pass "
                f"{go_on}{checkpoint._overwrite_option()} to replace it."
            )
        if loaded_from and Path(loaded_from.name).resolve() in map(Path.resolve, folder.periodic()):
            raise ZeroPointError(
                f"A new run there would delete {loaded_from.name}. Use another folder."
            )
        if folder.holds_model() or has_history:
            self._to_clear.append(checkpoint)
        return None

    def _own_run(self, source: Source | None) -> Source | None:
        """`source`, if the run that was saved with the model is the one to resume."""
        if not (self.resume and source and source.has(STATE)):
            return None
        # A history from step 1 is that of a new run on the model, not of the model's own run.
        if any(checkpoint.folder.began_afresh() for checkpoint in self.checkpoints):
            return None
        if not read_state(source).get("run", None):
            return None
        self._to_clear = []
        return source

    def _clear(self) -> None:
        for checkpoint in self._to_clear:
            checkpoint.folder.clear()

    def _last_good_checkpoint(self) -> str:
        if good := [path for each in self.checkpoints for path in each.folder.periodic()]:
            return f" The last good checkpoint is {good[0]}."
        return " No checkpoint was saved." * bool(self.checkpoints)


def differences(
    now: Mapping[str, Any], stored: Mapping[str, Any], hashed: Collection[str] = ()
) -> list[str]:
    """In words, each value that is not the stored one. Those that are `hashed` aren't quoted."""
    return [
        f"{name} is not the same"
        if name in hashed
        else f"{name} is {value} and was {stored.get(name) or 'off or 0'}"
        for name, value in now.items()
        if value != stored.get(name)
    ]
