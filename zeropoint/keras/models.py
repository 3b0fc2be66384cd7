"""Model and Sequential with Keras's conventions, where those differ from ZeroPoint's own.

They are saved as the plain classes, so a folder opens as either.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.keras import model as plain
from zeropoint.keras.data import Dataloader
from zeropoint.keras.history import History
from zeropoint.nn.keywords import keywords_of

__all__ = ["Model", "Sequential", "load_model"]


class Model(plain.Model):
    """Takes its arguments in Keras's order. A subclass may define `call` in place of `forward`."""

    _saved_as = plain.Model

    def forward(self, x: Any) -> Any:
        if (call := getattr(type(self), "call", None)) is None:
            return super().forward(x)
        mode = {"training": self.training} if "training" in keywords_of(call)[0] else {}
        return call(self, x, **mode)

    def compile(self, optimizer: Any = "rmsprop", loss: Any = None, **options: Any) -> None:
        """`options` are `metrics` and `loss_weights`."""
        if loss is None:
            raise ZeroPointError('compile needs a loss, as in model.compile("adam", loss="mse").')
        super().compile(loss=loss, optimizer=optimizer, **options)

    def fit(  # type: ignore[override]
        self, x: Any, y: Any = None, batch_size: int | None = None, epochs: int = 1, **options: Any
    ) -> History:
        """`validation_split` holds out the last rows."""
        return super().fit(x, y, epochs, batch_size, **options)

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        *,
        return_dict: bool = False,
        **options: Any,
    ) -> Any:
        """A list of the loss and the metrics, or the loss alone if there are no metrics."""
        results = super().evaluate(x, y, batch_size, **options)
        if return_dict:
            return results
        return list(results.values()) if len(results) > 1 else results["loss"]

    def _split_for_validation(
        self, loader: Dataloader, fraction: float
    ) -> tuple[Dataloader, Dataloader]:
        return loader._split_off_end(fraction)

    @classmethod
    def _stand_ins(cls) -> dict[str, type]:
        return {"built-in:Model": Model, "built-in:Sequential": Sequential}


class Sequential(Model, plain.Sequential):
    """A row of layers, with the conventions of `keras.Model`."""

    _saved_as = plain.Sequential  # type: ignore[assignment]


def load_model(
    filepath: str | PathLike[str],
    custom_objects: Mapping[str, Callable[..., Any]] | Iterable[Callable[..., Any]] | None = None,
    compile: bool = True,
    **access: Any,
) -> Model:
    """`Model.load`, for a folder or a Hub repo that `save` or `push_to_hub` wrote."""
    checks.instance("compile", compile, bool, "True or False")
    return Model.load(filepath, custom_objects or (), with_optimizer=compile, **access)  # type: ignore[return-value]
