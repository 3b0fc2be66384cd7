"""Module: the base of every layer and model."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.functional.random import generator
from zeropoint.kernels.arrays import beside, to_host
from zeropoint.kernels.formats import dequantize
from zeropoint.nn import initializers
from zeropoint.nn.calls import Remembered
from zeropoint.nn.initializers import Initializer, Shape
from zeropoint.nn.keywords import keywords_of
from zeropoint.nn.parameter import Parameter, deferring, note_change, spend_weights
from zeropoint.nn.trees import leaves

# For each enclosing `in_mode` block, innermost first: its modules and their modes, by id.
_modes: ContextVar[tuple[dict[int, tuple[Module, bool]], ...]] = ContextVar("modes", default=())
_watcher: ContextVar[Callable[[Module, Any, Any], Any] | None] = ContextVar("watcher", default=None)
building = threading.RLock()  # Held while any first call makes weights. One lock cannot deadlock.


class Module(Remembered):
    """Owns parameters and other modules, as attributes or in lists, tuples and dicts.

    A subclass defines `forward`. If its weights depend on the input's size, it makes them in
    `build`, which runs before the first call. Attributes that start with "_" are not searched.
    `per_example` promises that no example's result depends on the rest of its batch.
    """

    built = False
    per_example = False
    name: str | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward().")

    def build(self, input_shape: Any) -> None:
        """Make the weights that depend on the shape of the first argument."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is not Tensor:
            for leaf in leaves(args[0]):
                if hook := getattr(type(leaf), "_call_module", None):  # A symbol records the call.
                    return hook(leaf, self, args, kwargs)
        if "training" in kwargs and not takes_training(self):
            mode = kwargs.pop("training")
            with in_mode(self, self.training if mode is None else bool(mode)):
                return Module.__call__(self, *args, **kwargs)
        if not self.built:
            self._build_once(getattr(args[0], "shape", None) if args else None)
        result, watch = self.forward(*args, **kwargs), _watcher.get()
        return result if watch is None else watch(self, (args, kwargs), result)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        note_change()

    def _build_once(self, input_shape: Shape | None) -> None:
        """Of threads that make the first call together, only one builds."""
        if getattr(self.build, "__func__", None) is Module.build and self.trainable is not False:
            self.built = True
            return
        with building:
            if not self.built:
                self._build_and_adopt(input_shape)
                self.built = True

    def _build_and_adopt(self, input_shape: Shape | None) -> None:
        """Run `build`, and pass this module's mode and `trainable` on to what it makes."""
        before = {id(member) for _, member in _members(self)}
        self.build(input_shape)
        new = [member for _, member in _members(self) if id(member) not in before]
        for part in _modules_in(new):
            if "training" not in vars(part):
                vars(part)["training"] = vars(self).get("training", True)
                for modes in _modes.get():
                    if id(self) in modes:
                        modes.setdefault(id(part), (part, modes[id(self)][1]))
        if vars(self).pop("_frozen_while_empty", False):  # It was frozen before it had any members.
            new = [member for _, member in _members(self)]
        if self.trainable is False:
            _freeze(self, new)
            for part in _modules_in(new):
                if vars(part).setdefault("trainable", False) is False:
                    _freeze(part)

    def add_weight(
        self, name: str, shape: Shape, initializer: str | Initializer = "normal"
    ) -> Parameter:
        """Make a float32 parameter, store it as the attribute `name`, and return it."""
        if deferring.get():
            values = np.broadcast_to(np.float32(np.nan), shape)
        else:
            spend_weights(shape)
            values = np.asarray(initializers.get(initializer)(shape, generator()), np.float32)
        parameter = Parameter(values)
        setattr(self, name, parameter)
        return parameter

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, named "", and each one inside it, once."""
        return [(name, item) for name, item in _walk("", self, set()) if isinstance(item, Module)]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Every parameter, frozen or not, by its dotted path. A tied one comes once."""
        found = [(name, p) for name, p in _walk("", self, set()) if isinstance(p, Parameter)]
        for name, parameter in found:
            parameter.name = name
        return found

    def parameters(self) -> list[Parameter]:
        """Every parameter, in the order of `named_parameters`."""
        return [parameter for _, parameter in self.named_parameters()]

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of every parameter's values, by name."""
        return {name: np.array(to_host(dequantize(p.data))) for name, p in self.named_parameters()}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        """Copy in a value for every parameter. If any doesn't fit, nothing changes."""
        parameters = dict(self.named_parameters())
        check_shapes(
            {name: parameter.shape for name, parameter in parameters.items()},
            {name: np.shape(value) for name, value in state.items()},
            f"The state doesn't fit this {type(self).__name__}",
        )
        for name, parameter in parameters.items():
            dtype = parameter.dtype if parameter.dtype.kind == "f" else np.float32
            parameter.data = beside(np.array(state[name], dtype, order="C"), parameter.data)

    @property
    def trainable(self) -> bool:
        """Set this to False to freeze the module and all inside it, built or not.

        True undoes that. A weight that was frozen already, as running statistics are, stays so.
        A layer that is added later, such as a new head or an adapter, is trainable.
        """
        return vars(self).get("trainable", True)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        if not isinstance(value, int | np.bool_):  # A subclass may have a layer of this name.
            vars(self)["trainable"] = value
            return
        for _, part in self.named_modules():
            if isinstance(part.trainable, bool):
                vars(part)["trainable"] = bool(value)
            if value:
                for weight in vars(part).pop("_frozen_by_trainable", ()):
                    weight.requires_grad = True
            else:
                _freeze(part)
                vars(part)["_frozen_while_empty"] = not _members(part)

    @property
    def training(self) -> bool:
        """Whether dropout and batch statistics are on. An enclosing `in_mode` block decides."""
        for modes in _modes.get():
            if id(self) in modes:
                return modes[id(self)][1]
        return vars(self).get("training", True)

    @training.setter
    def training(self, mode: bool) -> None:
        for modes in _modes.get():
            if id(self) in modes:
                modes[id(self)] = self, mode
                return
        vars(self)["training"] = mode

    def train(self, mode: bool = True) -> Self:
        """Turn on dropout and other training behaviour, here and in every module inside."""
        for _, module in self.named_modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Turn training behaviour off."""
        return self.train(False)


@contextmanager
def in_mode(model: Module, training: bool) -> Iterator[None]:
    """Put `model` in training or evaluation mode for this block, without changing the model.

    Only this thread sees the mode, and workers that run in a copy of its context. A call of
    `train` or `eval` inside the block holds until the block ends.
    """
    modes = {id(part): (part, training) for _, part in model.named_modules()}
    token = _modes.set((modes, *_modes.get()))
    try:
        yield
    finally:
        _modes.reset(token)


def takes_training(module: Module) -> bool:
    """Whether `forward` takes `training=` itself. If not, that keyword sets the mode of a call."""
    names, takes_more = keywords_of(type(module).forward)
    return takes_more or "training" in names


@contextmanager
def watching(hook: Callable[[Module, Any, Any], Any]) -> Iterator[None]:
    """In this block and thread, a module's call returns `hook(module, (args, kwargs), result)`."""
    token = _watcher.set(hook)
    try:
        yield
    finally:
        _watcher.reset(token)


def check_shapes(expected: Mapping[str, Shape], found: Mapping[str, Shape], context: str) -> None:
    """Raise an error that names each missing, unexpected and misshapen weight."""
    faults = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "wrong shape": [
            f"{name} is {tuple(found[name])}, not {shape}"
            for name, shape in expected.items()
            if name in found and tuple(found[name]) != shape
        ],
    }
    if any(faults.values()):
        details = "; ".join(f"{kind}: {listing(names)}" for kind, names in faults.items() if names)
        raise ZeroPointError(f"{context} ({details}).")


def _freeze(module: Module, members: list[Any] | None = None) -> None:
    """Freeze the weights that `module` holds itself, and note which of them were being trained."""
    for weight in [member for _, member in _members(module)] if members is None else members:
        if isinstance(weight, Parameter) and weight.requires_grad:
            weight.requires_grad, weight.grad = False, None
            vars(module).setdefault("_frozen_by_trainable", []).append(weight)


def _modules_in(members: list[Any]) -> list[Module]:
    return [part for m in members if isinstance(m, Module) for _, part in m.named_modules()]


def _members(module: Module) -> list[tuple[str, Module | Parameter]]:
    """The modules and parameters that `module` holds itself, by their paths in it."""
    attributes = vars(module).copy()  # Another thread's first call may add to them.
    public = [(name, value) for name, value in attributes.items() if not name.startswith("_")]
    return [pair for name, value in public for pair in _unpack(name, value)]


def _unpack(path: str, value: Any) -> Iterator[tuple[str, Module | Parameter]]:
    if isinstance(value, Module | Parameter):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _unpack(f"{path}.{key}", item)


def _walk(path: str, item: Any, seen: set[int]) -> Iterator[tuple[str, Module | Parameter]]:
    if id(item) not in seen:
        seen.add(id(item))
        yield path, item
        for name, member in _members(item) if isinstance(item, Module) else ():
            yield from _walk(f"{path}.{name}" if path else name, member, seen)
