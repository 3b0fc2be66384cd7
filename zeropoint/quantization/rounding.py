"""Rounding one matrix so that its outputs, on given inputs, stay near those of the original.

This is GPTQ (Frantar et al., 2022) in the form of QuIP's LDLQ (Chee et al., 2023), which needs no
inverse. The grid is that of plain rounding, so the result is an ordinary quantized matrix.
"""

from typing import cast

import numpy as np

from zeropoint.kernels.formats import QuantizedMatrix, as_blocks, quantize, row_tiles

_DAMPING = 0.1  # times inputs over tokens: few tokens say little of how many inputs go together
_LEAST_DAMPING = 0.01
_LARGEST_MISS = 2  # times the median token's
_STRETCHES = np.linspace(0.82, 1.12, 11, dtype=np.float32)  # of plain rounding's scales
_COLUMNS = 64  # whose errors are passed on in one matmul


class Inputs:
    """What rounding needs to know of a projection's inputs, which are (tokens, inputs).

    `exact` are those in the original model, and `seen` those behind the layers rounded so far.
    """

    def __init__(self, exact: np.ndarray, seen: np.ndarray) -> None:
        hessian = (seen.T @ seen).astype(np.float64)
        energy, damping = hessian.diagonal(), _DAMPING * seen.shape[1] / len(seen)
        # Each input is damped by its own energy, as a few have a million times that of the rest.
        # And by a typical one: an input that is nearly silent here may not be so on other text.
        ridge = max(damping, _LEAST_DAMPING) * energy + np.median(energy) + 1e-12
        self.order = np.argsort(-energy, kind="stable")
        hessian[np.diag_indices_from(hessian)] += ridge
        self._hessian, self._seen, self._lack = hessian, seen, exact - seen
        backwards = self.order[::-1]
        root = np.linalg.cholesky(hessian[np.ix_(backwards, backwards)])[::-1, ::-1]
        # In `order`, hessian = feedback.T @ diag(costs) @ feedback, with ones on the diagonal.
        self.feedback = np.ascontiguousarray((root / root.diagonal()).T, np.float32)
        self.costs = np.empty(len(root), np.float32)
        self.costs[self.order] = root.diagonal() ** 2 / root.diagonal().max() ** 2

    def drift(self, weight: np.ndarray) -> np.ndarray:
        """The change to `weight` that best gives, from the seen inputs, the exact outputs.

        No token counts for much more than a typical one. An attention sink misses by so much that
        the fit would serve it alone, and ruin the rest.
        """
        misses = self._lack @ weight.T
        sizes = np.linalg.norm(misses, axis=1, keepdims=True)
        misses *= np.minimum(1, _LARGEST_MISS * np.median(sizes) * _reciprocal(sizes))
        return np.linalg.solve(self._hessian, self._seen.T @ misses).T.astype(np.float32)


def calibrated(weight: np.ndarray, inputs: Inputs, dtype: np.dtype) -> QuantizedMatrix:
    """`weight` (out, in) in the format of `quantize(weight, dtype)`."""
    target = weight + inputs.drift(weight)
    plain = cast(QuantizedMatrix, quantize(target, dtype))
    limits = (-8, 7) if plain.bits == 4 else (-127, 127)
    scales = plain.unpack()[1]
    if plain.bits == 4:  # With 255 levels, clipping gains nothing.
        scales = _best_scales(target, scales, inputs.costs, limits)
    steps = scales.astype(np.float32).T[inputs.order // plain.block]
    codes = np.empty(target.shape, np.int8)
    codes[:, inputs.order] = _round(target.T[inputs.order], steps, inputs.feedback, limits).T
    return QuantizedMatrix.pack(codes, scales, bits=plain.bits)


def _best_scales(
    weight: np.ndarray, scales: np.ndarray, costs: np.ndarray, limits: tuple[int, int]
) -> np.ndarray:
    """For each block, the multiple of its scale at which rounding costs least."""
    best, costs = np.empty_like(scales), as_blocks(costs[None])[0]
    for rows in row_tiles(weight, 1 << 14):
        tried = (_STRETCHES[:, None, None] * scales[rows]).astype(scales.dtype)
        steps = tried.astype(np.float32)
        exact = as_blocks(weight[rows]) * _reciprocal(steps)[..., None]
        errors = np.clip(np.rint(exact), *limits) - exact
        choice = (np.vecdot(errors * errors, costs) * steps**2).argmin(axis=0)
        best[rows] = np.take_along_axis(tried, choice[None], axis=0)[0]
    return best


def _round(
    columns: np.ndarray, steps: np.ndarray, feedback: np.ndarray, limits: tuple[int, int]
) -> np.ndarray:
    """The codes of `columns` (in, out). Each makes up for the errors of those before it."""
    codes, errors, inverse = np.empty_like(columns), np.empty_like(columns), _reciprocal(steps)
    for first in range(0, len(columns), _COLUMNS):
        group = slice(first, first + _COLUMNS)
        aims = columns[group] + feedback[group, :first] @ errors[:first]
        for k, aim in enumerate(aims, first):
            aim += feedback[k, first:k] @ errors[first:k]
            np.rint(aim * inverse[k]).clip(*limits, out=codes[k])
            errors[k] = columns[k] - codes[k] * steps[k]
    return codes


def _reciprocal(steps: np.ndarray) -> np.ndarray:
    """A block of zeros has a step of zero, and gets codes of zero."""
    return np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
