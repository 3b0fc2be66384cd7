"""A model's structure as JSON: the list of calls that make it.

Each entry is {"call", "args", "kwargs"}. It calls a class or function by name, or an earlier entry,
which is then a layer on symbols. {"entry": n} stands for the result of entry n, so shared layers
stay shared. Only ZeroPoint's own names and those that the user supplies are looked up: loading
imports nothing and runs no code from the file.
"""

import inspect
import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from zeropoint import functional as F
from zeropoint import nn
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.nn.calls import made_by
from zeropoint.nn.symbols import Symbol, call_symbol, in_order, pick

MAX_CALLS = 20_000
MAX_INPUT_VALUES = 50_000_000
_OPEN_SIZE = 32  # A size that is None is tried with about this many.

Names = Mapping[str, Callable[..., Any]]
Entry = Mapping[str, Any]
Kind = TypeVar("Kind", bound=type)

# What a description may call without the user supplying it.
_BUILT_IN: dict[str, Callable[..., Any]] = {
    item.__name__: item
    for item in (
        *(getattr(nn, name) for name in nn.__all__ if name[0].isupper()),
        *(getattr(F, name) for name in F.__all__),
        *(getattr(nn.initializers, name) for name in nn.initializers.__all__),
        *(getattr(nn.regularizers, name) for name in nn.regularizers.__all__),
        *nn.losses.BY_NAME.values(),
        *nn.metrics.BY_NAME.values(),
        pick,
    )
}


class MissingCode(ZeroPointError):
    """A description names a class or a function that was not supplied."""


def built_in(kind: Kind) -> Kind:
    """Let descriptions name this class, as they do the layers."""
    _BUILT_IN[kind.__name__] = kind
    return kind


def saved_class(code: Any) -> Any:
    """What a description names for `code`: a class may be saved as its base, with `_saved_as`."""
    return vars(code).get("_saved_as", code) if isinstance(code, type) else code


def describe(values: list[Any], custom: dict[str, Any], made: list[Any]) -> dict[str, Any]:
    """The JSON for modules, symbols, losses, functions and plain values, or trees of them.

    The user's code gets names in `custom`, which all descriptions in one file must share. What
    each entry makes is added to `made`.
    """
    writer = _Writer(custom, made)
    result = writer.encode(values)
    _check_limits(writer.entries, "Can't save the model: it")  # It could not be loaded.
    return {"entries": writer.entries, "result": result, "custom": list(writer.needed)}


def rebuild(description: Any, count: int, custom: Names, where: str) -> list[Any]:
    """The `count` described values, with new weights. `custom` has the user's code, by name."""
    with rebuilding(where):
        needed = description["custom"]
        if missing := [name for name in needed if name not in custom]:
            example = ", ".join(f'"{name}": ...' for name in missing[:3])
            raise MissingCode(
                f"{where} uses code that is not part of ZeroPoint: {listing(missing)}. Pass it "
                f"in, as with Model.load(source, custom_objects={{{example}}})."
            )
        _check_limits(description["entries"], where)
        names = {name: custom.get(f"built-in:{name}", code) for name, code in _BUILT_IN.items()}
        reader = _Reader(names | {f"custom:{name}": custom[name] for name in needed})
        for entry in description["entries"]:
            reader.add(entry)
        return [reader.decode(description["result"][index]) for index in range(count)]


@contextmanager
def rebuilding(where: str) -> Iterator[None]:
    """Explain a failure of the calls that a description asks for, which can be of any kind."""
    try:
        yield
    except ZeroPointError:
        raise
    except Exception as error:
        raise ZeroPointError(
            f"{where} can't be rebuilt ({type(error).__name__}: {error!s:.200}). It is damaged, "
            "or made with other versions of the classes."
        ) from error


def layer_settings(model: nn.Module) -> dict[str, str]:
    """Each layer's class and arguments by its path, such as "Dense(units=8, activation='relu')".

    Equal calls give equal text, however they were written. The package's private layers are left
    out, as a later release may make them otherwise.
    """
    parts = {id(part) for _, part in model.named_modules()}

    def text(value: Any) -> str:
        """Empty for symbols and the model's layers, which have their own entries."""
        if isinstance(value, Symbol) or id(value) in parts:
            return ""
        if isinstance(value, list | tuple | dict):
            items = list(map(text, value.items() if isinstance(value, dict) else value))
            return f"[{', '.join(items)}]" if all(items) else ""
        if made_by(value) is not None:
            return call_text(value)
        if isinstance(value, int | float | np.number) and not isinstance(value, bool):
            return repr(float(value)).removesuffix(".0")
        is_plain = value is None or isinstance(value, bool | str)
        return repr(value if is_plain else getattr(value, "__name__", type(value).__name__))

    def call_text(value: Any) -> str:
        maker, args, kwargs = value._made_by
        if isinstance(value, nn.TextVectorization):  # A vocabulary is too long to show.
            checksum = zlib.crc32(json.dumps(value._learned()).encode())
            tokens = f"{value.vocabulary_size()} tokens, checksum {checksum}"
            kwargs = kwargs | {"vocabulary": tokens, "idf_weights": None}
        try:
            is_method = isinstance(maker, type) and isinstance(value, maker)
            signature = inspect.signature(value.__init__ if is_method else maker)
            given = signature.bind_partial(*args, **kwargs)
        except (TypeError, ValueError):  # A constructor that took other arguments than it declares.
            return maker.__name__
        shown = (
            f"{name}={text(x)}"
            for name, x in given.arguments.items()
            if name != "name" and text(x) not in ("", text(signature.parameters[name].default))
        )
        return f"{maker.__name__}({', '.join(shown)})"

    def is_public(kind: type) -> bool:
        return kind.__name__ in _BUILT_IN or not kind.__module__.startswith("zeropoint.")

    return {path: call_text(part) for path, part in model.named_modules() if is_public(type(part))}


class _Writer:
    def __init__(self, custom: dict[str, Any], made: list[Any]) -> None:
        self.made = made
        self.entries: list[dict[str, Any]] = []
        self.custom, self.needed = custom, dict[str, Any]()
        self._numbers: dict[int, int] = {}

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.number | np.bool_):
            return value.item()
        if isinstance(value, list | tuple):
            items = [self.encode(item) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict):
            return {"dict": [[self.encode(key), self.encode(x)] for key, x in value.items()]}
        if made_by(value) is not None:
            if id(value) not in self._numbers:
                for item in in_order(value) if isinstance(value, Symbol) else [value]:
                    self._add(item)
            return {"entry": self._numbers[id(value)]}
        if callable(value):
            return {"code": self._name(saved_class(value))}
        raise ZeroPointError(
            f"Can't save the model: a constructor was given a {type(value).__name__}, which JSON "
            "can't hold. Pass numbers, strings, lists, dicts, layers and functions."
        )

    def _add(self, item: Any) -> None:
        if id(item) in self._numbers:
            return
        maker, args, kwargs = item._made_by
        entry = {
            "call": self.encode(maker),
            "args": [self.encode(value) for value in args],
            "kwargs": {key: self.encode(value) for key, value in kwargs.items()},
        }
        self._numbers[id(item)] = len(self.entries)
        self.made.append(item)
        self.entries.append(entry | ({"name": item.name} if isinstance(item, nn.Module) else {}))

    def _name(self, code: Any) -> str:
        name = stem = getattr(code, "__name__", type(code).__name__)
        if _BUILT_IN.get(name) is code:
            return name
        number = 1
        while self.custom.setdefault(name, code) is not code:  # Every lambda has the same name.
            number += 1
            name = f"{stem}{number}"
        self.needed[name] = code
        return f"custom:{name}"


class _Reader:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.made: list[Any] = []
        self._operations = [getattr(F, name) for name in F.__all__]

    def add(self, entry: Mapping[str, Any]) -> None:
        maker, args = self.decode(entry["call"]), tuple(self.decode(entry["args"]))
        kwargs = {key: self.decode(value) for key, value in entry["kwargs"].items()}
        is_layer_call = isinstance(maker, nn.Module)
        if maker in self._operations:  # A layer may be given one. No entry is made by one.
            raise ValueError(f"{maker.__name__} is not a layer")
        made = call_symbol(maker, args, kwargs) if is_layer_call else maker(*args, **kwargs)
        if made_by(made) is None:
            raise ValueError(f"an entry gives a {type(made).__name__}")
        if isinstance(made, nn.Module):
            made.name = entry["name"]
        self.made.append(made)

    def decode(self, value: Any) -> Any:
        match value:
            case list():
                return [self.decode(item) for item in value]
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"dict": pairs}:
                return dict(self.decode(pairs))
            case {"entry": number}:
                return self.made[number]
            case {"code": name}:
                return self.names[name]
        return value


def _check_limits(entries: Sequence[Entry], where: str) -> None:
    """Refuse entries that would be too much work to follow. A model used twice counts twice."""
    calls: list[int] = []  # for each entry, the layers that running it once runs
    total = 0
    for entry in entries:
        if "name" in entry:  # A module runs those that it is given, and all of a graph.
            parts = _parts(entry, entries, MAX_CALLS - total)
            calls.append(1 + sum(calls[number] for number in parts))
        else:
            calls.append(sum(calls[number] for number in _references(entry["call"])) or 1)
        if (total := total + calls[-1]) > MAX_CALLS:
            raise ZeroPointError(
                f"{where} has more than the limit of {MAX_CALLS:,} layers and calls."
            )
        if entry["call"] == {"code": "Input"}:
            _check_input(entry["args"][0]["tuple"], where)


def _parts(module: Entry, entries: Sequence[Entry], most: int) -> list[int]:
    """The modules among the arguments, and once each, the symbols and what they are made from."""
    parts: list[int] = []
    seen: set[int] = set()
    waiting = list(_references([module["args"], module["kwargs"]]))
    while waiting and len(parts) <= most:
        entry = entries[number := waiting.pop()]
        if "name" in entry:
            parts.append(number)
        elif number not in seen:
            seen.add(number)
            parts.append(number)
            waiting += _references([entry["args"], entry["kwargs"]])
    return parts


def _references(value: Any) -> Iterator[int]:
    if isinstance(value, dict) and isinstance(value.get("entry"), int):
        yield value["entry"]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)


def _check_input(shape: Sequence[int | None], where: str) -> None:
    if math.prod(float(size or _OPEN_SIZE) for size in shape) > MAX_INPUT_VALUES:
        raise ZeroPointError(
            f"{where} has an Input of shape {tuple(shape)!s:.80}, past the limit of "
            f"{MAX_INPUT_VALUES:,} values in one example."
        )
