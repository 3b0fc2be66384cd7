"""Next-token prediction: what a language model learns from a user's data."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.threads import using_threads
from zeropoint.data import Columns, Data, Examples, load_examples
from zeropoint.data.examples import format_example
from zeropoint.functional.checks import as_indices, shape_error
from zeropoint.functional.losses import IGNORED, LOGITS_AT_ONCE
from zeropoint.models.decoder import Decoder, as_batch
from zeropoint.models.layers import OutputLayer
from zeropoint.nn import Parameter
from zeropoint.text.batching import padded
from zeropoint.text.tokenizer import Tokenizer
from zeropoint.training.config import TrainConfig
from zeropoint.training.objectives.base import TrainingObjective, perplexity
from zeropoint.training.workers import LossOutput


class CausalLM(Protocol):
    """A decoder with its output layer."""

    model: Decoder
    lm_head: OutputLayer


def next_token_loss(
    network: CausalLM, ids: ArrayLike, labels: ArrayLike | None, attention_mask: ArrayLike | None
) -> Tensor:
    """The mean cross-entropy of each label, given the ids before it."""
    ids, mask = as_batch(ids, attention_mask)
    labels, head = ids if labels is None else np.asarray(labels), network.lm_head.weight
    if labels.shape != ids.shape:
        raise shape_error("loss", ids=ids, labels=labels)
    # Padding may stand anywhere, so a token's target is the label of the next token in its row.
    rows, columns = np.nonzero(mask)
    has_next = rows[:-1] == rows[1:]
    following = labels[rows[1:][has_next], columns[1:][has_next]]
    following = as_indices(following, len(head), "Labels", IGNORED)
    targets = np.full(ids.shape, IGNORED)
    targets[rows[:-1][has_next], columns[:-1][has_next]] = following
    with using_threads():
        hidden = network.model(ids, mask)
        return F.linear_cross_entropy(hidden, head, targets, network.model.logit_cap)


class NextToken(TrainingObjective[CausalLM]):
    """Predicting each token that the examples label. `end_token` ends a text or an answer."""

    def __init__(self, network: CausalLM, tokenizer: Tokenizer, end_token: int | None) -> None:
        super().__init__(network, tokenizer)
        self.end_token = end_token

    def defaults(self, given: TrainConfig) -> TrainConfig:
        if given.label_column or given.pair_column or given.new_head:
            raise ZeroPointError(
                f"{option('label_column')}, {option('pair_column')} and {option('new_head')} are "
                "for BERT models, and this is a language model. Fine-tune one, or have this write "
                f"the label, with {option('prompt_column')} and {option('completion_column')}."
            )
        seq_len, lr = min(self.network.model.context or 512, 512), 1e-3 if given.lora else 1e-4
        return TrainConfig(batch_size=4, seq_len=seq_len, lr=lr, save_every=100)

    def columns(self, config: TrainConfig) -> Columns:
        return Columns(config.text_column, config.prompt_column, config.completion_column)

    def examples(self, data: Data, config: TrainConfig) -> Examples:
        return load_examples(
            data,
            self.tokenizer,
            seq_len=self.network.model.check_length(config.seq_len or 0),
            columns=self.columns(config),
            end_token_id=self.end_token,
        )

    def loss(self, examples: Examples, rows: np.ndarray) -> LossOutput:
        """Each example has a row of its own, so none attends to another."""
        ids_by_row, labels_by_row = zip(*(examples[row] for row in rows), strict=True)
        (ids, mask), (labels, _) = padded(ids_by_row), padded(labels_by_row, IGNORED)
        targets = int(np.count_nonzero(labels[:, 1:] != IGNORED))
        mean = next_token_loss(self.network, ids, labels, mask)
        return LossOutput(mean * targets, targets, count=int(mask.sum()))

    def show(self, examples: Examples, row: int) -> str:
        return format_example(*examples[row], self.tokenizer)

    def thread_bytes(self, trained: Sequence[Parameter]) -> int:
        """A chunk of logits, and from the start of a backward pass, the head's gradient."""
        head = self.network.lm_head.weight
        gradient = head.size if any(parameter is head for parameter in trained) else 0
        return 4 * (min(LOGITS_AT_ONCE, 4096 * len(head)) + gradient)

    def card_scores(self, means: Mapping[str, float]) -> dict[str, float]:
        return {**means, "perplexity": perplexity(means["loss"])}

    def scores(self, means: Mapping[str, float], examples: Examples) -> dict[str, float]:
        return text_scores(means["loss"], examples.target_count, examples.byte_count)


def text_scores(loss: float, tokens: int, byte_count: int) -> dict[str, float]:
    """The loss, perplexity and bits per byte on the target tokens, and their number."""
    return {
        "loss": loss,
        "perplexity": perplexity(loss),
        "bits_per_byte": loss * tokens / math.log(2) / max(byte_count, 1),
        "tokens": tokens,
    }
