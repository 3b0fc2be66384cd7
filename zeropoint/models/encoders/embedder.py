"""One vector for a text from its tokens' states, by the modules of sentence-transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from zeropoint import functional as F
from zeropoint.autograd import Tensor
from zeropoint.base import checks
from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.functional.packed import row_starts, row_sums
from zeropoint.kernels.arrays import to_host
from zeropoint.text.tokenizer import Tokenizer

# A token's share in its text's vector, before the shares are scaled, given which tokens count.
_SHARES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cls": lambda counts: counts & (counts.cumsum(axis=1) == 1),
    "mean": lambda counts: counts,
    "mean_sqrt_len_tokens": lambda counts: counts,
    "weightedmean": lambda counts: counts * np.arange(1, counts.shape[1] + 1),
    "lasttoken": lambda counts: counts & (counts.cumsum(axis=1) == counts.sum(1, keepdims=True)),
}

# By the names of torch.nn's classes.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": F.tanh,
    "ReLU": F.relu,
    "GELU": partial(F.gelu, approximate="none"),
    "SiLU": F.swish,
    "Sigmoid": F.sigmoid,
}


@dataclass(frozen=True)
class Dense:
    """activation(x @ weight.T + bias), plus x or its projection if there is a residual."""

    weight: Tensor
    bias: Tensor | None
    activation: str
    has_residual: bool = False
    residual_weight: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        result = ACTIVATIONS[self.activation](F.linear(x, self.weight, self.bias))
        if not self.has_residual:
            return result
        return result + (x if self.residual_weight is None else F.linear(x, self.residual_weight))


def normalized(x: Tensor) -> Tensor:
    """Each row at a length of 1. A row of zeros stays."""
    return x / ((x * x).sum(axis=1, keepdims=True) + 1e-24).sqrt()


@dataclass(frozen=True)
class Embedder:
    """The `modes`' vectors side by side, then each of `steps`, and then the first `width` numbers.

    The defaults are those for a repo with no such modules: the mean, not normalised.
    """

    width: int
    modes: tuple[str, ...] = ("mean",)
    steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    max_length: int | None = None
    lowercase: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True

    def prompt(self, prompt: str | None, name: str | None) -> str:
        """The caller's own prompt, or else the one of that name, or else the default."""
        checks.instance("prompt", prompt, str | None, "a string")
        checks.instance("prompt_name", name, str | None, "a string")
        if prompt is not None and name is not None:
            notice(f"Given both, {option('prompt')} is used and {option('prompt_name')} is not.")
        if prompt is not None or name is None:
            return self.default_prompt if prompt is None else prompt
        if name not in (known := {"query": "", "document": "", **self.prompts}):
            raise ZeroPointError(
                f"This model has no prompt named {name!r:.60}, only {listing(map(repr, known))}. "
                f"Pick one of those, or give the text itself as {option('prompt')}."
            )
        if name not in self.prompts:
            notice(
                f"This model's files have no prompt named {name!r}, so none is added. If its card "
                f"asks for one, give that as {option('prompt')}."
            )
        return known[name]

    def prepared(self, text: str, prompt: str) -> str:
        """The text to tokenize."""
        return (prompt + text).lower() if self.lowercase else prompt + text

    def skipped(self, tokenizer: Tokenizer, prompt: str) -> int:
        """How many of the first tokens of a text with this prompt are left out of its vector."""
        if self.pools_prompt or not prompt:
            return 0
        return len(tokenizer.encode(self.prepared("", prompt))) - bool(tokenizer.markers[1])

    def __call__(self, hidden: Tensor, mask: np.ndarray, skipped: int | np.ndarray) -> Tensor:
        """Packed states to (texts, width)."""
        first = np.minimum(skipped, mask.sum(axis=1) - 1)
        counts = mask & (np.arange(mask.shape[1]) >= first[:, None])
        vectors = F.concatenate([_pool(mode, hidden, mask, counts) for mode in self.modes], axis=1)
        for step in self.steps:
            vectors = step(vectors)
        return vectors[:, : self.width]


def _pool(mode: str, hidden: Tensor, mask: np.ndarray, counts: np.ndarray) -> Tensor:
    if mode == "max":
        starts = row_starts(mask)
        texts = np.split(np.where(counts[mask][:, None], to_host(hidden.data), -np.inf), starts[1:])
        best = np.array([states.argmax(axis=0) for states in texts]) + starts[:, None]
        return hidden[best, np.arange(hidden.shape[1])]
    shares = _SHARES[mode](counts)
    total = shares.sum(axis=1, keepdims=True)
    return row_sums(hidden, mask, shares / (total**0.5 if "sqrt" in mode else total))
