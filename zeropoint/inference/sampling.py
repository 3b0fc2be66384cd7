"""The options of generation, and choosing the next token by them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict

import numpy as np

from zeropoint.base.errors import ZeroPointError


class Keywords(TypedDict, total=False):
    """What `generate`, `stream` and `chat` take. None is the same as leaving one out."""

    max_new_tokens: int | None
    min_new_tokens: int | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    seed: int | None


# For each number: its type, its least and greatest values, and those in words.
_RANGES = {
    "max_new_tokens": (numbers.Integral, 0, 2**31, "a whole number, 0 or more"),
    "min_new_tokens": (numbers.Integral, 0, 2**31, "a whole number, 0 or more"),
    "top_k": (numbers.Integral, 0, math.inf, "a whole number, 0 (no filter) or more"),
    "seed": (numbers.Integral, 0, math.inf, "a whole number, 0 or more"),
    "temperature": (numbers.Real, 0, 1e30, "a number, 0 (greedy) or more"),
    "top_p": (numbers.Real, 0, 1, "a number from 0 to 1"),
    "min_p": (numbers.Real, 0, 1, "a number from 0 to 1"),
    "repetition_penalty": (numbers.Real, 1e-30, 1e30, "a number above 0"),
}


@dataclass(frozen=True)
class Options:
    """Every option, settled. `max_new_tokens` is None unless the caller insists on a number."""

    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    stop: Sequence[str] = ()
    seed: int | None = None
    usual_new_tokens: int = 256

    @classmethod
    def settle(cls, keywords: Mapping[str, Any], config: Mapping[str, Any]) -> Options:
        """The caller's `keywords`, over the values of generation_config.json, over the defaults."""
        if unknown := [name for name in keywords if name not in Keywords.__optional_keys__]:
            known = ", ".join(field.name for field in fields(cls)[:-1])
            raise ZeroPointError(f"Generation has no option {unknown[0]}. It has {known}.")
        given = _checked(keywords, "")
        stored = {name: config.get(name) for name in Keywords.__optional_keys__ - {"seed"}}
        stored["stop"] = config.get("stop_strings")
        stored = _checked(stored, " in generation_config.json")
        if "max_new_tokens" in stored:
            stored["usual_new_tokens"] = stored.pop("max_new_tokens")
        if "temperature" in given:
            given["do_sample"] = True
        return cls(**(stored | given))


def _checked(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The values that are not None."""
    result = {name: value for name, value in values.items() if value is not None}
    for name, value in result.items():
        if name == "stop":
            stop = result[name] = [value] if isinstance(value, str) else value
            fits = isinstance(stop, list | tuple) and all(s and isinstance(s, str) for s in stop)
            wanted = "a string or a list of strings, none empty"
        elif name == "do_sample":
            fits, wanted = np.isscalar(value) and value in (True, False), "True or False"
        else:
            kind, least, most, wanted = _RANGES[name]
            fits = isinstance(value, kind) and least <= value <= most  # type: ignore[operator]
        if not fits:
            raise ZeroPointError(f"{name}{where} must be {wanted}, not {value!r:.80}.")
    return result


class Sampler:
    """Chooses the tokens of one row of a batch. Rows don't share their random numbers."""

    def __init__(self, options: Options, row: int = 0) -> None:
        self._options = options
        self._rng = None
        if options.do_sample and options.temperature > 0:
            self._rng = np.random.default_rng(None if options.seed is None else [options.seed, row])

    def choose(self, logits: np.ndarray, earlier: Sequence[int], banned: Sequence[int] = ()) -> int:
        """The token to follow the tokens `earlier`. The steps are in transformers' order."""
        if not math.isfinite(logits.max()):
            raise ZeroPointError(
                "The model's logits are not finite. Its weights are damaged, or its training "
                "diverged: use another checkpoint."
            )
        scores = logits.astype(np.float64)
        if (penalty := self._options.repetition_penalty) != 1:
            seen = scores[earlier]
            scores[earlier] = np.where(seen > 0, seen / penalty, seen * penalty)
        scores[list(banned)] = -np.inf
        if self._rng is None:
            return int(scores.argmax())
        tokens, weights = self._candidates(scores)
        # Scaling the draw, not the weights, means that they needn't sum to exactly 1.
        totals = weights.cumsum()
        return int(tokens[totals.searchsorted((1 - self._rng.random()) * totals[-1])])

    def _candidates(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that pass the filters, with weights. The likeliest has 1, and always does."""
        options, tokens = self._options, np.arange(len(scores))
        if 0 < options.top_k < len(scores):
            tokens = np.flatnonzero(scores >= np.partition(scores, -options.top_k)[-options.top_k])
        with np.errstate(over="ignore"):
            weights = np.exp((scores[tokens] - scores.max()) / options.temperature)
        if options.top_p < 1:
            # Tokens below `floor` can't together fill the tail, so they needn't be sorted.
            total = weights.sum()
            floor = min((1 - options.top_p) * total / len(weights), 1.0)
            order = np.flatnonzero(weights >= floor)
            order = order[np.argsort(-weights[order], kind="stable")]
            order = order[: weights[order].cumsum().searchsorted(options.top_p * total) + 1]
            tokens, weights = tokens[order], weights[order]
        return tokens[weights >= options.min_p], weights[weights >= options.min_p]
