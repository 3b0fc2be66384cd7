"""Recording the call that made an object, so that loading a saved model can repeat it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Call(NamedTuple):
    """`maker(*args, **kwargs)`."""

    maker: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Remembered:
    """Keeps the arguments of its constructor, so no subclass has to write a config."""

    _made_by: Call

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        made = super().__new__(cls)
        made._made_by = Call(cls, args, kwargs)
        return made


class _RememberedFunction:
    """A closure and the call that made it. Pickle can't store a closure, so it stores the call."""

    def __init__(self, function: Callable[..., Any], call: Call) -> None:
        self._function, self._made_by = function, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        maker, args, kwargs = self._made_by
        return functools.partial(maker, **kwargs), args


def remembered(
    factory: Callable[Arguments, Callable[..., Result]],
) -> Callable[Arguments, Callable[..., Result]]:
    """Decorate a function that makes functions, so that each keeps the call that made it."""

    @functools.wraps(factory)
    def make(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Callable[..., Result]:
        return _RememberedFunction(factory(*args, **kwargs), Call(make, args, kwargs))

    return make


def made_by(value: Any) -> Call | None:
    """The call that made `value`, if it is remembered."""
    return getattr(value, "_made_by", None)
