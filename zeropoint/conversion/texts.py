"""Calibration sequences: the user's text, with codes planted in it that come up again later.

Ordinary text seldom asks for an exact string from far back, so gates fitted on it alone blur them.
"""

import string
from typing import NamedTuple

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.data import Examples
from zeropoint.text.tokenizer import Tokenizer

_TOKENS_PER_CODE = 400
_WORDINGS = (
    " The {0} {1} code is {code}.",
    " {0} {1}: {code}\n",
    " Note that {0} has the {1} ID {code}.",
    " We filed {0} under {1} {code}.",
)
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


class Sequence(NamedTuple):
    """Token ids, and which of them belong to the repeat of a planted sentence."""

    ids: np.ndarray
    recalls: np.ndarray


def cut(examples: Examples, length: int, most: int, rng: np.random.Generator) -> np.ndarray:
    """Up to `most` stretches (count, length) of the examples end to end. No two overlap."""
    ends = np.cumsum(examples.lengths, dtype=np.int64)
    if (available := ends[-1] // length) < 2:
        raise ZeroPointError(
            f"The data has {ends[-1]:,} tokens, and a conversion needs at least {2 * length:,}: "
            f"two sequences of {length:,}. It works best with {most * length:,}. Give more text."
        )
    stretches = []
    for start in rng.choice(available, min(most, available), replace=False) * length:
        first, last = np.searchsorted(ends, [start, start + length - 1], side="right")
        ids = np.concatenate([examples[row][0] for row in range(first, last + 1)])
        stretches.append(ids[start - ends[first] + examples.lengths[first] :][:length])
    return np.array(stretches, np.int64)


def plant_codes(ids: np.ndarray, tokenizer: Tokenizer, rng: np.random.Generator) -> Sequence:
    """`ids` at the same length, with a few sentences that each come twice, far apart."""
    length = len(ids)
    words = [word for word in tokenizer.decode(ids.tolist()).split() if word.isalpha()]
    words = [word for word in words if 3 < len(word) < 16] or _SYLLABLES
    places: list[int] = []
    planted: list[int] = []
    recalls: list[bool] = []
    for _ in range(length // _TOKENS_PER_CODE):
        text = rng.choice(_WORDINGS).format(*rng.choice(words, 2), code=_code(rng))
        sentence = tokenizer.encoding(text, add_special_tokens=False).ids
        first = int(rng.integers(length // 100, length * 5 // 8))
        second = int(rng.integers(first + length // 7, length * 7 // 8))
        places += [first] * len(sentence) + [second] * len(sentence)
        planted += 2 * sentence
        recalls += [False] * len(sentence) + [True] * len(sentence)
    at = np.array(places, np.int64)
    marks = np.insert(np.zeros(length, bool), at, recalls)
    return Sequence(np.insert(ids, at, planted)[:length], marks[:length])


def _code(rng: np.random.Generator) -> str:
    """A number, a mix of capitals and digits, or a made-up name."""
    kind = rng.choice(["number", "number", "mix", "name"])
    if kind == "name":
        return "".join(rng.choice(_SYLLABLES, 3)).title()
    symbols = string.digits + string.ascii_uppercase * int(kind == "mix")
    return "".join(rng.choice(list(symbols), rng.integers(4, 9)))
