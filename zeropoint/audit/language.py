"""The first study: language modelling from scratch, on long documents."""

import math
from typing import Any

import numpy as np

from zeropoint.api.language_model import ZeroPoint
from zeropoint.audit import arms
from zeropoint.audit.corpus import Corpus, digest, encode, stretches
from zeropoint.audit.plan import Training
from zeropoint.audit.scoring import POSITION_BINS, by_position, token_losses
from zeropoint.audit.training import Labelled
from zeropoint.text.new_tokenizer import train_tokenizer


class Language:
    """A test sequence has twice the training length. Its first half gives the main score."""

    name = "language"

    def __init__(self, plan: Training, corpus: Corpus) -> None:
        self.plan, self._corpus = plan, corpus
        self._fitted_on = corpus.train
        tokenizer = train_tokenizer(self._fitted_on, "bpe", plan.config["vocab_size"])
        size = tokenizer.vocab_size
        self.config = {**plan.config, "vocab_size": size, "max_position_embeddings": plan.length}
        self._train = stretches(encode(tokenizer, corpus.train), plan.length)
        self._validation = stretches(encode(tokenizer, corpus.validation), plan.length, plan.scored)
        self._test = stretches(encode(tokenizer, corpus.test), 2 * plan.length + 1, plan.scored)
        self.sample = self._validation[0]
        # A byte-level token is spelled with one character for each of its bytes.
        sizes = [len(tokenizer.backend.id_to_token(token) or "") for token in range(size)]
        self._bytes = np.array(sizes)[self._test[:, 1:]]
        self.hashes = {
            "tokenizer": digest(tokenizer.backend.to_str()),
            "train": digest(self._train),
            "validation": digest(self._validation),
        }

    def facts(self) -> dict[str, Any]:
        return self._corpus.facts() | {
            "tokenizer_documents": [digest(document) for document in self._fitted_on],
            "test_sequences": len(self._test),
        }

    def examples(self, seed: int) -> Labelled:
        return Labelled(self._train, self._train)

    def validate(self, model: ZeroPoint) -> float:
        return float(token_losses(model, self._validation).mean())

    def test(self, model: ZeroPoint) -> dict[str, Any]:
        reader = arms.without_limit(model)
        losses = token_losses(reader, self._test)
        within, beyond = (
            float(loss.sum(dtype=np.float64) / size.sum() / math.log(2))
            for loss, size in zip(np.hsplit(losses, 2), np.hsplit(self._bytes, 2), strict=True)
        )
        return {
            "targets": digest(self._test),
            "bits_per_byte": within,
            "bits_per_byte_beyond": beyond,
            "by_position": by_position(losses, 2 * POSITION_BINS),
            "sliding_window": None if reader is model else arms.entries(reader.config),
        }
