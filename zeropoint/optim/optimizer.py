"""What all optimizers share, configs included. A new one supplies `new_state` and `apply`."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from types import EllipsisType
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.kernels.arrays import asarray, beside, to_host
from zeropoint.kernels.formats import dequantize
from zeropoint.nn.keywords import keywords_of, translated
from zeropoint.nn.module import check_shapes
from zeropoint.nn.parameter import Parameter


class Configurable:
    """Has a JSON config: each argument of its constructor but `params`, kept as an attribute."""

    _name: ClassVar[str]
    _classes: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        ours = Configurable._classes.get(cls.__name__.lower())
        is_taken = ours is not None and ours.__module__.startswith("zeropoint.")
        cls._name = f"custom.{cls.__name__}" if is_taken else cls.__name__
        Configurable._classes[cls._name.lower()] = cls

    def get_config(self) -> dict[str, Any]:
        """The class's name and its settings, as plain JSON values."""
        names = [name for name in inspect.signature(type(self)).parameters if name != "params"]
        return {"name": self._name} | {name: _plain(getattr(self, name)) for name in names}

    @classmethod
    def _from_config(cls, config: Mapping[str, Any], **arguments: Any) -> Self:
        """Rebuild a subclass from its config. A user's own class must have been defined."""
        settings = dict(config) if isinstance(config, Mapping) else {}
        name = str(settings.pop("name", None))
        kinds = {key: kind for key, kind in cls._classes.items() if issubclass(kind, cls)}
        if name.lower() not in kinds:
            known = ", ".join(key for key, kind in kinds.items() if not inspect.isabstract(kind))
            raise ZeroPointError(f"No {cls.__name__.lower()} is named {name!r}. Use {known}.")
        try:
            return kinds[name.lower()](**settings, **arguments)
        except (TypeError, ValueError) as error:
            raise ZeroPointError(f"The config of {name} can't be used: {error}.") from error


def _plain(value: Any) -> Any:
    if isinstance(value, Configurable):
        return value.get_config()
    if callable(value):
        raise ZeroPointError(
            "A plain function can't be saved in a config. Use one of the classes in "
            "zeropoint.optim, or a subclass."
        )
    return np.asarray(value).tolist()


class Share:
    """The weights that this process updates: here, all. Sharded training subclasses it."""

    def __reduce__(self) -> str | tuple[Any, ...]:
        return "WHOLE" if self is WHOLE else super().__reduce__()  # `is WHOLE` must survive.

    def rows(self, index: int) -> slice | EllipsisType:
        """The rows that this process updates, of the optimizer's parameter at `index`."""
        return ...

    def gradients(self, params: Sequence[Tensor]) -> list[np.ndarray]:
        """The gradients of those rows, given the optimizer's parameters."""
        return [parameter.grad for parameter in params if parameter.grad is not None]

    def reduce(self, params: Sequence[Tensor], weight: float) -> None:
        """Turn the gradients of this process's summed loss into those of the mean over all."""
        for gradient in self.gradients(params):
            gradient /= weight

    def total(self, value: float) -> float:
        """All-reduce a number: its sum over the ranks."""
        return value

    def spread(self) -> None:
        """After a step, all-gather the new weights."""

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """In this block, which every rank must enter, rank 0 has all the optimizer's state."""
        yield

    def join(self) -> None:
        """Stop sharding: give every rank all of the optimizer's state."""


WHOLE = Share()


State = dict[str, np.ndarray]
Rule = TypeVar("Rule", bound=Callable[..., None])


def elementwise(apply: Rule) -> Rule:
    """Mark an `apply` that treats each weight apart, with state of the parameter's shape.

    Its state can then be sharded by rows. A subclass that overrides it loses the mark.
    """
    apply.is_elementwise = True  # type: ignore[attr-defined]
    return apply


def _with_keras_spellings(init: Callable[..., None]) -> Callable[..., None]:
    """A constructor that also takes Keras's keywords, and as Keras does, a learning rate first."""

    @functools.wraps(init)
    def construct(self: "Optimizer", /, *args: Any, **kwargs: Any) -> None:
        kind, names = type(self).__name__, keywords_of(init)[0]
        if args and isinstance(args[0], Real):
            if len(args) > 1:
                raise ZeroPointError(f"Give {kind} all but its learning rate by keyword.")
            args = (None, *args)
        if {"beta_1", "beta_2"} & set(kwargs) and "betas" in names and "betas" not in kwargs:
            kwargs["betas"] = kwargs.pop("beta_1", 0.9), kwargs.pop("beta_2", 0.999)
        init(self, *args, **translated(self, init, kwargs))

    return construct


class Optimizer(Configurable, ABC):
    """A rule that changes parameters, given their gradients. `t` counts its steps."""

    _share: Share = WHOLE

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__init__" in vars(cls) and cls.__module__.startswith("zeropoint."):
            cls.__init__ = _with_keras_spellings(cls.__init__)  # type: ignore[method-assign]

    def __init__(self, params: Iterable[Tensor] | None, lr: float) -> None:
        self.lr = checks.number("lr", lr)
        self.t = 0
        self.params: list[Tensor] = []
        self.states: dict[int, State] = {}  # by parameter's index, for the rows of `_share`
        if params is not None:
            self._bind(params)

    @abstractmethod
    def new_state(self, values: np.ndarray) -> State:
        """The arrays to keep for one parameter, by name, as they are before the first step."""

    @abstractmethod
    def apply(self, values: np.ndarray, gradient: np.ndarray, state: State, lr: float) -> None:
        """Change one parameter's `values` and `state` in place. `t` is 1 in the first step."""

    def _bind(self, params: Iterable[Tensor]) -> None:
        """Start afresh on these parameters. One that is listed twice is updated once."""
        is_list = isinstance(params, Iterable) and not isinstance(params, Tensor)
        listed = list(params) if is_list else []
        if not is_list or not all(isinstance(p, Tensor) for p in listed):
            raise ZeroPointError(
                "An optimizer takes a list of tensors, such as model.parameters()."
            )
        self.params, self.states, self.t = list({id(p): p for p in listed}.values()), {}, 0
        self._share = WHOLE

    def zero_grad(self) -> None:
        """Set every gradient to None."""
        for parameter in self.params:
            parameter.grad = None

    def step(self, lr: float | None = None) -> None:
        """Update each parameter that has a gradient, at rate `lr` if it is given."""
        if not self.params:
            raise ZeroPointError(
                "This optimizer has no parameters. Pass model.parameters() when you make it, "
                "after the model has been built."
            )
        rate = self.lr if lr is None else checks.number("lr", lr)
        if self._share is WHOLE and all(parameter.grad is None for parameter in self.params):
            notice("No parameter of this optimizer has a gradient, so its step changes nothing.")
        self.t += 1
        for index, parameter in enumerate(self.params):
            if parameter.grad is not None:
                parameter.data, rows = dequantize(parameter.data), self._share.rows(index)
                values = parameter.data[rows]
                gradient = asarray(parameter.grad, values.dtype)[rows]
                if index not in self.states:
                    self.states[index] = self.new_state(values)
                self.apply(values, gradient, self.states[index], rate)

    def state_dict(self) -> State:
        """Copies of `t`, `lr`, and the arrays of each parameter, such as `m.0` for the first."""
        return {key: to_host(array).copy() for key, array in self._arrays().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a `state_dict`. If any of it doesn't fit, nothing changes."""
        self._load_arrays({key: np.array(value) for key, value in state.items()})

    def _arrays(self, labels: Sequence[str] | None = None) -> State:
        """The state itself, not a copy, with `labels` for the parameters in place of numbers."""
        if self._share is not WHOLE:
            raise ZeroPointError(
                "The optimizer's state is divided among the ranks. Read it after fit has ended, or "
                "call save on every rank."
            )
        result = {"t": np.array(self.t, np.int64), "lr": np.array(self.lr, np.float64)}
        for index, parameter in enumerate(self.params):
            if index not in self.states and parameter.requires_grad:
                self.states[index] = self.new_state(dequantize(parameter.data))
            for name, array in self.states.get(index, {}).items():
                result[f"{name}.{labels[index] if labels else index}"] = array
        return result

    def _load_arrays(self, arrays: State, labels: Sequence[str] | None = None) -> None:
        """The inverse of `_arrays`. The optimizer keeps the arrays that it is given."""
        expected = {}  # for each key: its parameter's index, its name in the state, shape and dtype
        shown = {}
        stored = {key.partition(".")[2] for key in arrays}
        for index, parameter in enumerate(self.params):
            label = labels[index] if labels else str(index)
            if parameter.requires_grad or label in stored:
                for name, blank in self.new_state(dequantize(parameter.data)).items():
                    key = f"{name}.{label}"
                    expected[key] = index, name, blank.shape, blank.dtype
                    if not labels and isinstance(parameter, Parameter) and parameter.name:
                        shown[key] = f"{key} (of {parameter.name})"
        check_shapes(
            {"t": (), "lr": ()}
            | {shown.get(key, key): entry[2] for key, entry in expected.items()},
            {shown.get(key, key): array.shape for key, array in arrays.items()},
            f"The state is not that of {type(self).__name__} on these parameters",
        )
        self.t, self.lr, self.states = int(arrays["t"]), float(arrays["lr"]), {}
        self._share = WHOLE
        for key, (index, name, _, dtype) in expected.items():
            values = beside(np.asarray(arrays[key], dtype, order="C"), self.params[index].data)
            self.states.setdefault(index, {})[name] = values


def is_optimizer_name(name: Any) -> bool:
    """Whether `from_config` knows an optimizer of this name."""
    kind = Configurable._classes.get(name.lower()) if isinstance(name, str) else None
    return kind is not None and issubclass(kind, Optimizer)


def from_config(config: Mapping[str, Any], params: Iterable[Tensor] | None = None) -> Optimizer:
    """A new optimizer from the `get_config()` of another."""
    return Optimizer._from_config(config, params=params)
