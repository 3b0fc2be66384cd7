"""Training and scoring a language model on a user's data."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.data import Columns, Data, Examples, load_examples
from zeropoint.functional.losses import IGNORED, LOGITS_AT_ONCE
from zeropoint.nn import Parameter
from zeropoint.text.batching import padded
from zeropoint.training.config import TrainConfig
from zeropoint.training.objectives.task import ModelTask, perplexity
from zeropoint.training.workers import LossOutput, Objective

if TYPE_CHECKING:
    from zeropoint.api.language_model import ZeroPoint


class NextToken(ModelTask["ZeroPoint"]):
    """The task of predicting each next token of `data`. `preset` overrides the usual settings."""

    def __init__(
        self,
        model: ZeroPoint,
        data: Data,
        val_data: Data | None = None,
        preset: TrainConfig | None = None,
    ) -> None:
        super().__init__(model, data, val_data)
        self._preset = preset or TrainConfig()

    def defaults(self, given: TrainConfig) -> TrainConfig:
        if given.label_column or given.new_head:
            raise ZeroPointError(
                "--label-column and --new-head are for BERT classifiers, and this is a language "
                "model. Fine-tune a BERT model, or have this one write the label, with "
                "--prompt-column and --completion-column."
            )
        rank = self.adapter_rank(given)
        usual = TrainConfig(
            batch_size=4,
            seq_len=min(self._model.context or 512, 512),
            lr=1e-3 if rank or given.lora else 1e-4,
            save_every=100,
            lora=rank,
        )
        return self._preset.over(usual)

    def examples(self, data: Data, recipe: TrainConfig) -> Examples:
        model = self._model
        return load_examples(
            data,
            model._require_tokenizer(),
            seq_len=model.model.check_length(recipe.seq_len or 0),
            columns=Columns(recipe.text_column, recipe.prompt_column, recipe.completion_column),
            end_token_id=next(iter(model._end_tokens()), None),
        )

    def objective(self, examples: Examples) -> Objective:
        return functools.partial(summed_loss, self._model, examples)

    def thread_bytes(self, trained: Sequence[Parameter]) -> int:
        """A chunk of logits, and from the start of a backward pass, the head's gradient."""
        head = self._model.lm_head.weight
        gradient = head.size if any(parameter is head for parameter in trained) else 0
        return 4 * (min(LOGITS_AT_ONCE, 4096 * len(head)) + gradient)

    def describe(self, settings: Mapping[str, Any], evaluation: Mapping[str, float]) -> None:
        extra = {"perplexity": perplexity(evaluation["loss"])} if evaluation else {}
        super().describe(settings, {**evaluation, **extra})

    def scores(self, means: Mapping[str, float], examples: Examples) -> dict[str, float]:
        """The loss, perplexity and bits per byte on the target tokens, and their number."""
        loss, tokens = means["loss"], examples.target_count
        return {
            "loss": loss,
            "perplexity": perplexity(loss),
            "bits_per_byte": loss * tokens / math.log(2) / max(examples.byte_count, 1),
            "tokens": tokens,
        }


def summed_loss(model: ZeroPoint, examples: Examples, rows: np.ndarray) -> LossOutput:
    """The loss on these examples. Each has a row of its own, so none reads another."""
    ids_by_row, labels_by_row = zip(*(examples[row] for row in rows), strict=True)
    (ids, real), (labels, _) = padded(ids_by_row), padded(labels_by_row, IGNORED)
    targets = int(np.count_nonzero(labels[:, 1:] != IGNORED))
    return LossOutput(model.loss(ids, labels, real) * targets, targets, count=int(real.sum()))
