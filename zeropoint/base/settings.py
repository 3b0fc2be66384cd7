"""Reading JSON within limits, and settings whose faults get an error that names the key."""

import json
import math
from collections.abc import Collection, Hashable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, without_tokens

_REQUIRED: Any = object()


class Settings:
    """The `values` of the file `where`. A key that is null counts as absent."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self.values = dict(values)
        self.where = where
        self._read: set[str] = set()
        self._sections: dict[str, Settings] = {}

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """The value, unchecked."""
        self._read.add(key)
        if (value := self.values.get(key)) is not None:
            return value
        if default is _REQUIRED:
            raise ZeroPointError(f"{self.where} must give {key}.")
        return default

    def integer(
        self, key: str, default: Any = _REQUIRED, *, least: int = 1, most: int = 2**31 - 1
    ) -> int:
        value = self.get(key, default)
        if wanted := checks.integer_fault(value, least, most):
            self.refuse(key, f"it must be {wanted}")
        return int(value)

    def number(
        self, key: str, default: Any = _REQUIRED, *, least: float = 0.0, below: float = math.inf
    ) -> float:
        value = self.get(key, default)
        if wanted := checks.number_fault(value, least, below):
            self.refuse(key, f"it must be {wanted}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.choice(key, (True, False), default))

    def choice(self, key: str, options: Collection[Any], default: Any = _REQUIRED) -> Any:
        value = self.get(key, default)
        if not isinstance(value, Hashable) or value not in list(options):
            self.refuse(key, f"ZeroPoint supports {', '.join(map(json.dumps, options))}")
        return value

    def only(self, **supported: Any) -> None:
        """Refuse any of these keys that is given another value, as that would change the maths."""
        for key, value in supported.items():
            self.choice(key, [value], value)

    def ignore(self, *keys: str) -> None:
        """Count these keys as read, as they change no result."""
        self._read.update(keys)

    def section(self, key: str) -> "Settings":
        """The nested object under `key`, which is empty if absent."""
        if not isinstance(values := self.get(key, {}), Mapping):
            self.refuse(key, "it must be an object, {...}")
        return self._sections.setdefault(key, Settings(values, f"{key} in {self.where}"))

    def set_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Give absent keys these values. Their keys count as read."""
        self.values = {**defaults, **self.values}
        self._read.update(defaults)

    def unread(self, inert: Collection[str] = ()) -> list[str]:
        """The keys that nothing has read, nested ones as "a.b", but for the `inert` globs."""
        keys = [str(k) for k, x in self.values.items() if x is not None and k not in self._read]
        keys += [f"{name}.{key}" for name, part in self._sections.items() for key in part.unread()]
        return sorted(key for key in keys if not any(fnmatchcase(key, glob) for glob in inert))

    def refuse(self, key: str, reason: str) -> NoReturn:
        value = json.dumps(self.values.get(key), default=repr)
        raise ZeroPointError(f"{self.where} has {key} = {without_tokens(value):.80}, but {reason}.")


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    """Write a settings file. Equal values give equal bytes, and no token is written."""
    try:
        text = json.dumps(values, indent=2, sort_keys=True)
    except (TypeError, ValueError) as error:
        raise ZeroPointError(f"Can't write {path.name}: {error}. Use plain values.") from None
    path.write_bytes(f"{without_tokens(text)}\n".encode())


MAX_NESTING = 64
# A value takes twenty times the memory of its text, so a limit on length is not enough.
MAX_VALUES = 5_000_000

TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"
TOO_MANY = f"has more than the limit of {MAX_VALUES:,} commas and opening brackets"


def parse_json(text: str, subject: str) -> Any:
    """The value in `text`, which a refusal calls `subject`. Bad syntax raises a ValueError."""
    if has_too_many_values(text, 0, len(text)):
        raise ZeroPointError(f"{subject} {TOO_MANY}.")
    try:
        if not is_too_deep(value := json.loads(text)):
            return value
    except RecursionError:
        pass
    raise ZeroPointError(f"{subject} {TOO_DEEP}.")


def has_too_many_values(text: str, start: int, end: int) -> bool:
    """Judge without parsing, by the marks that can open a value."""
    is_long = end - start > MAX_VALUES
    return is_long and sum(text.count(mark, start, end) for mark in ",[{") > MAX_VALUES


def is_too_deep(value: Any) -> bool:
    """Whether lists and dicts lie more than MAX_NESTING deep in `value`."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in groups for child in group if isinstance(child, (dict, list))]
        if not level:
            return False
    return True
