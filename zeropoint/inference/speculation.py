"""Drafts from n-grams: where the text repeats itself, guess that it goes on as it did before.

A draft is only read ahead. Each token is still chosen from its own logits, and the draft is dropped
from the first that differs, so the text is the one that no draft would give.
"""

from array import array

_SHORTEST, _LONGEST = 3, 24  # n-grams


class Drafter:
    """Drafts for one sequence. After one that fails at once, it waits for a longer n-gram."""

    def __init__(self) -> None:
        self._least = _SHORTEST
        self._guess: tuple[int, int] | None = None  # a position, and the token drafted for it

    def draft(self, tokens: array, most: int) -> list[int]:
        """At most `most` tokens: the longer the n-gram that was found, the more."""
        if self._guess is not None:
            (position, token), self._guess = self._guess, None
            is_right = tokens[position] == token
            self._least = _SHORTEST if is_right else min(self._least + 2, _LONGEST)
        matched, end = _longest_repeat(tokens, self._least) if most > 0 else (0, 0)
        if not matched:
            return []
        # With the token before them, these make steps of 4, 8 or 16, which are soon all recorded.
        count = min(3 if matched < 8 else 7 if matched < _LONGEST else 15, most)
        self._guess = len(tokens), tokens[end]
        return [tokens[end + index % (len(tokens) - end)] for index in range(count)]


def _longest_repeat(tokens: array, least: int) -> tuple[int, int]:
    """The length of the longest ending that came before, and where it ended then; or zeros."""
    data, size, found = tokens.tobytes(), tokens.itemsize, (0, 0)
    limit = len(data) - size
    for length in range(least, min(_LONGEST, len(tokens) - 1) + 1):
        ending = data[-length * size :]
        while (at := data.rfind(ending, 0, limit)) > 0 and at % size:  # It straddles tokens.
            limit = at + len(ending) - 1
        if at < 0:
            break
        found, limit = (length, at // size + length), at + len(ending)
    return found
