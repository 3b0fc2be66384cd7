"""Recording the kernels that a function calls, and replaying them without the Python in between.

The function runs once on placeholders, which have shapes and no values. A `@recordable` kernel that
is given one notes the call. Any other use of one raises, so nothing that depends on the inputs can
be missed. The other arguments, such as weights and caches, are held by reference, and a replay
sees the values that they have then.
"""

from __future__ import annotations

import functools
import importlib
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import numpy as np

from zeropoint.base.threads import using_threads
from zeropoint.kernels.arrays import asarray
from zeropoint.kernels.dispatch import KERNELS, Kernel, backend, compiled_version
from zeropoint.kernels.formats import QuantizedMatrix

Shape = tuple[int, ...]

_CONSTANTS = np.ndarray, QuantizedMatrix, weakref.ref


class NotRecordable(Exception):
    """The function does something that a replay could not repeat."""


@dataclass
class Step:
    """`result = kernel(*arguments)`."""

    kernel: Callable[..., np.ndarray]
    arguments: list[Any]
    result: Placeholder

    def placeholders(self) -> list[Placeholder]:
        return [argument for argument in self.arguments if type(argument) is Placeholder]


class Placeholder:
    """Stands for an array while `steps` are recorded. A reshaped one keeps its `number`."""

    __slots__ = ("dtype", "number", "shape", "steps")

    def __init__(self, steps: list[Step], number: int, shape: Shape, dtype: np.dtype) -> None:
        self.steps, self.number, self.shape, self.dtype = steps, number, shape, dtype

    def reshape(self, *shape: Any) -> Placeholder:
        new_shape = np.empty(self.shape, "V0").reshape(*shape).shape
        return Placeholder(self.steps, self.number, new_shape, self.dtype)

    def __getitem__(self, index: Any) -> Any:
        """Only a range along one axis, as in x[:, :, 2:5]."""
        *whole, part = index if isinstance(index, tuple) else (index,)
        if not isinstance(part, slice) or part.step or whole != [slice(None)] * len(whole):
            self._refuse()
        first, last, _ = part.indices(self.shape[len(whole)])
        return narrow(cast(np.ndarray, self), len(whole), first, max(first, last))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *terms: Any, **options: Any) -> Any:
        if method == "__call__" and not options:
            if ufunc in (np.add, np.multiply) and self._alike(terms, None):
                return add(*terms) if ufunc is np.add else multiply(*terms)
            if ufunc is np.multiply and type(terms[1]) is np.ndarray and terms[1].shape == (1,):
                return multiply(*terms)
        self._refuse()

    def __array_function__(self, function: Any, kinds: Any, args: Any, options: Any) -> Any:
        if function is not np.concatenate or options or len(args) != 2:
            self._refuse()
        parts, axis = args[0], args[1] % len(self.shape)
        if not self._alike(parts, axis):
            self._refuse()
        return functools.reduce(lambda a, b: concatenate(a, b, axis), parts)

    def _alike(self, others: Sequence[Any], axis: int | None) -> bool:
        """Whether all are placeholders of this shape, but for their size along `axis`."""
        if any(type(other) is not Placeholder for other in others):
            return False
        return len({x.shape if axis is None else _resized(x, axis, 0) for x in others}) == 1

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotRecordable("A placeholder has no values.")

    __array__ = __bool__ = __eq__ = __iter__ = _refuse


def as_array(values: Any) -> np.ndarray:
    """`np.asarray`, but a placeholder or an array on a device stays what it is."""
    stays = type(values) is np.ndarray or type(values) is Placeholder
    return values if stays else asarray(values)


def recordable(
    shape_of: Callable[..., Shape] = lambda x, *_: x.shape,
) -> Callable[[Kernel], Kernel]:
    """Let a kernel with one float32 result be recorded. `shape_of(*arguments)` is its shape.

    It may change an argument only if no other kernel of the pass reads that: its own layer's cache,
    or a fresh result that it returns.
    """

    def decorate(kernel: Kernel) -> Kernel:
        @functools.wraps(kernel)
        def run_or_record(*arguments: Any) -> Any:
            if type(first := arguments[0]) is not Placeholder:
                return kernel(*arguments)
            steps, shape = first.steps, shape_of(*arguments)
            result = Placeholder(steps, len(steps), shape, np.dtype(np.float32))
            steps.append(Step(kernel, _map_constants(weakref.ref, list(arguments)), result))
            return result

        KERNELS[kernel.__name__] = kernel
        return cast(Kernel, run_or_record)

    return decorate


def _resized(x: Any, axis: int, size: int) -> Shape:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


@recordable()
def add(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a + b


@recordable()
def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """b is shaped like a, or has one element."""
    return a * b


@recordable(lambda x, axis, first, last: _resized(x, axis, last - first))
def narrow(x: np.ndarray, axis: int, first: int, last: int) -> np.ndarray:
    return x[(slice(None),) * axis + (slice(first, last),)].copy()


@recordable(lambda a, b, axis: _resized(a, axis, a.shape[axis] + b.shape[axis]))
def concatenate(a: np.ndarray, b: np.ndarray, axis: int) -> np.ndarray:
    return np.concatenate([a, b], axis)


class Replay:
    """`function`, recorded for arrays shaped like `examples`. Call it on others of those shapes.

    Raises NotRecordable, having changed nothing, if the function can't be recorded. With Numba it
    becomes one compiled call. Otherwise, or if a shape doesn't suit the compiled kernels, the steps
    are called in turn.
    """

    def __init__(self, function: Callable[..., Any], *examples: np.ndarray) -> None:
        self.steps, self._output = _record(function, examples)
        self._inputs = {-1 - index: np.array(x, order="C") for index, x in enumerate(examples)}
        self._compiled = self._compile() if backend() == "numba" else None

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def __call__(self, *inputs: np.ndarray) -> np.ndarray:
        for buffer, values in zip(self._inputs.values(), inputs, strict=True):
            buffer[...] = values
        if self._compiled is not None:
            program, output = self._compiled
            program.run()
            return output.copy()
        arrays = dict(self._inputs)
        with using_threads():
            for step in self.steps:
                arrays[step.result.number] = step.kernel(*_filled(step, arrays))
        return arrays[self._output.number].reshape(self._output.shape)

    def _compile(self) -> tuple[Any, np.ndarray] | None:
        """Collect the steps' launches, and the buffer that the last result will be in."""
        program = importlib.import_module(f"{__package__}.numba.pool").Program()
        arrays = dict(self._inputs)
        try:
            with program.capture():
                for stage in _stages(self.steps):
                    program.barrier()
                    for step in stage:
                        _map_constants(_require_contiguous, step.arguments)
                        kernel = compiled_version(step.kernel)
                        arrays[step.result.number] = kernel(*_filled(step, arrays))
        except NotRecordable:
            return None
        return program, arrays[self._output.number].reshape(self._output.shape)


def _record(
    function: Callable[..., Any], examples: Sequence[np.ndarray]
) -> tuple[list[Step], Placeholder]:
    log: list[Step] = []
    inputs = [Placeholder(log, -1 - index, x.shape, x.dtype) for index, x in enumerate(examples)]
    try:
        output, steps = function(*inputs), list(log)
    except Exception as error:  # A real fault shows again when the function runs on arrays.
        raise NotRecordable(f"It failed on placeholders: {error!r}") from None
    finally:
        log.clear()  # The placeholders point to it, and a cycle would keep a dropped cache alive.
    if type(output) is not Placeholder:
        raise NotRecordable("Its result does not come from its inputs.")
    for step in steps:
        step.arguments = _map_constants(_require_alive, step.arguments)
    return _fuse_residuals(steps, output), output


def _fuse_residuals(steps: list[Step], output: Placeholder) -> list[Step]:
    """Turn `x + linear(...)` into one matmul that adds x as it writes its result."""
    uses = Counter([output.number, *(x.number for step in steps for x in step.placeholders())])
    fused: list[Step] = []
    for step in steps:
        if fused and step.kernel is KERNELS["add"] and fused[-1].kernel is KERNELS["linear"]:
            (*operands, residual), product = fused[-1].arguments, fused[-1].result
            others = [x for x in step.arguments if x.number != product.number]
            if residual is None and uses[product.number] == len(others) == 1:
                operands.append(others[0].reshape(product.shape))
                fused[-1] = Step(KERNELS["linear"], operands, step.result)
                continue
        fused.append(step)
    return fused


def _stages(steps: list[Step]) -> list[list[Step]]:
    """Each step in the first stage after all that it reads. Those of a stage can run together."""
    stages: dict[int, list[Step]] = {}
    depths: dict[int, int] = {}
    for step in steps:
        depth = 1 + max(depths.get(x.number, 0) for x in step.placeholders())
        depths[step.result.number] = depth
        stages.setdefault(depth, []).append(step)
    return list(stages.values())


def _filled(step: Step, arrays: dict[int, np.ndarray]) -> list[Any]:
    return [
        arrays[x.number].reshape(x.shape) if type(x) is Placeholder else x for x in step.arguments
    ]


def _map_constants(function: Callable[[Any], Any], arguments: list[Any]) -> list[Any]:
    """`function` of each array, or reference to one, among the arguments and in named tuples."""

    mapped = []
    for x in arguments:
        if isinstance(x, _CONSTANTS):
            x = function(x)
        elif isinstance(x, tuple):
            if any(type(item) is Placeholder for item in x):
                raise NotRecordable("A placeholder is inside another argument.")
            x = type(x)(*_map_constants(function, list(x)))
        mapped.append(x)
    return mapped


def _require_alive(reference: weakref.ref) -> Any:
    """An array that only the recording would keep was computed in the pass, and could go stale."""
    if (array := reference()) is None:
        raise NotRecordable("It computes an argument of a kernel outside the kernels.")
    return array


def _require_contiguous(array: Any) -> None:
    """A compiled kernel would be given a copy, which could go stale."""
    if isinstance(array, np.ndarray) and not array.flags.c_contiguous:
        raise NotRecordable("An argument is not contiguous.")
