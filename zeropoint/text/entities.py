"""From a label for each token to the entities of a text."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tokenizers

# Thai, Lao, Burmese, Khmer, kana and Chinese characters: scripts with no spaces between words.
_UNSPACED = re.compile(
    r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]"
)
_LABEL = re.compile(r"(?:([BIESLU])-)?(.*)", re.DOTALL)  # BIO, BIOES and BILOU


def windows(count: int, size: int) -> Iterator[tuple[slice, slice]]:
    """Overlapping windows on `count` tokens, and the part of each whose results are kept.

    The kept parts follow one another, and lie an eighth of a window from where the text is cut.
    """
    margin, done = size // 8, 0
    while done < count:
        start = max(min(done - margin, count - size), 0)
        end = count if start + size >= count else start + size - margin
        yield slice(start, start + size), slice(done - start, end - start)
        done = end


def entities(
    text: str, encoding: tokenizers.Encoding, chances: np.ndarray, labels: Sequence[str]
) -> list[dict[str, Any]]:
    """Runs of words with one label other than "O". `chances` is (tokens, labels).

    A word takes the label of its first token, and an entity's score is the mean of its words'.
    """
    runs: list[tuple[str, list[tuple[int, int, float]]]] = []
    is_open = False
    for token, start, end in _words(text, encoding):
        best = int(chances[token].argmax())
        place, kind = next(_LABEL.finditer(labels[best])).groups()
        if not (is_open and kind == runs[-1][0] and place not in ("B", "S", "U")):
            runs.append((kind, []))
        runs[-1][1].append((start, end, float(chances[token, best])))
        is_open = place not in ("E", "S", "L", "U")
    return [_entity(text, kind, words) for kind, words in runs if kind != "O"]


def _entity(text: str, label: str, words: list[tuple[int, int, float]]) -> dict[str, Any]:
    start, end, score = words[0][0], words[-1][1], sum(word[2] for word in words) / len(words)
    return {"label": label, "text": text[start:end], "start": start, "end": end, "score": score}


def _words(text: str, encoding: tokenizers.Encoding) -> list[list[int]]:
    """Each word's first token, and the characters at which it starts and ends."""
    words: list[list[int]] = []
    pieces, numbers, latest = encoding.tokens, encoding.word_ids, None
    for token, (start, end) in enumerate(encoding.offsets):
        start = end - len(text[start:end].lstrip())  # Some tokens hold the space before them.
        if start == end:
            continue
        is_inside = bool(words) and start < words[-1][2]  # a character of several bytes
        if is_inside or (words and numbers[token] == latest and _joins(text, start, pieces[token])):
            words[-1][2] = end
        else:
            words.append([token, start, end])
        latest = numbers[token]
    return words


def _joins(text: str, start: int, piece: str) -> bool:
    """Whether a token goes on with a word. SentencePiece's own words end only at spaces."""
    around = text[start - 1 : start + 1]
    is_plain = all(unicodedata.category(character)[0] in "LMN" for character in around)
    return piece.startswith("##") or (is_plain and not _UNSPACED.search(around))
