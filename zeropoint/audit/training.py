"""Training one model through the ordinary loop, and scoring it on held-out sequences."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from zeropoint.api.language_model import ZeroPoint
from zeropoint.audit.corpus import digest
from zeropoint.autograd import Tensor
from zeropoint.functional.losses import IGNORED
from zeropoint.kernels.numpy.losses import cross_entropy_in_place
from zeropoint.training.batches import RowBatches
from zeropoint.training.config import TrainConfig, make_updater
from zeropoint.training.loop import Callback, Loop, Row
from zeropoint.training.workers import LossOutput, Workers

RECIPE = {"optimizer": "adamw", "weight_decay": 0.1, "schedule": "cosine"}
_MICRO_BATCH_TOKENS = 4096
_TOKENS_AT_ONCE = 2048
_LOGIT_ROWS = 256
POSITION_BINS = 8
Measure = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Labelled(NamedTuple):
    """Ids (sequences, length), and the same with -100 where a token is no target."""

    ids: np.ndarray
    labels: np.ndarray


class _BatchLog(Callback):
    """Counts and hashes the tokens that the model was really given."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids, self.order, self.tokens = ids, "", 0
        self.rows: list[int] = []

    def on_step(self, loop: Loop, row: Row) -> None:
        batch, self.rows = self.ids[sorted(self.rows)], []
        self.order, self.tokens = digest(self.order, batch), self.tokens + batch.size


def train(
    model: ZeroPoint, examples: Labelled, batch_size: int, steps: int, rate: float, seed: int
) -> dict[str, Any]:
    """Train `model`, and say what it read and how much processor time that took."""
    ids, labels = examples
    log = _BatchLog(ids)

    def objective(rows: np.ndarray) -> LossOutput:
        log.rows.extend(rows.tolist())
        targets = int(np.count_nonzero(labels[rows, 1:] != IGNORED))
        return LossOutput(model.loss(ids[rows], labels[rows]) * targets, targets)

    batches = RowBatches(np.full(len(ids), ids.shape[1]), batch_size, seed, _MICRO_BATCH_TOKENS)
    config = TrainConfig.checked(RECIPE | {"lr": rate, "steps": steps})
    updater = make_updater(config, [p for p in model.parameters() if p.requires_grad])
    started = time.process_time()
    Loop(model, objective, batches, updater, steps, seed=seed).run([log])
    seconds = round(time.process_time() - started, 1)
    return {"tokens": log.tokens, "batch_order": log.order, "cpu_seconds": seconds}


def token_losses(model: ZeroPoint, ids: np.ndarray) -> np.ndarray:
    """The loss on each token after the first: (sequences, length - 1)."""
    return _per_token(model, ids, cross_entropy_in_place)


def token_hits(model: ZeroPoint, ids: np.ndarray) -> np.ndarray:
    """Whether each token after the first was the likeliest."""
    return _per_token(model, ids, lambda logits, targets: logits.argmax(axis=1) == targets)


def by_position(losses: np.ndarray, bins: int = POSITION_BINS) -> list[float]:
    """The mean loss in each of equal parts of the sequences."""
    return [float(part.mean()) for part in np.array_split(losses, bins, axis=1)]


def _per_token(model: ZeroPoint, ids: np.ndarray, measure: Measure) -> np.ndarray:
    def score(rows: np.ndarray) -> np.ndarray:
        targets = rows[:, 1:].ravel()
        hidden = model.model(rows[:, :-1]).data.reshape(len(targets), -1)
        parts = [slice(at, at + _LOGIT_ROWS) for at in range(0, len(targets), _LOGIT_ROWS)]
        return np.concatenate(
            [measure(model.lm_head(Tensor(hidden[part])).data, targets[part]) for part in parts]
        )

    size = max(_TOKENS_AT_ONCE // ids.shape[1], 1)
    with Workers() as workers:
        batches = workers.evaluate(score, [ids[at : at + size] for at in range(0, len(ids), size)])
    return np.concatenate(batches).reshape(len(ids), -1)
