"""What Keras programs use of `keras.utils` to prepare arrays."""

import numpy as np
from numpy.typing import ArrayLike

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.functional.checks import as_indices
from zeropoint.keras.data import as_arrays, pad_sequences

__all__ = ["pad_sequences", "to_categorical"]


def to_categorical(x: ArrayLike, num_classes: int | None = None) -> np.ndarray:
    """Class numbers as one-hot rows. A last axis of size 1 is replaced."""
    labels = np.asarray(as_arrays(x, "x"))
    if not (np.isfinite(labels) & (labels == np.trunc(labels.astype(float)))).all():
        raise ZeroPointError("to_categorical takes whole numbers.")
    labels = labels.astype(np.int64)
    labels = labels[..., 0] if labels.ndim > 1 and labels.shape[-1] == 1 else labels
    count = labels.max(initial=0) + 1 if num_classes is None else num_classes
    as_indices(labels, checks.integer("num_classes", count), "Class numbers")
    return (labels[..., None] == np.arange(count)).astype(np.float32)
