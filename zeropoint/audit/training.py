"""One training run of one arm, through the ordinary loop."""

import time
from typing import Any, NamedTuple

import numpy as np

from zeropoint.api.language_model import ZeroPoint
from zeropoint.audit.corpus import digest
from zeropoint.base.settings import Settings
from zeropoint.functional.losses import IGNORED
from zeropoint.training.batches import RowBatches
from zeropoint.training.config import make_updater
from zeropoint.training.loop import Callback, Loop, Row
from zeropoint.training.workers import LossOutput

RECIPE = {"optimizer": "adamw", "weight_decay": 0.1, "schedule": "cosine"}
_PIECE_TOKENS = 4096


class Labelled(NamedTuple):
    """Ids (sequences, length), and the same with -100 where a token is no target."""

    ids: np.ndarray
    labels: np.ndarray


class _Witness(Callback):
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
    witness = _Witness(ids)

    def objective(rows: np.ndarray) -> LossOutput:
        witness.rows.extend(rows.tolist())
        targets = int(np.count_nonzero(labels[rows, 1:] != IGNORED))
        return LossOutput(model.loss(ids[rows], labels[rows]) * targets, targets)

    batches = RowBatches(np.full(len(ids), ids.shape[1]), batch_size, seed, _PIECE_TOKENS)
    recipe = Settings(RECIPE | {"lr": rate, "steps": steps}, "The comparison")
    updater = make_updater(recipe, [p for p in model.parameters() if p.requires_grad])
    started = time.process_time()
    Loop(model, objective, batches, updater, steps, seed=seed).run([witness])
    seconds = round(time.process_time() - started, 1)
    return {"tokens": witness.tokens, "batch_order": witness.order, "cpu_seconds": seconds}
