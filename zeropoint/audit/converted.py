"""The third study: a converted model, beside its original and windows of the same state."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from zeropoint import conversion
from zeropoint.api.language_model import ZeroPoint
from zeropoint.api.provenance import fingerprint
from zeropoint.audit import arms, haystacks, probes
from zeropoint.audit.corpus import encode, sequences
from zeropoint.audit.haystacks import KINDS, Haystack
from zeropoint.audit.plan import Converted, Reading
from zeropoint.audit.results import Results, Run
from zeropoint.audit.wordings import WORDINGS
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.conversion.assembly import RECIPE
from zeropoint.hub.layout import FORMAT_KEY
from zeropoint.inference.steps import PREFILL_CHUNK
from zeropoint.training.workers import Workers

NAME, ORIGINAL = "converted", "original"
EVEN_WINDOW, UNEVEN_WINDOW, EVEN_SLOTS = (
    "even window for {}",
    "uneven window for {}",
    "{} even slots",
)
REFERENCE = Path(__file__).parents[2] / "model_cards" / "ZeroPoint"  # in a clone of the project
_FORMAT = 2  # of a results.json with this study, which a reader of format 1 can't report
_PROBED_POSITIONS = 4
_PHRASE = 8  # tokens
Arms = dict[str, ZeroPoint]


def slots_name(count: int) -> str:
    return f"{count} slots"


def way_name(way: Mapping[str, Any]) -> str:
    changes = (f"{key.removeprefix('slot_')} {x:g}" for key, x in way.items() if key != "num_slots")
    return ", ".join([slots_name(way["num_slots"]), *changes])


def load(source: str | PathLike[str]) -> ZeroPoint:
    """A converted model, from its checkpoint or from a folder of its fitted parameters."""
    is_parameters = Path(source, RECIPE).is_file()
    model = conversion.assemble(source) if is_parameters else ZeroPoint.from_pretrained(source)
    if model.config.get("mixer") != "slots" or model.config["token_shift"]:
        raise ZeroPointError(f"{source} is not a converted model. Make one with zeropoint convert.")
    return model


def rivals(model: ZeroPoint, count: int, even_slots: bool = False) -> Arms:
    """`model` with a mean of `count` slots, and the arms that have as many bytes of state."""
    slots = conversion.with_settings(model, num_slots=count)
    window = conversion.equal_window(slots)
    found = {slots_name(count): slots, EVEN_WINDOW.format(count): window}
    if budgets := slots.config.get("slot_budgets"):
        size = window.config["num_slots"]
        found[UNEVEN_WINDOW.format(count)] = conversion.with_settings(
            window, num_slots=size, slot_budgets=(np.array(budgets) + size - count).tolist()
        )
        if even_slots:
            found[EVEN_SLOTS.format(count)] = conversion.with_settings(slots, slot_budgets=None)
    return found


class ConvertedStudy:
    """`texts` are sets of documents, by name. The last also gives the stream and the timed text."""

    def __init__(self, plan: Converted, model: ZeroPoint, texts: Mapping[str, list[str]]) -> None:
        self._plan, self._model, self._tokenizer = plan, model, model._require_tokenizer()
        # With full attention for its mixer, a converted model is the original again.
        self._original = conversion.with_settings(model, mixer="full", slot_budgets=None)
        lengths = [reading.length for reading in plan.readings]
        self._original.model.check_length(max(*lengths, *plan.timed_lengths))
        self._documents = {name: encode(self._tokenizer, each) for name, each in texts.items()}
        self._joined = np.concatenate(list(self._documents.values())[-1])
        self._timed = sequences([self._joined], max(plan.timed_lengths), 1)[0].tolist()
        self._arms: Arms = {ORIGINAL: self._original}
        self._texts: list[Run] = []  # what is known of each haystack
        readings = [run for reading in plan.readings for run in self._readings(reading)]
        counts = sorted({count for reading in plan.readings for count in reading.slot_counts})
        probed = {*map(slots_name, counts), UNEVEN_WINDOW.format(counts[0])} & self._arms.keys()
        timed = {name: self._arms[name] for name in (ORIGINAL, slots_name(counts[-1]))}
        self._runs: list[tuple[Run, Callable[[], Run]]] = [
            *(
                ({"purpose": "probe", "arm": x}, functools.partial(self._probe, x))
                for x in sorted(probed)
            ),
            ({"purpose": "timing"}, functools.partial(self._time, timed)),
            *readings,
            *self._stream(),
        ]

    def enter(self, results: Results, replace: bool) -> None:
        """Store the plan, and what the audit needs to know of the models and the texts."""
        base = self._model._provenance.base
        facts = {
            "model": base and base.repo_id,
            "fingerprint": fingerprint(self._model),
            "parameters": sum(p.size for p in self._original.parameters()),
            "context": self._original.context,
            "config": self._model.config,
            "budgets": {name: arms.budgets(model) for name, model in self._arms.items()},
            "texts": self._texts,
            "planned": [key for key, _ in self._runs],
        }
        results.keep_study(NAME, dataclasses.asdict(self._plan), facts, replace)
        results.values[FORMAT_KEY] = _FORMAT

    def run(self, results: Results) -> None:
        """Add the runs that `results` lacks. All arms read a text in one run."""
        for key, measure in self._runs:
            results.once(measure, study=NAME, **key)

    def _readings(self, reading: Reading) -> Iterator[tuple[Run, Callable[[], Run]]]:
        models = {ORIGINAL: self._original}
        for count in reading.slot_counts:
            models |= rivals(self._model, count, reading.even_slots)
        self._arms |= models
        widest = arms.entries(models[EVEN_WINDOW.format(max(reading.slot_counts))].config)
        # A window that covers much of the text fails a check, and doesn't stop the study.
        nearest = min(widest, reading.length // 4)
        questions = dict.fromkeys(KINDS, reading.questions) | {"nearest": nearest}
        texts = {name: _texts(each, reading.length) for name, each in self._documents.items()}
        for index, name in itertools.product(range(reading.texts), texts):
            if found := next(texts[name], None):
                key = {"purpose": "reading", "length": reading.length, "text": name, "index": index}
                ids, is_joined = found
                yield key, self._examination(key, models, ids, is_joined, **questions)

    def _stream(self) -> Iterator[tuple[Run, Callable[[], Run]]]:
        length, facts, ways = dataclasses.astuple(self._plan.stream)
        if len(self._joined) < length:
            notice(f"The stream is left out: the documents have fewer than {length:,} tokens.")
            return
        models = {way_name(way): conversion.with_settings(self._model, **way) for way in ways}
        key = {"purpose": "stream", "length": length}
        self._arms |= models
        yield key, self._examination(key, models, self._joined[:length], True, facts=facts)

    def _examination(
        self, key: Run, models: Arms, ids: np.ndarray, is_joined: bool, **questions: int
    ) -> Callable[[], Run]:
        """Plant the questions now, so that they are on record before any is asked."""
        wordings, seed = WORDINGS[self._plan.wordings], len(self._texts)
        haystack = haystacks.plant(ids.tolist(), self._tokenizer, wordings, seed=seed, **questions)
        distances = {k: [q.distance for q in haystack.questions if q.kind == k] for k in KINDS}
        known = {"targets": haystack.digest(), "is_joined": is_joined, "distances": distances}
        self._texts.append(key | known | {"novelty": _novelty(haystack.ids)})
        return functools.partial(_examine_all, models, haystack)

    def _probe(self, name: str) -> Run:
        model = self._arms[name]
        ids = self._joined[: arms.entries(model.config) + model.config["block_size"] // 2 + 1]
        beside = probes.beside_full(model, self._original, ids)
        return beside | probes.of_model(model, ids, _PROBED_POSITIONS)

    def _time(self, models: Arms) -> Run:
        """The arms read one text side by side. Give their tokens a second in each turn.

        Before each length, every turn decodes one block, which has one write to the slots. The
        other tokens are prefilled, in chunks that are dealt to the turns in rotation.
        """
        lengths, turns = self._plan.timed_lengths, self._plan.timed_turns
        block, dealer = self._model.config["block_size"], itertools.cycle(range(turns))
        caches = {name: model.new_cache() for name, model in models.items()}
        tokens = np.zeros((1 + len(lengths), turns))  # prefill, then decoding at each length
        seconds = {name: np.zeros_like(tokens) for name in models}

        def read(pieces: Sequence[list[int]], row: int, turn: int) -> None:
            tokens[row, turn] += sum(map(len, pieces))
            for name, model in models.items():
                clock = time.perf_counter()
                for piece in pieces:
                    model._predictor.next_logits([piece], caches[name])
                seconds[name][row, turn] += time.perf_counter() - clock

        for cache in caches.values():
            cache.reserve(lengths[-1])
        for row, (done, length) in enumerate(itertools.pairwise([0, *lengths]), 1):
            ids = self._timed[done:length]
            size = min(block, len(ids) // (turns + 1))
            unread, decoded = ids[: -size * turns], ids[-size * turns :]
            for start in range(0, len(unread), PREFILL_CHUNK):
                read([unread[start : start + PREFILL_CHUNK]], 0, next(dealer))
            for turn in range(turns):
                read([[token] for token in decoded[turn * size :][:size]], row, turn)
        return {"tokens_per_second": {name: (tokens / seconds[name]).tolist() for name in models}}


def _texts(documents: Sequence[np.ndarray], length: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Texts, and whether each is joined: the start of each long document, then all that is left."""
    yield from ((ids[:length], False) for ids in documents if len(ids) >= length)
    rest = np.concatenate([ids[length:] if len(ids) >= length else ids for ids in documents])
    yield from ((rest[at : at + length], True) for at in range(0, len(rest) - length + 1, length))


def _examine_all(models: Arms, haystack: Haystack) -> Run:
    def examine(model: ZeroPoint) -> Run:
        return haystacks.examine(model, haystack) | {"flops": arms.flops(model, len(haystack.ids))}

    with Workers() as workers:
        return {
            "arms": dict(zip(models, workers.evaluate(examine, [*models.values()]), strict=True))
        }


def _novelty(ids: Sequence[int]) -> float:
    """The share of a text's phrases that it hasn't used before."""
    phrases = [tuple(ids[start : start + _PHRASE]) for start in range(len(ids) - _PHRASE + 1)]
    return len(set(phrases)) / len(phrases)
