"""Direct preference optimization (Rafailov et al., 2023), on chosen and rejected answers."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.threads import using_threads
from zeropoint.data import Columns, Data, Examples
from zeropoint.data.examples import format_example
from zeropoint.data.files import Dataset
from zeropoint.data.preferences import holds_preferences, sequences
from zeropoint.functional.losses import IGNORED, linear_log_probs
from zeropoint.kernels.arrays import to_host
from zeropoint.text.batching import padded
from zeropoint.training.config import TrainConfig
from zeropoint.training.objectives.next_token import NextToken, text_scores
from zeropoint.training.workers import LossOutput


def objective_for(given: TrainConfig, data: Dataset) -> type[NextToken]:
    """What a language model learns: DPO if the first row has preferences, unless beta is 0."""
    if given.beta is None:
        columns = Columns(given.text_column, given.prompt_column, given.completion_column)
        return Preferences if holds_preferences(data, columns) else NextToken
    if given.beta and (given.text_column or given.completion_column):
        raise ZeroPointError(
            f"{option('beta')} is for rows with chosen and rejected, which have no use for "
            f"{option('text_column')} or {option('completion_column')}."
        )
    return Preferences if given.beta else NextToken


class Preferences(NextToken):
    """Making each chosen answer likelier than its rejected one, by more than the reference does.

    The reference is the model before the first step. Dropout is off, as its noise would pass for
    a change from the reference.
    """

    has_reference, has_dropout = True, False

    def defaults(self, given: TrainConfig) -> TrainConfig:
        return replace(super().defaults(given), beta=0.1, lr=1e-4 if given.lora else 5e-6)

    def columns(self, config: TrainConfig) -> Columns:
        return replace(super().columns(config), preferences=True)

    def examples(self, data: Data, config: TrainConfig) -> Examples:
        self.beta = float(config.beta or 0)
        return super().examples(data, config)

    def reference(self, examples: Examples, rows: np.ndarray) -> np.ndarray:
        return to_host(self._log_probs(examples, rows).data)

    def loss(
        self, examples: Examples, rows: np.ndarray, reference: np.ndarray | None = None
    ) -> LossOutput:
        """-log sigmoid(the chosen answer's reward - the rejected one's), summed over the rows.

        Without a `reference`, the loss is that of predicting the chosen answers.
        """
        log_probs, count = self._log_probs(examples, rows), int(examples.lengths[rows].sum())
        chosen, rejected = log_probs.data.T
        metrics = {"preference_accuracy": float(np.sum(chosen > rejected))}
        if reference is None:
            parts = (part for row in rows for part in sequences(*examples[row]))
            tokens = sum(int(np.sum(labels != IGNORED)) for side, _, labels in parts if side == 0)
            return LossOutput(-log_probs[:, 0].sum(), len(rows), metrics | {"tokens": tokens})
        rewards = self.beta * (log_probs - reference[rows])
        margins = rewards[:, 0] - rewards[:, 1]
        metrics["reward_accuracy"] = float(np.sum(margins.data > 0))
        metrics["reward_margin"] = float(margins.data.sum())
        return LossOutput(F.softplus(-margins).sum(), len(rows), metrics, count)

    def _log_probs(self, examples: Examples, rows: np.ndarray) -> Tensor:
        """The log-probability of each row's chosen and rejected answer, (rows, 2)."""
        answers, all_ids, all_labels = [], [], []
        for number, row in enumerate(rows):
            for side, ids, labels in sequences(*examples[row]):
                answers.append(2 * number + side)
                all_ids.append(ids[:-1])
                all_labels.append(labels[1:])
        (ids, mask), (targets, _) = padded(all_ids), padded(all_labels, IGNORED)
        with using_threads():
            hidden, head = self.network.model(ids, mask), self.network.lm_head
            totals = linear_log_probs(hidden, head.weight, targets, head.cap).sum(axis=1)
        belongs = np.equal.outer(np.arange(2 * len(rows)), answers).astype(totals.dtype)
        return (totals * belongs).sum(axis=1).reshape(-1, 2)

    def show(self, examples: Examples, row: int) -> str:
        return "\n".join(
            f"{('Chosen', 'Rejected')[side]}:\n{format_example(ids, labels, self.tokenizer)}"
            for side, ids, labels in sequences(*examples[row])
        )

    def card_scores(self, means: Mapping[str, float]) -> dict[str, float]:
        return dict(means)

    def scores(self, means: Mapping[str, float], examples: Examples) -> dict[str, float]:
        """Those of the chosen answers, and the share of rows in which that is the likelier one."""
        tokens = round(means["tokens"] * len(examples))
        scores = text_scores(means["loss"] / means["tokens"], tokens, examples.byte_count)
        return scores | {"preference_accuracy": means["preference_accuracy"], "rows": len(examples)}
