"""Symbols: placeholders that a functional graph is written with.

A layer that is called on a symbol really runs, on two samples of zeros whose open sizes differ.
That builds it and gives the shape of its result, so no layer needs a rule for shapes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeAlias

import numpy as np

from zeropoint.autograd import Tensor, no_grad
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.functional.random import scope, seeded
from zeropoint.nn.calls import Call, Remembered
from zeropoint.nn.module import Module, in_mode
from zeropoint.nn.trees import is_array, leaves, map_tree

OpenShape: TypeAlias = tuple[int | None, ...]  # None stands for any size


class ShapeError(ZeroPointError):
    """A layer can't take its input. The message names the layer."""


class Symbol(Remembered, np.lib.mixins.NDArrayOperatorsMixin):
    """What a layer will give. `shape` has None for the batch and for any other open size."""

    __hash__ = object.__hash__

    def __init__(self, samples: Sequence[Any], rng: np.random.Generator) -> None:
        self.samples, self.rng = samples, rng
        self.shape = map_tree(common_shape, *samples)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape})"

    def _call_module(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The hook of `Module.__call__`: symbols for what `module` gives for these arguments."""
        symbol = call_symbol(module, args, kwargs)
        return symbol if is_array(symbol.samples[0]) else _split(symbol)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ZeroPointError(
            f"{self!r} is a placeholder with no values, and only a layer can take it. Use "
            "nn.Add()([a, b]) and the like, or wrap the arithmetic in nn.Lambda."
        )

    __array__ = __array_ufunc__ = __getitem__ = _refuse


class Input(Symbol):
    """An input of a model. `shape` is that of one example, with None for a size that varies."""

    def __init__(
        self, shape: Sequence[int | None] | int, name: str | None = None, dtype: Any = "float32"
    ) -> None:
        sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        for size in sizes:
            if size is not None:
                checks.integer("A size in an Input's shape that is not None", size)
        self.name, self.dtype = name, np.dtype(dtype)
        self._made_by = Call(Input, (sizes, name, self.dtype.name), {})
        # Open sizes: large for an image, which may be pooled, and small for a sequence, whose
        # table of positions may be short.
        lengths = (32, 64) if len(sizes) > 2 else (2, 3)
        samples = [
            self._cast(np.zeros([batch, *(size or length for size in sizes)], self.dtype))
            for batch, length in zip((2, 3), lengths, strict=True)
        ]
        super().__init__(samples, np.random.default_rng([0, *(name or "").encode()]))

    def _take(self, values: Any) -> Any:
        """`values` as the layers get them, if they have this input's shape."""
        if isinstance(values, list | tuple) and values and all(map(is_array, values)):
            raise ZeroPointError(
                f"One input got {len(values)} arrays. If they are examples, np.stack them."
            )
        values = values if isinstance(values, Tensor) else self._cast(np.asarray(values))
        if not fits(values.shape, self.shape):
            called = f"Input {self.name!r}" if self.name else "The model's Input"
            raise ShapeError(f"{called} takes shape {self.shape}, and got {values.shape}.")
        return values

    def _cast(self, values: np.ndarray) -> Any:
        return Tensor(values.astype(self.dtype, copy=False)) if self.dtype.kind == "f" else values


def symbols_in(tree: Any) -> list[Symbol]:
    """The symbols among the leaves."""
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Symbol)]


def call_symbol(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Symbol:
    """One symbol for all that the call gives."""
    rng, results = symbols_in(args)[0].rng, []
    with seeded(scope() or rng), trial(module):
        for index in range(2):
            samples = {symbol: symbol.samples[index] for symbol in symbols_in((args, kwargs))}
            results.append(call_layer(module, *fill((args, kwargs), samples)))
    symbol = Symbol(results, rng)
    symbol._made_by = Call(module, args, kwargs)
    return symbol


def pick(symbol: Symbol, key: int | str) -> Any:
    """One of the several results of a call, given as a symbol or as values."""
    if not isinstance(symbol, Symbol):
        return symbol[key]
    part = Symbol([sample[key] for sample in symbol.samples], symbol.rng)
    part._made_by = Call(pick, (symbol, key), {})
    return part


def _split(symbol: Symbol) -> Any:
    """A list or a dict with a symbol for each result. The call itself still runs only once."""
    results = symbol.samples[0]
    if isinstance(results, dict):
        return {key: pick(symbol, key) for key in results}
    if isinstance(results, list | tuple):
        return [pick(symbol, index) for index in range(len(results))]
    raise ZeroPointError(f"{title(symbol._made_by.maker)} gave {results!r:.40}, not a Tensor.")


def in_order(outputs: Any) -> list[Symbol]:
    """Every symbol that `outputs` depend on, in topological order."""
    done: dict[Symbol, None] = {}
    stack = symbols_in(outputs)[::-1]
    while stack:
        _, args, kwargs = stack[-1]._made_by
        if waiting := [symbol for symbol in symbols_in((args, kwargs)) if symbol not in done]:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return list(done)


def fill(tree: Any, values: dict[Symbol, Any]) -> Any:
    """`tree` with each symbol replaced by its value."""
    return map_tree(lambda leaf: values[leaf] if isinstance(leaf, Symbol) else leaf, tree)


def call_layer(module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `module`, and make sure that an error about its input names it."""
    try:
        return module(*args, **kwargs)
    except ShapeError:
        raise
    except (ZeroPointError, ValueError, IndexError) as error:
        shapes = ", ".join(str(leaf.shape) for leaf in leaves(args) if is_array(leaf))
        raise ShapeError(f"{title(module)} can't take input of shape {shapes}: {error}") from error


@contextmanager
def trial(module: Module) -> Iterator[None]:
    """Run `module` for inference or for shapes: no dropout, statistics, graph or warnings."""
    with in_mode(module, training=False), no_grad(), np.errstate(all="ignore"):
        yield


def title(module: Any) -> str:
    """How a message refers to a layer."""
    kind = type(module).__name__
    return f"Layer {module.name!r} ({kind})" if module.name else f"A {kind} layer"


def common_shape(first: Any, second: Any) -> OpenShape:
    """The shape of two samples, with None where they differ."""
    pairs = zip(np.shape(first), np.shape(second), strict=False)
    return tuple(size if size == other else None for size, other in pairs)


def fits(shape: tuple[int, ...], pattern: OpenShape) -> bool:
    """Whether `shape` has every size that `pattern` fixes."""
    pairs = zip(shape, pattern, strict=False)
    return len(shape) == len(pattern) and all(fixed in (None, size) for size, fixed in pairs)
