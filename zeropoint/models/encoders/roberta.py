"""RoBERTa (Liu et al., 2019) and XLM-R: BERT, with positions that start after the padding's id."""

import numpy as np

from zeropoint.base.settings import Settings
from zeropoint.models.encoders import bert
from zeropoint.models.encoders.heads import Pooler, Transform
from zeropoint.nn import Module

DEFAULTS = bert.DEFAULTS | {"vocab_size": 50265, "pad_token_id": 1}
_HEADS = {
    "pooler.dense_proj": "classifier.dense",
    "classifier": "classifier.out_proj",
    "word_head.transform.dense_proj": "lm_head.dense",
    "word_head.transform.transform_norm": "lm_head.layer_norm",
    "word_head.decoder": "lm_head.decoder",
    "word_head.bias": "lm_head.bias",
}
# PEFT has no way to hold lm_head without the embeddings that are tied to it.
_CARRIED = {"pooler": "classifier"}


class RobertaEncoder(bert.BertEncoder):
    CLASS, PREFIX = "Roberta", "roberta."
    DEFAULTS, HEADS, CARRIED = DEFAULTS, _HEADS, _CARRIED

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.padding = config.integer("pad_token_id", least=0, most=self.parts.positions - 4)
        self.context, self.marks_pairs = self.parts.positions - self.padding - 1, False

    def places(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        is_counted = ids != self.padding
        return (is_counted.cumsum(axis=1) * is_counted + self.padding)[mask]

    def new_pooler(self, transform: Module | None = None) -> Module:
        return Pooler(self.parts, dropout=self.parts.classifier_dropout)

    def new_transform(self) -> Module:
        return Transform(self.parts, "none")


class XLMRobertaEncoder(RobertaEncoder):
    CLASS, DEFAULTS = "XLMRoberta", DEFAULTS | {"vocab_size": 30522}
