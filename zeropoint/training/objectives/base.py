"""What an objective supplies, and running an encoder over rows without training it."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.nn import Module, Parameter
from zeropoint.nn.linear import Linear
from zeropoint.nn.module import in_mode
from zeropoint.text.batching import Tokens
from zeropoint.text.tokenizer import Tokenizer
from zeropoint.training.batches import RowBatches
from zeropoint.training.workers import LossOutput, Objective, Workers

if TYPE_CHECKING:
    from zeropoint.data import Data, Examples
    from zeropoint.models.encoders.network import BertNetwork
    from zeropoint.training.config import TrainConfig

Network = TypeVar("Network")

_TOKENS_AT_ONCE = 1024  # for a thread: enough for fast matmuls, and few enough for its cache


class TrainingObjective(ABC, Generic[Network]):
    """How data becomes examples for `network`, and the loss and scores on them.

    The network's `model` is its stack of layers. Only `start` may change the network.
    """

    usual_steps = 100  # by default, the data is read until there are this many, or ten times
    has_reference = False  # whether `loss` takes the values of `reference` as a keyword
    has_dropout = True
    scoring_seed: int | None = None  # shuffles the rows that are scored, if their batches matter

    def __init__(self, network: Network, tokenizer: Tokenizer) -> None:
        self.network, self.tokenizer = network, tokenizer

    @abstractmethod
    def defaults(self, given: TrainConfig) -> TrainConfig:
        """The settings for those that `given` leaves open. Refuses those that don't apply."""

    @abstractmethod
    def examples(self, data: Data, config: TrainConfig) -> Examples:
        """`data` as tokens. The training data is read before the validation data."""

    @abstractmethod
    def loss(self, examples: Examples, rows: np.ndarray) -> LossOutput:
        """The summed loss on one micro-batch: the examples with these numbers."""

    def bound(self, examples: Examples) -> Objective:
        """`loss` on these examples, as the loop takes it."""
        return functools.partial(self.loss, examples)

    @abstractmethod
    def show(self, examples: Examples, row: int) -> str:
        """One example as text, in which a reader can see what is learned."""

    @abstractmethod
    def scores(self, means: Mapping[str, float], examples: Examples) -> dict[str, float]:
        """What `zeropoint eval` prints, given the means of `loss` on `examples`."""

    def reference(self, examples: Examples, rows: np.ndarray) -> np.ndarray:
        """What `loss` needs to know of these examples from the model before its first step."""
        raise NotImplementedError

    def card_scores(self, means: Mapping[str, float]) -> dict[str, float]:
        """What a model card shows of the means on the validation data."""
        return dict(means)

    def identity(self, model_config: dict[str, Any]) -> dict[str, Any]:
        """The settings of the model that a resumed run must have too."""
        return model_config

    def start(self, config: TrainConfig, examples: Examples, is_resumed: bool) -> None:
        """Make the network ready to learn `examples`: give it a head, if it lacks one."""

    def check_scorable(self) -> None:
        """Refuse a network that can be trained on this objective, and can't be scored yet."""

    def thread_bytes(self, trained: Sequence[Parameter]) -> int:
        """The memory that a thread needs besides that of its tokens."""
        return 0


def token_bytes(stack: Module) -> int:
    """About the memory that one token's activations take in training."""
    layers = [module for _, module in stack.named_modules() if isinstance(module, Linear)]
    return 4 * sum(sum(layer.weight.shape) for layer in layers)


def perplexity(loss: float) -> float:
    """exp(loss), without overflow."""
    return math.exp(min(loss, 700))


def map_rows(
    network: BertNetwork,
    read: Callable[[Tensor, np.ndarray], Iterable[Any]],
    rows: Sequence[Tokens],
) -> list[Any]:
    """What `read(hidden, mask)` makes of each row, in evaluation mode.

    Rows of similar length run together, and each thread takes whole batches.
    """
    from tqdm import tqdm

    def run(numbers: np.ndarray) -> None:
        found = read(*network._read([rows[number] for number in numbers]))
        results.update(zip(numbers.tolist(), found, strict=True))
        bar.update(len(numbers))

    results: dict[int, Any] = {}
    batches = RowBatches(np.array([len(row.ids) for row in rows]), len(rows), None, _TOKENS_AT_ONCE)
    bar = tqdm(total=len(rows), unit="text", leave=False, disable=None, delay=2)
    with bar, Workers() as workers, in_mode(network, training=False):
        workers.evaluate(
            run, batches.divide(list(batches.epoch(0)), workers.threads) if rows else []
        )
    return [results[number] for number in range(len(rows))]
