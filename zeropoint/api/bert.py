"""Bert: the public class for encoders."""

from __future__ import annotations

from collections.abc import Iterable
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from zeropoint import functional as F
from zeropoint.api.adapters import KEY_PREFIX
from zeropoint.api.checkpoint import Checkpoint
from zeropoint.api.kinds import ENCODER, require_kind, wrong_kind
from zeropoint.api.pretrained import Pretrained
from zeropoint.api.sentences import MODULES, SentenceFiles
from zeropoint.api.spec import CheckpointSpec
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings
from zeropoint.hub.layout import CONFIG
from zeropoint.hub.source import Source
from zeropoint.hub.tensors import TensorFiles
from zeropoint.models.encoder import (
    CLASSIFIER_CLASS,
    LABEL_KEYS,
    PREFIX,
    BertNames,
    BertNetwork,
    label_config,
    read_labels,
    row_starts,
)
from zeropoint.models.weights import fold_tied
from zeropoint.nn import Module, lora
from zeropoint.text.batching import as_texts, encode_each
from zeropoint.training.objectives.base import TrainingObjective, map_rows

if TYPE_CHECKING:
    from zeropoint.data.files import Dataset
    from zeropoint.training.config import TrainConfig

# An adapter has no config.json, and PEFT's config has no place for labels.
ADAPTER_LABELS = "adapter_labels.json"


class Bert(BertNetwork, Pretrained):
    """An encoder with at most one head: for masked words, or a classifier of texts.

    Make one with `from_pretrained` or `from_config`. Any of them can embed.
    """

    def __init__(self, config: Settings) -> None:
        require_kind(config, ENCODER)
        Pretrained.__init__(self, config)
        BertNetwork.__init__(self, config)
        self._sentence_files = SentenceFiles()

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

    def embed(self, texts: str | Iterable[str]) -> np.ndarray:
        """A float32 vector for each text, (texts, width), as a sentence-transformers repo says.

        Without its files, this is the mean of a text's last hidden states.
        """
        pooling, tokenizer = self._sentence_files.pooling(), self._require_tokenizer()
        limit = min(pooling.max_length or self.context, self.context)
        if not (rows := encode_each(tokenizer, map(pooling.prepared, as_texts(texts)), limit)):
            width = len(pooling.modes) * self.model.width
            return np.zeros((0, width), np.float32)[:, : pooling.truncate_dim]
        return map_rows(self, lambda hidden, mask: pooling(hidden.data, row_starts(mask)), rows)

    def classify(self, texts: str | Iterable[str]) -> list[dict[str, float]]:
        """For each text, every label's probability, the likeliest first."""
        if (labels := self.labels) is None:
            raise ZeroPointError(
                "This model has no classifier. Train one with finetune and "
                f"{checks.option('label_column')}, or use embed."
            )
        if self.config.get("problem_type") == "regression":
            raise ZeroPointError("This model predicts numbers, not labels. Use model(ids).")
        if self._has_new_classifier:
            notice("The classifier is new, so every label is as likely. Train it with finetune.")
        if not (rows := encode_each(self._require_tokenizer(), as_texts(texts), self.context)):
            return []
        logits = map_rows(self, lambda hidden, mask: self._label_logits(hidden, mask).data, rows)
        chances = F.softmax(logits) if self._picks_one_label else F.sigmoid(logits)
        return [
            {labels[number]: float(row[number]) for number in np.argsort(-row, kind="stable")}
            for row in chances.data
        ]

    def fill_mask(self, text: str, top_k: int = 5) -> list[tuple[str, float]]:
        """The likeliest tokens for the one [MASK] in `text`, with their probabilities."""
        checks.integer("top_k", top_k)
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
        logits = map_rows(self, lambda hidden, _: self._word_logits(hidden[place]).data, [ids])
        chances = F.softmax(logits[0]).data
        best = np.argsort(-chances[: tokenizer.vocab_size], kind="stable")[:top_k]
        return [(str(tokenizer.backend.id_to_token(n)), float(chances[n])) for n in best]

    # Checkpoints and training

    @property
    def _spec(self) -> CheckpointSpec:
        files = dict(self._sentence_files.files)
        heads: dict[str, Module] = {}
        if self.classifier is not None and self.pooler is not None:
            class_name, task_type, tag = CLASSIFIER_CLASS, "SEQ_CLS", "text-classification"
            heads = {f"{PREFIX}pooler": self.pooler, "classifier": self.classifier}
            if lora.adapters(self):
                files[ADAPTER_LABELS] = _label_keys(self.config)
        elif self.word_head is not None:
            class_name, task_type, tag = "BertForMaskedLM", None, "fill-mask"
            heads = {"cls.predictions.transform": self.word_head.transform}
        else:
            class_name, task_type, tag = "BertModel", "FEATURE_EXTRACTION", "feature-extraction"
        return CheckpointSpec(
            class_name,
            self.config,
            BertNames(has_head=bool(heads)),
            self._provenance,
            self.tokenizer,
            backbone=self.model,
            heads=heads,
            files=files,
            task_type=task_type,
            pipeline_tag=tag,
            usage="bert",
        )

    def _read_extras(self, found: Checkpoint) -> None:
        self._sentence_files = SentenceFiles(found.source_of(MODULES))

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
            keys = _adapter_labels(source, shape[0])
            if keys or len(self.labels or ()) != shape[0]:
                self._use_labels(keys or {"num_labels": shape[0]})
        elif not any(name.startswith(PREFIX) for name in shapes):
            lacks, self.word_head, self.classifier = False, None, None
        else:
            is_carried = "cls.predictions.transform.dense.weight" in shapes
            if is_carried and self.word_head is None:
                self._add_word_head()
            lacks = not self._spec.heads
        if lacks:
            raise ZeroPointError(
                f"The adapter in {source.name} needs a head or a pooler that neither it nor its "
                "base model holds. Train it again with that part in modules_to_save."
            )

    def _objective(self, given: TrainConfig, data: Dataset) -> TrainingObjective:
        from zeropoint.training.objectives.encoder import Classification, MaskedWords

        has_labels = given.label_column or given.new_head or self.classifier is not None
        return (Classification if has_labels else MaskedWords)(self, self._require_tokenizer())


def _label_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config[key] for key in LABEL_KEYS if key in config}


def _adapter_labels(source: Source, count: int) -> dict[str, Any]:
    """The LABEL_KEYS of an adapter's classifier: from our file, or from a config.json beside it."""
    if (ours := source.read_json(ADAPTER_LABELS)) is not None:
        return _label_keys(ours)
    keys = _label_keys(source.read_json(CONFIG) or {})
    return keys if len(read_labels(Settings(keys, f"{CONFIG} in {source.name}"))) == count else {}
