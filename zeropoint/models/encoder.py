"""BERT's network: the encoder, and the heads that sit on it.

Hidden states are packed as (tokens, width): row after row, with no padding. Only attention sees
padding, so a batch of unequal texts costs no more than its tokens. `mask` is (batch, time), and
true for a token.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zeropoint import functional as F
from zeropoint.autograd import Tensor, record
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import Settings
from zeropoint.base.threads import using_threads
from zeropoint.functional.checks import shape_error
from zeropoint.hub.tensors import TensorFiles
from zeropoint.models.decoder import as_batch
from zeropoint.models.layers import MOST_LAYERS, MOST_WIDTH, GeluMlp, LayerNorm, gelu_form
from zeropoint.models.weights import WeightNames
from zeropoint.nn import Dropout, Embedding, Module, seeded
from zeropoint.nn.initializers import normal
from zeropoint.nn.linear import Linear
from zeropoint.nn.recompute import recomputed_layer

DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "initializer_range": 0.02,
    "layer_norm_eps": 1e-12,
}
CLASSIFIER_CLASS = "BertForSequenceClassification"
_WORD_HEAD_CLASSES = ("BertForMaskedLM", "BertForPreTraining")
LABEL_KEYS = ("id2label", "label2id", "num_labels", "problem_type")
MOST_LABELS = 100_000


class Layer(Module):
    """A post-norm transformer block. Every token attends to all of its text."""

    def __init__(self, config: Settings) -> None:
        width, self.heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        if width % self.heads:
            config.refuse("num_attention_heads", f"it must divide hidden_size, {width}")
        hidden = config.integer("intermediate_size", most=4 * MOST_WIDTH)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (_dense(config) for _ in range(4))
        self.attention_norm = _norm(config)
        initializer = normal(config.number("initializer_range"))
        self.mlp = GeluMlp(
            Linear(width, hidden, True, initializer),
            gelu_form(config, "hidden_act"),
            Linear(hidden, width, True, initializer),
        )
        self.mlp_norm = _norm(config)
        self.dropout = Dropout(config.number("hidden_dropout_prob", below=1))
        self.attention_dropout = config.number("attention_probs_dropout_prob", below=1)

    def forward(self, x: Tensor, mask: np.ndarray) -> Tensor:
        x = self.attention_norm(x + self.dropout(self.attention(x, mask)))
        return self.mlp_norm(x + self.dropout(self.mlp(x)))

    def attention(self, x: Tensor, mask: np.ndarray) -> Tensor:
        q, k, v = (
            unpack(projection(x), mask).reshape(*mask.shape, self.heads, -1)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = F.masked_attention(q, k, v, mask[:, None], self.attention_dropout * self.training)
        return self.o_proj(pack(mixed, mask).reshape(x.shape))


class Encoder(Module):
    """Ids (batch, time) to packed hidden states."""

    def __init__(self, config: Settings) -> None:
        config.only(position_embedding_type="absolute", add_cross_attention=False)
        config.only(is_decoder=False, is_causal=False)
        self.width = config.integer("hidden_size", most=MOST_WIDTH)
        self.context = config.integer("max_position_embeddings", least=4)
        initializer = normal(config.number("initializer_range"))
        self.words = Embedding(config.integer("vocab_size"), self.width, initializer)
        self.positions = Embedding(self.context, self.width, initializer)
        self.segments = Embedding(config.integer("type_vocab_size"), self.width, initializer)
        self.embedding_norm = _norm(config)
        depth = config.integer("num_hidden_layers", most=MOST_LAYERS)
        self.layers = [Layer(config) for _ in range(depth)]
        self.dropout = Dropout(config.number("hidden_dropout_prob", below=1))
        self.recompute = False  # activation checkpointing

    def forward(
        self, ids: np.ndarray, mask: np.ndarray, segments: np.ndarray | None = None
    ) -> Tensor:
        x = self.words(ids[mask]) + self.segments([0] if segments is None else segments[mask])
        x = self.dropout(self.embedding_norm(x + self.positions(np.nonzero(mask)[1])))
        for layer in self.layers:
            x = recomputed_layer(layer, x, mask) if self.recompute else layer(x, mask)
        return x


class BertNetwork(Module):
    """The encoder with at most one head: for masked words, or a classifier of texts.

    The public class `Bert` is one of these, so what users don't need starts with an underscore.
    """

    def __init__(self, config: Settings) -> None:
        config.set_defaults(DEFAULTS)
        self.config, self._where = config.values, config.where
        self.model = Encoder(config)
        self.pooler: Pooler | None = Pooler(config)
        self.word_head: WordHead | None = None
        self.classifier: Linear | None = None
        self.dropout = Dropout(
            config.number("classifier_dropout", self.model.dropout.rate, below=1)
        )
        classes = str(config.get("architectures", ""))
        if CLASSIFIER_CLASS in classes:
            self._new_classifier()
        elif any(name in classes for name in _WORD_HEAD_CLASSES):
            self.word_head = WordHead(config)
        self.eval()

    def forward(
        self,
        ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
    ) -> Tensor:
        """Ids (batch, time) to the head's logits: (batch, labels) or (batch, time, vocab).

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
            return unpack(hidden if self.word_head is None else self._word_logits(hidden), mask)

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
        """The classifier's labels in the order of its logits, or None if there is no classifier."""
        return None if self.classifier is None else read_labels(self._settings)

    def set_labels(self, labels: Iterable[object]) -> None:
        """Replace the head with a new classifier for `labels`."""
        self._use_labels(label_config(labels))

    @property
    def _picks_one_label(self) -> bool:
        """False for a multi-label classifier, and for regression."""
        is_other = self.config.get("problem_type") in ("multi_label_classification", "regression")
        return len(self.labels or ()) > 1 and not is_other

    @property
    def _has_new_classifier(self) -> bool:
        """Whether there is a classifier that has had no training."""
        return self.classifier is not None and not np.asarray(self.classifier.weight.data).any()

    def _add_word_head(self) -> None:
        """Replace the head with a new one for masked words."""
        with seeded(0):
            self.word_head, self.classifier = WordHead(self._settings).train(self.training), None

    def _use_labels(self, keys: Mapping[str, Any]) -> None:
        """Replace the head with a new classifier, and the config's LABEL_KEYS with `keys`."""
        self.config = {key: x for key, x in self.config.items() if key not in LABEL_KEYS}
        self.config.update(keys)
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


class Pooler(Module):
    """tanh(dense(x)) of each row's first token, [CLS]: what a classifier reads."""

    def __init__(self, config: Settings) -> None:
        self.dense_proj = _dense(config)

    def forward(self, hidden: Tensor, mask: np.ndarray) -> Tensor:
        return F.tanh(self.dense_proj(hidden[row_starts(mask)]))


class WordHead(Module):
    """States (..., width) to logits (..., vocab), through the table of word embeddings."""

    def __init__(self, config: Settings) -> None:
        config.only(tie_word_embeddings=True)
        self.transform = Transform(config)
        self.bias = self.add_weight("bias", (config.integer("vocab_size"),), "zeros")

    def forward(self, hidden: Tensor, words: Tensor) -> Tensor:
        return F.linear(self.transform(hidden), words, self.bias)


class Transform(Module):
    """norm(gelu(dense(x)))."""

    def __init__(self, config: Settings) -> None:
        self.dense_proj, self.transform_norm = _dense(config), _norm(config)
        self.approximate = gelu_form(config, "hidden_act")

    def forward(self, x: Tensor) -> Tensor:
        return self.transform_norm(F.gelu(self.dense_proj(x), self.approximate))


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


def pack(x: Tensor, mask: np.ndarray) -> Tensor:
    """(batch, time, ...) to (tokens, ...), without the padding."""

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (_padded(gradient, mask),)

    return record(x.data[mask], (x,), backward)


def unpack(x: Tensor, mask: np.ndarray) -> Tensor:
    """(tokens, ...) to (batch, time, ...), with zeros for padding."""

    def backward(gradient: np.ndarray) -> tuple[np.ndarray]:
        return (gradient[mask],)

    return record(_padded(x.data, mask), (x,), backward)


def row_starts(mask: np.ndarray) -> np.ndarray:
    """Where each row begins among the packed tokens."""
    lengths = mask.sum(axis=1)
    return lengths.cumsum() - lengths


def _padded(packed: np.ndarray, mask: np.ndarray) -> np.ndarray:
    shape = (*mask.shape, *packed.shape[1:])
    if len(packed) == mask.size:
        return packed.reshape(shape)
    result = np.zeros(shape, packed.dtype)
    result[mask] = packed
    return result


def _dense(config: Settings) -> Linear:
    width = config.integer("hidden_size")
    return Linear(width, width, True, normal(config.number("initializer_range")))


def _norm(config: Settings) -> LayerNorm:
    return LayerNorm(config.integer("hidden_size"), config.number("layer_norm_eps", below=1))


PREFIX = "bert."

_RENAMES = {
    "words.": "embeddings.word_embeddings.",
    "positions.": "embeddings.position_embeddings.",
    "segments.": "embeddings.token_type_embeddings.",
    "embedding_norm.": "embeddings.LayerNorm.",
    "layers.": "encoder.layer.",
    "q_proj.": "attention.self.query.",
    "k_proj.": "attention.self.key.",
    "v_proj.": "attention.self.value.",
    "o_proj.": "attention.output.dense.",
    "attention_norm.": "attention.output.LayerNorm.",
    "mlp.up_proj.": "intermediate.dense.",
    "mlp.down_proj.": "output.dense.",
    "mlp_norm.": "output.LayerNorm.",
    "dense_proj.": "dense.",
    "transform_norm.": "LayerNorm.",
}
_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}


class BertNames(WeightNames):
    """transformers puts the encoder and the pooler under "bert." only in a model with a head."""

    def __init__(self, has_head: bool) -> None:
        super().__init__(PREFIX * has_head, _RENAMES, ignored=(".position_ids", ".token_type_ids"))

    def stored(self, name: str) -> str:
        name = re.sub(r"^pooler\.", "model.pooler.", name)
        return super().stored(re.sub(r"^word_head\.", "cls.predictions.", name))

    def found(self, files: TensorFiles) -> dict[str, str]:
        return {
            self._modern(name): name for name in files.shapes if not name.endswith(self.ignored)
        }

    def _modern(self, name: str) -> str:
        layer, _, ending = name.removeprefix(PREFIX).rpartition(".")
        is_inside = layer.startswith(("embeddings.", "encoder.", "pooler."))
        return f"{self.prefix * is_inside}{layer}.{_OLD_ENDINGS.get(ending, ending)}"
