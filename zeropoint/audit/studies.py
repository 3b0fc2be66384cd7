"""The two studies of new models, and their protocol: tune each arm, then train several seeds."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from zeropoint.api.language_model import ZeroPoint
from zeropoint.audit import arms, probes
from zeropoint.audit.corpus import Corpus, digest, encode, sequences
from zeropoint.audit.plan import RecallTraining, Training
from zeropoint.audit.results import Results, Run
from zeropoint.audit.training import (
    POSITION_BINS,
    RECIPE,
    Labelled,
    by_position,
    token_hits,
    token_losses,
    train,
)
from zeropoint.functional.losses import IGNORED
from zeropoint.optim.updater import NotFinite
from zeropoint.text.new_tokenizer import train_tokenizer

_PROBED_POSITIONS = 24
KEYS, VALUES, FILLER = range(64), range(64, 128), range(128, 160)
_FIRST_PLACE = 8  # No pair is among the first tokens, which a sink would keep.
_TRAINING, _VALIDATION, _TEST = range(3)  # in the seed, so that the three never share a draw


class Study(Protocol):
    name: str
    config: dict[str, Any]
    hashes: dict[str, str]  # of the data and the tokenizer
    sample: np.ndarray  # one validation sequence

    @property
    def plan(self) -> Training: ...

    def facts(self) -> dict[str, Any]:
        """What the audit needs to know of the data."""

    def examples(self, seed: int) -> Labelled: ...

    def validate(self, model: ZeroPoint) -> float:
        """A loss."""

    def test(self, model: ZeroPoint) -> dict[str, Any]: ...


def run_study(study: Study, compared: Sequence[arms.Arm], results: Results) -> None:
    """Add the runs that `results` lacks. Only the final runs, after tuning, see the test data."""
    plan = study.plan
    for arm in compared:
        once = functools.partial(results.once, study=study.name, arm=arm.name)
        once(functools.partial(_probe, study, arm), purpose="probe")
        trial = functools.partial(_trial, study, arm)
        tuning = [
            once(
                functools.partial(trial, rate, plan.tuning_seed, is_final=False),
                purpose="tune",
                rate=rate,
                seed=plan.tuning_seed,
            )
            for rate in plan.rates
        ]
        if (best := best_rate(tuning)) is not None:
            for seed in plan.seeds:
                final = functools.partial(trial, best, seed, is_final=True)
                once(final, purpose="final", rate=best, seed=seed)


def best_rate(tuning: Iterable[Run]) -> float | None:
    """The rate with the lowest validation loss, unless every run failed."""
    scores = [(run["validation_loss"], run["rate"]) for run in tuning if "failure" not in run]
    return min(scores)[1] if scores else None


def _probe(study: Study, arm: arms.Arm) -> Run:
    try:
        return probes.of_arm(arm, study.config)
    except NotFinite as error:
        return {"failure": str(error)}


def _trial(study: Study, arm: arms.Arm, rate: float, seed: int, is_final: bool) -> Run:
    plan, model = study.plan, arms.build(arm, study.config, seed)
    run: Run = {
        "config": model.config,
        "recipe": RECIPE,
        "hashes": {**study.hashes, "backbone": arms.backbone_digest(model)},
        "parameters": sum(p.size for p in model.parameters() if p.requires_grad),
        "flops": arms.flops(model, plan.length),
        "state_bytes": arms.state_bytes(model, plan.length),
    }
    try:
        run |= train(model, study.examples(seed), plan.batch_size, plan.steps, rate, seed)
    except NotFinite as error:
        return run | {"failure": str(error)}
    if not math.isfinite(loss := study.validate(model)):
        return run | {"failure": f"The validation loss is {loss}."}
    run["validation_loss"] = loss
    if is_final:
        ids = study.sample[: probes.probe_length(study.config)]
        run |= {"test": study.test(model), "probes": probes.of_model(model, ids, _PROBED_POSITIONS)}
    return run


class Language:
    """A test sequence has twice the training length. Its first half gives the main score."""

    name = "language"

    def __init__(self, plan: Training, corpus: Corpus) -> None:
        self.plan, self._corpus = plan, corpus
        self._fitted_on = corpus.train
        tokenizer = train_tokenizer(self._fitted_on, "bpe", plan.config["vocab_size"])
        size = tokenizer.vocab_size
        self.config = {**plan.config, "vocab_size": size, "max_position_embeddings": plan.length}
        self._train = sequences(encode(tokenizer, corpus.train), plan.length)
        self._validation = sequences(encode(tokenizer, corpus.validation), plan.length, plan.scored)
        self._test = sequences(encode(tokenizer, corpus.test), 2 * plan.length + 1, plan.scored)
        self.sample = self._validation[0]
        # A byte-level token is spelled with one character for each of its bytes.
        sizes = [len(tokenizer.backend.id_to_token(token) or "") for token in range(size)]
        self._bytes = np.array(sizes)[self._test[:, 1:]]
        self.hashes = {
            "tokenizer": digest(tokenizer.backend.to_str()),
            "train": digest(self._train),
            "validation": digest(self._validation),
        }

    def facts(self) -> dict[str, Any]:
        return self._corpus.facts() | {
            "tokenizer_documents": [digest(document) for document in self._fitted_on],
            "test_sequences": len(self._test),
        }

    def examples(self, seed: int) -> Labelled:
        return Labelled(self._train, self._train)

    def validate(self, model: ZeroPoint) -> float:
        return float(token_losses(model, self._validation).mean())

    def test(self, model: ZeroPoint) -> dict[str, Any]:
        reader = arms.without_limit(model)
        losses = token_losses(reader, self._test)
        within, beyond = (
            float(loss.sum(dtype=np.float64) / size.sum() / math.log(2))
            for loss, size in zip(np.hsplit(losses, 2), np.hsplit(self._bytes, 2), strict=True)
        )
        return {
            "targets": digest(self._test),
            "bits_per_byte": within,
            "bits_per_byte_beyond": beyond,
            "by_position": by_position(losses, 2 * POSITION_BINS),
            "sliding_window": None if reader is model else arms.entries(reader.config),
        }


class Recall:
    """Batches mix the pair counts, and no training example comes twice.

    Half of the training and validation examples are shrunk by a random factor, pairs and distances
    alike, so that some questions come while their pair is in the window. Without those, slots are
    slow to learn, and the window has nothing to be tuned on.
    """

    name = "recall"

    def __init__(self, plan: RecallTraining) -> None:
        self.plan = plan
        self.config = {**plan.config, "max_position_embeddings": plan.length}
        self._validation = self._draw(plan.scored, [_VALIDATION], shrinks=True)
        self._test = self._draw(plan.scored, [_TEST])
        self.sample = self._validation.ids[0]
        self.hashes = {"validation": digest(*self._validation)}

    def facts(self) -> dict[str, Any]:
        """Measured on the test examples, and not taken from the plan."""
        places, distances, filler = [], [], []
        for ids, labels in zip(*self._test, strict=True):
            asked = np.flatnonzero(labels != IGNORED) - 1
            stated = np.flatnonzero(np.isin(ids[: asked[0]], KEYS))
            places += stated.tolist()
            distances.append(asked[0] - stated[-1] - 1)
            filler.append(np.isin(ids[: self.plan.stretch], FILLER).mean())
        quarters = np.histogram(places, 4, (_FIRST_PLACE, self.plan.stretch))[0] / len(places)
        return {
            "first_place": min(places),
            "share_by_quarter": quarters.tolist(),
            "least_filler": float(min(filler)),
            "least_distance": int(min(distances)),
            "chance": 1 / len(VALUES),
        }

    def examples(self, seed: int) -> Labelled:
        return self._draw(self.plan.steps * self.plan.batch_size, [_TRAINING, seed], shrinks=True)

    def validate(self, model: ZeroPoint) -> float:
        ids, labels = self._validation
        return float(token_losses(model, ids)[labels[:, 1:] != IGNORED].mean())

    def test(self, model: ZeroPoint) -> dict[str, Any]:
        (ids, labels), kinds = self._test, len(self.plan.counts)
        hits, asked = token_hits(model, ids), labels[:, 1:] != IGNORED
        accuracy = [float(hits[kind::kinds][asked[kind::kinds]].mean()) for kind in range(kinds)]
        return {"targets": digest(ids, labels), "accuracy": accuracy}

    def _draw(self, count: int, seed: list[int], shrinks: bool = False) -> Labelled:
        plan, rng = self.plan, np.random.default_rng(seed)
        ids = rng.choice(FILLER, (count, self.plan.length))
        labels = np.full(ids.shape, IGNORED)
        for row in range(count):
            scale = min(rng.uniform(0, 2), 1) ** 3 if shrinks else 1
            size = max(round(scale * plan.counts[row % len(plan.counts)]), min(plan.counts))
            keys, values = rng.choice(KEYS, size, replace=False), rng.choice(VALUES, size)
            stretch = max(2 * int(scale * plan.stretch / 2), _FIRST_PLACE + 2 * size)
            places = rng.choice(np.arange(_FIRST_PLACE, stretch, 2), size, replace=False)
            ids[row, places], ids[row, places + 1] = keys, values
            asked = rng.permutation(size)[: plan.questions]
            places = stretch + int(scale * plan.gap) + 2 * np.arange(len(asked))
            ids[row, places] = keys[asked]
            ids[row, places + 1] = labels[row, places + 1] = values[asked]
        return Labelled(ids, labels)
