"""`Model`, `fit` and saving. Here they have Keras's names, for `from zeropoint import keras`."""

import sys

from zeropoint import nn as layers
from zeropoint import optim as optimizers
from zeropoint.keras import callbacks, models, utils
from zeropoint.keras.models import Model, Sequential
from zeropoint.nn import Input, initializers, losses, metrics, regularizers

__all__ = [
    "Input",
    "Model",
    "Sequential",
    "callbacks",
    "initializers",
    "layers",
    "losses",
    "metrics",
    "models",
    "optimizers",
    "regularizers",
    "utils",
]

# For `from zeropoint.keras.layers import Dense`.
for _name in ("initializers", "layers", "losses", "metrics", "optimizers", "regularizers"):
    sys.modules[f"{__name__}.{_name}"] = globals()[_name]
