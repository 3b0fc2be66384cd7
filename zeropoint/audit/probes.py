"""Experiments that expose a faulty mixer. Each gives a number, which checks.py judges."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from zeropoint.api.language_model import ZeroPoint
from zeropoint.audit import arms
from zeropoint.audit.training import Labelled, token_losses, train
from zeropoint.autograd import no_grad
from zeropoint.kernels.numpy.slots import route
from zeropoint.models.slots import Slots

_AS_LLAMA = {"rotary_fraction": 1, "slot_positions": True}
_LARGE_WEIGHTS = {"initializer_range": 0.1}  # so that every weight affects the logits
_RANDOM_TOKENS = 16


def probe_length(config: Mapping[str, Any]) -> int:
    """A length past the first merges, that is no multiple of the block."""
    return arms.entries(config) + 2 * config["block_size"] + 3


@no_grad()
def of_model(model: ZeroPoint, ids: np.ndarray, changes: int) -> dict[str, Any]:
    """Measure leaks from later tokens, at `changes` positions, and the error of decoding."""
    logits, leak = model(ids[None]).data[0], 0.0
    for position in np.unique(np.linspace(len(ids) - 1, 1, changes, dtype=int)):
        changed = ids.copy()
        changed[position] = (ids[position] + 1) % logits.shape[1]
        leak = max(leak, _gap(model(changed[None]).data[0, :position], logits[:position]))
    cache = model.new_cache()
    stepwise = np.concatenate([model._predictor.next_logits([[token]], cache) for token in ids])
    return {"length": len(ids), "leak": leak, "stepwise_gap": _gap(stepwise, logits)}


@no_grad()
def beside_full(model: ZeroPoint, full: ZeroPoint, ids: np.ndarray) -> dict[str, float]:
    """How far the logits are from full attention's, before the first merge and after it."""
    own, exact = model(ids[None]).data[0], full(ids[None]).data[0]
    block = model.config["block_size"]
    first = (min(arms.budgets(model)) // block + 2) * block
    return {
        "gap_before_merge": _gap(own[:first], exact[:first]),
        "gap_after_merge": _gap(own[first:], exact[first:]),
    }


def of_arm(arm: arms.Arm, config: Mapping[str, Any]) -> dict[str, Any]:
    """The experiments that need a new model."""
    config, length = {**config, "vocab_size": _RANDOM_TOKENS}, probe_length(config)
    ids = np.random.default_rng(0).integers(_RANDOM_TOKENS, size=(192, length))
    model = arms.build(arm, config, 0)
    train(model, Labelled(ids[32:], ids[32:]), batch_size=4, steps=40, rate=1e-2, seed=0)
    loss = token_losses(model, ids[:32]).mean()
    found = {
        "random_loss_offset": float(loss - math.log(_RANDOM_TOKENS)),
        "gradient_gap": _gradient_gap(arms.build(arm, config | _LARGE_WEIGHTS, 0), ids[:1]),
    }
    if arm.mixer is None and model.config["mixer"] != "full":
        changes = {**arm.config, **_AS_LLAMA}
        pair = (
            arms.build(arms.Arm(arm.name, each), config | _LARGE_WEIGHTS, 0)
            for each in (changes, changes | {"mixer": "full"})
        )
        found |= beside_full(next(pair), next(pair), ids[0])
    return found


class _FrozenRouting:
    """Routes the writes of one pass as usual, and those of every later pass the same way."""

    def __init__(self) -> None:
        self._decided: list[np.ndarray] = []
        self.turn = 0

    def __call__(self, *arguments: Any) -> np.ndarray:
        if self.turn == len(self._decided):
            self._decided.append(route(*arguments))
        self.turn += 1
        return self._decided[self.turn - 1]


def _gradient_gap(model: ZeroPoint, ids: np.ndarray, step: float = 1e-6) -> float:
    """The worst relative error of a parameter's gradient, along a random direction, in float64."""
    rng, routing = np.random.default_rng(0), _FrozenRouting()
    for mixer in arms.mixers(model):
        if isinstance(mixer, Slots):
            mixer.layout = dataclasses.replace(mixer.layout, router=routing)
    for parameter in model.parameters():  # Noise moves the gates off their initial values.
        parameter.data = parameter.data + rng.normal(0, 0.05, parameter.shape)
    model.loss(ids).backward()
    worst = 0.0
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        direction, original, losses = rng.normal(size=parameter.shape), parameter.data, []
        for offset in step, -step:
            parameter.data, routing.turn = original + offset * direction, 0
            with no_grad():
                losses.append(model.loss(ids).item())
        parameter.data, expected = original, (losses[0] - losses[1]) / (2 * step)
        found = 0.0 if parameter.grad is None else float((parameter.grad * direction).sum())
        worst = max(worst, abs(found - expected) / max(abs(expected), 1e-3))
    return worst


def _gap(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.nan_to_num(np.abs(first - second).max(), nan=1e30, posinf=1e30))
