"""Differentiable operations. Each is one graph node with a hand-written backward pass."""

from zeropoint.functional.activations import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    softmax,
    softplus,
    swiglu,
    swish,
    tanh,
)
from zeropoint.functional.attention import causal_attention, masked_attention, rope
from zeropoint.functional.images import average_pool2d, conv2d, max_pool2d, upsample2d
from zeropoint.functional.losses import cross_entropy, linear_cross_entropy, mse_loss
from zeropoint.functional.matmul import embedding, linear
from zeropoint.functional.norms import layer_norm, rms_norm, standardize
from zeropoint.functional.random import dropout
from zeropoint.functional.recurrent import gru
from zeropoint.functional.shapes import concatenate

__all__ = [
    "average_pool2d",
    "causal_attention",
    "concatenate",
    "conv2d",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "gru",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "masked_attention",
    "max_pool2d",
    "mse_loss",
    "relu",
    "rms_norm",
    "rope",
    "sigmoid",
    "softmax",
    "softplus",
    "standardize",
    "swiglu",
    "swish",
    "tanh",
    "upsample2d",
]
