"""Real text with codes and facts planted in it. One reading gives its loss and many answers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from zeropoint.api.language_model import ZeroPoint
from zeropoint.audit.corpus import digest
from zeropoint.audit.training import by_position
from zeropoint.audit.wordings import Wordings
from zeropoint.base.errors import ZeroPointError
from zeropoint.inference.steps import PREFILL_CHUNK
from zeropoint.kernels.numpy.losses import cross_entropy_in_place
from zeropoint.models.cache import Cache
from zeropoint.text.tokenizer import Tokenizer

KINDS = CODES, FACTS, QUOTES = "codes", "facts", "quotes"
CUE, QUOTED = 10, 16  # the tokens of a passage that are given, and those that are asked for
_LONGEST_SENTENCE = 48  # how many tokens back to look for the end of one
_FIRST_PLACE = 8  # Nothing is planted among the first tokens, which a sink would keep.


class Question(NamedTuple):
    kind: str
    prompt: list[int]
    answer: list[int]
    distance: int = 0  # from the end of the sentence or passage to the end of the text


class Haystack(NamedTuple):
    """A text, and its questions: for each kind, from the farthest to the nearest."""

    ids: list[int]
    scored: np.ndarray  # true for the document's own tokens in the second half
    questions: list[Question]

    def digest(self) -> str:
        return digest(np.array(self.ids), self.scored, repr(self.questions))


def plant(
    text: Sequence[int],
    tokenizer: Tokenizer,
    wordings: Wordings,
    *,
    codes: int = 0,
    facts: int = 0,
    quotes: int = 0,
    nearest: int = 0,
    seed: int = 0,
) -> Haystack:
    """Spread each kind evenly over what lies at least `nearest` tokens from the end.

    The text is cut, so that with any one question and its answer it is no longer than it was.
    """
    rng = np.random.default_rng([len(text), seed])
    needles = [*_codes(tokenizer, wordings, codes, rng), *_facts(tokenizer, wordings, facts, rng)]
    lead = _encode(tokenizer, wordings.quote_prompt)
    room = max([len(lead) + CUE + QUOTED] + [len(q.prompt + q.answer) for _, q in needles])
    length = len(text) - room
    own = length - sum(len(sentence) for sentence, _ in needles)
    if (span := own - nearest - _FIRST_PLACE) < (quotes + 1) * (CUE + QUOTED):
        raise ZeroPointError(
            f"A text of {len(text):,} tokens has no room for {len(needles)} planted sentences and "
            f"{quotes} quotes, at least {nearest:,} tokens from its end."
        )
    shares = np.concatenate([(np.arange(n) + rng.random(n)) / n for n in (codes, facts)])
    ids: list[int] = []
    is_own: list[bool] = []
    questions, done = [], 0
    for index in np.argsort(shares):
        place = _sentence_start(text, tokenizer, _FIRST_PLACE + int(shares[index] * span))
        place, (sentence, question) = max(place, done), needles[index]
        ids += [*text[done:place], *sentence]
        is_own += [True] * (place - done) + [False] * len(sentence)
        questions.append(question._replace(distance=length - len(ids)))
        done = place
    ids, is_own = [*map(int, ids), *map(int, text[done:own])], is_own + [True] * (own - done)
    for start in _passages(ids, is_own[: length - nearest], quotes, rng):
        cue, end = start + CUE, start + CUE + QUOTED
        questions.append(Question(QUOTES, lead + ids[start:cue], ids[cue:end], length - end))
    return Haystack(ids, np.array(is_own) & (np.arange(length) > len(text) // 2), questions)


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


def _question(tokenizer: Tokenizer, kind: str, prompt: str, answer: object) -> Question:
    ids, split = _encode(tokenizer, f"{prompt} {answer}"), len(_encode(tokenizer, prompt))
    split += not tokenizer.decode(ids[split:][:1]).strip()  # A bare space is no answer.
    return Question(kind, ids[:split], ids[split:])


def _codes(
    tokenizer: Tokenizer, wordings: Wordings, count: int, rng: np.random.Generator
) -> Iterator[tuple[list[int], Question]]:
    for index in rng.choice(len(wordings.codes), count, replace=False):
        (sentence, prompt), code = wordings.codes[index], rng.integers(10_000, 100_000)
        yield _encode(tokenizer, sentence.format(code)), _question(tokenizer, CODES, prompt, code)


def _facts(
    tokenizer: Tokenizer, wordings: Wordings, count: int, rng: np.random.Generator
) -> Iterator[tuple[list[int], Question]]:
    """No subject or noun comes twice, and no predicate until all have come."""
    subjects = rng.choice(wordings.subjects.split(), count, replace=False)
    predicates = np.resize(rng.permutation(wordings.predicates), count)
    nouns = rng.choice(wordings.nouns.split(), count, replace=False)
    for subject, predicate, noun in zip(subjects, predicates, nouns, strict=True):
        sentence = _encode(tokenizer, f" The {subject} {predicate} {noun}.")
        prompt = f"{wordings.fact_prompt} {subject} {predicate}"
        yield sentence, _question(tokenizer, FACTS, prompt, noun)


def _sentence_start(text: Sequence[int], tokenizer: Tokenizer, place: int) -> int:
    """The last gap between sentences up to `place`. If none is near, `place` itself."""
    for start in range(place, max(place - _LONGEST_SENTENCE, _FIRST_PLACE), -1):
        before, after = (tokenizer.decode([int(text[at])]) for at in (start - 1, start))
        if before.endswith(".") and after[:1].isspace():
            return start
    return place


def _passages(
    ids: list[int], is_own: list[bool], count: int, rng: np.random.Generator
) -> Iterator[int]:
    """Where each quote starts: in the document's own text, with a cue that is as rare as any."""
    size = CUE + QUOTED
    cues = Counter(tuple(ids[start : start + CUE]) for start in range(len(ids)))
    starts = [at for at in range(_FIRST_PLACE, len(is_own) - size) if all(is_own[at : at + size])]
    for part in np.array_split(starts, count) if count else ():
        yield min(rng.permutation(part).tolist(), key=lambda at: cues[tuple(ids[at : at + CUE])])


def examine(model: ZeroPoint, haystack: Haystack) -> dict[str, Any]:
    """Read the text once, and ask each question at its end. No question sees another.

    A code or a fact scores 1 if greedy decoding gives all of it. A quote scores the share of its
    tokens that are the likeliest after the true ones before them.
    """
    ids, scored, questions = haystack
    cache, losses = model.new_cache(), []
    empty = cache.nbytes
    cache.reserve(len(ids) + max((len(q.prompt + q.answer) for q in questions), default=0))
    for start in range(0, len(ids), PREFILL_CHUNK):
        chunk, following = ids[start : start + PREFILL_CHUNK], slice(start + 1, None)
        if (rows := np.flatnonzero(scored[following][: len(chunk)])).size:
            logits = model([chunk], cache=cache).data[0, rows]
            losses.append(cross_entropy_in_place(logits, np.array(ids[following])[rows]))
        else:
            read(model, chunk, cache)
    scores: dict[str, list[float]] = {kind: [] for kind in KINDS}
    rewinds = all(layer.rewinds for layer in cache.layers)  # which saves copying a large cache
    for kind, prompt, answer, _ in questions:
        logits = model([prompt + answer[:-1]], cache=cache if rewinds else cache.copy()).data
        cache.trim(len(ids))
        hits = logits[0, -len(answer) :].argmax(axis=1) == answer
        scores[kind].append(float(hits.mean() if kind == QUOTES else hits.all()))
    loss = np.concatenate(losses, dtype=np.float64)
    return scores | {
        "targets": haystack.digest(),
        "loss": float(loss.mean()),
        "by_position": by_position(loss[None]),
        "empty_state_bytes": empty,
        "state_bytes": cache.nbytes,
    }


def read(model: ZeroPoint, ids: Sequence[int], cache: Cache) -> None:
    """Prefill `cache` with these tokens."""
    for start in range(0, len(ids), PREFILL_CHUNK):
        model._predictor.next_logits([ids[start : start + PREFILL_CHUNK]], cache)
