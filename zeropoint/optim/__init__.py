"""Optimizers, schedules, and the Updater that combines them."""

from zeropoint.optim.algorithms import FTRL, SGD, SM3, Adagrad, Adam, Adamax, AdamW, Muon, RMSProp
from zeropoint.optim.averaging import ModelAverager
from zeropoint.optim.optimizer import Optimizer, from_config
from zeropoint.optim.regularizers import L1, L2
from zeropoint.optim.schedules import WarmupCosine, WarmupLinear
from zeropoint.optim.updater import Updater, clip_grad_norm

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
    "Updater",
    "WarmupCosine",
    "WarmupLinear",
    "clip_grad_norm",
    "from_config",
]
