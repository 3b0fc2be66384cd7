"""The options of generation, and choosing the next token by them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypedDict

import numpy as np

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.models.cache import checked_dtype

Ids = tuple[int, ...]

CONSTRAINTS = ("json_schema", "regex", "choices")
_BLOCK = 256  # weights that are summed together when a token is drawn


class Keywords(TypedDict, total=False):
    """What `generate`, `stream`, `chat` and `complete` take. None is like leaving one out."""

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
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    json_schema: Any
    regex: str | None
    choices: Sequence[str] | None
    speculate: bool | None
    batch_size: int | None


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
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Sequence[tuple[int, float]] = ()
    constraint: Mapping[str, Any] | None = None  # one of CONSTRAINTS, as it was given
    speculate: bool = False
    batch_size: int | None = None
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
            if value is not None and name not in CONSTRAINTS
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
        options = cls(**(stored | given))
        if constraint := {
            key: keywords[key] for key in CONSTRAINTS if keywords.get(key) is not None
        }:
            clashes = [*constraint, *(key for key in ("stop", "min_new_tokens") if given.get(key))]
            if len(clashes) > 1:
                first, second = map(checks.option, clashes[:2])
                raise ZeroPointError(f"{first} can't be held to together with {second}. Give one.")
            return replace(options, constraint=constraint, stop=(), min_new_tokens=0)
        return options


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


def _within(bound: float, name: str, value: Any) -> float:
    if checks.number_fault(value, -bound, math.inf) or value > bound:
        raise ZeroPointError(
            f"{name} must be a number from -{bound} to {bound}, not {value!r:.80}."
        )
    return float(value)


def _logit_bias(name: str, value: Any) -> list[tuple[int, float]]:
    """JSON's keys are strings, so an id may be one."""
    checks.instance(name, value, Mapping, "a dict from token ids to numbers")
    ids = [int(x) if isinstance(x, str) and x.isdecimal() and len(x) < 20 else x for x in value]
    biases = [_within(100, f"Each value of {name}", bias) for bias in value.values()]
    return list(zip(_ids(name, ids), biases, strict=True))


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
    "presence_penalty": partial(_within, 2),
    "frequency_penalty": partial(_within, 2),
    "logit_bias": _logit_bias,
    "speculate": _flag,
    "batch_size": partial(checks.integer, most=4096),
    "sequence_bias": _biases,
    "bad_words_ids": _words,
    "suppress_tokens": _ids,
    "begin_suppress_tokens": _ids,
}
# The option that each key of generation_config.json sets.
_STORED = {
    "stop_strings" if name == "stop" else name: name
    for name in (
        *("max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p"),
        *("min_p", "repetition_penalty", "stop", "sequence_bias", "bad_words_ids"),
        *("suppress_tokens", "begin_suppress_tokens"),
    )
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


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class Sampler:
    """Chooses the tokens that follow one prompt. Rows don't share their random numbers."""

    def __init__(
        self,
        options: Options,
        row: int = 0,
        end_tokens: Collection[int] = (),
        prompt_length: int = 0,
    ) -> None:
        self._options, self._end_tokens, self._prompt_length = options, end_tokens, prompt_length
        # As in transformers, a bad word that is only an end token is allowed.
        bad = [word for word in options.bad_words_ids if word[1:] or word[0] not in end_tokens]
        self._biases = [*options.sequence_bias, *((word, -math.inf) for word in bad)]
        self._biases += [((token,), bias) for token, bias in options.logit_bias]
        self._rng = None
        if options.do_sample and options.temperature > 0:
            self._rng = np.random.default_rng(None if options.seed is None else [options.seed, row])

    def choose(
        self, logits: np.ndarray, earlier: Sequence[int], allowed: np.ndarray | None = None
    ) -> int:
        """The token to follow the tokens `earlier`, of those that the mask `allowed` leaves."""
        if not math.isfinite(logits[best := int(logits.argmax())]):
            raise ZeroPointError(
                "The model's logits are not finite. Its weights are damaged, or its training "
                "diverged: use another checkpoint."
            )
        scores = self._adjusted(logits, earlier)
        if allowed is None:
            return best if scores is logits and self._rng is None else self._pick(scores)
        tokens = np.flatnonzero(allowed[: len(scores)])
        if not len(tokens):
            raise ZeroPointError("The constraint allows no token here, so it can't be met.")
        scores = scores[tokens]
        # A constraint outranks a ban.
        return int(tokens[self._pick(scores if scores.max() > -np.inf else logits[tokens])])

    def _adjusted(self, logits: np.ndarray, earlier: Sequence[int]) -> np.ndarray:
        """The logits with biases, penalties and bans, in transformers' order. Copied if changed."""
        options, chosen = self._options, len(earlier) - self._prompt_length
        banned = [*options.suppress_tokens, *options.begin_suppress_tokens * (not chosen)]
        banned += self._end_tokens if chosen < options.min_new_tokens else ()
        counts_repeats = chosen and (options.presence_penalty or options.frequency_penalty)
        if not (self._biases or banned or counts_repeats or options.repetition_penalty != 1):
            return logits
        scores = logits.copy()
        for (*before, token), bias in self._biases:
            if token < len(scores) and before == list(earlier[len(earlier) - len(before) :]):
                scores[token] += bias
        if (penalty := options.repetition_penalty) != 1:
            scores, tokens = scores.astype(np.float64), np.array(earlier, np.intp)
            seen = scores[tokens]
            scores[tokens] = np.where(seen > 0, seen / penalty, seen * penalty)
        if counts_repeats:
            tokens, counts = np.unique(earlier[-chosen:], return_counts=True)
            scores[tokens] -= options.presence_penalty + options.frequency_penalty * counts
        for token in banned:
            scores[token : token + 1] = -np.inf  # One past the vocabulary is passed over.
        return scores

    def _pick(self, scores: np.ndarray) -> int:
        if self._rng is None:
            return int(scores.argmax())
        tokens, weights = self._candidates(scores)
        index = _draw(weights, 1 - self._rng.random())
        return index if tokens is None else int(tokens[index])

    def _candidates(self, scores: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """The tokens that pass the filters, or None for all, and their weights, of at most 1."""
        options, tokens = self._options, None
        if 0 < options.top_k < len(scores):
            tokens = np.flatnonzero(scores >= np.partition(scores, -options.top_k)[-options.top_k])
            scores = scores[tokens]
        weights = scores - scores.max()
        with np.errstate(over="ignore"):
            weights *= min(max(1 / options.temperature, 1e-30), 1e30)
        np.exp(weights, out=weights)
        if options.top_p == 1 and not options.min_p:
            return tokens, weights
        if options.top_p < 1:
            kept = _nucleus(weights, options.top_p)
            kept = kept[weights[kept] >= options.min_p]
        else:
            kept = np.flatnonzero(weights >= options.min_p)
        return kept if tokens is None else tokens[kept], weights[kept]


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The heaviest that together have this share, in falling order. Few of the rest are sorted."""
    total = float(weights.sum())
    # Those below the last floor can't together fill the tail.
    for floor in (1e-2, 1e-3, 1e-4, min((1 - share) * total / len(weights), 1.0)):
        heavy = np.flatnonzero(weights >= floor)
        if weights[heavy].sum() >= share * total:
            break
    heavy = heavy[np.argsort(-weights[heavy], kind="stable")]
    return heavy[: weights[heavy].cumsum(dtype=np.float64).searchsorted(share * total) + 1]


def _draw(weights: np.ndarray, share: float) -> int:
    """Where the running sum of `weights` reaches a `share`, above 0, of their total.

    A running sum of a whole vocabulary is slow, so the block is found first.
    """
    if len(weights) <= _BLOCK:
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted(share * totals[-1]))
    sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    totals = sums.cumsum(dtype=np.float64)
    block = int(totals.searchsorted(target := share * totals[-1]))
    rest = (target - (totals[block - 1] if block else 0)) / sums[block]
    return block * _BLOCK + _draw(weights[block * _BLOCK :][:_BLOCK], min(rest, 1))
