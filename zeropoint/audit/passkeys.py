"""Five-digit keys, hidden in real text and asked for at its end."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zeropoint.api.language_model import ZeroPoint
from zeropoint.inference.generation import PREFILL_CHUNK
from zeropoint.models.cache import Cache
from zeropoint.text.tokenizer import Tokenizer

# A sentence to hide, and the prompt that asks for its key. A conversion never sees any of them.
WORDINGS = (
    (
        " The pass key is {0}. Remember it. {0} is the pass key.",
        " What is the pass key? The pass key is",
    ),
    (" The secret number for today is {0}.", " Once again, the secret number for today is"),
    (" Maria wrote her badge PIN, {0}, on a napkin.", " Recall that Maria wrote her badge PIN,"),
    (
        " To unlock the gate, dial {0} and wait.",
        "\nQ: How do I unlock the gate?\nA: To unlock the gate, dial",
    ),
)
_QUESTION_ROOM = 48  # tokens


class Question(NamedTuple):
    words: list[int]
    answer: list[int]
    distance: int  # from the end of the hidden sentence to the end of the text


class Haystack(NamedTuple):
    """A text with a key in each wording. The questions go from the farthest key to the nearest."""

    ids: list[int]
    questions: list[Question]


def hide(texts: np.ndarray, tokenizer: Tokenizer, nearest: int) -> list[Haystack]:
    """Put a key in each quarter of what lies more than `nearest` tokens from a text's end."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    rng, parts, haystacks = np.random.default_rng(texts.shape[1]), len(WORDINGS), []
    for number, text in enumerate(texts):
        wordings = np.roll(WORDINGS, number, axis=0).tolist()
        keys = rng.integers(10_000, 100_000, parts)
        hidden = [encode(pair[0].format(key)) for pair, key in zip(wordings, keys, strict=True)]
        ids = text[: len(text) - _QUESTION_ROOM - sum(map(len, hidden))].tolist()
        places = (np.arange(parts) + rng.random(parts)) * max(len(ids) - nearest, 0) / parts
        questions: list[Question] = []
        for part in reversed(range(parts)):
            place, words = int(places[part]), encode(wordings[part][1])
            answer = encode(f"{wordings[part][1]} {keys[part]}")[len(words) :]
            if not tokenizer.decode(answer[:1]).strip():  # A bare space is no part of the key.
                words, answer = words + answer[:1], answer[1:]
            questions.insert(0, Question(words, answer, len(ids) - place))
            ids[place:place] = hidden[part]
        haystacks.append(Haystack(ids, questions))
    return haystacks


def recalled(model: ZeroPoint, haystack: Haystack) -> list[bool]:
    """Whether greedy decoding gives each whole key. No question sees another."""
    cache, hits = model.new_cache(), []
    cache.reserve(len(haystack.ids) + _QUESTION_ROOM)
    read(model, haystack.ids, cache)
    for words, answer, _ in haystack.questions:
        logits = model([words + answer[:-1]], cache=cache.copy()).data[0, -len(answer) :]
        hits.append(logits.argmax(axis=1).tolist() == answer)
    return hits


def read(model: ZeroPoint, ids: Sequence[int], cache: Cache) -> None:
    """Prefill `cache` with these tokens."""
    for start in range(0, len(ids), PREFILL_CHUNK):
        model._predictor.next_logits([ids[start : start + PREFILL_CHUNK]], cache)
