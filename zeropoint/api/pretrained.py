"""What every model with a transformers checkpoint shares: loading, saving, training and LoRA."""

from __future__ import annotations

import copy
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from zeropoint.api import adapters, checkpoint
from zeropoint.api.checkpoint import Checkpoint
from zeropoint.api.provenance import Provenance
from zeropoint.api.spec import CheckpointSpec
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.settings import Settings
from zeropoint.distributed import world
from zeropoint.hub.layout import CONFIG, quantized_dtype
from zeropoint.hub.source import Source, open_source
from zeropoint.hub.tensors import TensorFiles, TensorReader
from zeropoint.kernels.formats import DTYPES
from zeropoint.models import weights
from zeropoint.models.weights import fingerprint
from zeropoint.nn import Module, lora, seeded
from zeropoint.optim import Optimizer, Updater
from zeropoint.text.tokenizer import Tokenizer
from zeropoint.text.tokenizer_files import load_tokenizer
from zeropoint.training.saving import Snapshot

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo

    from zeropoint.api.task import ModelTask
    from zeropoint.data import Data, Examples
    from zeropoint.data.files import Dataset
    from zeropoint.training.config import TrainConfig
    from zeropoint.training.objectives.base import TrainingObjective

Function = TypeVar("Function", bound=Callable[..., Any])


def _names_unknown_keywords(function: Function) -> Function:
    """Answer a keyword of another library, such as `torch_dtype`, with a list of ours."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        if unknown := sorted(keywords.keys() - known):
            ours = ", ".join(name for name, x in known.items() if x.kind == x.KEYWORD_ONLY)
            raise ZeroPointError(
                f"{function.__name__} has no keyword {listing(unknown)}. It has {ours}."
            )
        return function(*arguments, **keywords)

    return cast(Function, checked)


class Pretrained(Module, ABC):
    """A model that is built from `config`, a dict with the keys of config.json."""

    def __init__(self, config: Settings) -> None:
        self.config = config.values
        self.tokenizer: Tokenizer | None = None
        self._provenance = Provenance()

    # What each kind of model supplies

    @property
    @abstractmethod
    def context(self) -> int | None:
        """The most tokens that a sequence may have, or None if there is no limit."""

    @property
    @abstractmethod
    def _spec(self) -> CheckpointSpec:
        """What a checkpoint needs to know of the model as it is now."""

    @abstractmethod
    def _read_extras(self, found: Checkpoint) -> None:
        """Read the small files besides the config and the tokenizer."""

    @abstractmethod
    def _match_weights(self, files: TensorReader, where: str) -> dict[str, str]:
        """Take on the heads that `files` hold. Map each weight's name in full to its name there."""

    def _match_adapter(self, source: Source, config: Settings, files: TensorFiles) -> None:
        """Take on the heads that an adapter was made for."""

    @abstractmethod
    def _objective(self, given: TrainConfig, data: Dataset) -> TrainingObjective:
        """What this model learns from this data, with these settings."""

    def _keep_chat_format(self, examples: Examples) -> None:
        """Before training on `examples`, take on the format of their conversations."""

    # Loading

    @classmethod
    @_names_unknown_keywords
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
        base: str | PathLike[str] | None = None,
        gguf_file: str | None = None,
    ) -> Self:
        """Load a model or a PEFT adapter from a Hub repo, a folder or a GGUF file.

        `dtype` is how weights are held: "auto", "float32", "bfloat16", "int8" or "int4". The last
        two multiply in integers, and all other arithmetic is float32. `num_slots` resizes the
        memory of a slot model. `base` is a repo or a folder to apply an adapter to, in place of the
        model that the adapter names. `gguf_file` names a GGUF file in the source, or in `base`.
        """
        dtype = checks.choice("dtype", dtype, {name: name for name in ("auto", *DTYPES)})
        access = {"token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
        found = checkpoint.find(
            source, base, revision=revision, subfolder=subfolder, gguf_file=gguf_file, **access
        )
        return cls._load(found, dtype, num_slots)

    @classmethod
    def _load(cls, found: Checkpoint, dtype: str, num_slots: int | None) -> Self:
        """The small files are read first, so that a fault in them shows before a long download."""
        found.set_num_slots(num_slots)
        model = checkpoint.init_empty(cls, found.config, dtype)
        found.report_unused()
        model.tokenizer = load_tokenizer(found.source_of("tokenizer.json"))
        model._read_extras(found)
        adapter_files = found.adapter and adapters.open_weights(found.source)
        model._load_weights(found.base, dtype)
        stored, backbone = quantized_dtype(found.config.values), model._spec.backbone
        is_exact = weights.keeps_codes(dtype, stored) if stored else dtype in ("auto", "float32")
        model._provenance = provenance = Provenance(found.source, found.base)
        held = provenance.stored_in(backbone, found.base, found.subfolder, is_exact)
        if found.adapter and adapter_files:
            is_exact &= found.check_base(provenance.address(backbone).fingerprint)
            model._load_adapter(found.source, found.adapter, adapter_files)
        if found.adapter or backbone is not model:
            held = fingerprint(model, with_adapters=True)
        provenance.described_by_card(held, is_exact and num_slots is None)
        return model

    def _load_weights(self, source: Source, dtype: str) -> None:
        files = checkpoint.open_weights(source)
        found = self._match_weights(files, source.name)
        weights.load_weights(self, files, found, self._spec.names, dtype, source.name)

    def _load_adapter(self, source: Source, config: Settings, files: TensorFiles) -> None:
        self._match_adapter(source, config, files)
        adapters.load(self, self._spec, config, files, source.name)

    def _restore(self, source: Source) -> None:
        """Take the weights, or the adapter, from a checkpoint of this model's run."""
        if config := adapters.read_config(source):
            self._load_adapter(source, config, adapters.open_weights(source))
        else:
            self._load_weights(source, "float32")

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], *, tokenizer: Tokenizer | None = None, seed: int = 0
    ) -> Self:
        """A model with random weights, from a dict with the keys of config.json."""
        checks.instance("The config", config, Mapping, "a dict")
        settings = Settings(copy.deepcopy(dict(config)), "The config")
        checkpoint.init_empty(cls, settings, "float32")
        wanted = "another model's `.tokenizer`, or one from train_tokenizer"
        checks.instance("The tokenizer", tokenizer, Tokenizer | None, wanted)
        with seeded(seed):
            model = cls(settings)
        model.tokenizer = tokenizer
        return model

    # Saving and publishing

    def save_pretrained(
        self,
        folder: str | PathLike[str],
        *,
        optimizer: Optimizer | Updater | None = None,
        dtype: str | None = None,
        max_shard_size: str | int = "5GB",
    ) -> None:
        """Write a checkpoint, whole or not at all. Without `dtype`, no precision is lost.

        "int8" and "int4" round what is not yet so narrow. A model with an adapter saves only that.
        """
        self._snapshot(optimizer, dtype=dtype, max_shard_size=max_shard_size).save(folder)
        self._saved_in(folder, dtype)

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
        dtype: str | None = None,
    ) -> CommitInfo:
        """Publish the files of `save_pretrained` as one commit.

        Files in the repo that ZeroPoint did not write are replaced only with `overwrite`.
        """
        return self._snapshot(optimizer, dtype=dtype).push(
            repo_id,
            private=private,
            revision=revision,
            create_pr=create_pr,
            commit_message=commit_message,
            token=token,
            overwrite=overwrite,
        )

    def _snapshot(self, optimizer: Optimizer | Updater | None, **options: Any) -> Snapshot:
        write = functools.partial(checkpoint.write, self, self._spec, **options)
        return Snapshot(self, write, optimizer)

    def _saved_in(self, folder: str | PathLike[str], dtype: str | None = None) -> None:
        """Note that `folder` can be the base of an adapter that is added later."""
        if world().rank == 0 and not lora.adapters(self):
            source = open_source(Path(folder))
            stored = quantized_dtype(source.read_json(CONFIG) or {}) or checkpoint.checked_dtype(
                dtype
            )
            is_exact = weights.is_stored_as_held(self, stored or "float32")
            self._provenance.stored_in(self._spec.backbone, source, is_exact=is_exact)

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
        from zeropoint.training.config import TrainConfig  # Inference needn't wait for these.
        from zeropoint.training.finetune import Output, finetune

        given = TrainConfig.checked(settings)
        output = Output(out, resume, overwrite, push, private)
        history = finetune(self._task(data, val_data), given, output)
        if out is not None and not settings.get("dry_run"):
            self._saved_in(out)
        return history

    def _task(self, data: Data, val_data: Data | None) -> ModelTask:
        from zeropoint.api.task import ModelTask

        hooks = (lambda: self._spec, self._restore, self._keep_chat_format)
        return ModelTask(self, *hooks, self._objective, data, val_data)

    def _evaluate(self, data: Data, given: TrainConfig) -> dict[str, float]:
        """How well the model does on `data`, by the measures of its objective."""
        return self._task(data, None).score(given)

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
        adapters.add(
            self, self._spec, rank, alpha=alpha, dropout=dropout, targets=targets, seed=seed
        )

    def merge_adapter(self) -> None:
        """Fold the adapter into the weights, so that the model saves whole and decodes faster."""
        adapters.merge(self, self._spec)

    def _require_tokenizer(self) -> Tokenizer:
        """The tokenizer, or an error that says why there is none."""
        if self.tokenizer is None:
            raise ZeroPointError(
                "This model came without a tokenizer.json, so it takes only ids, as in "
                "model(ids). To use text, add that file or set model.tokenizer."
            )
        return self.tokenizer
