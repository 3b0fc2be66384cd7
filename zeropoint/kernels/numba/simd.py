"""SIMD building blocks: vectors of float32, mostly eight, and an exp and a softmax that vectorise.

LLVM's own vectoriser won't keep a tile of sums in registers, so the hot loops say what they mean
with these. They are LLVM's portable vectors: one register with AVX2, two on Arm. Nothing here
checks bounds, and an index counts elements from the start of a C-contiguous array.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy import float32

from zeropoint.kernels.numba.jit import helper

LANES = 8

_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class _LanesType(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(name=f"Lanes{count}")


_lanes = _LanesType(LANES)


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(ir.FloatType(), numba_type.count))


def _address(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, count: int = LANES
) -> Any:
    """A pointer to the `count` elements that start at `index`."""
    data = context.make_array(array_type)(context, builder, array).data
    vector = ir.VectorType(context.get_data_type(array_type.dtype), count)
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def call(builder: Any, name: str, result: Any, arguments: Any, flags: Any = ()) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, fastmath=flags)


def emit_prefetch(builder: Any, address: Any, is_reused: bool = False) -> None:
    read, locality, is_data = _INT(0), _INT(2 * is_reused), _INT(1)
    address = builder.bitcast(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, read, locality, is_data])


def _repeated(builder: Any, number: Any, count: int = LANES) -> Any:
    floats, ints = (ir.VectorType(kind, count) for kind in (ir.FloatType(), _INT))
    first = builder.insert_element(floats(None), number, _INT(0))
    return builder.shuffle_vector(first, first, ints(None))


def _loading(array: Any, count: int) -> Callable[..., Any]:
    kinds = ir.FloatType(), ir.HalfType(), _INT
    floats, halves, ints = (ir.VectorType(kind, count) for kind in kinds)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = builder.load(
            _address(context, builder, array, arguments[0], arguments[1], count), align=1
        )
        if array.dtype == types.uint16:
            bits = builder.shl(builder.zext(stored, ints), ints([16] * count))
            return builder.bitcast(bits, floats)
        if array.dtype == types.int16:
            return builder.fpext(builder.bitcast(stored, halves), floats)
        return stored

    return generate


def _is_loadable(array: Any) -> bool:
    return array.layout == "C" and array.dtype in (types.float32, types.uint16, types.int16)


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """Eight elements as float32, from float32, BF16 as uint16, or float16 as int16."""
    if _is_loadable(array):
        return _lanes(array, types.intp), _loading(array, LANES)


@intrinsic
def load_like(typing: Any, array: Any, index: Any, like: Any) -> Any:
    """The same, for as many elements as `like` has."""
    if _is_loadable(array):
        return like(array, types.intp, like), _loading(array, like.count)


@intrinsic(prefer_literal=True)
def zeros(typing: Any, count: Any) -> Any:
    """A vector of another length, which LLVM spreads over as many registers as it needs."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_value_type(signature.return_type)(None)

    if isinstance(count, types.IntegerLiteral):
        return _LanesType(count.literal_value)(count), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector as float32, or as float16 in int16, where overflow gives NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(
            context, builder, array, arguments[0], arguments[1], count := value.count
        )
        stored = arguments[2]
        if array.dtype == types.int16:
            kind, halves = (ir.VectorType(x, count) for x in (ir.IntType(16), ir.HalfType()))
            bits = builder.bitcast(builder.fptrunc(stored, halves), kind)
            magnitude, infinity, nan = (kind([x] * count) for x in (0x7FFF, 0x7C00, 0x7E00))
            overflows = builder.icmp_unsigned("==", builder.and_(bits, magnitude), infinity)
            stored = builder.select(overflows, nan, bits)
        builder.store(stored, address, align=1)

    if array.layout == "C" and array.dtype in (types.float32, types.int16):
        return types.void(array, types.intp, value), generate


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Ask ahead for an element that is read once, and so shouldn't push others out of the cache.

    It is harmless past the array's end.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, _address(context, builder, array, *arguments))

    return types.void(array, types.intp), generate


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """`number` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _repeated(builder, arguments[0])

    return _lanes(types.float32), generate


@intrinsic
def load_splat(typing: Any, array: Any, index: Any) -> Any:
    """One element of a float32 array, in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        return _repeated(builder, builder.load(builder.gep(data, [arguments[1]])))

    if array.layout == "C" and array.dtype == types.float32:
        return _lanes(array, types.intp), generate


@intrinsic
def transposed(typing: Any, square: Any) -> Any:
    """The columns of a tuple of eight rows."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, arguments[0])
        for size in (1, 2, 4):  # Swap the off-diagonal blocks of each size.
            low = [i + LANES - size if i & size else i for i in range(LANES)]
            masks = [ir.Constant(_INTS, [i + shift for i in low]) for shift in (0, size)]
            rows = [
                builder.shuffle_vector(rows[i & ~size], rows[i | size], masks[bool(i & size)])
                for i in range(LANES)
            ]
        return context.make_tuple(builder, square, rows)

    return square(square), generate


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, in one instruction where the CPU has it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, arguments)

    return _lanes(_lanes, _lanes, _lanes), generate


@intrinsic
def accumulate(typing: Any, sums: Any, array: Any, index: Any, line: Any) -> Any:
    """One row of a tile: `sums`, plus one element of a float32 array times `line`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        before, values, at, terms = arguments
        data = context.make_array(array)(context, builder, values).data
        factor = _repeated(builder, builder.load(builder.gep(data, [at])), sums.count)
        return call(builder, f"llvm.fmuladd.v{sums.count}f32", before.type, [factor, terms, before])

    if array.layout == "C" and array.dtype == types.float32:
        return sums(sums, array, types.intp, sums), generate


@intrinsic
def total(typing: Any, value: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name, start = f"llvm.vector.reduce.fadd.v{LANES}f32", ir.FloatType()(-0.0)
        return call(builder, name, ir.FloatType(), [start, arguments[0]], ("reassoc",))

    return types.float32(_lanes), generate


def _define(function: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments)

        return a(a, a), generate

    @overload(function)
    def on_vectors(a, b):  # type: ignore[no-untyped-def]  # Numba compares the annotations.
        return (lambda a, b: apply(a, b)) if isinstance(a, _LanesType) and a == b else None


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    """The larger in each lane, or `a` where either is NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, second = arguments
        return builder.select(builder.fcmp_ordered(">", second, first), second, first)

    return _lanes(_lanes, _lanes), generate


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
