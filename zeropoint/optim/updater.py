"""Updater: all that follows a backward pass, with its schedules, regularizers and clipping."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.kernels.arrays import asarray, to_host
from zeropoint.kernels.formats import dequantize
from zeropoint.kernels.numpy.updates import sum_of_squares
from zeropoint.nn import regularizers
from zeropoint.nn.calls import Call
from zeropoint.optim.averaging import PREFIX, ModelAverager
from zeropoint.optim.optimizer import WHOLE, Configurable, Optimizer, Share, State, from_config


class Schedule(Configurable, ABC):
    """The learning rate, given the number of updates made so far.

    It rises linearly to `peak` over `warmup` updates, then decays to `final` at `steps`.
    """

    def __init__(self, peak: float, steps: int, warmup: int = 0, final: float = 0.0) -> None:
        self.peak, self.final = checks.number("peak", peak), checks.number("final", final)
        self.steps = int(checks.number("steps", steps))
        self.warmup = int(checks.number("warmup", warmup))

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return self.peak * (step + 1) / self.warmup
        progress = min((step - self.warmup) / max(self.steps - self.warmup, 1), 1)
        return self.final + (self.peak - self.final) * self._decay(progress)

    @abstractmethod
    def _decay(self, progress: float) -> float:
        """The decay curve: 1 at progress 0, and 0 at progress 1."""


class WarmupCosine(Schedule):
    """A warm-up, then cosine decay."""

    def _decay(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class WarmupLinear(Schedule):
    """A warm-up, then linear decay."""

    def _decay(self, progress: float) -> float:
        return 1 - progress


class Regularizer(Configurable, ABC):
    """A penalty of `rate` times a sum over the weights. The reported loss leaves it out."""

    _for_layers: type | None = None

    def __init__(self, rate: float) -> None:
        self.rate = checks.number("rate", rate)

    @property
    def _made_by(self) -> Call | None:
        """What it stands for as a layer's `kernel_regularizer`."""
        return None if self._for_layers is None else Call(self._for_layers, (self.rate,), {})

    @abstractmethod
    def _gradient(self, values: np.ndarray) -> np.ndarray:
        """The gradient of that sum."""

    def _add_gradients(self, params: Iterable[Tensor]) -> None:
        """Add the penalty's gradient to each parameter that has a gradient."""
        for parameter in params:
            if parameter.grad is not None:
                penalty = self.rate * self._gradient(dequantize(parameter.data))
                parameter.grad = asarray(parameter.grad + penalty)


class L1(Regularizer):
    """rate * sum(|p|)."""

    _for_layers = regularizers.L1

    def _gradient(self, values: np.ndarray) -> np.ndarray:
        return np.sign(values)


class L2(Regularizer):
    """rate * sum(p^2)."""

    _for_layers = regularizers.L2

    def _gradient(self, values: np.ndarray) -> np.ndarray:
        return 2 * values


class NotFinite(ZeroPointError):
    """A loss or a gradient is NaN or infinite."""


class Updater(Configurable):
    """Adds the penalty, clips, steps at the scheduled rate, averages, and clears the gradients.

    After an update, `lr` is the rate that it used and `grad_norm` the norm before clipping.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        schedule: Callable[[int], float] | None = None,
        regularizer: Regularizer | None = None,
        averager: ModelAverager | None = None,
        clip_norm: float | None = None,
    ) -> None:
        checks.instance("optimizer", optimizer, Optimizer, "one such as optim.AdamW(params)")
        checks.instance("schedule", schedule, (Callable, NoneType), "a function of the step")
        checks.instance(
            "regularizer", regularizer, Regularizer | None, "one such as optim.L2(1e-4)"
        )
        checks.instance("averager", averager, ModelAverager | None, "an optim.ModelAverager")
        self.optimizer, self.schedule, self.clip_norm = optimizer, schedule, clip_norm
        self.regularizer, self.averager = regularizer, averager
        self.lr, self.grad_norm = optimizer.lr, 0.0

    def update(self, lr: float | None = None) -> None:
        """Make one update, at rate `lr` if it is given. Gradients that aren't finite make none."""
        optimizer, averager = self.optimizer, self._bound_averager()
        if averager is not None:
            averager._check_not_applied()
        if self.regularizer is not None:
            self.regularizer._add_gradients(optimizer.params)
        limit = math.inf if self.clip_norm is None else self.clip_norm
        self.grad_norm = _clip(optimizer._share, optimizer.params, limit)
        if not math.isfinite(self.grad_norm):
            optimizer.zero_grad()
            raise NotFinite(
                f"The gradient of step {optimizer.t + 1} is not finite, so it was not applied. "
                "Try a lower learning rate."
            )
        if lr is None:
            lr = optimizer.lr if self.schedule is None else self.schedule(optimizer.t)
        optimizer.step(lr)
        optimizer.zero_grad()
        optimizer._share.spread()
        if averager is not None:
            averager._update()
        self.lr = lr

    def state_dict(self) -> State:
        """Copies of the state of every part."""
        return {key: to_host(array).copy() for key, array in self._arrays().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a `state_dict`."""
        self._load_arrays({key: np.array(value) for key, value in state.items()})

    def _arrays(self, labels: Sequence[str] | None = None) -> State:
        """Those of the averager and the optimizer, whose `t` is also the schedule's position."""
        averager = self._bound_averager()
        return self.optimizer._arrays(labels) | (averager._arrays(labels) if averager else {})

    def _load_arrays(self, arrays: State, labels: Sequence[str] | None = None) -> None:
        """The inverse of `_arrays`."""
        if (averager := self._bound_averager()) is None:
            return self.optimizer._load_arrays(arrays, labels)
        averages = {key: x for key, x in arrays.items() if key.partition(".")[0] == PREFIX}
        averager._check_arrays(averages, labels)
        self.optimizer._load_arrays({k: x for k, x in arrays.items() if k not in averages}, labels)
        averager._load_arrays(averages, labels)

    def _bound_averager(self) -> ModelAverager | None:
        """The averager, on the parameters that the optimizer has now."""
        if self.averager is not None and self.averager.params is not self.optimizer.params:
            self.averager._bind(self.optimizer.params)
        return self.averager

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], params: Iterable[Tensor] | None = None
    ) -> "Updater":
        """A new Updater, with new parts, from the `get_config()` of another."""
        kinds: dict[str, type[Configurable]] = {
            "schedule": Schedule,
            "regularizer": Regularizer,
            "averager": ModelAverager,
        }
        parts: dict[str, Any] = {
            name: kind._from_config(config[name])
            for name, kind in kinds.items()
            if config.get(name)
        }
        optimizer = from_config(config.get("optimizer", {}), params)
        return cls(optimizer, clip_norm=config.get("clip_norm"), **parts)


def clip_grad_norm(params: Iterable[Tensor], max_norm: float) -> float:
    """Scale the gradients so that their joint L2 norm is at most `max_norm`. Return the old norm.

    If that norm is not finite, the gradients are left as they are.
    """
    return _clip(WHOLE, list({id(p): p for p in params}.values()), max_norm)


def _clip(share: Share, params: Sequence[Tensor], max_norm: float) -> float:
    """Clip this rank's shard of the gradients, by the norm over all shards."""
    checks.positive("The norm to clip to", max_norm, math.inf)
    gradients = share.gradients(params)
    norm = math.sqrt(share.total(sum(map(sum_of_squares, gradients))))
    if max_norm < norm < math.inf:
        for gradient in gradients:
            gradient *= max_norm / norm
    return norm
