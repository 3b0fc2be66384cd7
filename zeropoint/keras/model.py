"""Model, a Module with compile, fit, evaluate, predict and save, and Sequential."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from zeropoint import optim
from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.threads import using_threads
from zeropoint.distributed import world
from zeropoint.functional.random import scope, seeded
from zeropoint.hub.source import open_source
from zeropoint.keras import saving, summary
from zeropoint.keras.compile import ClassWeights, CompileConfig, DataAdapter
from zeropoint.keras.data import Dataloader, as_arrays, as_loader
from zeropoint.keras.description import built_in, saved_class
from zeropoint.keras.fit import fit, validation_loader
from zeropoint.keras.graph import Graph, name_by_kind
from zeropoint.keras.history import FitState, History
from zeropoint.kernels.arrays import beside, is_ndarray, on_device, to_host
from zeropoint.nn import Input, Module, TextVectorization
from zeropoint.nn.calls import Call
from zeropoint.nn.keywords import keras_keywords
from zeropoint.nn.module import building
from zeropoint.nn.symbols import TEXT, call_layer, note_ends, symbols_in, trial
from zeropoint.nn.trees import is_array, leaves, map_tree
from zeropoint.nn.weight_lists import WeightLists
from zeropoint.optim.optimizer import is_optimizer_name
from zeropoint.training.loop import Callback, evaluate
from zeropoint.training.saving import Snapshot

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo


def _in_either_order(compile: Callable[..., None]) -> Callable[..., None]:
    """Keras has the optimizer first. No loss can be mistaken for one."""

    @functools.wraps(compile)
    def call(self: Model, /, *args: Any, **kwargs: Any) -> None:
        first = args[0] if args else None
        if isinstance(first, optim.Optimizer | optim.Updater) or is_optimizer_name(first):
            if "optimizer" in kwargs or (len(args) == 1 and "loss" not in kwargs):
                raise ZeroPointError('compile takes one optimizer and a loss: ("adam", "mse").')
            args = (args[1] if len(args) > 1 else kwargs.pop("loss"), first, *args[2:])
        compile(self, *args, **kwargs)

    return call


@built_in
class Model(WeightLists):
    """Give it the `inputs` and `outputs` of a functional graph, or subclass it with a `forward`.

    Its first weights are the same every time, unless it is made inside `nn.seeded(seed)`.
    """

    _kind = saving.ModelKind("zeropoint_model", None, "model")
    _graph: Graph | None = None
    _inputs: tuple[Any, ...] | None = None  # the arguments of a call, with an Input for each array
    _compile_config: CompileConfig | None = None
    _updater: optim.Updater | None = None
    _trains_all = False  # whether the optimizer follows the model's list of parameters
    # `evaluate` and `predict` print nothing, and the first gives a dict.
    _neutral_keywords: ClassVar = {"verbose": (0, 1, 2, "auto"), "return_dict": (True,)}
    _fit_state: FitState
    _seed: int | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls, *args, **kwargs)  # So a subclass need not call __init__.
        model._fit_state, rng = FitState(), scope()
        model._seed = None if rng is None else int(rng.integers(2**63))
        return model

    def __init__(self, inputs: Any = None, outputs: Any = None, name: str | None = None) -> None:
        self.name = name
        if inputs is not None or outputs is not None:
            self._graph = graph = Graph(inputs, outputs)
            self.layers, self._inputs, self.per_example = graph.layers, (graph.inputs,), True
            note_ends(self, input=inputs, inputs=leaves(inputs))
            note_ends(self, output=outputs, outputs=leaves(outputs))

    def forward(self, x: Any) -> Any:
        if self._graph is None:
            raise ZeroPointError(
                "A Model needs inputs= and outputs=, or a subclass with forward()."
            )
        return self._graph.run(x)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], list) and all(map(np.isscalar, leaves(args[0]))):
            args = (as_arrays(args[0], "x", with_texts=True), *args[1:])
        args = map_tree(_wrapped, args)
        if self._inputs is None and not symbols_in(args[:1]):
            with building:
                if self._inputs is None:
                    return self._first_call(args, kwargs)
        return super().__call__(*args, **kwargs)

    def _first_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Build the layers, and note the shapes of the inputs."""
        self._name_parts()
        with seeded((scope() or 0) if self._seed is None else self._seed):
            result = super().__call__(*args, **kwargs)
        self._name_parts()  # Now also those that `build` made.
        self._inputs = tuple(map(_as_inputs, args))
        return result

    def _named_outputs(self, x: Any) -> dict[str, Tensor]:
        """The outputs for `x`, by the names that `compile` and `y` know them by."""
        result = self._outputs(x)
        if isinstance(result, dict):
            return result
        outputs = result if isinstance(result, list | tuple) else [result]
        return dict(zip(self._output_names(len(outputs)), outputs, strict=True))

    # Training

    @_in_either_order
    @keras_keywords
    def compile(
        self,
        loss: Any,
        optimizer: str | optim.Optimizer | optim.Updater = "adam",
        metrics: Any = None,
        loss_weights: Any = 1.0,
    ) -> None:
        """Choose how to train, with names or objects. The optimizer may also come first.

        With several outputs, `loss` and `loss_weights` may be dicts by output name or lists,
        and `metrics` a dict of lists.
        """
        config = CompileConfig(loss, metrics or [], 1.0 if loss_weights is None else loss_weights)
        config.check()
        if isinstance(optimizer, str):
            optimizer = optim.from_config({"name": optimizer})
        updater = optimizer if isinstance(optimizer, optim.Updater) else optim.Updater(optimizer)
        given, own = _ids(updater.optimizer.params), _ids(self.parameters())
        if not given <= own:
            raise ZeroPointError("The optimizer belongs to another model. Make a new one.")
        self._compile_config, self._updater = config, updater
        self._trains_all = not given or given == own

    @property
    def updater(self) -> optim.Updater:
        """What `compile` was given or made, bound to the parameters."""
        if self._updater is None:
            raise ZeroPointError(_COMPILE_FIRST)
        optimizer, parameters = self._updater.optimizer, self.parameters()
        if self._trains_all and _ids(optimizer.params) != _ids(parameters):
            optimizer._bind(parameters)
        return self._updater

    @property
    def history(self) -> History:
        """The results of every epoch so far, over all calls of `fit`."""
        return History(self._fit_state.epochs)

    @keras_keywords
    def fit(
        self,
        x: Any,
        y: Any = None,
        epochs: int = 1,
        batch_size: int | None = None,
        validation_data: Any = None,
        callbacks: Sequence[Callback] | None = None,
        seed: int | None = None,
        *,
        validation_split: float = 0.0,
        shuffle: bool = True,
        resume: bool = False,
        verbose: bool | int | str = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
    ) -> History:
        """Train on arrays, lists or dicts of arrays, a Dataloader, or an iterator of batches.

        Each call goes on from the last, so two calls of one epoch equal one call of two. With
        `resume` it finishes the latest call, from a Checkpoint's folder if there is one.
        `batch_size` is 32 by default, and `seed` that of the latest call, or 0. `class_weight`
        and `sample_weight` multiply each example's loss.
        """
        adapter, state = self._adapter(), self._fit_state
        if self._updater is None:
            raise ZeroPointError(_COMPILE_FIRST)
        epochs = checks.integer("epochs", epochs)
        seed = state.settings.get("seed", 0) if seed is None else checks.integer("seed", seed, 0)
        classes = None if class_weight is None else ClassWeights(class_weight)
        with (ranks := world()).together():
            loader = as_loader(x, y, batch_size, shuffle, sample_weight)
            with seeded(scope() or seed):  # for the weights of a model that is not built yet
                training = adapter(loader, seed, ranks.size, classes)
            try:
                training.loader, rest = self._held_out(loader, validation_data, validation_split)
                validation = None if rest is None else adapter(rest)
            except ZeroPointError as error:
                raise ZeroPointError(f"The validation data can't be used. {error}") from None
            spec, callbacks = self._spec(), callbacks or []
            return fit(self, spec, state, training, validation, epochs, callbacks, resume, verbose)

    def _held_out(
        self, loader: Dataloader, data: Any, fraction: float
    ) -> tuple[Dataloader, Dataloader | None]:
        """Loaders for training and validation, given `validation_data` or `validation_split`."""
        if data is None:
            return self._split_for_validation(loader, fraction) if fraction else (loader, None)
        if fraction:
            raise ZeroPointError("Give validation_data or validation_split, not both.")
        return loader, validation_loader(data, loader.batch_size)

    def _split_for_validation(
        self, loader: Dataloader, fraction: float
    ) -> tuple[Dataloader, Dataloader]:
        return loader.split(fraction)

    @keras_keywords
    def evaluate(
        self, x: Any, y: Any = None, batch_size: int | None = None, *, sample_weight: Any = None
    ) -> dict[str, float]:
        """The mean loss and metrics."""
        data = self._adapter()(as_loader(x, y, batch_size, sample_weight=sample_weight))
        return evaluate(self, data.loss, data)

    @keras_keywords
    def predict(self, x: Any, batch_size: int | None = None) -> Any:
        """The outputs as an array, or a list or dict of arrays, in the order of the examples."""
        batches, outputs = as_loader(x, None, batch_size)._epoch(0), self._fed(self._outputs)
        with using_threads(), trial(self):
            results = [map_tree(_host_array, outputs(inputs)) for inputs, _ in batches]
        if not results:
            raise ZeroPointError("The iterator gave no examples.")
        return map_tree(lambda *parts: np.concatenate(parts), *results)

    # Looking at it

    def get_layer(self, name: str | None = None, index: int | None = None) -> Module:
        """One of the model's own layers, by its name or by its place. Inputs are not counted."""
        layers = summary.children(self)
        if (name is None) == (index is None):
            raise ZeroPointError("get_layer takes either a name or an index.")
        if name is None:
            return layers[checks.integer("index", index, -len(layers), len(layers) - 1)]
        paths = {id(part): path for path, part in self.named_modules()}
        names = [layer.name or paths[id(layer)] for layer in layers]
        if names.count(name) != 1:
            count = names.count(name) or "no"
            raise ZeroPointError(
                f"The model has {count} layers named {name!r:.80}. It has {listing(names, 20)}."
            )
        return layers[names.index(name)]

    @keras_keywords
    def summary(self) -> str:
        """Print, and return, each layer's name, class, shapes and number of parameters."""
        text = summary.table(self, summary.trace(self, self._known_inputs()))
        print(text)
        return text

    def plot_model(self, path: str | PathLike[str]) -> None:
        """Draw the layers and what flows between them, as PNG or SVG by the ending of `path`."""
        summary.draw(path, summary.trace(self, self._known_inputs()))

    def plot_losses(self, path: str | PathLike[str]) -> None:
        """Draw the losses of every epoch so far."""
        self.history.plot(path, "loss")

    def plot_accuracy(self, path: str | PathLike[str]) -> None:
        """Draw the accuracies of every epoch so far."""
        self.history.plot(path, "accuracy")

    # Saving and publishing

    @keras_keywords
    def save(self, folder: str | PathLike[str], *, with_optimizer: bool = True) -> None:
        """Write the structure, the weights, and all that `fit` needs to go on exactly."""
        self._snapshot(with_optimizer).save(folder)

    @classmethod
    def load(
        cls,
        source: str | PathLike[str],
        custom_objects: Mapping[str, Callable[..., Any]] | Iterable[Callable[..., Any]] = (),
        *,
        with_optimizer: bool = True,
        **access: Any,
    ) -> Model:
        """Load a folder or a Hub repo. No code is saved, so supply your classes and functions.

        The class that this is called on counts as supplied. `access` takes `revision`,
        `subfolder`, `token`, `cache_dir` and `local_files_only`.
        """
        if not isinstance(custom_objects, Mapping):
            custom_objects = {code.__name__: code for code in custom_objects}
        custom = {cls.__name__: cls, **custom_objects}
        files = open_source(source, **access)
        model, spec, state = saving.load(
            files, cls._kind, custom | cls._stand_ins(), with_optimizer
        )
        model._inputs, model._fit_state = spec.inputs, state
        # A constructor may have compiled the model already.
        model._compile_config = spec.compile_config or model._compile_config
        model._updater = spec.updater or model._updater
        return model

    @classmethod
    def _stand_ins(cls) -> dict[str, type]:
        """The classes that `load` makes in place of built-in ones, as "built-in:NAME"."""
        return {}

    def push_to_hub(
        self, repo_id: str, *, with_optimizer: bool = True, **options: Any
    ) -> CommitInfo:
        """Publish the files of `save` as one commit.

        `options` are `private`, `revision`, `create_pr`, `commit_message`, `token`, `overwrite`.
        """
        return self._snapshot(with_optimizer).push(repo_id, **options)

    def _snapshot(self, with_optimizer: bool) -> Snapshot:
        return saving.snapshot(self, self._spec(), self._fit_state, with_optimizer=with_optimizer)

    def _spec(self) -> saving.ModelSpec:
        updater = None if self._updater is None else self.updater
        return saving.ModelSpec(self._kind, self._known_inputs(), self._compile_config, updater)

    def _adapter(self) -> Callable[..., DataAdapter]:
        """What makes a data adapter for this model, given a Dataloader."""
        if self._compile_config is None:
            raise ZeroPointError(_COMPILE_FIRST)
        return functools.partial(
            DataAdapter, self, self._fed(self._named_outputs), self._compile_config
        )

    def _fed(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """`function`, with the numbers of its batch copied to the weights' device, if any."""
        weight = next((p.data for p in self.parameters() if on_device(p.data)), None)

        def placed(x: Any) -> Any:
            return beside(x, weight) if is_ndarray(x) and x.dtype.kind in "biuf" else x

        return function if weight is None else lambda x: function(map_tree(placed, x))

    def _outputs(self, x: Any) -> Any:
        if any(getattr(leaf, "dtype", None) == np.object_ for leaf in leaves(x)):
            parts = [part for _, part in self.named_modules()]
            if not any(isinstance(part, TextVectorization) for part in parts):
                raise ZeroPointError(
                    "x must hold numbers, and has texts. Encode text and categories as numbers "
                    "first, or start the model with nn.TextVectorization."
                )
        try:
            return self(x)
        except ValueError as error:  # from NumPy, in a subclass's own arithmetic
            raise ZeroPointError(
                f"{type(self).__name__}.forward can't take input of shape "
                f"{map_tree(np.shape, x)}: {error}"
            ) from error

    def _known_inputs(self) -> tuple[Any, ...]:
        if self._inputs is None:
            raise ZeroPointError(
                "The model's sizes are not known yet. Call it, fit or predict on some data first, "
                "or start a Sequential with nn.Input(shape)."
            )
        return self._inputs

    def _output_names(self, number: int) -> list[str]:
        if self._graph is not None:
            return self._graph.output_names
        return [f"output_{index}" for index in range(number)] if number > 1 else ["output"]

    def _name_parts(self) -> None:
        for path, part in self.named_modules()[1:]:
            part.name = part.name or path


@built_in
class Sequential(Model):
    """Feeds each layer's result to the next.

    If the first is an `nn.Input`, each layer is built as it is added. Otherwise that happens
    when the model first sees data.
    """

    per_example = True

    def __init__(self, layers: Iterable[Module | Input] = (), name: str | None = None) -> None:
        super().__init__(name=name)
        self.layers: list[Module] = []
        self._input: Input | None = None
        self._end: Any = None  # the symbol of the last layer's result
        if not isinstance(layers, Iterable):
            raise ZeroPointError("Sequential takes its layers as one list: Sequential([a, b]).")
        for layer in layers:
            self.add(layer)

    def add(self, layer: Module | Input) -> None:
        """Put a layer at the end."""
        if isinstance(layer, Input) and self._input is None and not self.layers:
            self._input, self._inputs, self._end = layer, (layer,), layer
        elif isinstance(layer, Module):
            shape = getattr(layer, "_input_shape", None)
            if shape is not None and self._input is None and not self.layers:
                self.add(Input(shape, dtype=TEXT if isinstance(layer, TextVectorization) else "f4"))
            name_by_kind([*self.layers, layer])
            if self._input is None:
                self._inputs = None  # The next call builds the new layer, with the model's seed.
            else:
                self._end = layer(self._end)
            self.layers.append(layer)
        else:
            raise ZeroPointError(
                f"Sequential takes an nn.Input first, then layers such as nn.Dense(8), not "
                f"{layer!r:.80}. Call a class to make a layer, and wrap a function in nn.Lambda."
            )
        if self._input is not None:
            for key in "output", "outputs":
                if symbols_in(vars(self).get(key)):
                    del vars(self)[key]
            note_ends(self, input=self._input, inputs=[self._input])
            note_ends(self, output=self._end, outputs=leaves(self._end))
        if saved_class(type(self)) is Sequential:
            parts = [self._input, *self.layers] if self._input else list(self.layers)
            self._made_by = Call(Sequential, (parts,), {})

    def forward(self, x: Any) -> Any:
        if self._input is not None:
            x = self._input._take(x[self._input.name] if _is_keyed(x, self._input.name) else x)
        for layer in self.layers:
            x = call_layer(layer, (x,), {})
        return x

    def _output_names(self, number: int) -> list[str]:
        last = self.layers[-1].name if self.layers else None
        return [last] if last and number == 1 else super()._output_names(number)


def _is_keyed(x: Any, name: str | None) -> bool:
    return isinstance(x, dict) and list(x) == [name]


_COMPILE_FIRST = (
    'Call compile first, as with model.compile(loss="mse", optimizer="adam"), to choose a loss '
    "and an optimizer."
)


def _ids(parameters: Iterable[Tensor]) -> set[int]:
    return set(map(id, parameters))


def _wrapped(value: Any) -> Any:
    """Floats become Tensors. Integers, which may be ids, stay arrays."""
    return Tensor(value) if is_ndarray(value) and value.dtype.kind == "f" else value


def _host_array(value: Any) -> np.ndarray:
    return np.asarray(to_host(value.data if isinstance(value, Tensor) else value))


def _as_inputs(value: Any, name: str | None = None) -> Any:
    """An Input in place of each array, named by its key if it is in a dict."""
    if isinstance(value, dict):
        return {key: _as_inputs(item, str(key)) for key, item in value.items()}
    return map_tree(lambda x: Input(x.shape[1:], name, x.dtype) if is_array(x) else x, value)
