"""Runs of kernels that follow one another in a Llama layer, as single calls.

While decoding, a call costs Python about as long as a small product takes. These have no gradient.
"""

import numpy as np

from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.formats import Matrix
from zeropoint.kernels.numpy.activations import swiglu
from zeropoint.kernels.numpy.matmul import linear
from zeropoint.kernels.numpy.norms import normalize
from zeropoint.kernels.numpy.rope import rotate


@dispatched
def norm_project_rotate(
    x: np.ndarray,
    scale: np.ndarray,
    eps: float,
    weight: Matrix,
    bias: np.ndarray | None,
    rotation: tuple[np.ndarray, np.ndarray],
    heads: int,
    head_dim: int,
) -> tuple[np.ndarray, np.ndarray]:
    """x after an RMSNorm, and its projection by heads, of which the first `heads` are turned."""
    normed = normalize(x, scale, None, eps, False)
    projected = linear(normed, weight, bias, None).reshape(*x.shape[:2], -1, head_dim)
    return normed, rotate(projected, *rotation, heads)


@dispatched
def norm_mlp_add(
    x: np.ndarray, scale: np.ndarray, eps: float, gate_and_up: Matrix, down: Matrix
) -> np.ndarray:
    """x plus a gated MLP of x after an RMSNorm."""
    normed = normalize(x, scale, None, eps, False)
    return linear(swiglu(linear(normed, gate_and_up, None, None)), down, None, x)
