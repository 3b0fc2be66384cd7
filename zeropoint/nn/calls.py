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


def remembered(factory: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function so that each of its results keeps the call, as `Remembered` does."""

    @functools.wraps(factory)
    def make(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        made = factory(*args, **kwargs)
        vars(made)["_made_by"] = Call(make, args, kwargs)
        return made

    return make


def made_by(value: Any) -> Call | None:
    """The call that made `value`, if it is remembered."""
    return getattr(value, "_made_by", None)
