"""What an encoder can learn from a user's data: its labels, or its words."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zeropoint import functional as F
from zeropoint.api.bert import LABEL_KEYS, Bert
from zeropoint.autograd import Tensor
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.data import Columns, Data, Examples, load_examples
from zeropoint.data.labelled import load_labelled
from zeropoint.data.masking import Masker
from zeropoint.functional.losses import IGNORED
from zeropoint.functional.random import generator
from zeropoint.nn import Parameter
from zeropoint.text.batching import padded
from zeropoint.training.config import TrainConfig
from zeropoint.training.objectives.task import ModelTask, perplexity
from zeropoint.training.workers import LossOutput, Objective

_ROWS_FOR_A_START = 16  # of each label
_FIRST_SPREAD = 2.0  # of a new classifier's logits


class _EncoderTask(ModelTask[Bert]):
    batch_size: int
    seq_len: int

    def defaults(self, given: TrainConfig) -> TrainConfig:
        if given.prompt_column or given.completion_column:
            raise ZeroPointError(
                "BERT doesn't write answers, so it has no use for a prompt and a completion. Use "
                "--text-column, with --label-column for a classifier, or pick a language model."
            )
        if given.seq_len and given.seq_len not in range(4, self._model.context + 1):
            raise ZeroPointError(
                f"--seq-len must be from 4 to this model's length, {self._model.context}."
            )
        rank = self.adapter_rank(given)
        # A wider model needs a lower rate: 1e-4 at width 384, and 5e-5 for BERT base.
        lr = 1e-3 if rank or given.lora else float(f"{0.0384 / self._model.model.width:.1g}")
        seq_len = min(self.seq_len, self._model.context)
        return TrainConfig(
            batch_size=self.batch_size, seq_len=seq_len, lr=lr, save_every=200, lora=rank
        )

    def settings(self) -> dict[str, Any]:
        """Without the head's: a run starts without it, and its checkpoints have it."""
        of_head = ("architectures", *LABEL_KEYS)
        return {key: value for key, value in super().settings().items() if key not in of_head}


class Classification(_EncoderTask):
    """Picking each row's label, with the model's own classifier or else a new one."""

    batch_size, seq_len, usual_steps = 32, 512, 500
    _labels: list[str] | None = None

    def examples(self, data: Data, recipe: TrainConfig) -> Examples:
        model = self._model
        own = None if recipe.new_head else model.labels
        if own and not model._picks_one_label:
            raise ZeroPointError(
                "This model's head doesn't pick one label of several, and ZeroPoint trains and "
                "scores only such heads. To train a new one, pass --new-head."
            )
        examples, self._labels = load_labelled(
            data,
            model._require_tokenizer(),
            seq_len=recipe.seq_len or model.context,
            text_column=recipe.text_column,
            label_column=recipe.label_column,
            labels=self._labels or own,
        )
        return examples

    def objective(self, examples: Examples) -> Objective:
        return functools.partial(self._loss, examples)

    def _loss(self, examples: Examples, rows: np.ndarray) -> LossOutput:
        texts, labels = _unzipped(examples, rows)
        ids, real = padded(texts)
        return _outcome(self._model._label_logits(self._model.model(ids, real), real), labels, real)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"labels": self._labels}

    def prepare_head(self, recipe: TrainConfig, is_resumed: bool) -> None:
        model = self._model
        if recipe.new_head or model.labels is None:
            model.set_labels(self._labels or ())
        if model._has_new_classifier and not is_resumed:
            notice(f"Starting a new classifier for {listing(map(repr, self._labels or ()))}.")
            self._aim_classifier()

    def _aim_classifier(self) -> None:
        """Point each label's weights at the mean of some of its rows.

        A pretrained encoder already keeps most labels apart. A random head would spend the first
        hundreds of steps finding that out, and would push the encoder about meanwhile.
        """
        model = self._model
        pooler, head = model.pooler, model.classifier
        assert pooler is not None and head is not None and head.bias is not None
        texts, labels = _unzipped(self.training, np.arange(len(self.training)))
        rng, present = np.random.default_rng(0), np.unique(labels)
        count = max(_ROWS_FOR_A_START, 256 // len(present))
        chosen = [rng.permutation(np.flatnonzero(labels == label))[:count] for label in present]
        rows = np.concatenate(chosen)
        features = model._map_rows(lambda *x: pooler(*x).data, [texts[row] for row in rows])
        means = np.array([features[labels[rows] == label].mean(axis=0) for label in present])
        centre = means.mean(axis=0)
        directions = means - centre
        directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-12)
        weight = np.zeros(head.weight.shape, np.float32)
        spread = float(((features - centre) @ directions.T).std())
        weight[present] = directions * (_FIRST_SPREAD / max(spread, 1e-2))
        head.weight.data, head.bias.data = weight, -weight @ centre

    def scores(self, means: Mapping[str, float], examples: Examples) -> dict[str, float]:
        return {**means, "rows": len(examples)}

    def check_scorable(self) -> None:
        if self._model.classifier is None:
            raise ZeroPointError(
                "This model has no classifier to score. Train one with `zeropoint finetune "
                "--label-column`, or leave out --label-column to score masked words."
            )


class MaskedWords(_EncoderTask):
    """Guessing hidden tokens from the rest of their text, as in BERT's pretraining."""

    batch_size, seq_len = 16, 128

    def defaults(self, given: TrainConfig) -> TrainConfig:
        if given.label_column or given.new_head:  # They can come only from a stored run.
            flag = f"--label-column {given.label_column}" if given.label_column else "--new-head"
            raise ZeroPointError(f"That run trains a classifier. To resume it, pass {flag} again.")
        return super().defaults(given)

    def examples(self, data: Data, recipe: TrainConfig) -> Examples:
        tokenizer = self._model._require_tokenizer()
        self._masker = Masker(tokenizer)
        return load_examples(
            data,
            tokenizer,
            seq_len=max((recipe.seq_len or 0) - 2, 2),  # The masker adds [CLS] and [SEP].
            columns=Columns(recipe.text_column or "text"),
        )

    def objective(self, examples: Examples) -> Objective:
        return functools.partial(self._loss, examples)

    def _loss(self, examples: Examples, rows: np.ndarray) -> LossOutput:
        model = self._model
        # In scoring, a row's masks are its own, so that the loss doesn't depend on the batches.
        rngs = (generator() if model.training else np.random.default_rng(row) for row in rows)
        pairs = [self._masker(examples[row][0], rng) for row, rng in zip(rows, rngs, strict=True)]
        ids, real = padded([shown for shown, _ in pairs])
        labels = np.concatenate([hidden for _, hidden in pairs])
        asked = np.flatnonzero(labels != IGNORED)
        return _outcome(model._word_logits(model.model(ids, real)[asked]), labels[asked], real)

    def prepare_head(self, recipe: TrainConfig, is_resumed: bool) -> None:
        model = self._model
        notice("Learning to guess masked words. To train a classifier, give --label-column.")
        if model.word_head is None:
            notice("This model came without a head for masked words, so it gets a new one.")
            model._add_word_head()

    def thread_bytes(self, trained: Sequence[Parameter]) -> int:
        return 4 * self._model.model.words.weight.size

    def scores(self, means: Mapping[str, float], examples: Examples) -> dict[str, float]:
        return {**means, "perplexity": perplexity(means["loss"])}

    def check_scorable(self) -> None:
        if self._model.word_head is None:
            raise ZeroPointError(
                "This model has no head, so there is nothing to score. Use `zeropoint embed`, or "
                "train a head with `zeropoint finetune`."
            )


def _unzipped(examples: Examples, rows: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The ids of these labelled examples, and the number of each one's label."""
    pairs = [examples[row] for row in rows]
    return [ids for ids, _ in pairs], np.array([labels[-1] for _, labels in pairs])


def _outcome(logits: Tensor, labels: np.ndarray, real: np.ndarray) -> LossOutput:
    right = float(np.count_nonzero(logits.data.argmax(axis=1) == labels))
    loss = F.cross_entropy(logits, labels) * len(labels)
    return LossOutput(loss, len(labels), {"accuracy": right}, int(real.sum()))
