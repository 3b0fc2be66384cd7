"""Keras's keywords: its spellings of ours, and an error for each one that is not honoured."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from zeropoint.base.errors import ZeroPointError
from zeropoint.nn.calls import Call, made_by

Function = TypeVar("Function", bound=Callable[..., Any])
Keywords = dict[str, Any]

SPELLINGS = {"learning_rate": "lr", "epsilon": "eps", "alpha": "negative_slope"}

# Options that we lack, with the values that ask for what we do anyway. For any other, None does.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "amsgrad": (False,),
    "centered": (False,),
    "data_format": ("channels_last", None),
    "dilation_rate": (1, (1,), (1, 1)),
    "dtype": ("float32", None),
    "groups": (1,),
    "initial_epoch": (0,),
    "interpolation": ("nearest",),
    "label_smoothing": (0,),
    "nesterov": (False,),
    "recurrent_activation": ("sigmoid",),
    "reduction": ("sum_over_batch_size",),
    "reset_after": (True,),
    "stateful": (False,),
    "unroll": (False, True),  # These two choose how Keras runs, and change no result.
    "jit_compile": (False, True, "auto"),
}
_CLIPPING = (
    "To clip the gradients' joint norm, compile with optim.Updater(optimizer, clip_norm=...)."
)
_ADVICE = {
    "activity_regularizer": "Only weights can be regularized, as with kernel_regularizer.",
    "clipnorm": _CLIPPING,
    "clipvalue": _CLIPPING,
    "data_format": "Channels come last.",
    "global_clipnorm": _CLIPPING,
    "initial_epoch": "Each fit goes on from the last, so give the number of further epochs.",
    "seed": "Randomness follows the seed of fit, or nn.seeded(seed).",
    "stateful": "Use return_state=True, and pass the state back as initial_state.",
    "steps_per_epoch": "An epoch is all of the data, so a stream must end.",
    "validation_steps": "Validation reads all of its data, so a stream must end.",
    "weighted_metrics": "Weights apply only to the loss.",
}


class UnknownKeyword(ZeroPointError, TypeError):
    """A call has a keyword that would not be honoured."""


def keras_keywords(method: Function) -> Function:
    """Decorate a method, so that its keywords go through `translated`."""

    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        kwargs = translated(self, method, kwargs)
        if type(self).__init__ is call and made_by(self):
            self._made_by = Call(type(self), args, kwargs)  # A saved model has our own keywords.
        return method(self, *args, **kwargs)

    return cast(Function, call)


def translated(owner: Any, method: Callable[..., Any], kwargs: Keywords) -> Keywords:
    """`kwargs` as `method` takes them. The class of `owner` may add `_neutral_keywords`."""
    names, takes_more = keywords_of(method)
    neutral: Mapping[str, tuple[Any, ...]] = _NEUTRAL | getattr(owner, "_neutral_keywords", {})
    called = type(owner).__name__ if method.__name__ == "__init__" else method.__name__
    result: Keywords = {}
    for key, value in kwargs.items():
        if key in names:
            result[key] = value
        elif (ours := SPELLINGS.get(key)) in names:
            if ours in kwargs:
                raise UnknownKeyword(f"{called} got {key} and {ours}, which are one setting.")
            result[ours] = value
        elif isinstance(value, _PLAIN) and value in neutral.get(key, ()):
            continue
        elif takes_more:
            result[key] = value
        elif value is not None or key in neutral:
            only = f"It has only {key}={neutral[key][0]!r}." if key in neutral else None
            advice = _ADVICE.get(key) or only or f"It takes {', '.join(names) or 'no arguments'}."
            raise UnknownKeyword(f"{called} doesn't support {key}={value!r:.60}. {advice}")
    return result


_PLAIN = (str, int, float, tuple, type(None))


@functools.cache
def keywords_of(method: Callable[..., Any]) -> tuple[list[str], bool]:
    """The names of a method's parameters, and whether it takes any other keyword too."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return named, any(p.kind is p.VAR_KEYWORD for p in parameters)
