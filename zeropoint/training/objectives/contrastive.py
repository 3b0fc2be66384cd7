"""Tuning embeddings: each anchor must pick its positive from all the texts of its batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.data import Data, Examples
from zeropoint.data.examples import format_example
from zeropoint.data.pairs import PairColumns, load_pairs, texts_of
from zeropoint.functional.losses import IGNORED
from zeropoint.kernels.arrays import to_host
from zeropoint.models.encoders.embedder import Embedder, normalized
from zeropoint.models.encoders.network import BertNetwork
from zeropoint.text.batching import Fitter, Tokens
from zeropoint.text.tokenizer import Tokenizer
from zeropoint.training.config import TrainConfig
from zeropoint.training.coupled import CoupledLoss
from zeropoint.training.objectives.encoder import EncoderObjective
from zeropoint.training.workers import LossOutput

_SCALE = 20.0  # from a cosine to a logit, as in sentence-transformers
_LEFT_OUT = -1e4  # a logit that has no chance


class Contrastive(EncoderObjective):
    """InfoNCE on cosines, which sentence-transformers calls MultipleNegativesRankingLoss."""

    batch_size, seq_len, usual_steps = 32, 512, 200
    scoring_seed = 0  # In a file sorted by topic, a row's neighbours would be its only rivals.

    def __init__(
        self,
        network: BertNetwork,
        tokenizer: Tokenizer,
        embedder: Embedder,
        keep_pooling: Callable[[int], None],
    ) -> None:
        """`keep_pooling(max_length)` has the model save the files that say how it embeds."""
        super().__init__(network, tokenizer)
        self._keep_pooling = keep_pooling
        self.embedder, self.seq_len = embedder, min(embedder.max_length or 512, 512)
        # By whether a text is an anchor: the prompts that it will be embedded with later.
        self._prompts = {
            is_anchor: next(filter(None, map(embedder.prompts.get, names)), embedder.default_prompt)
            for is_anchor, names in ((True, ["query"]), (False, ["document", "passage", "corpus"]))
        }
        self._skipped = {key: embedder.skipped(tokenizer, x) for key, x in self._prompts.items()}

    def examples(self, data: Data, config: TrainConfig) -> Examples:
        examples = load_pairs(
            data,
            PairColumns(config.text_column, config.pair_column),
            Fitter(self.tokenizer, config.seq_len or self.network.context),
            lambda text, is_anchor: self.embedder.prepared(text, self._prompts[is_anchor]),
        )
        is_alone = min((config.batch_size or 1) * (config.accumulate or 1), len(examples)) == 1
        if is_alone and all(len(texts_of(examples, row)) == 2 for row in range(len(examples))):
            raise ZeroPointError(
                "A batch of one row with no negative has nothing to tell its positive from. "
                f"Give more rows, a larger {option('batch_size')}, or a column of negatives."
            )
        return examples

    def bound(self, examples: Examples) -> CoupledLoss:
        return CoupledLoss(partial(self._vectors, examples), partial(_info_nce, examples))

    def loss(self, examples: Examples, rows: np.ndarray) -> LossOutput:
        return self.bound(examples)(rows)

    def _vectors(self, examples: Examples, rows: np.ndarray) -> Tensor:
        """A unit vector for each text of these rows."""
        texts = [text for row in rows for text in enumerate(texts_of(examples, row))]
        hidden, mask = self.network._read([Tokens(ids) for _, ids in texts])
        skipped = np.array([self._skipped[number == 0] for number, _ in texts])
        return normalized(self.embedder(hidden, mask, skipped))

    def show(self, examples: Examples, row: int) -> str:
        anchor, positive, *negatives = (
            format_example(ids, np.full_like(ids, IGNORED), self.tokenizer)
            for ids in texts_of(examples, row)
        )
        lines = [anchor, f"Near: [[{positive}]]", *(f"Far: {text}" for text in negatives)]
        return "\n".join(lines)

    def identity(self, model_config: dict[str, object]) -> dict[str, object]:
        embedder = self.embedder
        pooling = embedder.modes, len(embedder.steps), embedder.width, embedder.pools_prompt
        return super().identity(model_config) | {"pooling": pooling}

    def start(self, config: TrainConfig, examples: Examples, is_resumed: bool) -> None:
        network = self.network
        notice("Learning embeddings: each anchor picks its positive from the texts of its batch.")
        if network.labels:
            notice("The model's head won't fit the tuned encoder, so the result is without it.")
        network._use_labels({}, None)
        self._keep_pooling(network.context)

    def scores(self, means: Mapping[str, float], examples: Examples) -> dict[str, float]:
        return {**means, "rows": len(examples)}


def _info_nce(examples: Examples, vectors: Tensor, rows: np.ndarray) -> LossOutput:
    """The loss on these rows, given a vector for each of their texts in turn."""
    texts = [texts_of(examples, row) for row in rows]
    counts, numbers = np.array([len(own) for own in texts]), dict[bytes, int]()
    kinds = np.array([numbers.setdefault(x.tobytes(), len(numbers)) for own in texts for x in own])
    anchors = counts.cumsum() - counts
    candidates = np.delete(np.arange(len(kinds)), anchors)
    targets = anchors - np.arange(len(rows))  # the place of each row's positive among those

    # A text is no negative for an anchor that it equals, or that any row pairs it with.
    belongs = np.eye(len(numbers), dtype=bool)
    belongs[kinds[anchors], kinds[anchors + 1]] = belongs[kinds[anchors + 1], kinds[anchors]] = True
    is_false = belongs[np.ix_(kinds[anchors], kinds[candidates])]
    is_false[np.arange(len(rows)), targets] = False

    cosines = vectors[anchors] @ vectors[candidates].T
    logits = _SCALE * cosines + (_LEFT_OUT * is_false).astype(vectors.dtype)
    right = float(np.count_nonzero(to_host(logits.data.argmax(axis=1)) == targets))
    loss = F.cross_entropy(logits, targets) * len(rows)
    return LossOutput(loss, len(rows), {"accuracy": right}, int(examples.lengths[rows].sum()))
