"""Running a model on held-out sequences."""

from collections.abc import Callable

import numpy as np

from zeropoint.api.language_model import ZeroPoint
from zeropoint.autograd import Tensor
from zeropoint.kernels.numpy.losses import cross_entropy_in_place
from zeropoint.training.workers import Workers

_TOKENS_AT_ONCE = 2048
_LOGIT_ROWS = 256
POSITION_BINS = 8

Measure = Callable[[np.ndarray, np.ndarray], np.ndarray]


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
        pieces = workers.evaluate(score, [ids[at : at + size] for at in range(0, len(ids), size)])
    return np.concatenate(pieces).reshape(len(ids), -1)
