"""Module, the layers, initializers, regularizers, losses and metrics."""

from zeropoint.functional.random import seeded
from zeropoint.nn import initializers, losses, metrics, regularizers
from zeropoint.nn.activations import (
    ELU,
    GELU,
    Activation,
    LeakyReLU,
    ReLU,
    Sigmoid,
    Softmax,
    Swish,
    Tanh,
)
from zeropoint.nn.core import (
    Dense,
    Dropout,
    Embedding,
    Flatten,
    Lambda,
    Rescaling,
    Reshape,
    ScaleOffset,
)
from zeropoint.nn.images import (
    AveragePooling1D,
    AveragePooling2D,
    Conv1D,
    Conv2D,
    Conv2DTranspose,
    GlobalAveragePooling1D,
    GlobalAveragePooling2D,
    GlobalMaxPooling1D,
    GlobalMaxPooling2D,
    MaxPool2D,
    MaxPooling1D,
    UpSampling2D,
)
from zeropoint.nn.merging import Add, Concatenate, Dot, Multiply, add, concatenate
from zeropoint.nn.module import Module
from zeropoint.nn.normalization import (
    BatchNormalization,
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    LocalResponseNormalization,
)
from zeropoint.nn.parameter import Parameter
from zeropoint.nn.recurrent import GRU, LSTM, Bidirectional
from zeropoint.nn.sequences import FeedForward, MultiHeadAttention, PositionEmbedding
from zeropoint.nn.symbols import Input
from zeropoint.nn.vectorization import TextVectorization

# Keras has two names for each of these.
MaxPool1D, MaxPooling2D = MaxPooling1D, MaxPool2D
AvgPool1D, AvgPool2D = AveragePooling1D, AveragePooling2D
GlobalMaxPool1D, GlobalMaxPool2D = GlobalMaxPooling1D, GlobalMaxPooling2D
GlobalAvgPool1D, GlobalAvgPool2D = GlobalAveragePooling1D, GlobalAveragePooling2D

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "Activation",
    "Add",
    "AveragePooling1D",
    "AveragePooling2D",
    "AvgPool1D",
    "AvgPool2D",
    "BatchNormalization",
    "Bidirectional",
    "Concatenate",
    "Conv1D",
    "Conv2D",
    "Conv2DTranspose",
    "Dense",
    "Dot",
    "Dropout",
    "Embedding",
    "FeedForward",
    "Flatten",
    "GlobalAveragePooling1D",
    "GlobalAveragePooling2D",
    "GlobalAvgPool1D",
    "GlobalAvgPool2D",
    "GlobalMaxPool1D",
    "GlobalMaxPool2D",
    "GlobalMaxPooling1D",
    "GlobalMaxPooling2D",
    "GroupNormalization",
    "Input",
    "InstanceNormalization",
    "Lambda",
    "LayerNormalization",
    "LeakyReLU",
    "LocalResponseNormalization",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPooling1D",
    "MaxPooling2D",
    "Module",
    "MultiHeadAttention",
    "Multiply",
    "Parameter",
    "PositionEmbedding",
    "ReLU",
    "Rescaling",
    "Reshape",
    "ScaleOffset",
    "Sigmoid",
    "Softmax",
    "Swish",
    "Tanh",
    "TextVectorization",
    "UpSampling2D",
    "add",
    "concatenate",
    "initializers",
    "losses",
    "metrics",
    "regularizers",
    "seeded",
]
