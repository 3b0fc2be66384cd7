"""The third study: a converted model, beside its original and windows of the same state."""

import functools
import time
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from zeropoint import conversion
from zeropoint.api.language_model import ZeroPoint
from zeropoint.api.provenance import fingerprint
from zeropoint.audit import arms, passkeys, probes
from zeropoint.audit.corpus import digest, encode, sequences
from zeropoint.audit.plan import Converted
from zeropoint.audit.results import Results, Run
from zeropoint.audit.training import by_position, token_losses
from zeropoint.base.errors import ZeroPointError
from zeropoint.conversion.assembly import RECIPE
from zeropoint.training.workers import Workers

NAME, ORIGINAL = "converted", "original"
REFERENCE = Path(__file__).parents[2] / "model_cards" / "ZeroPoint"  # in a clone of the project
_PROBED_POSITIONS = 4
_PHRASE = 8  # tokens


def slots_name(count: int) -> str:
    return f"{count} slots"


def window_name(count: int) -> str:
    return f"window for {count}"


def planned_runs(plan: Mapping[str, Any], texts: Sequence[str]) -> list[Run]:
    """The key of every run. Only the last set of texts is scored at all the slot counts."""
    counts = sorted(plan["slot_counts"])
    keys: list[Run] = [{"arm": slots_name(count), "purpose": "probe"} for count in counts]
    for length, _ in plan["passkey_texts"]:
        keys += [{"arm": arm, "purpose": "passkeys", "length": length} for arm in _asked(counts)]
    for text in texts:
        sizes = counts if text == texts[-1] else counts[:1]
        names = [ORIGINAL, *(name(n) for n in sizes for name in (window_name, slots_name))]
        keys += [{"arm": arm, "purpose": "perplexity", "text": text} for arm in names]
    return [{"study": NAME, **key} for key in [*keys, {"arm": "all", "purpose": "decoding"}]]


def _asked(counts: Sequence[int]) -> list[str]:
    """The arms to ask for passkeys and to time. Of the windows, the largest is enough."""
    return [ORIGINAL, *map(slots_name, counts), window_name(max(counts))]


def load(source: str | PathLike[str]) -> ZeroPoint:
    """A converted model, from its checkpoint or from a folder of its fitted parameters."""
    is_parameters = Path(source, RECIPE).is_file()
    model = conversion.assemble(source) if is_parameters else ZeroPoint.from_pretrained(source)
    if model.config.get("mixer") != "slots" or model.config["token_shift"]:
        raise ZeroPointError(f"{source} is not a converted model. Make one with zeropoint convert.")
    return model


class ConvertedStudy:
    """`texts` are sets of documents, by name. The last also has the passkeys hidden in it."""

    def __init__(self, plan: Converted, model: ZeroPoint, texts: Mapping[str, list[str]]) -> None:
        self._plan, self._model, tokenizer = plan, model, model._require_tokenizer()
        # With full attention for its mixer, a converted model is the original again.
        self._arms = {ORIGINAL: conversion.with_settings(model, mixer="full")}
        for count in plan.slot_counts:
            slots = conversion.with_settings(model, num_slots=count)
            self._arms[window_name(count)] = conversion.equal_window(slots)
            self._arms[slots_name(count)] = slots
        self._widest = arms.entries(self._arms[window_name(max(plan.slot_counts))].config)
        longest = max(plan.length, *dict(plan.passkey_texts), *plan.decoding_lengths)
        self._arms[ORIGINAL].model.check_length(longest)

        documents = {name: encode(tokenizer, each) for name, each in texts.items()}
        self._sequences = {
            name: sequences(each, plan.length, plan.sequences) for name, each in documents.items()
        }
        self._stream = [np.concatenate(list(documents.values())[-1])]
        self._haystacks = {
            length: passkeys.hide(sequences(self._stream, length, count), tokenizer, self._widest)
            for length, count in plan.passkey_texts
        }
        self._decoded = sequences(self._stream, max(plan.decoding_lengths), 1)[0].tolist()

    def run(self, results: Results) -> None:
        """Add the runs that `results` lacks."""
        for key in planned_runs(vars(self._plan), list(self._sequences)):
            results.once(functools.partial(self._measure, **key), **key)

    def _measure(self, study: str, arm: str, purpose: str, length: int = 0, text: str = "") -> Run:
        match purpose:
            case "probe":
                return self._probe(arm)
            case "passkeys":
                return self._passkeys(arm, length)
            case "perplexity":
                return self._perplexity(arm, text)
        return self._decoding()

    def facts(self) -> Run:
        """What the audit needs to know of the models and the texts."""
        base, stacks = self._model._provenance.base, [*self._haystacks.values()]
        haystacks = [haystack for each in stacks for haystack in each]
        return {
            "model": base and base.repo_id,
            "fingerprint": fingerprint(self._model),
            "parameters": sum(p.size for p in self._arms[ORIGINAL].parameters()),
            "configs": {name: model.config for name, model in self._arms.items()},
            "texts": {name: digest(ids) for name, ids in self._sequences.items()},
            "haystacks": digest(*(np.array(haystack.ids) for haystack in haystacks)),
            "least_distance": min(q.distance for each in haystacks for q in each.questions),
            "least_novelty": min(_novelty(haystack.ids) for haystack in haystacks),
        }

    def _probe(self, name: str) -> Run:
        model = self._arms[name]
        ids = self._stream[0][: arms.entries(model.config) + model.config["block_size"] // 2 + 1]
        beside = probes.beside_full(model, self._arms[ORIGINAL], ids)
        return beside | probes.of_model(model, ids, _PROBED_POSITIONS)

    def _perplexity(self, name: str, text: str) -> Run:
        model, ids = self._arms[name], self._sequences[text]
        losses = token_losses(model, ids)
        return {
            "targets": digest(ids),
            "losses": losses[:, -(ids.shape[1] // 2) :].mean(axis=1, dtype=np.float64).tolist(),
            "by_position": by_position(losses),
            "state_bytes": arms.state_bytes(model, ids.shape[1]),
            "flops": arms.flops(model, ids.shape[1]),
        }

    def _passkeys(self, name: str, length: int) -> Run:
        haystacks = self._haystacks[length]
        ask = functools.partial(passkeys.recalled, self._arms[name])
        with Workers() as workers:
            hits = workers.evaluate(ask, haystacks)
        return {"targets": digest(*(np.array(each.ids) for each in haystacks)), "hits": hits}

    def _decoding(self) -> Run:
        """At each length, time the arms in turn on the last block, which has one slot write."""
        models = {name: self._arms[name] for name in _asked(self._plan.slot_counts)}
        caches = {name: model.new_cache() for name, model in models.items()}
        speeds: dict[str, list[list[float]]] = {name: [] for name in models}
        sizes: dict[str, list[int]] = {name: [] for name in models}
        done = 0
        for length in self._plan.decoding_lengths:
            start = length - self._model.config["block_size"]
            for name, model in models.items():
                caches[name].reserve(length)
                passkeys.read(model, self._decoded[done:start], caches[name])
                model._predictor.next_logits([self._decoded[:1]], caches[name].copy())  # to warm up
                speeds[name].append([])
                sizes[name].append(caches[name].nbytes)
            for _ in range(self._plan.decoding_repeats):
                for name, model in models.items():
                    cache, clock = caches[name].copy(), time.perf_counter()
                    for token in self._decoded[start:length]:
                        model._predictor.next_logits([[token]], cache)
                    speeds[name][-1].append((length - start) / (time.perf_counter() - clock))
            done = start
        return {"tokens_per_second": speeds, "state_bytes": sizes}


def _novelty(ids: Sequence[int]) -> float:
    """The share of a text's phrases that it hasn't used before."""
    phrases = [tuple(ids[start : start + _PHRASE]) for start in range(len(ids) - _PHRASE + 1)]
    return len(set(phrases)) / len(phrases)
