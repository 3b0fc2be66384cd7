"""Initializers: functions from a shape and a random generator to a weight's initial values.

Those that scale by a weight's size read its shape as (..., inputs, outputs).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.nn.calls import remembered

__all__ = [
    "constant",
    "identity",
    "normal",
    "orthogonal",
    "truncated_normal",
    "uniform",
    "variance_scaling",
]

Shape: TypeAlias = tuple[int, ...]
Initializer: TypeAlias = "Callable[[Shape, np.random.Generator], np.ndarray]"

_TRUNCATED_STDDEV = 0.8796256610342398  # of N(0, 1) cut off at -2 and 2


@remembered
def constant(value: float) -> Initializer:
    """Every element is `value`."""
    return lambda shape, rng: np.full(shape, value, np.float32)


@remembered
def uniform(minval: float = -0.05, maxval: float = 0.05) -> Initializer:
    """Draws uniformly from `minval` to `maxval`."""
    return lambda shape, rng: rng.uniform(minval, maxval, shape).astype(np.float32)


@remembered
def normal(stddev: float = 0.02) -> Initializer:
    """Draws from N(0, stddev^2)."""
    return lambda shape, rng: rng.standard_normal(shape, np.float32) * np.float32(stddev)


@remembered
def truncated_normal(stddev: float = 0.02) -> Initializer:
    """As `normal`, but a value beyond twice `stddev` is drawn again."""

    def draw(shape: Shape, rng: np.random.Generator) -> np.ndarray:
        values = rng.standard_normal(shape, np.float32)
        while (outside := np.abs(values) > 2).any():
            values[outside] = rng.standard_normal(np.count_nonzero(outside), np.float32)
        return values * np.float32(stddev)

    return draw


@remembered
def identity(gain: float = 1.0) -> Initializer:
    """`gain` on the diagonal of a matrix."""

    def draw(shape: Shape, rng: np.random.Generator) -> np.ndarray:
        if len(shape) != 2:
            raise ZeroPointError(f"The identity initializer needs a matrix, not shape {shape}.")
        return np.eye(shape[0], shape[1], dtype=np.float32) * np.float32(gain)

    return draw


@remembered
def orthogonal(gain: float = 1.0) -> Initializer:
    """`gain` times a random matrix whose rows or columns, whichever are fewer, are orthonormal."""

    def draw(shape: Shape, rng: np.random.Generator) -> np.ndarray:
        if len(shape) < 2:
            raise ZeroPointError(f"The orthogonal initializer needs a matrix, not shape {shape}.")
        rows, columns = math.prod(shape[:-1]), shape[-1]
        q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        q *= gain * np.sign(np.diag(r))  # Without the signs, QR favours some matrices.
        return (q if rows >= columns else q.T).reshape(shape).astype(np.float32, order="C")

    return draw


@remembered
def variance_scaling(
    scale: float = 1.0, mode: str = "fan_in", distribution: str = "truncated_normal"
) -> Initializer:
    """Draws with variance scale / fan, where fan counts a unit's inputs, outputs or their mean."""
    weight_in = checks.choice("mode", mode, {"fan_in": 1.0, "fan_out": 0.0, "fan_avg": 0.5})
    standard = {
        "truncated_normal": truncated_normal(1 / _TRUNCATED_STDDEV),
        "uniform": uniform(-math.sqrt(3), math.sqrt(3)),
    }
    with_unit_variance = checks.choice("distribution", distribution, standard)

    def draw(shape: Shape, rng: np.random.Generator) -> np.ndarray:
        inputs, outputs = shape[-2:] if len(shape) > 1 else (math.prod(shape),) * 2
        fan = math.prod(shape[:-2]) * (weight_in * inputs + (1 - weight_in) * outputs)
        return with_unit_variance(shape, rng) * np.float32(math.sqrt(scale / max(fan, 1)))

    return draw


_SCALINGS = {
    "lecun": (1.0, "fan_in"),
    "glorot": (1.0, "fan_avg"),
    "xavier": (1.0, "fan_avg"),
    "he": (2.0, "fan_in"),
    "kaiming": (2.0, "fan_in"),
}
BY_NAME = {
    "zeros": constant(0),
    "ones": constant(1),
    "uniform": uniform(),
    "normal": normal(),
    "truncated_normal": truncated_normal(),
    "identity": identity(),
    "orthogonal": orthogonal(),
    **{f"{name}_normal": variance_scaling(*rule) for name, rule in _SCALINGS.items()},
    **{f"{name}_uniform": variance_scaling(*rule, "uniform") for name, rule in _SCALINGS.items()},
}


def get(initializer: str | Initializer) -> Initializer:
    """The initializer of that name, or the function itself."""
    if callable(initializer):
        return initializer
    return checks.choice("initializer", initializer, BY_NAME)
