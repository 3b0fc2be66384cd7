"""MPNet (Song et al., 2020): RoBERTa without segments, and with T5's bias by relative position."""

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.models.encoders import bert, roberta
from zeropoint.nn.initializers import normal

_BUCKETS = 32
# The distance at which each bucket of one direction begins: singly, then in steps of sqrt(2).
_DISTANCES = (0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)

_DEFAULTS = roberta.DEFAULTS | {"vocab_size": 30527, "relative_attention_num_buckets": _BUCKETS}
del _DEFAULTS["type_vocab_size"]
_RENAMES = bert.RENAMES | {
    "relative_bias": "encoder.relative_attention_bias.weight",
    "q_proj.": "attention.attn.q.",
    "k_proj.": "attention.attn.k.",
    "v_proj.": "attention.attn.v.",
    "o_proj.": "attention.attn.o.",
    "attention_norm.": "attention.LayerNorm.",
}


class MPNetEncoder(roberta.RobertaEncoder):
    CLASS, PREFIX, DEFAULTS, RENAMES = "MPNet", "mpnet.", _DEFAULTS, _RENAMES

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.padding, self.context = 1, self.parts.positions - 2  # whatever pad_token_id says
        shape = config.integer("relative_attention_num_buckets", least=_BUCKETS), self.parts.heads
        self.relative_bias = self.add_weight("relative_bias", shape, normal(self.parts.spread))

    def forward(
        self, ids: np.ndarray, mask: np.ndarray, segments: np.ndarray | None = None
    ) -> Tensor:
        offsets = np.arange(1 - mask.shape[1], mask.shape[1])  # of a key from its query
        buckets = np.digitize(abs(offsets), _DISTANCES) - 1 + (offsets > 0) * len(_DISTANCES)
        bias = F.embedding(buckets, self.relative_bias).T
        return self.through_layers(self.embedded(ids, mask, segments), mask, bias)
