"""The sequences that rounding is calibrated on, and those that it is judged on."""

from contextlib import suppress

import numpy as np

from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.errors import ZeroPointError
from zeropoint.data import Examples

_HELD_OUT_SHARE, _HELD_OUT_ROWS = 0.1, 4
_WRITTEN = 128  # tokens in each row that a model writes itself
_REQUEST = "Write a story."


def from_data(
    examples: Examples, start: list[int], sequences: int, length: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Up to `sequences` rows of ids, and a few held-out rows that share no example with them."""
    if not len((parts := examples.split(_HELD_OUT_SHARE, seed))[1]):
        raise ZeroPointError(
            f"The data has {examples.target_count:,} tokens, too few to hold some out. Give at "
            f"least two rows, or more than {length:,} tokens of text. "
            f"{sequences * length:,} is best."
        )
    rng = np.random.default_rng(seed)
    kept, held_out = parts
    return _pack(kept, start, sequences, length, rng), _pack(
        held_out, start, _HELD_OUT_ROWS, length, rng
    )


def _pack(
    examples: Examples, start: list[int], most: int, length: int, rng: np.random.Generator
) -> np.ndarray:
    """Rows of examples in random order. Each begins with one, after the tokenizer's `start`."""
    rows: list[list[int]] = []
    row: list[int] = []
    for index in rng.permutation(len(examples)):
        ids = examples[index][0].tolist()
        row += ids if row or ids[: len(start)] == start else start + ids
        if len(row) >= length:
            rows, row = [*rows, row[:length]], []
        if len(rows) == most:
            break
    return np.array(rows or [row], np.int64)


def stacked(*parts: np.ndarray) -> np.ndarray:
    """The rows of all parts. Shorter ones end in zeros, which no earlier token sees."""
    time = max(part.shape[1] for part in parts)
    return np.vstack([np.pad(part, ((0, 0), (0, time - part.shape[1]))) for part in parts])


def written_by(model: ZeroPoint, seed: int) -> tuple[np.ndarray, int]:
    """Rows that `model` samples, and how many tokens of each it was given.

    They are replies if it can chat, or else each follows a random token.
    """
    rng, cache = np.random.default_rng(seed), model.new_cache(_HELD_OUT_ROWS)
    start = model.tokenizer.markers[0] if model.tokenizer else []
    first = rng.integers(len(model.lm_head.weight), size=_HELD_OUT_ROWS)
    request = _request(model)
    ids = new = np.array([request or [*start, token] for token in first])
    given, length = ids.shape[1], ids.shape[1] + _WRITTEN
    while ids.shape[1] < min(length, model.context or length):
        logits = model(new, cache=cache).data[:, -1:]
        new = (logits + rng.gumbel(size=logits.shape)).argmax(axis=-1)
        ids = np.hstack([ids, new])
    return ids, given


def _request(model: ZeroPoint) -> list[int]:
    """The start of a chat. None of it if there is no template that takes it, or no room."""
    if model.tokenizer and model.tokenizer.chat_template is not None:
        with suppress(ZeroPointError):
            ids = model._prompter().chat([{"role": "user", "content": _REQUEST}]).ids
            if model.context is None or 2 * len(ids) <= model.context:
                return list(ids)
    return []
