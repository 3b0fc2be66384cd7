"""What this machine can do at best, and what a token of each kind of work asks of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Contender, race, rate
from zeropoint import ZeroPoint
from zeropoint.api.checkpoint import init_empty
from zeropoint.base.settings import Settings
from zeropoint.kernels.numpy.matmul import linear


def product() -> Callable[[], float]:
    matrix = np.ones((2048, 2048), np.float32)
    return rate(lambda: matrix @ matrix, 2 * 2048**3, 3)


def read() -> Callable[[], float]:
    matrix, row = np.ones((1 << 17, 1024), np.float32), np.ones(1024, np.float32)
    return rate(lambda: linear(row, matrix, None, None), matrix.nbytes, 5)


class Work(NamedTuple):
    """The work for a token, or in a second."""

    operations: float  # float32 operations in matrix products
    bytes_read: float = 0  # from memory


def machine() -> Work:
    """A second of work, at the best of three tries. Memory is read by BLAS and by our kernel."""
    readers = {backend: Contender("limits.read", {}, backend) for backend in ("numpy", "numba")}
    results = race({"product": Contender("limits.product"), **readers}, 3)
    best = {name: max(result.values) for name, result in results.items()}
    return Work(best.pop("product"), max(best.values()))


def decoding(config: dict[str, Any], bytes_per_weight: int, batch: int = 1) -> Work:
    """Each step reads every weight once, and multiplies it by every row."""
    weights = sum(_matrices(config))
    return Work(2 * weights, weights * bytes_per_weight / batch)


def prefill(config: dict[str, Any], length: int) -> Work:
    """Only the last token needs the output layer."""
    return Work(2 * _matrices(config)[0] + _attention(config, length / 2))


def training(config: dict[str, Any], keys: float, frozen: bool = False) -> Work:
    """A token reads `keys` keys on average. A frozen weight saves one of three products."""
    return Work((4 if frozen else 6) * sum(_matrices(config)) + 3 * _attention(config, keys))


def _matrices(config: dict[str, Any]) -> tuple[int, int]:
    """The weights in the layers, and in the output layer."""
    model = init_empty(ZeroPoint, Settings(config, "The config"), None)
    in_layers = sum(p.size for layer in model.model.layers for p in layer.parameters())
    return in_layers, model.lm_head.weight.size


def _attention(config: dict[str, Any], keys: float) -> float:
    return 4 * config["num_hidden_layers"] * config["hidden_size"] * keys
