"""The optimizers: SGD, Adam and its relatives, FTRL and Muon."""

import functools
import math
from collections.abc import Iterable

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.kernels.numpy.updates import adam_update
from zeropoint.optim.optimizer import Optimizer, State, elementwise


class SGD(Optimizer):
    """v = momentum * v + gradient; p -= lr * v."""

    def __init__(
        self, params: Iterable[Tensor] | None = None, lr: float = 0.01, momentum: float = 0.0
    ) -> None:
        super().__init__(params, lr)
        self.momentum = checks.number("momentum", momentum)

    def new_state(self, values: np.ndarray) -> State:
        return {"v": np.zeros_like(values, order="C")} if self.momentum else {}

    @elementwise
    def apply(self, values: np.ndarray, gradient: np.ndarray, state: State, lr: float) -> None:
        if self.momentum:
            state["v"] *= self.momentum
            state["v"] += gradient
        values -= lr * state.get("v", gradient)


class AdamW(Optimizer):
    """p -= lr * (m / (sqrt(v) + eps) + weight_decay * p).

    m and v are running means of the gradient and its square, with bias correction.
    Without `decay_vectors`, biases and the weights of norms don't decay.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | None = None,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decay_vectors: bool = True,
    ) -> None:
        super().__init__(params, lr)
        self.betas = _checked_betas(betas)
        self.eps = checks.number("eps", eps)
        self.weight_decay = checks.number("weight_decay", weight_decay)
        self.decay_vectors = decay_vectors

    def new_state(self, values: np.ndarray) -> State:
        return {name: np.zeros_like(values, order="C") for name in ("m", "v")}

    @elementwise
    def apply(self, values: np.ndarray, gradient: np.ndarray, state: State, lr: float) -> None:
        beta1, beta2 = self.betas
        # Both bias corrections fold into the rate and eps, which saves two passes over the arrays.
        correction = math.sqrt(1 - beta2**self.t)
        rate = lr * correction / (1 - beta1**self.t)
        keep = 1 - lr * self.weight_decay if self.decay_vectors or values.ndim > 1 else 1.0
        eps = self.eps * correction
        adam_update(values, gradient, state["m"], state["v"], beta1, beta2, eps, rate, keep)


Adam = Optimizer._classes["adam"] = AdamW


def _checked_betas(betas: tuple[float, float]) -> tuple[float, float]:
    beta1, beta2 = betas
    return checks.number("betas[0]", beta1, below=1), checks.number("betas[1]", beta2, below=1)


class Adagrad(Optimizer):
    """v += gradient^2; p -= lr * gradient / (sqrt(v) + eps)."""

    def __init__(
        self, params: Iterable[Tensor] | None = None, lr: float = 0.01, eps: float = 1e-10
    ) -> None:
        super().__init__(params, lr)
        self.eps = checks.number("eps", eps)

    def new_state(self, values: np.ndarray) -> State:
        return {"v": np.zeros_like(values)}

    @elementwise
    def apply(self, values: np.ndarray, gradient: np.ndarray, state: State, lr: float) -> None:
        state["v"] += gradient * gradient
        values -= lr * gradient / (np.sqrt(state["v"]) + self.eps)


class RMSProp(Optimizer):
    """v = rho * v + (1 - rho) * gradient^2; m = momentum * m + gradient / (sqrt(v) + eps).

    Then p -= lr * m.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | None = None,
        lr: float = 1e-3,
        rho: float = 0.9,
        eps: float = 1e-8,
        momentum: float = 0.0,
    ) -> None:
        super().__init__(params, lr)
        self.rho, self.eps = checks.number("rho", rho, below=1), checks.number("eps", eps)
        self.momentum = checks.number("momentum", momentum)

    def new_state(self, values: np.ndarray) -> State:
        return {name: np.zeros_like(values) for name in (("v", "m") if self.momentum else ("v",))}

    @elementwise
    def apply(self, values: np.ndarray, gradient: np.ndarray, state: State, lr: float) -> None:
        state["v"] += (1 - self.rho) * (gradient * gradient - state["v"])
        step = gradient / (np.sqrt(state["v"]) + self.eps)
        if self.momentum:
            state["m"] *= self.momentum
            state["m"] += step
        values -= lr * state.get("m", step)


class Adamax(Optimizer):
    """Adam with u = max(betas[1] * u, |gradient| + eps) in place of sqrt(v)."""

    def __init__(
        self,
        params: Iterable[Tensor] | None = None,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(params, lr)
        self.betas = _checked_betas(betas)
        self.eps = checks.number("eps", eps)

    def new_state(self, values: np.ndarray) -> State:
        return {name: np.zeros_like(values) for name in ("m", "u")}

    @elementwise
    def apply(self, values: np.ndarray, gradient: np.ndarray, state: State, lr: float) -> None:
        beta1, beta2 = self.betas
        state["m"] += (1 - beta1) * (gradient - state["m"])
        np.maximum(beta2 * state["u"], np.abs(gradient) + self.eps, out=state["u"])
        values -= lr / (1 - beta1**self.t) * state["m"] / state["u"]


class SM3(Optimizer):
    """Adagrad that keeps one accumulator per row and per column, not one per weight.

    v = min(the row's, the column's) + gradient^2, and each accumulator becomes the largest v
    that it covers. The step, gradient / sqrt(v + eps), is smoothed by `momentum`.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | None = None,
        lr: float = 0.1,
        momentum: float = 0.0,
        eps: float = 1e-30,
    ) -> None:
        super().__init__(params, lr)
        self.momentum = checks.number("momentum", momentum, below=1)
        self.eps = checks.number("eps", eps)

    def new_state(self, values: np.ndarray) -> State:
        state = {
            name: np.zeros_like(values.max(others, keepdims=True))
            for name, others in _covers(values.ndim).items()
        }
        return state | ({"m": np.zeros_like(values)} if self.momentum else {})

    def apply(self, values: np.ndarray, gradient: np.ndarray, state: State, lr: float) -> None:
        covers = _covers(values.ndim)
        v = functools.reduce(np.minimum, (state[name] for name in covers)) + gradient * gradient
        for name, others in covers.items():
            state[name][...] = v.max(others, keepdims=True)
        step = gradient / np.sqrt(v + self.eps)
        if self.momentum:
            state["m"] += (1 - self.momentum) * (step - state["m"])
        values -= lr * state.get("m", step)


def _covers(ndim: int) -> dict[str, tuple[int, ...]]:
    """For each axis, the name of its accumulators, and the other axes, which each one covers."""
    return {
        f"v{axis}": tuple(other for other in range(ndim) if other != axis)
        for axis in range(max(ndim, 1))
    }


class FTRL(Optimizer):
    """FTRL-Proximal. With n the sum of squared gradients:

    z += gradient - (growth of sqrt(n)) / lr * p
    p = 0 if |z| <= l1, else (sign(z) * l1 - z) / ((beta + sqrt(n)) / lr + l2)

    Weights are computed from z, not stepped, so the first step shrinks those that it finds.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | None = None,
        lr: float = 0.1,
        l1: float = 0.0,
        l2: float = 0.0,
        beta: float = 0.0,
    ) -> None:
        super().__init__(params, lr)
        self.l1, self.l2 = checks.number("l1", l1), checks.number("l2", l2)
        self.beta = checks.number("beta", beta)

    def new_state(self, values: np.ndarray) -> State:
        return {name: np.zeros_like(values) for name in ("z", "n")}

    @elementwise
    def apply(self, values: np.ndarray, gradient: np.ndarray, state: State, lr: float) -> None:
        if not lr:  # The end of a schedule. The formula would divide by it.
            return
        z, n = state["z"], state["n"]
        before = np.sqrt(n)
        n += gradient * gradient
        z += gradient - (np.sqrt(n) - before) / lr * values
        pull = np.sign(z) * np.maximum(np.abs(z) - self.l1, 0)
        # A weight that has never had a gradient stays as it is.
        divisor = np.where(n > 0, (self.beta + np.sqrt(n)) / lr + self.l2, 1)
        np.copyto(values, -pull / divisor, where=n > 0)


_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


class Muon(AdamW):
    """Steps a matrix along its Nesterov momentum, with every singular value set to about 1.

    Vectors follow AdamW. A matrix's step is scaled to the usual size of AdamW's, so one `lr`
    serves both. A convolution's weight counts as a matrix with a column for each filter.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | None = None,
        lr: float = 1e-3,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decay_vectors: bool = True,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, decay_vectors)
        self.momentum = checks.number("momentum", momentum, below=1)

    def new_state(self, values: np.ndarray) -> State:
        return {"m": np.zeros_like(values)} if values.ndim > 1 else super().new_state(values)

    def apply(self, values: np.ndarray, gradient: np.ndarray, state: State, lr: float) -> None:
        if values.ndim < 2:
            return super().apply(values, gradient, state, lr)
        state["m"] += (1 - self.momentum) * (gradient - state["m"])
        nesterov = gradient + self.momentum * (state["m"] - gradient)
        step = _orthogonalize(nesterov.reshape(-1, values.shape[-1]))
        values *= 1 - lr * self.weight_decay
        values -= lr * 0.2 * math.sqrt(max(step.shape)) * step.reshape(values.shape)


def _orthogonalize(matrix: np.ndarray) -> np.ndarray:
    """About U @ V.T, for matrix = U @ S @ V.T, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:  # The matmuls are smaller for a wide matrix.
        return _orthogonalize(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    result = matrix / max(float(np.linalg.norm(matrix)), 1e-7)
    for _ in range(_ITERATIONS):
        gram = result @ result.T
        result = linear * result + (cubic * gram + quintic * gram @ gram) @ result
    return result
