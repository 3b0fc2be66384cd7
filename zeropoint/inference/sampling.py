"""The options of generation, and choosing the next token by them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import numpy as np

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.models.cache import checked_dtype

Ids = tuple[int, ...]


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
    cache_dtype: str | None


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
    cache_dtype: str | None = None
    # The rest come only from generation_config.json.
    usual_new_tokens: int = 256
    sequence_bias: Sequence[tuple[Ids, float]] = ()  # for the last id, after the others
    bad_words_ids: Sequence[Ids] = ()
    suppress_tokens: Ids = ()
    begin_suppress_tokens: Ids = ()

    @classmethod
    def settle(cls, keywords: Mapping[str, Any], config: Mapping[str, Any]) -> Options:
        """The caller's `keywords`, over the values of generation_config.json, over the defaults."""
        if unknown := [name for name in keywords if name not in Keywords.__annotations__]:
            known = ", ".join(Keywords.__annotations__)
            raise ZeroPointError(f"Generation has no option {unknown[0]}. It has {known}.")
        given = {
            name: _CHECKS[name](checks.option(name), value)
            for name, value in keywords.items()
            if value is not None
        }
        stored = {
            name: _CHECKS[name](f"{key} in generation_config.json", config[key])
            for key, name in _STORED.items()
            if config.get(key) is not None
        }
        if "max_new_tokens" in stored:
            stored["usual_new_tokens"] = stored.pop("max_new_tokens")
        if "temperature" in given:
            given["do_sample"] = True
        return cls(**(stored | given))


def ignored_keys(config: Mapping[str, Any], context: int | None) -> list[str]:
    """The keys of generation_config.json that may change transformers' text, and don't ours."""

    def is_off(key: str, value: Any) -> bool:
        if key == "max_length" and isinstance(value, int):
            return bool(config.get("max_new_tokens")) or value >= (context or math.inf)
        return value == 1 if key in _OFF_AT_ONE else not value

    unknown = (key for key in config if key not in _STORED and key not in _INERT)
    return [key for key in unknown if config[key] is not None and not is_off(key, config[key])]


def _flag(name: str, value: Any) -> bool:
    if not (np.isscalar(value) and value in (True, False)):
        raise ZeroPointError(f"{name} must be True or False, not {value!r:.80}.")
    return bool(value)


def _stops(name: str, value: Any) -> list[str]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list | tuple) or not all(s and isinstance(s, str) for s in stops):
        raise ZeroPointError(
            f"{name} must be a string or a list of strings, none empty, not {value!r:.80}."
        )
    return list(stops)


def _ids(name: str, value: Any) -> Ids:
    checks.instance(name, value, list | tuple, "a list of token ids")
    return tuple(checks.integer(f"Each id of {name}", token, least=0) for token in value)


def _words(name: str, value: Any) -> list[Ids]:
    checks.instance(name, value, list | tuple, "a list of lists of token ids")
    return [_ids(name, word) for word in value if word != []]


def _biases(name: str, value: Any) -> list[tuple[Ids, float]]:
    try:
        pairs = value.items() if isinstance(value, Mapping) else value
        return [(_ids(name, ids), float(bias)) for ids, bias in pairs if len(ids)]
    except (TypeError, ValueError):
        raise ZeroPointError(f"{name} must be a list such as [[[5, 7], -2.0]].") from None


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_new_tokens": partial(checks.integer, least=0, most=2**31),
    "min_new_tokens": partial(checks.integer, least=0, most=2**31),
    "do_sample": _flag,
    "temperature": checks.number,
    "top_k": partial(checks.integer, least=0),
    "top_p": checks.fraction,
    "min_p": checks.fraction,
    "repetition_penalty": partial(checks.number, least=1e-30, below=1e31),
    "stop": _stops,
    "seed": partial(checks.integer, least=0),
    "cache_dtype": checked_dtype,
    "sequence_bias": _biases,
    "bad_words_ids": _words,
    "suppress_tokens": _ids,
    "begin_suppress_tokens": _ids,
}
# The option that each key of generation_config.json sets.
_STORED = {
    "stop_strings" if name == "stop" else name: name
    for name in _CHECKS
    if name not in ("seed", "cache_dtype")
}
# Keys that are read elsewhere, that only say how to compute, or that only beam search reads.
_INERT = {
    *("eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("_from_model_config", "_commit_hash", "transformers_version", "use_cache", "low_memory"),
    *("cache_implementation", "compile_config", "disable_compile", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits", "remove_invalid_values"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens"),
    *("length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty"),
}
_OFF_AT_ONE = {
    *("num_beams", "num_return_sequences", "typical_p", "guidance_scale"),
    "encoder_repetition_penalty",
}


class Sampler:
    """Chooses the tokens of one row of a batch. Rows don't share their random numbers."""

    def __init__(self, options: Options, row: int = 0, end_tokens: Collection[int] = ()) -> None:
        self._options, self._end_tokens, self._chosen = options, end_tokens, 0
        # As in transformers, a bad word that is only an end token is allowed.
        bad = [word for word in options.bad_words_ids if word[1:] or word[0] not in end_tokens]
        self._biases = [*options.sequence_bias, *((word, -math.inf) for word in bad)]
        self._rng = None
        if options.do_sample and options.temperature > 0:
            self._rng = np.random.default_rng(None if options.seed is None else [options.seed, row])

    def choose(self, logits: np.ndarray, earlier: Sequence[int]) -> int:
        """The token to follow the tokens `earlier`. The steps are in transformers' order."""
        if not math.isfinite(logits.max()):
            raise ZeroPointError(
                "The model's logits are not finite. Its weights are damaged, or its training "
                "diverged: use another checkpoint."
            )
        options, scores = self._options, logits.copy()
        for (*before, token), bias in self._biases:
            if token < len(scores) and before == list(earlier[len(earlier) - len(before) :]):
                scores[token] += bias
        if (penalty := options.repetition_penalty) != 1:
            scores = scores.astype(np.float64)
            seen = scores[earlier]
            scores[earlier] = np.where(seen > 0, seen / penalty, seen * penalty)
        banned = [*options.suppress_tokens, *options.begin_suppress_tokens * (not self._chosen)]
        banned += self._end_tokens if self._chosen < options.min_new_tokens else ()
        for token in banned:
            scores[token : token + 1] = -np.inf  # One past the vocabulary is passed over.
        self._chosen += 1
        if self._rng is None:
            return int(scores.argmax())
        tokens, weights = self._candidates(scores.astype(np.float64))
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
