"""Bert: the one class for encoders."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from zeropoint import functional as F
from zeropoint.api.adapters import KEY_PREFIX
from zeropoint.api.checkpoint import CheckpointSpec
from zeropoint.api.kinds import ENCODER, require_kind, wrong_kind
from zeropoint.api.pretrained import Pretrained
from zeropoint.api.sentences import MODULES, SentenceFiles
from zeropoint.autograd import Tensor
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings, write_json
from zeropoint.base.threads import using_threads
from zeropoint.functional.checks import shape_error
from zeropoint.hub.source import Source
from zeropoint.hub.tensors import TensorFiles
from zeropoint.models.decoder import as_batch
from zeropoint.models.encoder import (
    DEFAULTS,
    PREFIX,
    BertNames,
    Encoder,
    Pooler,
    WordHead,
    row_starts,
    unpack,
)
from zeropoint.models.weights import fold_tied
from zeropoint.nn import Module, lora, seeded
from zeropoint.nn.linear import Linear
from zeropoint.nn.module import in_mode
from zeropoint.text.batching import Ids, as_texts, encode_each, padded
from zeropoint.training.batches import RowBatches
from zeropoint.training.workers import Workers

# An adapter has no config.json, and PEFT's config has no place for labels.
ADAPTER_LABELS = "adapter_labels.json"
LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")
MOST_LABELS = 100_000


def read_labels(config: Settings) -> list[str]:
    """The names in the order of the logits. Those that a config leaves out are LABEL_0 and on."""
    names = {str(key): str(name) for key, name in config.section("id2label").values.items()}
    if not names:
        return [f"LABEL_{n}" for n in range(config.integer("num_labels", 2, most=MOST_LABELS))]
    numbers = [str(number) for number in range(len(names))]
    if names.keys() != set(numbers) or len(set(names.values())) < len(names):
        config.refuse("id2label", 'it must give a different name to each of "0", "1" and so on')
    return [names[number] for number in numbers]


def label_config(labels: Iterable[object]) -> dict[str, Any]:
    """The keys of config.json for a classifier that picks one of `labels`."""
    is_list = isinstance(labels, Iterable) and not isinstance(labels, str | bytes | set | frozenset)
    names = [str(label) for label in labels] if is_list else []
    if not 2 <= len(names) <= MOST_LABELS:
        raise ZeroPointError(
            f'labels must list at least two names, such as ["no", "yes"], not {labels!r:.60}.'
        )
    if len(set(names)) < len(names):
        repeated = Counter(names).most_common(1)[0][0]
        raise ZeroPointError(f"labels has {repeated!r:.60} more than once. Give each name once.")
    return {
        "id2label": {str(number): name for number, name in enumerate(names)},
        "label2id": {name: number for number, name in enumerate(names)},
        "problem_type": "single_label_classification",
    }


if TYPE_CHECKING:
    from zeropoint.data import Data
    from zeropoint.training.config import TrainConfig
    from zeropoint.training.objectives.task import ModelTask

_CLASSIFIER = "BertForSequenceClassification"
_WITH_WORD_HEAD = ("BertForMaskedLM", "BertForPreTraining")
_TOKENS_AT_ONCE = 1024  # for a thread: enough for quick products, and few enough for its cache


class Bert(Pretrained):
    """An encoder with at most one head: for masked words, or a classifier of texts.

    Make one with `from_pretrained` or `from_config`. Any of them can embed.
    """

    def __init__(self, config: Settings) -> None:
        require_kind(config, ENCODER)
        config = Settings({**DEFAULTS, **config.values}, config.where)
        super().__init__(config)
        self._where, self._sentence_files = config.where, SentenceFiles()
        self.model: Encoder = Encoder(config)
        self.pooler: Pooler | None = Pooler(config)
        self.word_head: WordHead | None = None
        self.classifier: Linear | None = None
        classes = str(config.get("architectures", ""))
        if _CLASSIFIER in classes:
            self._new_classifier()
        elif any(name in classes for name in _WITH_WORD_HEAD):
            self.word_head = WordHead(config)
        self.eval()

    @classmethod
    def from_pretrained(
        cls, source: str | PathLike[str], labels: Iterable[object] | None = None, **options: Any
    ) -> Self:
        """Load a model or a PEFT adapter. The `options` are those of `ZeroPoint.from_pretrained`.

        With `labels`, it gets a new classifier for them, unless it has one for just these.
        """
        wanted = None if labels is None else list(label_config(labels)["label2id"])
        model = super().from_pretrained(source, **options)
        if wanted and wanted != model.labels:
            if model.labels:
                notice(f"The classifier in {source} has other labels, so a new one replaces it.")
            model.set_labels(wanted)
        return model

    generate = stream = chat = score = wrong_kind(ENCODER)

    # Using the model

    @property
    def context(self) -> int:
        """The most tokens that a text may have."""
        return self.model.context

    @property
    def labels(self) -> list[str] | None:
        """The classifier's labels in the order of its logits, or None if there is no classifier."""
        return None if self.classifier is None else read_labels(self._settings)

    def embed(self, texts: str | Iterable[str]) -> np.ndarray:
        """A float32 vector for each text, (texts, width), as a sentence-transformers repo says.

        Without its files, this is the mean of a text's last hidden states.
        """
        pooling = self._sentence_files.pooling()
        limit = min(pooling.max_length or self.context, self.context)
        rows = encode_each(self._require_tokenizer(), map(pooling.prepared, as_texts(texts)), limit)
        if not rows:
            return np.zeros((0, len(pooling.modes) * self.model.width), np.float32)
        return self._map_rows(lambda hidden, real: pooling(hidden.data, row_starts(real)), rows)

    def classify(self, texts: str | Iterable[str]) -> list[dict[str, float]]:
        """For each text, every label's probability, the likeliest first."""
        if (labels := self.labels) is None:
            raise ZeroPointError(
                "This model has no classifier. Train one with finetune(data, label_column=...) "
                "or `zeropoint finetune --label-column`, or use embed."
            )
        if self.config.get("problem_type") == "regression":
            raise ZeroPointError("This model predicts numbers, not labels. Use model(ids).")
        if self._has_new_classifier:
            notice("The classifier is new, so every label is as likely. Train it with finetune.")
        if not (rows := encode_each(self._require_tokenizer(), as_texts(texts), self.context)):
            return []
        logits = self._map_rows(lambda hidden, real: self._label_logits(hidden, real).data, rows)
        chances = F.softmax(logits) if self._picks_one_label else F.sigmoid(logits)
        return [
            {labels[number]: float(row[number]) for number in np.argsort(-row, kind="stable")}
            for row in chances.data
        ]

    def fill_mask(self, text: str, top_k: int = 5) -> list[tuple[str, float]]:
        """The likeliest tokens for the one [MASK] in `text`, with their probabilities."""
        Settings({"top_k": top_k}, "The call").integer("top_k")
        if self.word_head is None:
            raise ZeroPointError(
                "This model has no head for masked words. Use embed"
                f"{' or classify' if self.labels else ''}, or a model that has one, such as "
                "google-bert/bert-base-uncased."
            )
        tokenizer = self._require_tokenizer()
        mask_id = tokenizer.mask_token_id
        mask, count = tokenizer.special_tokens["mask_token"], tokenizer.encode(text).count(mask_id)
        if count != 1:
            raise ZeroPointError(
                f"The text must have {mask} once, and has it {count} times. Write it, with just "
                f'those letters, for the word to guess: "Paris is the {mask} of France."'
            )
        [ids] = encode_each(tokenizer, [text], self.context)
        if mask_id not in ids:
            raise ZeroPointError(
                f"{mask} lies past this model's length of {self.context} tokens. Shorten the text."
            )
        place = [ids.index(mask_id)]
        logits = self._map_rows(lambda hidden, _: self._word_logits(hidden[place]).data, [ids])
        chances = F.softmax(logits[0]).data
        best = np.argsort(-chances[: tokenizer.vocab_size], kind="stable")[:top_k]
        return [(str(tokenizer.backend.id_to_token(n)), float(chances[n])) for n in best]

    # Hidden states and logits

    def forward(
        self,
        ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
    ) -> Tensor:
        """Ids (batch, time) to the head's logits: (batch, labels) or (batch, time, vocab).

        With no head, to hidden states (batch, time, width). Results at padding mean nothing.
        """
        ids, real = as_batch(ids, attention_mask)
        segments = None if token_type_ids is None else np.asarray(token_type_ids)
        if segments is not None and segments.shape != ids.shape:
            raise shape_error("Bert", ids=ids, token_type_ids=segments)
        if ids.shape[1] > self.context or not real.any(axis=1).all():
            raise ZeroPointError(
                f"Each row must have from 1 to {self.context} tokens. embed and classify cut "
                "longer texts for you."
            )
        with using_threads():
            hidden = self.model(ids, real, segments)
            if self.classifier is not None:
                return self._label_logits(hidden, real)
            return unpack(hidden if self.word_head is None else self._word_logits(hidden), real)

    def _label_logits(self, hidden: Tensor, real: np.ndarray) -> Tensor:
        """Packed states to (batch, labels)."""
        assert self.pooler is not None and self.classifier is not None
        rate = self._settings.number("classifier_dropout", self.model.dropout, below=1)
        return self.classifier(F.dropout(self.pooler(hidden, real), rate, self.training))

    def _word_logits(self, hidden: Tensor) -> Tensor:
        """States (tokens, width) to (tokens, vocab)."""
        assert self.word_head is not None
        return self.word_head(hidden, self.model.words.weight)

    def _map_rows(
        self, read: Callable[[Tensor, np.ndarray], np.ndarray], rows: Sequence[Ids]
    ) -> np.ndarray:
        """What `read(hidden, real)` makes of each row of ids, in evaluation mode.

        Rows of similar length run together, and each thread takes whole batches.
        """
        from tqdm import tqdm

        def run(piece: np.ndarray) -> np.ndarray:
            ids, real = padded([rows[row] for row in piece])
            result = read(self.model(ids, real), real)
            bar.update(len(ids))
            return result

        batches = RowBatches(np.array([len(row) for row in rows]), len(rows), None, _TOKENS_AT_ONCE)
        bar = tqdm(total=len(rows), unit="text", leave=False, disable=None, delay=2)
        with bar, Workers() as workers, in_mode(self, training=False):
            pieces = batches.divide(list(batches.epoch(0)), workers.threads)
            results = np.concatenate(workers.evaluate(run, pieces))
        return results[np.argsort(np.concatenate(pieces))]

    # Heads

    @property
    def _picks_one_label(self) -> bool:
        """False for a classifier whose labels don't exclude one another, and for regression."""
        is_other = self.config.get("problem_type") in ("multi_label_classification", "regression")
        return len(self.labels or ()) > 1 and not is_other

    @property
    def _has_new_classifier(self) -> bool:
        """Whether there is a classifier that has had no training."""
        return self.classifier is not None and not np.asarray(self.classifier.weight.data).any()

    def set_labels(self, labels: Iterable[object]) -> None:
        """Replace the head with a new classifier for `labels`."""
        self._use_labels(label_config(labels))

    def _add_word_head(self) -> None:
        """Replace the head with a new one for masked words."""
        with seeded(0):
            self.word_head, self.classifier = WordHead(self._settings).train(self.training), None

    def _use_labels(self, keys: dict[str, Any]) -> None:
        self.config = {key: x for key, x in self.config.items() if key not in LABEL_KEYS} | keys
        self._new_classifier()

    def _new_classifier(self) -> None:
        count = len(read_labels(self._settings))
        with seeded(0):
            self.pooler = self.pooler or Pooler(self._settings)
        self.word_head, self.classifier = None, Linear(self.model.width, count, True, "zeros")
        self.train(self.training)

    @property
    def _settings(self) -> Settings:
        return Settings(self.config, self._where)

    # Checkpoints and training

    @property
    def _spec(self) -> CheckpointSpec:
        if self.classifier is not None:
            return CheckpointSpec(
                _CLASSIFIER, BertNames(True), "SEQ_CLS", "text-classification", "bert"
            )
        if self.word_head is not None:
            return CheckpointSpec("BertForMaskedLM", BertNames(True), None, "fill-mask", "bert")
        names = BertNames(False)
        return CheckpointSpec(
            "BertModel", names, "FEATURE_EXTRACTION", "feature-extraction", "bert"
        )

    @property
    def _backbone(self) -> Module:
        return self.model

    def _heads(self) -> dict[str, Module]:
        if self.classifier is not None and self.pooler is not None:
            return {f"{PREFIX}pooler": self.pooler, "classifier": self.classifier}
        return {"cls.predictions.transform": self.word_head.transform} if self.word_head else {}

    def _read_extras(self, source: Source, overlay: Source) -> None:
        self._sentence_files = SentenceFiles(overlay if overlay.has(MODULES) else source)

    def _write_extras(self, folder: Path) -> None:
        self._sentence_files.write(folder)
        if self.classifier is not None and lora.adapters(self):
            keys = {key: self.config[key] for key in LABEL_KEYS if key in self.config}
            write_json(folder / ADAPTER_LABELS, keys)

    def _match_weights(self, files: TensorFiles, where: str) -> dict[str, str]:
        parts = {name.removeprefix(PREFIX).rpartition(".")[0] for name in files.shapes}
        if "classifier" in parts and not self.config.get("architectures"):
            self._new_classifier()
        if self.classifier is None:
            self.pooler = self.pooler if "pooler.dense" in parts else None
            self.word_head = None
            if "cls.predictions.transform.dense" in parts:
                self._add_word_head()
            if parts & {"classifier", "qa_outputs"}:
                notice(f"The head in {where} is of a kind that ZeroPoint lacks, and is left out.")
        names = self._spec.names
        unused: tuple[str, ...] = ("cls.seq_relationship.", "qa_outputs.")
        unused += ("classifier.",) * (self.classifier is None) + ("cls.",) * (not self.word_head)
        found = {name: x for name, x in names.found(files).items() if not name.startswith(unused)}
        fold_tied(
            files, found, "cls.predictions.decoder.weight", names.stored("model.words.weight")
        )
        fold_tied(files, found, "cls.predictions.decoder.bias", "cls.predictions.bias")
        return found

    def _match_adapter(self, source: Source, config: Settings, files: TensorFiles) -> None:
        if config.get("task_type", None):
            config.choice("task_type", ("SEQ_CLS", "FEATURE_EXTRACTION"))
        shapes = {name.removeprefix(KEY_PREFIX): shape for name, shape in files.shapes.items()}
        if shape := shapes.get("classifier.weight"):
            lacks = self.pooler is None and f"{PREFIX}pooler.dense.weight" not in shapes
            keys = source.read_json(ADAPTER_LABELS)
            if keys is not None or len(self.labels or ()) != shape[0]:
                keys = {key: x for key, x in (keys or {}).items() if key in LABEL_KEYS}
                self._use_labels(keys or {"num_labels": shape[0]})
        elif not any(name.startswith(PREFIX) for name in shapes):
            lacks, self.word_head, self.classifier = False, None, None
        else:
            is_carried = "cls.predictions.transform.dense.weight" in shapes
            if is_carried and self.word_head is None:
                self._add_word_head()
            lacks = not self._heads()
        if lacks:
            raise ZeroPointError(
                f"The adapter in {source.name} needs a head or a pooler that neither it nor its "
                "base model holds. Train it again with that part in modules_to_save."
            )

    def _task(self, data: Data, val_data: Data | None, given: TrainConfig) -> ModelTask:
        from zeropoint.training.objectives.encoder import Classification, MaskedWords

        has_labels = given.label_column or given.new_head or self.classifier is not None
        return (Classification if has_labels else MaskedWords)(self, data, val_data)
