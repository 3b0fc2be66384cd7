"""Module, the layers, initializers, losses and metrics."""

from zeropoint.functional.random import seeded
from zeropoint.nn import initializers, losses, metrics
from zeropoint.nn.images import AveragePooling2D, Conv2D, MaxPool2D, UpSampling2D
from zeropoint.nn.layers import (
    ELU,
    GELU,
    Activation,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    Lambda,
    LeakyReLU,
    ReLU,
    ScaleOffset,
    Sigmoid,
    Softmax,
    Swish,
    Tanh,
)
from zeropoint.nn.merging import Add, Concatenate, Dot, Multiply
from zeropoint.nn.module import Module
from zeropoint.nn.normalization import (
    BatchNormalization,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    LocalResponseNormalization,
)
from zeropoint.nn.parameter import Parameter
from zeropoint.nn.sequences import GRU, FeedForward, MultiHeadAttention, PositionEmbedding
from zeropoint.nn.symbols import Input

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "Activation",
    "Add",
    "AveragePooling2D",
    "BatchNormalization",
    "Concatenate",
    "Conv2D",
    "Dense",
    "Dot",
    "Dropout",
    "Embedding",
    "FeedForward",
    "Flatten",
    "GroupNormalization",
    "Input",
    "InstanceNormalization",
    "Lambda",
    "LayerNormalization",
    "LeakyReLU",
    "LocalResponseNormalization",
    "MaxPool2D",
    "Module",
    "MultiHeadAttention",
    "Multiply",
    "Parameter",
    "PositionEmbedding",
    "ReLU",
    "ScaleOffset",
    "Sigmoid",
    "Softmax",
    "Swish",
    "Tanh",
    "UpSampling2D",
    "initializers",
    "losses",
    "metrics",
    "seeded",
]
