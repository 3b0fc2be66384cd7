"""Runs of compiled kernels, with no return to Python between them."""

import inspect

import numpy as np
from numba import prange

from zeropoint.kernels.formats import Matrix
from zeropoint.kernels.numba.activations import swiglu_into
from zeropoint.kernels.numba.jit import NOTHING, on_all_cores
from zeropoint.kernels.numba.matmul import linear_part, streamed
from zeropoint.kernels.numba.norms import normalize_into
from zeropoint.kernels.numba.rope import rotate_in_place
from zeropoint.kernels.numpy import chains

_norm_project_rotate = inspect.unwrap(chains.norm_project_rotate)
_norm_mlp_add = inspect.unwrap(chains.norm_mlp_add)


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
    batch, time, _ = x.shape
    if not (stored := streamed(weight, batch * time)):
        return _norm_project_rotate(x, scale, eps, weight, bias, rotation, heads, head_dim)
    normed = np.empty(x.shape, np.float32)
    out = np.empty((batch, time, weight.shape[0] // head_dim, head_dim), np.float32)
    bias = NOTHING if bias is None else bias
    _project(x.ravel(), scale, eps, *stored, bias, *rotation, heads, normed, out)
    return normed, out


def norm_mlp_add(
    x: np.ndarray, scale: np.ndarray, eps: float, gate_and_up: Matrix, down: Matrix
) -> np.ndarray:
    rows = x.size // len(scale)
    if not ((first := streamed(gate_and_up, rows)) and (second := streamed(down, rows))):
        return _norm_mlp_add(x, scale, eps, gate_and_up, down)
    out = np.empty(x.shape, np.float32)
    _mlp(x.ravel(), scale, eps, *first, *second, out)
    return out


@on_all_cores
def _project(
    parts: int,
    x: np.ndarray,
    scale: np.ndarray,
    eps: float,
    weight: np.ndarray,
    scales: np.ndarray,
    bias: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    heads: int,
    normed: np.ndarray,
    out: np.ndarray,
) -> None:
    inputs, flat, nothing = normed.ravel(), out.ravel(), x[:0]
    normalize_into(x, scale, nothing, eps, np.bool_(False), inputs)
    if parts == 1:
        linear_part(np.int64(0), parts, inputs, weight, scales, bias, nothing, flat)
    else:
        for part in prange(parts):
            linear_part(np.int64(part), parts, inputs, weight, scales, bias, nothing, flat)
    rotate_in_place(out, cos, sin, heads)


@on_all_cores
def _mlp(
    parts: int,
    x: np.ndarray,
    scale: np.ndarray,
    eps: float,
    first: np.ndarray,
    first_scales: np.ndarray,
    second: np.ndarray,
    second_scales: np.ndarray,
    out: np.ndarray,
) -> None:
    normed, flat, nothing = np.empty_like(x), out.ravel(), x[:0]
    both = np.empty(len(x) // len(scale) * len(first), np.float32)
    hidden = np.empty(len(both) // 2, np.float32)
    normalize_into(x, scale, nothing, eps, np.bool_(False), normed)
    if parts == 1:
        linear_part(np.int64(0), parts, normed, first, first_scales, nothing, nothing, both)
        swiglu_into(both, len(first) // 2, hidden)
        linear_part(np.int64(0), parts, hidden, second, second_scales, nothing, x, flat)
        return
    for part in prange(parts):
        linear_part(np.int64(part), parts, normed, first, first_scales, nothing, nothing, both)
    swiglu_into(both, len(first) // 2, hidden)
    for part in prange(parts):
        linear_part(np.int64(part), parts, hidden, second, second_scales, nothing, x, flat)
