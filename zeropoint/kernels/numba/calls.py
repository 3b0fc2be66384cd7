"""A call of a compiled kernel as plain data, which compiled code can make without Python.

A call is the address of a function, and 64-bit words that hold its arguments: an integer as it is,
a float as its bits, and an array as its address and then its shape.
"""

import functools
import hashlib
import struct
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from zeropoint.kernels.numba.jit import OPTIONS, compiled, helper, kept, with_disk_cache
from zeropoint.kernels.replay import NotRecordable

_WORD = ir.IntType(64)
_kernels: dict[str, Any] = {}  # as compiled code calls them, by name


def pack(kernel: compiled, arguments: Sequence[Any]) -> tuple[Any, list[int]]:
    """The function to call, and the words to call it with. The caller keeps the arrays alive."""
    words, kinds = [], []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            if not argument.flags.c_contiguous:
                raise NotRecordable(f"{kernel.name} is given an array with gaps.")
            words += [argument.ctypes.data, *argument.shape]
            kinds.append(f"{argument.dtype.char}{argument.ndim}d")
        elif isinstance(argument, float | np.floating):
            words += struct.unpack("q", struct.pack("d", argument))
            kinds.append("float64")
        else:
            words.append(int(argument))
            kinds.append("int64")
    return _entry_point(kernel, "_".join(kinds)), words


@functools.cache
def _entry_point(kernel: compiled, kinds: str) -> CFunc:
    """A C function that unpacks words of these `kinds`, and calls `kernel`.

    It returns 1, or if the kernel raised an error 0, as Numba has it.
    """
    _kernels.setdefault(name := kernel.name, helper(kernel.function))

    def entry(words: Any) -> int:
        # Numba's cache is keyed on the closure, where a function would differ in each process.
        _unpack_and_call(name, kinds, words)
        return 1

    def compile_it(cache: bool) -> CFunc:
        signature = (types.CPointer(types.int64),), types.int32
        (function := kept(CFunc(entry, signature, {}, dict(OPTIONS)), entry, cache)).compile()
        return function

    # Some disks ignore case, by which alone the kinds int8 and uint8 differ.
    variant = hashlib.sha256(f"{name}.{kinds}".encode()).hexdigest()[:12]
    return with_disk_cache(entry, f"{kernel.function.__name__}.{variant}", compile_it)


@intrinsic(prefer_literal=True)
def _unpack_and_call(typing: Any, name: Any, kinds: Any, words: Any) -> Any:
    if not isinstance(name, types.StringLiteral):
        return None
    kernel = types.Dispatcher(_kernels[name.literal_value])
    argument_types = [
        getattr(types, kind, None)
        or types.Array(numba.from_dtype(np.dtype(kind[0])), int(kind[1]), "C")
        for kind in kinds.literal_value.split("_")
    ]
    inner = typing.resolve_function_type(kernel, argument_types, {})

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        addresses = (builder.gep(arguments[2], [_WORD(index)]) for index in range(1 << 10))
        stream = map(builder.load, addresses)
        values = [_unpacked(context, builder, kind, stream) for kind in argument_types]
        context.get_function(kernel, inner)(builder, values)

    return types.void(name, kinds, words), generate


def _unpacked(context: Any, builder: Any, kind: Any, words: Any) -> Any:
    if not isinstance(kind, types.Array):
        return builder.bitcast(next(words), context.get_value_type(kind))
    array = context.make_array(kind)(context, builder)
    data = builder.inttoptr(next(words), array.data.type)
    shape = [next(words) for _ in range(kind.ndim)]
    strides = [_WORD(kind.dtype.bitwidth // 8)]
    for size in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], size))
    context.populate_array(
        array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()


@intrinsic
def call(typing: Any, function: Any, words: Any) -> Any:
    """Call the C function at the address `function`, with the address `words`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [cgutils.voidptr_t])
        pointer = builder.inttoptr(arguments[0], kind.as_pointer())
        return builder.call(pointer, [builder.inttoptr(arguments[1], cgutils.voidptr_t)])

    return types.int32(types.int64, types.int64), generate
