"""The one path that saves and pushes a checkpoint, and the files that resuming needs.

Those are optimizer.safetensors and trainer_state.json. The model writes its own files.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import Settings, write_json
from zeropoint.distributed import world
from zeropoint.distributed.group import Value
from zeropoint.hub.folders import staged
from zeropoint.hub.layout import FORMAT, FORMAT_KEY, STATE
from zeropoint.hub.source import Source, open_source
from zeropoint.hub.tensors import TensorFiles, write_tensors
from zeropoint.nn import Module
from zeropoint.optim import Optimizer, Updater
from zeropoint.optim.optimizer import WHOLE

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo


@dataclass(frozen=True)
class Snapshot:
    """What goes into a checkpoint. Every rank calls `save` or `push`, and rank 0 does the work.

    `write_model(staging, folder)` puts the model's files into `staging`, which is to become
    `folder`. `run` is how far training is, and is stored only with an `optimizer`. Its format is
    apart from the model's, so a release that can't resume the run may still load its weights.
    """

    model: Module
    write_model: Callable[[Path, Any], None]
    optimizer: Optimizer | Updater | None = None
    run: Mapping[str, Any] | None = None
    run_format: int = FORMAT

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the checkpoint, whole or not at all."""
        self._on_rank_0("saving", lambda: self._write(folder))

    def push(self, repo_id: str, **options: Any) -> CommitInfo:
        """Publish the same files as one commit. `options` are those of `push_folder`."""
        from zeropoint.hub.push import push_folder  # The Hub's client is slow to import.

        def push() -> CommitInfo:
            with tempfile.TemporaryDirectory() as folder:
                self._write(folder)
                with_optimizer = self.optimizer is not None
                return push_folder(folder, repo_id, with_optimizer=with_optimizer, **options)

        return self._on_rank_0("pushing", push)

    def _write(self, folder: str | PathLike[str]) -> None:
        with staged(folder) as staging:
            self.write_model(staging, folder)
            if self.optimizer is not None:
                self._write_state(staging, self.optimizer)

    def _write_state(self, folder: Path, optimizer: Optimizer | Updater) -> None:
        """Write the optimizer's state under the names of the model's weights, and the run."""
        updater = optimizer if isinstance(optimizer, Updater) else Updater(optimizer)
        names = _names(self.model, updater)
        write_tensors(folder, updater._arrays(names), stem="optimizer")
        state = {"updater": updater.get_config(), "parameters": names, "run": self.run}
        write_json(folder / STATE, {FORMAT_KEY: self.run_format, **state})

    def _on_rank_0(self, what: str, action: Callable[[], Value]) -> Value:
        """During a run the optimizer's state is sharded, so rank 0 gathers it first."""
        given = self.optimizer
        share = getattr(given.optimizer if isinstance(given, Updater) else given, "_share", WHOLE)
        with (ranks := world()).together(), share.gathered():
            return ranks.on_rank_0(what, action)


def read_state(source: Source) -> Settings:
    """The content of trainer_state.json."""
    if (values := source.read_json(STATE)) is None:
        raise ZeroPointError(
            f"{source.name} has no optimizer state. Save or push the model with its optimizer."
        )
    state = Settings(values, f"{STATE} in {source.name}")
    if FORMAT_KEY not in values:
        raise ZeroPointError(f"{state.where} is from other software, so ZeroPoint can't resume it.")
    return state


def load_state(source: Source, model: Module, updater: Optimizer | Updater) -> None:
    """Give `updater`, which is bound to `model`, the arrays that `source` holds."""
    files = TensorFiles(source, "optimizer")
    updater._load_arrays({key: files.read(key) for key in files.shapes}, _names(model, updater))


def load_optimizer(
    source: str | PathLike[str],
    model: Module,
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | PathLike[str] | None = None,
    local_files_only: bool = False,
) -> Optimizer:
    """The optimizer saved in a folder or repo, with its settings and state, bound to `model`."""
    files = open_source(
        source,
        revision=revision,
        subfolder=subfolder,
        token=token,
        cache_dir=cache_dir,
        local_files_only=local_files_only,
    )
    return load_updater(files, model).optimizer


def load_updater(files: Source, model: Module) -> Updater:
    """The saved Updater, with the settings and state of all its parts, bound to `model`."""
    state, parameters = read_state(files), dict(model.named_parameters())
    names = [str(name) for name in state.get("parameters")]
    if missing := [name for name in names if name not in parameters]:
        raise ZeroPointError(
            f"The optimizer in {files.name} is for another model: this one has no {missing[0]}."
        )
    updater = Updater.from_config(state.section("updater").values, [parameters[n] for n in names])
    load_state(files, model, updater)
    return updater


def _names(model: Module, updater: Optimizer | Updater) -> list[str]:
    optimizer = updater.optimizer if isinstance(updater, Updater) else updater
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    if not isinstance(optimizer, Optimizer) or any(id(p) not in names for p in optimizer.params):
        raise ZeroPointError("The optimizer must be one that was made for this model's parameters.")
    return [names[id(parameter)] for parameter in optimizer.params]
