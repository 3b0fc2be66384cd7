"""Cross-entropy and its gradient in one pass."""

import numpy as np

from zeropoint.kernels.dispatch import dispatched


@dispatched
def cross_entropy_in_place(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The loss of each row of contiguous (rows, classes) logits, which become its gradient."""
    chosen = np.arange(len(targets)), targets
    logits -= logits.max(axis=1, keepdims=True)
    target_logits = logits[chosen]
    # Smaller probabilities would be subnormal numbers, which slow later products a hundredfold.
    np.exp(np.maximum(logits, -60.0, out=logits), out=logits)
    totals = logits.sum(axis=1)
    logits /= totals[:, None]
    logits[chosen] -= 1
    return np.log(totals) - target_logits
