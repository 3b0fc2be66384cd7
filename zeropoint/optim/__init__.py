"""Optimizers, schedules, and the Updater that combines them."""

from zeropoint.optim.algorithms import FTRL, SGD, SM3, Adagrad, Adam, Adamax, AdamW, Muon, RMSProp
from zeropoint.optim.averaging import ModelAverager
from zeropoint.optim.optimizer import Optimizer, from_config
from zeropoint.optim.updater import L1, L2, Updater, WarmupCosine, WarmupLinear, clip_grad_norm

RMSprop = RMSProp  # as Keras spells it

__all__ = [
    "FTRL",
    "L1",
    "L2",
    "SGD",
    "SM3",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ModelAverager",
    "Muon",
    "Optimizer",
    "RMSProp",
    "RMSprop",
    "Updater",
    "WarmupCosine",
    "WarmupLinear",
    "clip_grad_norm",
    "from_config",
]
