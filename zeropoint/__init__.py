"""Language models in plain NumPy that live on the Hugging Face Hub."""

import importlib
from typing import TYPE_CHECKING, Any

from zeropoint import distributed as _distributed  # noqa: F401 (ends an MPI job on an early error)
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.version import __version__

if TYPE_CHECKING:
    from zeropoint import audit, functional, keras, nn, optim
    from zeropoint.api.bert import Bert
    from zeropoint.api.ddpm import DDPM
    from zeropoint.api.language_model import ZeroPoint
    from zeropoint.autograd import Tensor, check_gradients, no_grad
    from zeropoint.autograd.value import Value
    from zeropoint.keras.callbacks import EarlyStopping
    from zeropoint.keras.data import Dataloader, pad_sequences
    from zeropoint.keras.model import Model, Sequential
    from zeropoint.text.new_tokenizer import train_tokenizer
    from zeropoint.training.callbacks import Checkpoint
    from zeropoint.training.loop import Callback
    from zeropoint.training.saving import load_optimizer

# These load on first use, so that a program waits only for what it needs.
_PACKAGES = ("audit", "functional", "keras", "nn", "optim")
_HOMES = {
    "Bert": "api.bert",
    "Callback": "training.loop",
    "Checkpoint": "training.callbacks",
    "DDPM": "api.ddpm",
    "Dataloader": "keras.data",
    "EarlyStopping": "keras.callbacks",
    "Model": "keras.model",
    "Sequential": "keras.model",
    "Tensor": "autograd",
    "Value": "autograd.value",
    "ZeroPoint": "api.language_model",
    "check_gradients": "autograd",
    "load_optimizer": "training.saving",
    "no_grad": "autograd",
    "pad_sequences": "keras.data",
    "train_tokenizer": "text.new_tokenizer",
}

__all__ = [
    "DDPM",
    "Bert",
    "Callback",
    "Checkpoint",
    "Dataloader",
    "EarlyStopping",
    "Model",
    "Sequential",
    "Tensor",
    "Value",
    "ZeroPoint",
    "ZeroPointError",
    "__version__",
    "audit",
    "check_gradients",
    "functional",
    "keras",
    "load_optimizer",
    "nn",
    "no_grad",
    "optim",
    "pad_sequences",
    "train_tokenizer",
]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
