"""An encoder of any family, with its head and that head's labels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.autograd import Tensor
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import Settings
from zeropoint.base.threads import using_threads
from zeropoint.functional.checks import shape_error
from zeropoint.functional.packed import unpack
from zeropoint.kernels.arrays import asarray
from zeropoint.models.decoder import as_batch
from zeropoint.models.encoders.families import ENCODERS
from zeropoint.models.encoders.heads import Tagger, WordHead
from zeropoint.nn import Dropout, Module, seeded
from zeropoint.nn.linear import Linear
from zeropoint.nn.parameter import place_beside
from zeropoint.text.batching import Tokens, padded

# For the attribute that holds each head, how the name of transformers' class with that head ends.
HEAD_CLASSES = {
    "classifier": "ForSequenceClassification",
    "tagger": "ForTokenClassification",
    "word_head": "ForMaskedLM",
}
LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")
MOST_LABELS = 100_000


class BertNetwork(Module):
    """The encoder with at most one head: for masked words, a classifier of texts, or a tagger.

    The public class `Bert` is one of these, so what users don't need starts with an underscore.
    """

    def __init__(self, config: Settings) -> None:
        self.model = ENCODERS[config.choice("model_type", ENCODERS)](config)
        self.config, self._where = config.values, config.where
        self.pooler = self.model.new_pooler() if self.model.OWNS_POOLER else None
        self.word_head: WordHead | None = None
        self.classifier: Linear | None = None
        self.tagger: Tagger | None = None
        self.dropout = Dropout(self.model.parts.classifier_dropout)
        classes = str(config.get("architectures", "")).replace("ForPreTraining", "ForMaskedLM")
        self._set_head(next((head for head, end in HEAD_CLASSES.items() if end in classes), None))
        self.eval()

    def forward(
        self,
        ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
    ) -> Tensor:
        """Ids (batch, time) to logits: (batch, labels), or (batch, time, vocab or labels).

        With no head, to hidden states (batch, time, width). Results at padding mean nothing.
        """
        ids, mask = as_batch(ids, attention_mask)
        segments = None if token_type_ids is None else np.asarray(token_type_ids)
        if segments is not None and segments.shape != ids.shape:
            raise shape_error("Bert", ids=ids, token_type_ids=segments)
        if ids.shape[1] > self.context or not mask.any(axis=1).all():
            raise ZeroPointError(
                f"Each row must have from 1 to {self.context} tokens. embed and classify cut "
                "longer texts for you."
            )
        with using_threads():
            hidden = self.model(ids, mask, segments)
            if self.classifier is not None:
                return self._label_logits(hidden, mask)
            if self.tagger is not None:
                return unpack(self.tagger(hidden), mask)
            return unpack(hidden if self.word_head is None else self._word_logits(hidden), mask)

    def _read(self, rows: Sequence[Tokens]) -> tuple[Tensor, np.ndarray]:
        """The packed hidden states of these texts or pairs, and their mask."""
        ids, mask = padded([row.ids for row in rows])
        seconds, segments = np.array([[row.second] for row in rows]), None
        if self.model.marks_pairs and seconds.any():
            segments = ((seconds > 0) & (np.arange(ids.shape[1]) >= seconds)).astype(np.int64)
        return self.model(ids, mask, segments), mask

    def _label_logits(self, hidden: Tensor, mask: np.ndarray) -> Tensor:
        """Packed states to (batch, labels)."""
        assert self.pooler is not None and self.classifier is not None
        return self.classifier(self.dropout(self.pooler(hidden, mask)))

    def _word_logits(self, hidden: Tensor) -> Tensor:
        """States (tokens, width) to (tokens, vocab)."""
        assert self.word_head is not None
        return self.word_head(hidden, self.model.words.weight)

    @property
    def context(self) -> int:
        """The most tokens that a text may have."""
        return self.model.context

    @property
    def labels(self) -> list[str] | None:
        """The labels of the classifier or tagger in the order of its logits, or None."""
        return read_labels(self._settings) if self._head in ("classifier", "tagger") else None

    def set_labels(self, labels: Iterable[object]) -> None:
        """Replace the head with a new classifier for `labels`."""
        self._use_labels(label_config(labels))

    @property
    def _head(self) -> str | None:
        """Which of HEAD_CLASSES the model has."""
        return next((head for head in HEAD_CLASSES if getattr(self, head) is not None), None)

    @property
    def _picks_one_label(self) -> bool:
        """False for a multi-label classifier, and for regression."""
        is_other = self.config.get("problem_type") in ("multi_label_classification", "regression")
        return len(self.labels or ()) > 1 and not is_other

    @property
    def _has_new_classifier(self) -> bool:
        """Whether there is a classifier that has had no training."""
        return self.classifier is not None and not asarray(self.classifier.weight.data).any()

    def _use_labels(self, keys: Mapping[str, Any], head: str | None = "classifier") -> None:
        """Replace the head with a new one, and the config's LABEL_KEYS with `keys`."""
        self.config = {key: x for key, x in self.config.items() if key not in LABEL_KEYS}
        self.config.update(keys)
        self._replace_head(head)

    def _replace_head(self, head: str | None) -> None:
        """Like `_set_head`, with the same new weights in every process."""
        with seeded(0):
            self._set_head(head)

    def _set_head(self, head: str | None) -> None:
        """Replace the head with a new one of HEAD_CLASSES, or with none."""
        encoder, settings = self.model, self._settings
        count = len(read_labels(settings)) if head in ("classifier", "tagger") else 0
        if head == "word_head":
            settings.only(tie_word_embeddings=True)
        transform = None if self.word_head is None else self.word_head.transform
        if head == "classifier":
            self.pooler = self.pooler or encoder.new_pooler(transform)
        elif not encoder.OWNS_POOLER:
            self.pooler = None
        self.word_head = WordHead(encoder) if head == "word_head" else None
        self.classifier = (
            Linear(encoder.width, count, True, "zeros") if head == "classifier" else None
        )
        self.tagger = Tagger(encoder, count, transform) if head == "tagger" else None
        place_beside(self.parameters(), encoder.words.weight)
        self.train(self.training)

    @property
    def _settings(self) -> Settings:
        return Settings(self.config, self._where)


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
