"""What every family of encoders supplies, and the sizes that its layers are made to.

Hidden states are packed as (tokens, width): text after text, with no padding. So a batch of unequal
texts costs no more than its tokens. `mask` is (batch, time), and true where a token lies.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base.settings import Settings
from zeropoint.models.layers import MOST_LAYERS, MOST_WIDTH, LayerNorm, gelu_form
from zeropoint.nn import Embedding, Module
from zeropoint.nn.initializers import normal
from zeropoint.nn.linear import Linear
from zeropoint.nn.recompute import recomputed_layer


class Parts:
    """The sizes in a config, and layers of those sizes. `keys` has a family's words for BERT's."""

    def __init__(self, config: Settings, keys: Mapping[str, str]) -> None:
        def key(name: str) -> str:
            return keys.get(name, name)

        self.width = config.integer(key("hidden_size"), most=MOST_WIDTH)
        self.heads = config.integer(key("num_attention_heads"))
        if self.width % self.heads:
            reason = f"it must divide {key('hidden_size')}, {self.width}"
            config.refuse(key("num_attention_heads"), reason)
        self.hidden = config.integer(key("intermediate_size"), most=4 * MOST_WIDTH)
        self.depth = config.integer(key("num_hidden_layers"), most=MOST_LAYERS)
        self.vocab_size = config.integer("vocab_size")
        self.positions = config.integer("max_position_embeddings", least=4)
        self.gelu = gelu_form(config, key("hidden_act"))
        self.eps = config.number(key("layer_norm_eps"), 1e-12, below=1)
        self.dropout = config.number(key("hidden_dropout_prob"), below=1)
        self.attention_dropout = config.number(key("attention_probs_dropout_prob"), below=1)
        self.classifier_dropout = config.number(key("classifier_dropout"), self.dropout, below=1)
        self.norm_bias = "norm_bias" not in keys or config.flag(key("norm_bias"))
        self.spread = config.number("initializer_range")

    def linear(self, inputs: int = 0, outputs: int = 0, bias: bool = True) -> Linear:
        """A projection, by default from the model's width to the same."""
        return Linear(inputs or self.width, outputs or self.width, bias, normal(self.spread))

    def embedding(self, rows: int) -> Embedding:
        return Embedding(rows, self.width, normal(self.spread))

    def norm(self) -> LayerNorm:
        return LayerNorm(self.width, self.eps, self.norm_bias)


class Encoder(Module, ABC):
    """Ids (batch, time) to packed hidden states. A subclass is a family.

    It also makes the parts of heads that differ between families, and says in the constants below
    what transformers calls everything.
    """

    CLASS: ClassVar[str]  # how the names of its classes begin
    PREFIX: ClassVar[str]  # of the encoder's weights, in a model with a head
    DEFAULTS: ClassVar[Mapping[str, Any]]  # of config.json
    KEYS: ClassVar[Mapping[str, str]] = {}  # its own words for BERT's keys there
    RENAMES: ClassVar[Mapping[str, str]]  # of the encoder's weights: whole parts of a dotted name
    HEADS: ClassVar[Mapping[str, str]]  # of the heads' weights: the beginning of a name
    CARRIED: ClassVar[Mapping[str, str]]  # the modules of heads that an adapter holds whole
    OWNS_POOLER: ClassVar[bool] = False  # whether a model with no head may hold a pooler

    words: Embedding
    layers: list[Any]

    def __init__(self, config: Settings) -> None:
        config.set_defaults(self.DEFAULTS)
        config.only(position_embedding_type="absolute", add_cross_attention=False)
        config.only(is_decoder=False, is_causal=False)
        self.parts = Parts(config, self.KEYS)
        self.width, self.context = self.parts.width, self.parts.positions
        self.marks_pairs = False  # whether the second text of a pair is given as segment 1
        self.has_word_bias = True  # whether the head for masked words has one for each word
        self.recompute = False  # activation checkpointing

    @abstractmethod
    def forward(
        self, ids: np.ndarray, mask: np.ndarray, segments: np.ndarray | None = None
    ) -> Tensor: ...

    def carries_word_head(self) -> bool:
        """Whether an adapter can hold the head for masked words."""
        return any(name.startswith("word_head") for name in self.CARRIED)

    def through_layers(self, x: Tensor, *context: Any) -> Tensor:
        for layer in self.layers:
            x = recomputed_layer(layer, x, *context) if self.recompute else layer(x, *context)
        return x

    @abstractmethod
    def new_pooler(self, transform: Module | None = None) -> Module:
        """What turns (hidden, mask) into the vector for each text that a classifier reads.

        `transform` is that of the head for masked words which the classifier replaces.
        """

    @abstractmethod
    def new_transform(self) -> Module:
        """What a token's state goes through before its word is guessed."""

    def new_tag_transform(self, transform: Module | None) -> Module | None:
        """The same before a token is tagged. `transform` is as for a pooler."""
        return None
