"""What an encoder can learn from a user's data: its labels, or its words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError, listing, printable
from zeropoint.base.notices import notice
from zeropoint.data import Columns, Data, Examples, load_examples
from zeropoint.data.examples import format_example
from zeropoint.data.labelled import load_labelled
from zeropoint.functional.losses import IGNORED
from zeropoint.functional.random import generator
from zeropoint.kernels.arrays import beside, to_host
from zeropoint.models.encoders.network import LABEL_KEYS, BertNetwork
from zeropoint.nn import Parameter
from zeropoint.text.batching import Tokens, padded
from zeropoint.text.tokenizer import Tokenizer
from zeropoint.training.config import TrainConfig
from zeropoint.training.objectives.base import TrainingObjective, map_rows, perplexity
from zeropoint.training.workers import LossOutput

_ROWS_FOR_A_START = 16  # of each label
_FIRST_SPREAD = 2.0  # of a new classifier's logits
_ASKED = 0.15  # of the words, by BERT's rule
_MASKED, _SWAPPED = 0.8, 0.1  # of those asked for; the rest are left as they are


class EncoderObjective(TrainingObjective[BertNetwork]):
    """What the objectives of encoders share. A subclass gives these defaults."""

    batch_size: int
    seq_len: int

    def defaults(self, given: TrainConfig) -> TrainConfig:
        context = self.network.context
        if given.prompt_column or given.completion_column:
            raise ZeroPointError(
                "BERT doesn't write answers, so it has no use for a prompt and a completion. Use "
                f"{option('text_column')}, with {option('label_column')} for a classifier, or "
                "pick a language model."
            )
        if given.beta:
            raise ZeroPointError(f"{option('beta')} is for a language model's preferences.")
        if given.seq_len and given.seq_len not in range(4, context + 1):
            raise ZeroPointError(
                f"{option('seq_len')} must be from 4 to this model's length, {context}."
            )
        # A wider model needs a lower rate: 1e-4 at width 384, and 5e-5 for BERT base.
        lr = 1e-3 if given.lora else float(f"{0.0384 / self.network.model.width:.1g}")
        seq_len = min(self.seq_len, context)
        return TrainConfig(batch_size=self.batch_size, seq_len=seq_len, lr=lr, save_every=200)

    def identity(self, model_config: dict[str, Any]) -> dict[str, Any]:
        """Without the head's keys: a run starts without the head, and its checkpoints have it."""
        of_head = ("architectures", *LABEL_KEYS)
        return {key: value for key, value in model_config.items() if key not in of_head}


class Classification(EncoderObjective):
    """Picking each row's label, with the model's own classifier or else a new one."""

    batch_size, seq_len, usual_steps = 32, 512, 500
    _labels: list[str] | None = None

    def examples(self, data: Data, config: TrainConfig) -> Examples:
        network = self.network
        own = None if config.new_head or network.classifier is None else network.labels
        if own and len(own) == 1 and network.config.get("problem_type") != "regression":
            own = ["0", "1"]  # A reranker's one logit is the log-odds of 1.
        elif own and not network._picks_one_label:
            raise ZeroPointError(
                "This model's head doesn't pick one label for a row, and ZeroPoint trains and "
                f"scores only such heads. To train a new one, pass {option('new_head', True)}."
            )
        examples, self._labels = load_labelled(
            data,
            self.tokenizer,
            seq_len=config.seq_len or network.context,
            text_column=config.text_column,
            label_column=config.label_column,
            pair_column=config.pair_column,
            labels=self._labels or own,
        )
        return examples

    def loss(self, examples: Examples, rows: np.ndarray) -> LossOutput:
        texts, labels = _unzipped(examples, rows)
        hidden, mask = self.network._read(texts)
        logits = self.network._label_logits(hidden, mask)
        if logits.shape[1] == 1:
            logits = F.concatenate([np.zeros_like(logits.data), logits], axis=1)
        return _cross_entropy(logits, labels, mask)

    def show(self, examples: Examples, row: int) -> str:
        ids, labels = examples[row]
        text = format_example(ids, np.full_like(ids, IGNORED), self.tokenizer)
        return f"{text}\nLabel: [[{printable((self._labels or [])[labels[-1]])}]]"

    def identity(self, model_config: dict[str, Any]) -> dict[str, Any]:
        return super().identity(model_config) | {"labels": self._labels}

    def start(self, config: TrainConfig, examples: Examples, is_resumed: bool) -> None:
        network = self.network
        if config.new_head or network.classifier is None:
            network.set_labels(self._labels or ())
        if network._has_new_classifier and network._picks_one_label and not is_resumed:
            notice(f"Starting a new classifier for {listing(map(repr, self._labels or ()))}.")
            self._init_classifier(examples)

    def _init_classifier(self, examples: Examples) -> None:
        """Point each label's weights at the mean of some of its rows.

        A pretrained encoder already keeps most labels apart. A random head would spend the first
        hundreds of steps finding that out, and would push the encoder about meanwhile.
        """
        network = self.network
        pooler, head = network.pooler, network.classifier
        assert pooler is not None and head is not None and head.bias is not None
        texts, labels = _unzipped(examples, np.arange(len(examples)))
        rng, present = np.random.default_rng(0), np.unique(labels)
        count = max(_ROWS_FOR_A_START, 256 // len(present))
        chosen = [rng.permutation(np.flatnonzero(labels == label))[:count] for label in present]
        rows = np.concatenate(chosen)
        sample = [texts[row] for row in rows]
        features = np.array(map_rows(network, lambda *read: to_host(pooler(*read).data), sample))
        means = np.array([features[labels[rows] == label].mean(axis=0) for label in present])
        centre = means.mean(axis=0)
        directions = means - centre
        directions /= np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-12)
        weight = np.zeros(head.weight.shape, np.float32)
        spread = float(((features - centre) @ directions.T).std())
        weight[present] = directions * (_FIRST_SPREAD / max(spread, 1e-2))
        head.weight.data = beside(weight, head.weight.data)
        head.bias.data = beside(-weight @ centre, head.bias.data)

    def scores(self, means: Mapping[str, float], examples: Examples) -> dict[str, float]:
        return {**means, "rows": len(examples)}

    def check_scorable(self) -> None:
        if self.network.classifier is None:
            raise ZeroPointError(
                "This model has no classifier to score. Train one with finetune, or leave out "
                f"{option('label_column')} to score masked words."
            )


class Masker:
    """Turns a window of text into the ids to show and their labels, -100 where none is asked."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._mask_id, self._vocab_size = tokenizer.mask_token_id, tokenizer.vocab_size
        markers = np.array(tokenizer.encode(""), np.int64)
        self._before, self._after = markers[:1], markers[1:]
        self._markers, self._special = markers, np.array(list(tokenizer.special_ids))

    def __call__(self, ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        # A window from the middle of a text has no markers, and one from an end has one.
        ids = np.concatenate([self._before, ids[~np.isin(ids, self._markers)], self._after])
        words = np.flatnonzero(~np.isin(ids, self._special))
        if not len(words):  # Every example must have something to score.
            words = np.array([len(ids) // 2])
        asked = rng.choice(words, max(round(_ASKED * len(words)), 1), replace=False)
        labels = np.full(len(ids), IGNORED)
        labels[asked] = ids[asked]
        draws = rng.random(len(asked))
        swapped = asked[draws >= 1 - _SWAPPED]
        ids[asked[draws < _MASKED]] = self._mask_id
        ids[swapped] = rng.integers(self._vocab_size, size=len(swapped))
        return ids, labels


class MaskedWords(EncoderObjective):
    """Guessing hidden tokens from the rest of their text, as in BERT's pretraining."""

    batch_size, seq_len = 16, 128

    def defaults(self, given: TrainConfig) -> TrainConfig:
        if given.label_column or given.new_head:  # They can come only from a stored run.
            column = given.label_column
            flag = option("label_column", column) if column else option("new_head", True)
            raise ZeroPointError(f"That run trains a classifier. To resume it, pass {flag} again.")
        network = self.network
        if given.lora and network.word_head is None and not network.model.carries_word_head():
            raise ZeroPointError(
                "This model has no head for masked words, and its adapter couldn't hold a new one. "
                f"Leave out {option('lora')}, or start from a model that has such a head."
            )
        return super().defaults(given)

    def examples(self, data: Data, config: TrainConfig) -> Examples:
        self._masker = Masker(self.tokenizer)
        return load_examples(
            data,
            self.tokenizer,
            seq_len=max((config.seq_len or 0) - 2, 2),  # The masker adds [CLS] and [SEP].
            columns=Columns(config.text_column or "text"),
        )

    def loss(self, examples: Examples, rows: np.ndarray) -> LossOutput:
        network = self.network
        # In scoring, a row's masks are its own, so that the loss doesn't depend on the batches.
        rngs = (generator() if network.training else np.random.default_rng(row) for row in rows)
        pairs = [self._masker(examples[row][0], rng) for row, rng in zip(rows, rngs, strict=True)]
        ids, mask = padded([shown for shown, _ in pairs])
        labels = np.concatenate([hidden for _, hidden in pairs])
        asked = np.flatnonzero(labels != IGNORED)
        return _cross_entropy(
            network._word_logits(network.model(ids, mask)[asked]), labels[asked], mask
        )

    def show(self, examples: Examples, row: int) -> str:
        shown, labels = self._masker(examples[row][0], np.random.default_rng(row))
        original = np.where(labels == IGNORED, shown, labels)
        read = format_example(shown, np.full_like(shown, IGNORED), self.tokenizer)
        return f"{read}\nTo guess: {format_example(original, labels, self.tokenizer)}"

    def start(self, config: TrainConfig, examples: Examples, is_resumed: bool) -> None:
        network = self.network
        notice(
            f"Learning to guess masked words. To train a classifier, give {option('label_column')}."
        )
        if network.word_head is None:
            notice("This model came without a head for masked words, so it gets a new one.")
            network._replace_head("word_head")

    def thread_bytes(self, trained: Sequence[Parameter]) -> int:
        return 4 * self.network.model.words.weight.size

    def scores(self, means: Mapping[str, float], examples: Examples) -> dict[str, float]:
        return {**means, "perplexity": perplexity(means["loss"])}

    def check_scorable(self) -> None:
        if self.network.word_head is None:
            raise ZeroPointError(
                "This model has no head, so there is nothing to score. Use `zeropoint embed`, or "
                "train a head with `zeropoint finetune`."
            )


def _unzipped(examples: Examples, rows: np.ndarray) -> tuple[list[Tokens], np.ndarray]:
    """The tokens of these labelled examples, and the number of each one's label."""
    pairs = [examples[row] for row in rows]
    texts = [Tokens(ids, max(labels[0], 0) if len(ids) > 1 else 0) for ids, labels in pairs]
    return texts, np.array([labels[-1] for _, labels in pairs])


def _cross_entropy(logits: Tensor, labels: np.ndarray, mask: np.ndarray) -> LossOutput:
    right = float(np.count_nonzero(to_host(logits.data.argmax(axis=1)) == labels))
    loss = F.cross_entropy(logits, labels) * len(labels)
    return LossOutput(loss, len(labels), {"accuracy": right}, int(mask.sum()))
