"""Model: a Module with compile, fit, evaluate, predict and save."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from zeropoint import optim
from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.threads import using_threads
from zeropoint.distributed import world
from zeropoint.distributed.group import Value
from zeropoint.functional.random import scope, seeded
from zeropoint.hub.folders import staged
from zeropoint.hub.source import open_source
from zeropoint.keras import fitting, saving, summary
from zeropoint.keras.arrays import as_arrays
from zeropoint.keras.feed import Feed, as_loader
from zeropoint.keras.graph import Graph
from zeropoint.keras.history import History, Progress
from zeropoint.keras.scoring import Choices
from zeropoint.keras.tracing import trace
from zeropoint.nn import Input, Module
from zeropoint.nn.symbols import symbols_in, trial
from zeropoint.nn.trees import is_array, leaves, map_tree
from zeropoint.optim.optimizer import WHOLE
from zeropoint.training.loop import Callback, evaluate

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo


class Model(Module):
    """Give it the `inputs` and `outputs` of a functional graph, or subclass it with a `forward`.

    Its first weights are the same every time, unless it is made inside `nn.seeded(seed)`.
    """

    # What config.json and the card say that this is, and the template of the card's example.
    _model_type = "zeropoint_model"
    _pipeline_tag: str | None = None
    _usage = "model"

    _graph: Graph | None = None
    _inputs: tuple[Any, ...] | None = None  # the arguments of a call, with an Input for each array
    _choices: Choices | None = None
    _updater: optim.Updater | None = None
    _trains_all = False  # whether the optimizer follows the model's list of parameters
    _progress: Progress
    _seed: int | None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls, *args, **kwargs)  # So a subclass need not call __init__.
        model._progress, rng = Progress(), scope()
        model._seed = None if rng is None else int(rng.integers(2**63))
        return model

    def __init__(self, inputs: Any = None, outputs: Any = None, name: str | None = None) -> None:
        self.name = name
        if inputs is not None or outputs is not None:
            self._graph = graph = Graph(inputs, outputs)
            self.layers, self._inputs, self.per_example = graph.layers, (graph.inputs,), True

    def forward(self, x: Any) -> Any:
        if self._graph is None:
            raise ZeroPointError(
                "A Model needs inputs= and outputs=, or a subclass with forward()."
            )
        return self._graph.run(x)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], list) and all(map(np.isscalar, leaves(args[0]))):
            args = (as_arrays(args[0], "x"), *args[1:])
        args = map_tree(_wrapped, args)
        if self._inputs is not None or symbols_in(args[:1]):
            return super().__call__(*args, **kwargs)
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

    def compile(
        self,
        loss: Any,
        optimizer: str | optim.Optimizer | optim.Updater = "adam",
        metrics: Any = None,
        loss_weights: Any = 1.0,
    ) -> None:
        """Choose how to train, with names or objects.

        With several outputs, `loss` and `loss_weights` may be dicts by output name or lists,
        and `metrics` a dict of lists.
        """
        choices = Choices(loss, metrics or [], loss_weights)
        choices.check()
        if isinstance(optimizer, str):
            optimizer = optim.from_config({"name": optimizer})
        updater = optimizer if isinstance(optimizer, optim.Updater) else optim.Updater(optimizer)
        given, own = _ids(updater.optimizer.params), _ids(self.parameters())
        if not given <= own:
            raise ZeroPointError("The optimizer belongs to another model. Make a new one.")
        self._choices, self._updater = choices, updater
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
        return History(self._progress.epochs)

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
        verbose: bool = True,
    ) -> History:
        """Train on arrays, lists or dicts of arrays, a Dataloader, or an iterator of batches.

        Each call goes on from the last, so two calls of one epoch equal one call of two. With
        `resume` it finishes the latest call, from a Checkpoint's folder if there is one.
        `batch_size` is 32 by default, and `seed` that of the latest call, or 0.
        """
        if self._choices is None or self._updater is None:
            raise ZeroPointError(_COMPILE_FIRST)
        epochs = checks.integer("epochs", epochs)
        seed = (
            self._progress.settings.get("seed", 0)
            if seed is None
            else checks.integer("seed", seed, 0)
        )
        with (ranks := world()).together():
            loader = as_loader(x, y, batch_size, shuffle)
            with seeded(scope() or seed):  # for the weights of a model that is not built yet
                training = Feed(self, self._choices, loader, seed, ranks.size)
            try:
                training.loader, rest = fitting.held_out(loader, validation_data, validation_split)
                validation = None if rest is None else Feed(self, self._choices, rest)
            except ZeroPointError as error:
                raise ZeroPointError(f"The validation data can't be used. {error}") from None
            return fitting.fit(self, training, validation, epochs, callbacks or [], resume, verbose)

    def evaluate(self, x: Any, y: Any = None, batch_size: int | None = None) -> dict[str, float]:
        """The mean loss and metrics."""
        if self._choices is None:
            raise ZeroPointError(_COMPILE_FIRST)
        feed = Feed(self, self._choices, as_loader(x, y, batch_size))
        return evaluate(self, feed.objective, feed)

    def predict(self, x: Any, batch_size: int | None = None) -> Any:
        """The outputs as an array, or a list or dict of arrays, in the order of the examples."""
        batches = as_loader(x, None, batch_size)._epoch(0)
        with using_threads(), trial(self):
            results = [map_tree(np.asarray, self._outputs(inputs)) for inputs, _ in batches]
        if not results:
            raise ZeroPointError("The iterator gave no examples.")
        return map_tree(lambda *parts: np.concatenate(parts), *results)

    # Looking at it

    def summary(self) -> str:
        """Print, and return, each layer's name, class, shapes and number of parameters."""
        text = summary.table(self, trace(self, self._known_inputs()))
        print(text)
        return text

    def plot_model(self, path: str | PathLike[str]) -> None:
        """Draw the layers and what flows between them, as PNG or SVG by the ending of `path`."""
        summary.draw(path, trace(self, self._known_inputs()))

    def plot_losses(self, path: str | PathLike[str]) -> None:
        """Draw the losses of every epoch so far."""
        self.history.plot(path, "loss")

    def plot_accuracy(self, path: str | PathLike[str]) -> None:
        """Draw the accuracies of every epoch so far."""
        self.history.plot(path, "accuracy")

    # Saving and publishing

    def save(self, folder: str | PathLike[str], *, with_optimizer: bool = True) -> None:
        """Write the structure, the weights, and all that `fit` needs to go on exactly."""

        def save() -> None:
            with staged(folder) as staging:
                saving.write(self, staging, folder, with_optimizer)

        self._on_lead("saving", save, with_optimizer)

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
        return saving.load(open_source(source, **access), cls._model_type, custom, with_optimizer)

    def push_to_hub(
        self, repo_id: str, *, with_optimizer: bool = True, **options: Any
    ) -> CommitInfo:
        """Publish the files of `save` as one commit.

        `options` are `private`, `revision`, `create_pr`, `commit_message`, `token`, `overwrite`.
        """
        from zeropoint.hub.push import push_folder  # The Hub's client is slow to import.

        with_optimizer = with_optimizer and self._updater is not None

        def push() -> CommitInfo:
            with tempfile.TemporaryDirectory() as folder:
                self.save(folder, with_optimizer=with_optimizer)
                return push_folder(folder, repo_id, with_optimizer=with_optimizer, **options)

        return self._on_lead("pushing", push, with_optimizer)

    def _on_lead(self, what: str, action: Callable[[], Value], with_optimizer: bool) -> Value:
        """Of several ranks, only one writes. During a fit, it first collects the optimizer."""
        share = self._updater.optimizer._share if self._updater and with_optimizer else WHOLE
        with (ranks := world()).together(), share.gathered():
            return ranks.on_rank_0(what, action)

    def _outputs(self, x: Any) -> Any:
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


_COMPILE_FIRST = (
    'Call compile first, as with model.compile(loss="mse", optimizer="adam"), to choose a loss '
    "and an optimizer."
)


def _ids(parameters: Iterable[Tensor]) -> set[int]:
    return set(map(id, parameters))


def _wrapped(value: Any) -> Any:
    """Floats become Tensors. Integers, which may be ids, stay arrays."""
    return Tensor(value) if isinstance(value, np.ndarray) and value.dtype.kind == "f" else value


def _as_inputs(value: Any, name: str | None = None) -> Any:
    """An Input in place of each array, named by its key if it is in a dict."""
    if isinstance(value, dict):
        return {key: _as_inputs(item, str(key)) for key, item in value.items()}
    return map_tree(lambda x: Input(x.shape[1:], name, x.dtype) if is_array(x) else x, value)
