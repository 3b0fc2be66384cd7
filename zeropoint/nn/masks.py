"""Masks, which say which steps of a padded batch are real.

A mask is a boolean array with the shape of a tensor's leading axes. It rides on the tensor, from
the `Embedding` that makes it through each layer that passes it on.
"""

from typing import Any

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base.errors import ZeroPointError
from zeropoint.kernels.arrays import to_host


def mask_of(x: Any) -> np.ndarray | None:
    """The mask that `x` carries, if any."""
    return getattr(x, "_mask", None)


def with_mask(x: Tensor, mask: np.ndarray | None) -> Tensor:
    """`x`, which now carries `mask`."""
    x._mask = mask
    return x


def step_mask(x: Tensor, given: Any) -> np.ndarray | None:
    """The (batch, time) mask that a layer was `given`, or else that of `x`."""
    if given is None:
        return mask_of(x)
    if np.shape(given) != x.shape[:2]:
        raise ZeroPointError(
            f"The mask must have shape {x.shape[:2]}, for (batch, time), not {np.shape(given)}."
        )
    return np.asarray(to_host(given)).astype(bool)
