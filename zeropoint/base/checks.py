"""Checks of arguments. Each returns the value, or raises an error that names the argument."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any, TypeVar

from zeropoint.base.errors import ZeroPointError

Choice = TypeVar("Choice")

_from_command_line: ContextVar[bool] = ContextVar("from_command_line", default=False)


@contextmanager
def command_line() -> Iterator[None]:
    """In this block, `option` spells options as flags."""
    token = _from_command_line.set(True)
    try:
        yield
    finally:
        _from_command_line.reset(token)


def option(name: str, value: object = None) -> str:
    """An option as the caller writes it: `seq_len=8` in Python, and `--seq-len 8` in a command."""
    if not _from_command_line.get():
        return name if value is None else f"{name}={value!r}"
    flag = f"--{name.replace('_', '-')}"
    return flag if value is None or value is True else f"{flag} {value}"


def integer(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if wanted := integer_fault(value, least, most):
        raise ZeroPointError(f"{name} must be {wanted}, not {value!r:.80}.")
    return int(value)


def number(name: str, value: Any, least: float = 0, below: float = math.inf) -> float:
    if wanted := number_fault(value, least, below):
        raise ZeroPointError(f"{name} must be {wanted}, not {value!r:.80}.")
    return float(value)


def positive(name: str, value: Any, most: float = sys.float_info.max) -> float:
    """A number above 0, which may be infinite only if `most` is."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= most:
        bound = f" and at most {most:g}" * (most < sys.float_info.max)
        raise ZeroPointError(f"{name} must be a number above 0{bound}, not {value!r:.80}.")
    return float(value)


def fraction(name: str, value: Any) -> float:
    """A number from 0 to 1, both included."""
    if number_fault(value, 0, math.inf) or value > 1:
        raise ZeroPointError(f"{name} must be a number from 0 to 1, not {value!r:.80}.")
    return float(value)


def choice(kind: str, name: Any, choices: Mapping[str, Choice]) -> Choice:
    """The choice of that name, in any letter case."""
    if not isinstance(name, str) or name.lower() not in choices:
        raise ZeroPointError(f"No {kind} is named {name!r:.80}. Use {', '.join(choices)}.")
    return choices[name.lower()]


def instance(name: str, value: object, types: Any, wanted: str) -> None:
    """Refuse a value that is not of these `types`. It is not quoted, as it may be a secret."""
    if not isinstance(value, types):
        raise ZeroPointError(f"{name} must be {wanted}, not {type(value).__name__}.")


def integer_fault(value: Any, least: int, most: float) -> str | None:
    """What `value` should have been, or None if it is a whole number in range."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return None
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    return f"a whole number {bounds}"


def number_fault(value: Any, least: float, below: float) -> str | None:
    """What `value` should have been, or None if it is a finite number in range."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if is_number and least <= value < min(below, 1e300):
        return None
    return f"a number of at least {least:g}" + f" and below {below:g}" * (below < math.inf)
