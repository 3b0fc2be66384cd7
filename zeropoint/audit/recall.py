"""The second study: recall of scattered key-value pairs, as their number passes the slots'."""

from typing import Any

import numpy as np

from zeropoint.api.language_model import ZeroPoint
from zeropoint.audit.corpus import digest
from zeropoint.audit.plan import RecallTraining
from zeropoint.audit.scoring import token_hits, token_losses
from zeropoint.audit.training import Labelled
from zeropoint.functional.losses import IGNORED

KEYS, VALUES, FILLER = range(64), range(64, 128), range(128, 160)
_FIRST_PLACE = 8  # No pair is among the first tokens, which a sink would keep.
_TRAINING, _VALIDATION, _TEST = range(3)  # in the seed, so that the three never share a draw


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
