"""What every model with a transformers checkpoint shares: loading, saving, training and LoRA."""

from __future__ import annotations

import copy
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from zeropoint.api import adapters, checkpoint
from zeropoint.api.provenance import Provenance
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings
from zeropoint.distributed import world
from zeropoint.hub.folders import staged
from zeropoint.hub.source import Source, open_source
from zeropoint.hub.tensors import TensorFiles
from zeropoint.nn import Module, lora, seeded
from zeropoint.optim import Optimizer, Updater
from zeropoint.text.tokenizer import Tokenizer
from zeropoint.training.state import write_state

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo

    from zeropoint.data import Data
    from zeropoint.models.decoder import Decoder
    from zeropoint.models.encoder import Encoder
    from zeropoint.training.config import TrainConfig
    from zeropoint.training.objectives.task import ModelTask


class Pretrained(Module, ABC):
    """A model that is built from `config`, a dict with the keys of config.json."""

    model: Decoder | Encoder  # from ids to hidden states

    def __init__(self, config: Settings) -> None:
        self.config = config.values
        self.tokenizer: Tokenizer | None = None
        self._provenance = Provenance()

    # What each kind of model supplies

    @property
    @abstractmethod
    def _spec(self) -> checkpoint.CheckpointSpec:
        """What other software calls this model and its weights."""

    @property
    @abstractmethod
    def context(self) -> int | None:
        """The most tokens that a sequence may have, or None if there is no limit."""

    @property
    def _backbone(self) -> Module:
        """The part that an adapter leaves to its base model."""
        return self

    def _heads(self) -> dict[str, Module]:
        """The parts that an adapter trains whole and carries, by their names in a checkpoint."""
        return {}

    @abstractmethod
    def _read_extras(self, source: Source, overlay: Source) -> None:
        """Read the small files besides config and tokenizer. Those of `overlay` win."""

    @abstractmethod
    def _write_extras(self, folder: Path) -> None:
        """Write the files that `_read_extras` reads."""

    @abstractmethod
    def _match_weights(self, files: TensorFiles, where: str) -> dict[str, str]:
        """Take on the heads that `files` hold. Map each weight's name in full to its name there."""

    def _match_adapter(self, source: Source, config: Settings, files: TensorFiles) -> None:
        """Take on the heads that an adapter was made for."""

    @abstractmethod
    def _task(self, data: Data, val_data: Data | None, given: TrainConfig) -> ModelTask:
        """What it means for this model to learn from `data`."""

    # Making, saving and publishing

    @classmethod
    def from_pretrained(
        cls,
        source: str | PathLike[str],
        *,
        dtype: str = "auto",
        revision: str | None = None,
        subfolder: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | PathLike[str] | None = None,
        local_files_only: bool = False,
        num_slots: int | None = None,
    ) -> Self:
        """Load a model or a PEFT adapter from a Hub repo or a folder, with its tokenizer.

        `dtype` is how weights are held: "auto", "float32", "bfloat16" or "int8". Arithmetic is
        always float32. `num_slots` resizes the memory of a slot model.
        """
        access = {"token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
        return checkpoint.load(lambda _: cls, source, revision, subfolder, access, dtype, num_slots)

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], *, tokenizer: Tokenizer | None = None, seed: int = 0
    ) -> Self:
        """A model with random weights, from a dict with the keys of config.json."""
        if not isinstance(config, Mapping):
            raise ZeroPointError(f"The config must be a dict, not {type(config).__name__}.")
        settings = Settings(copy.deepcopy(dict(config)), "The config")
        checkpoint.init_empty(cls, settings, "float32")
        if not isinstance(tokenizer, Tokenizer | None):
            raise ZeroPointError(
                "The tokenizer must be another model's `.tokenizer`, or one from train_tokenizer, "
                f"not {type(tokenizer).__name__}."
            )
        with seeded(seed):
            model = cls(settings)
        model.tokenizer = tokenizer
        return model

    def save_pretrained(
        self,
        folder: str | PathLike[str],
        *,
        optimizer: Optimizer | Updater | None = None,
        dtype: str | None = None,
        max_shard_size: str | int = "5GB",
    ) -> None:
        """Write a checkpoint, whole or not at all. Without `dtype`, no precision is lost.

        A model with an adapter saves only that.
        """

        def save() -> None:
            with staged(folder) as staging:
                self._write(staging, folder, optimizer, dtype, max_shard_size)
            if not lora.adapters(self):
                exact = dtype in (None, "float32")
                self._provenance.stored_in(self._backbone, open_source(Path(folder)), exact=exact)

        world().on_rank_0("saving", save)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        optimizer: Optimizer | Updater | None = None,
        private: bool | None = None,
        revision: str | None = None,
        create_pr: bool = False,
        commit_message: str | None = None,
        token: str | bool | None = None,
        overwrite: bool = False,
    ) -> CommitInfo:
        """Publish the files of `save_pretrained` as one commit.

        Files in the repo that ZeroPoint did not write are replaced only with `overwrite`.
        """
        from zeropoint.hub.push import push_folder  # The Hub's client is slow to import.

        def push() -> CommitInfo:
            with tempfile.TemporaryDirectory() as folder:
                with staged(folder) as staging:
                    self._write(staging, folder, optimizer)
                return push_folder(
                    folder,
                    repo_id,
                    with_optimizer=optimizer is not None,
                    private=private,
                    revision=revision,
                    create_pr=create_pr,
                    commit_message=commit_message,
                    token=token,
                    overwrite=overwrite,
                )

        return world().on_rank_0("pushing", push)

    def _write(
        self,
        staging: Path,
        folder: str | PathLike[str],
        optimizer: Optimizer | Updater | None,
        *options: Any,
    ) -> None:
        checkpoint.write(self, staging, folder, *options)
        if optimizer is not None:
            write_state(staging, self, optimizer)

    # Training

    def finetune(
        self,
        data: Data,
        *,
        out: str | PathLike[str] | None = None,
        val_data: Data | None = None,
        resume: bool = False,
        overwrite: bool = False,
        push: str | None = None,
        private: bool | None = None,
        **settings: Any,
    ) -> list[dict[str, float]]:
        """Train this model on files, or on a list of strings or dicts. Return a row for each step.

        The keywords are the flags of `zeropoint finetune`, such as `lora`, `steps` and `lr`.
        """
        from zeropoint.training.config import TrainConfig
        from zeropoint.training.output import Output  # Inference needn't wait for these.
        from zeropoint.training.run import run_training

        recipe = TrainConfig.checked(settings, "The run")
        output = Output(out, resume, overwrite, push, private)
        history = run_training(self._task(data, val_data, recipe), recipe, output)
        if out is not None and world().rank == 0 and not lora.adapters(self):
            self._provenance.stored_in(self._backbone, open_source(Path(out)))
        return history

    def _evaluate(self, data: Data, given: TrainConfig) -> dict[str, float]:
        """How well the model does on `data`, by the measures of its objective."""
        from zeropoint.training.objectives.task import score_data

        return score_data(self, data, given)

    def add_adapter(
        self,
        rank: int,
        *,
        alpha: float | None = None,
        dropout: float = 0.0,
        targets: Sequence[str] | None = None,
        seed: int = 0,
    ) -> None:
        """Freeze the weights, and add LoRA to the projections named by `targets`, or to all.

        The change is scaled by `alpha / rank`, which is 2 by default.
        """
        options = Settings({"rank": rank, "alpha": alpha, "dropout": dropout}, "The call")
        adapters.add(self, options, targets, seed)

    def merge_adapter(self) -> None:
        """Fold the adapter into the weights, so that the model saves whole and decodes faster."""
        if not lora.adapters(self):
            raise ZeroPointError("This model has no adapter to merge.")
        if any(parameter.dtype == "int8" for parameter in self.parameters()):
            notice("The merged weights keep int8's rounding. Load with dtype auto to avoid that.")
        lora.merge(self)

    def _require_tokenizer(self) -> Tokenizer:
        """The tokenizer, or an error that says why there is none."""
        if self.tokenizer is None:
            raise ZeroPointError(
                "This model came without a tokenizer.json, so it takes only ids, as in "
                "model(ids). To use text, add that file or set model.tokenizer."
            )
        return self.tokenizer
