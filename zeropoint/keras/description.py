"""A model's structure as JSON: the list of calls that make it.

Each entry is {"call", "args", "kwargs"}. It calls a class or function by name, or an earlier entry,
which is then a layer on symbols. {"entry": n} stands for the result of entry n, so shared layers
stay shared. Only ZeroPoint's own names and those that the user supplies are looked up: loading
imports nothing and runs no code from the file.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from zeropoint import functional as F
from zeropoint import nn
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.keras.effort import check_effort
from zeropoint.nn.calls import made_by
from zeropoint.nn.symbols import Symbol, call_symbol, in_order, pick

Names = Mapping[str, Callable[..., Any]]


class MissingCode(ZeroPointError):
    """A description names a class or a function that was not supplied."""


def describe(values: list[Any], custom: dict[str, Any]) -> dict[str, Any]:
    """The JSON for modules, symbols, losses, functions and plain values, or trees of them.

    The user's code gets names in `custom`, which all descriptions in one file must share.
    """
    writer = _Writer(custom)
    result = writer.encode(values)
    check_effort(writer.entries, "Can't save the model: it")  # It could not be loaded.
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
        check_effort(description["entries"], where)
        reader = _Reader({**_built_in(), **{f"custom:{name}": custom[name] for name in needed}})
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


def _built_in() -> dict[str, Callable[..., Any]]:
    from zeropoint.keras.model import Model
    from zeropoint.keras.sequential import Sequential

    found = [
        *(getattr(nn, name) for name in nn.__all__ if name[0].isupper()),
        *(getattr(F, name) for name in F.__all__),
        *(getattr(nn.initializers, name) for name in nn.initializers.__all__),
        *nn.losses.BY_NAME.values(),
        *nn.metrics.BY_NAME.values(),
        *(Model, Sequential, pick),
    ]
    return {item.__name__: item for item in found}


class _Writer:
    def __init__(self, custom: dict[str, Any]) -> None:
        self.entries: list[dict[str, Any]] = []
        self.custom, self.needed = custom, dict[str, Any]()
        self._numbers: dict[int, int] = {}
        self._built_in = _built_in()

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
            return {"code": self._name(value)}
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
        self.entries.append(entry | ({"name": item.name} if isinstance(item, nn.Module) else {}))

    def _name(self, code: Any) -> str:
        name = stem = getattr(code, "__name__", type(code).__name__)
        if self._built_in.get(name) is code:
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
