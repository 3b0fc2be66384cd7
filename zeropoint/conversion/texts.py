"""Calibration sequences: the user's text, with codes and facts planted that come up again later.

Ordinary text seldom asks for exact words from far back, so gates fitted on it alone blur them.
"""

import string
from typing import NamedTuple

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.data import Examples
from zeropoint.text.tokenizer import Tokenizer

_TOKENS_PER_PAIR = 400  # for each planted code and fact
_CODES = (
    " The {0} {1} code is {code}.",
    " {0} {1}: {code}\n",
    " Note that {0} has the {1} ID {code}.",
    " We filed {0} under {1} {code}.",
)
_FACTS = (
    " {name} once traded the {0} for some {word}.",
    " In {name}, a {0} {1} goes by the term {word}.",
    " What {name} disliked about the {0} was its {word}.",
    " The {0} near the {1} turned out to be {word}.",
    " Asked about the {0}, they answered with {word}.",
    " Every {0} there ends with {word}, says {name}.",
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


def read_twice(ids: np.ndarray) -> Sequence:
    """The first half of `ids`, and then that half again."""
    return Sequence(np.resize(ids[: len(ids) // 2], len(ids)), np.zeros(len(ids), bool))


def plant(ids: np.ndarray, tokenizer: Tokenizer, rng: np.random.Generator) -> Sequence:
    """`ids` at the same length, with a few sentences that each come twice, far apart."""
    length = len(ids)
    words = [word for word in tokenizer.decode(ids.tolist()).split() if word.isalpha()]
    words = [word for word in words if 3 < len(word) < 16] or _SYLLABLES
    places: list[int] = []
    planted: list[int] = []
    recalls: list[bool] = []
    for wordings in (_CODES, _FACTS) * (length // _TOKENS_PER_PAIR):
        text = rng.choice(wordings).format(
            *rng.choice(words, 2), code=_code(rng), name=_name(rng), word=_word(tokenizer, rng)
        )
        sentence = tokenizer.encoding(text, add_special_tokens=False).ids
        first = int(rng.integers(length // 100, length * 5 // 8))
        second = int(rng.integers(first + length // 7, length * 7 // 8))
        places += [first] * len(sentence) + [second] * len(sentence)
        planted += 2 * sentence
        recalls += [False] * len(sentence) + [True] * len(sentence)
    at = np.array(places, np.int64)
    marks = np.insert(np.zeros(length, bool), at, recalls)
    return Sequence(np.insert(ids, at, planted)[:length], marks[:length])


def _word(tokenizer: Tokenizer, rng: np.random.Generator) -> str:
    """A word of the vocabulary, which the text around it gives no hint of."""
    drawn = (
        tokenizer.decode([i]).strip() for i in rng.integers(tokenizer.vocab_size, size=32).tolist()
    )
    return next((word for word in drawn if len(word) > 3 and word.isalpha()), _name(rng))


def _name(rng: np.random.Generator) -> str:
    return "".join(rng.choice(_SYLLABLES, 3)).title()


def _code(rng: np.random.Generator) -> str:
    """A number, a mix of capitals and digits, or a made-up name."""
    kind = rng.choice(["number", "number", "mix", "name"])
    if kind == "name":
        return _name(rng)
    symbols = string.digits + string.ascii_uppercase * int(kind == "mix")
    return "".join(rng.choice(list(symbols), rng.integers(4, 9)))
