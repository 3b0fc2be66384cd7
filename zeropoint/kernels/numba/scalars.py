"""Functions of one float32 that LLVM can vectorise, which it can't do with the C library's."""

from functools import partial

import numpy as np
from numpy import float32

from zeropoint.kernels.numba.jit import helper

# The order of the steps in `exp` carries its precision.
_in_order = partial(helper, fastmath={"contract"}, forceinline=True)


@_in_order
def exp(x: float32) -> float32:
    """e^x within 3e-7 of its value, as 2^n * e^r with r near zero. x is clamped to [-60, 60].

    The lower bound keeps results far from the subnormal numbers, which CPUs are slow with.
    """
    x = float32(-60) if x < float32(-60) else x
    x = float32(60) if x > float32(60) else x
    shifted = x * float32(1.44269504) + float32(12583039)  # 1.5 * 2^23 + 127 rounds to an integer
    n = shifted - float32(12583039)
    r = x - n * float32(0.693359375) + n * float32(2.12194440e-4)  # ln 2, in two parts
    series = float32(1 / 720) * r + float32(1 / 120)
    series = (series * r + float32(1 / 24)) * r + float32(1 / 6)
    series = ((series * r + float32(0.5)) * r + float32(1)) * r + float32(1)
    return series * np.int32(float32(shifted).view(np.int32) << 23).view(float32)


@_in_order
def sigmoid(x: float32) -> float32:
    return float32(1) / (float32(1) + exp(-x))


@helper
def largest(row: np.ndarray) -> float32:
    """The maximum, found among the bit patterns as integers, for that loop vectorises."""
    best = np.int32(-(2**31))
    for index in range(len(row)):
        bits = float32(row[index]).view(np.int32)
        best = max(best, np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
    return np.int32(best ^ ((best >> 31) & 0x7FFFFFFF)).view(float32)


@helper
def softmax_in_place(row: np.ndarray) -> float32:
    """Turn `row` into probabilities, and return the log of the sum of its exponentials."""
    peak, total = largest(row), float32(0)
    for index in range(len(row)):
        row[index] = exp(row[index] - peak)
        total += row[index]
    inverse = float32(1) / total
    for index in range(len(row)):
        row[index] *= inverse
    return peak + np.log(total)
