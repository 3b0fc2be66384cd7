"""Cross-entropy, a row at a time while that row is in the CPU's cache."""

import numpy as np

from zeropoint.kernels.numba.jit import compiled
from zeropoint.kernels.numba.simd import softmax_in_place


def cross_entropy_in_place(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    losses = np.empty(len(targets), np.float32)
    _cross_entropy(logits, targets.astype(np.int64), losses)
    return losses


@compiled
def _cross_entropy(logits: np.ndarray, targets: np.ndarray, losses: np.ndarray) -> None:
    for row in range(len(targets)):
        target_logit = logits[row, targets[row]]
        losses[row] = softmax_in_place(logits[row]) - target_logit
        logits[row, targets[row]] -= 1
