"""Hiding tokens for a model to guess, by BERT's rule."""

import numpy as np

from zeropoint.functional.losses import IGNORED
from zeropoint.text.tokenizer import Tokenizer

_ASKED = 0.15
_MASKED, _SWAPPED = 0.8, 0.1  # of those asked for; the rest are left as they are


class Masker:
    """Turns a window of text into the ids to show and their labels, -100 where none is asked."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._mask_id, self._vocab_size = tokenizer.mask_token_id, tokenizer.vocab_size
        markers = np.array(tokenizer.encode(""), np.int64)
        self._before, self._after = markers[:1], markers[1:]
        self._markers, self._special = markers, np.array(list(tokenizer.special_ids))

    def __call__(self, ids: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        # A window from the middle of a text has no markers, and one from an end has one.
        ids = np.concatenate([self._before, ids[~np.isin(ids, self._markers)], self._after])
        words = np.flatnonzero(~np.isin(ids, self._special))
        if not len(words):  # Every example must have something to score.
            words = np.array([len(ids) // 2])
        asked = rng.choice(words, max(round(_ASKED * len(words)), 1), replace=False)
        labels = np.full(len(ids), IGNORED)
        labels[asked] = ids[asked]
        draws = rng.random(len(asked))
        swapped = asked[draws >= 1 - _SWAPPED]
        ids[asked[draws < _MASKED]] = self._mask_id
        ids[swapped] = rng.integers(self._vocab_size, size=len(swapped))
        return ids, labels
