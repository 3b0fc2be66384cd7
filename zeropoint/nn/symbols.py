"""Symbols: placeholders that a functional graph is written with.

A layer that is called on a symbol really runs, on two samples of zeros whose open sizes differ.
That builds it and gives the shape of its result, so no layer needs a rule for shapes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NoReturn, TypeAlias

import numpy as np

from zeropoint.autograd import Tensor, no_grad
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.functional.random import scope, seeded
from zeropoint.kernels.arrays import asarray
from zeropoint.nn.calls import Call, Remembered
from zeropoint.nn.keywords import keras_keywords
from zeropoint.nn.module import Module, in_mode, takes_training
from zeropoint.nn.trees import is_array, leaves, map_tree

OpenShape: TypeAlias = tuple[int | None, ...]  # None stands for any size
TEXT, TEXT_KINDS = "string", "OUT"  # an Input's dtype for texts, and NumPy's kinds that hold them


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
        return _split(call_symbol(module, args, kwargs))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ZeroPointError(
            f"{self!r} is a placeholder with no values, and only a layer can take it. Use "
            "nn.Add()([a, b]) and the like, or wrap the arithmetic in nn.Lambda."
        )

    __array__ = __array_ufunc__ = __getitem__ = _refuse


class Input(Symbol):
    """An input of a model. `shape` is that of one example, with None for a size that varies.

    With `dtype="string"` it takes texts, for a `TextVectorization`.
    """

    _neutral_keywords: ClassVar = {"sparse": (False,), "ragged": (False,)}

    @keras_keywords
    def __init__(
        self, shape: Sequence[int | None] | int, name: str | None = None, dtype: Any = "float32"
    ) -> None:
        sizes = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        for size in sizes:
            if size is not None:
                checks.integer("A size in an Input's shape that is not None", size)
        is_text = (isinstance(dtype, str) and dtype == TEXT) or np.dtype(dtype).kind in TEXT_KINDS
        self.name, self.dtype = name, np.dtype(object if is_text else dtype)
        self._made_by = Call(Input, (sizes, name, TEXT if is_text else self.dtype.name), {})
        # Open sizes: large for an image, which may be pooled, and small for a sequence, whose
        # table of positions may be short.
        lengths = (32, 64) if len(sizes) > 2 else (2, 3)
        samples = [
            np.zeros([batch, *(size or length for size in sizes)], self.dtype)
            for batch, length in zip((2, 3), lengths, strict=True)
        ]
        if is_text:  # The number of tokens is an open size too.
            samples[0][:], samples[1][:] = "a " * 32, "a " * 64
        samples = list(map(self._cast, samples))
        super().__init__(samples, np.random.default_rng([0, *(name or "").encode()]))

    def _take(self, values: Any) -> Any:
        """`values` as the layers get them, if they have this input's shape."""
        if isinstance(values, list | tuple) and values and all(map(is_array, values)):
            raise ZeroPointError(
                f"One input got {len(values)} arrays. If they are examples, np.stack them."
            )
        called = f"Input {self.name!r}" if self.name else "The model's Input"
        if self.dtype == object:
            values = as_texts(values, called)
            values = values[:, None] if values.ndim == 1 and self.shape == (None, 1) else values
        elif not isinstance(values, Tensor):
            if (values := asarray(values)).dtype.kind in TEXT_KINDS and holds_text(values):
                raise ShapeError(f'{called} takes numbers. For texts, give it dtype="string".')
            values = self._cast(values)
        if not fits(values.shape, self.shape):
            raise ShapeError(f"{called} takes shape {self.shape}, and got {values.shape}.")
        return values

    def _cast(self, values: np.ndarray) -> Any:
        return Tensor(values.astype(self.dtype, copy=False)) if self.dtype.kind == "f" else values


def holds_text(values: Any) -> bool:
    """Whether an array or a nested list starts with a string."""
    while isinstance(values, list | tuple) and values:
        values = values[0]
    if hasattr(values, "__array__") and not isinstance(values, Tensor | str):
        values = next(np.asarray(values).flat, None)
    return isinstance(values, str)


def as_texts(values: Any, name: str) -> np.ndarray:
    """An array of objects, if all are strings. NumPy's own strings would all take the most room."""
    texts = np.asarray(values, object)
    for place, text in np.ndenumerate(texts):
        if not isinstance(text, str):
            where = f"row {place[0]} has" if place else "it is"
            raise ZeroPointError(f"{name} must hold only strings, and {where} {text!r:.40}.")
    return texts


def symbols_in(tree: Any) -> list[Symbol]:
    """The symbols among the leaves."""
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Symbol)]


def call_symbol(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Symbol:
    """One symbol for all that the call gives. The first call sets `input` and `output`."""
    if kwargs.get("training") and not takes_training(module) and _keeps_statistics(module):
        raise ZeroPointError(
            f"{title(module)} can't have training=True in a graph, as predict would then change "
            "its running statistics. Leave it out: fit turns training on."
        )
    rng, results = symbols_in(args)[0].rng, []
    with seeded(scope() or rng), trial(module):
        for index in range(2):
            samples = {symbol: symbol.samples[index] for symbol in symbols_in((args, kwargs))}
            results.append(call_layer(module, *fill((args, kwargs), samples)))
    symbol = Symbol(results, rng)
    symbol._made_by = Call(module, args, kwargs)
    note_ends(module, input=args[0], output=_split(symbol))
    return symbol


def note_ends(module: Module, **symbols: Any) -> None:
    """Set attributes such as `output`, unless the module has a use for their names already."""
    vars(module).update({key: x for key, x in symbols.items() if not hasattr(module, key)})


def _keeps_statistics(module: Module) -> bool:
    return any(hasattr(part, "momentum") and part.trainable for _, part in module.named_modules())


def pick(symbol: Symbol, key: int | str) -> Any:
    """One of the several results of a call, given as a symbol or as values."""
    if not isinstance(symbol, Symbol):
        return symbol[key]
    part = Symbol([sample[key] for sample in symbol.samples], symbol.rng)
    part._made_by = Call(pick, (symbol, key), {})
    return part


def _split(symbol: Symbol) -> Any:
    """For several results, a list or a dict with a symbol for each. The call still runs once."""
    if is_array(results := symbol.samples[0]):
        return symbol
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
