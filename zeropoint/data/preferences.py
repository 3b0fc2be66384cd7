"""Preferences as examples: each holds the sequences of a chosen and of a rejected answer.

The sequences lie end to end. A first token is never a target, so its label says whose it is.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from zeropoint.data.answers import AnswerEncoder
from zeropoint.data.columns import Columns
from zeropoint.data.examples import Example
from zeropoint.data.files import Dataset
from zeropoint.data.records import Preference
from zeropoint.data.report import Report
from zeropoint.data.rows import first_row
from zeropoint.functional.losses import IGNORED
from zeropoint.text.messages import verdict
from zeropoint.text.values import is_empty

_MARKS = (-1, -2)  # of the chosen answer, and of the rejected one


def holds_preferences(data: Dataset, columns: Columns) -> bool:
    """Whether the first row has a chosen and a rejected answer. A true or a false is no answer."""
    row = first_row(data, columns.is_header)
    wanted = replace(columns, preferences=True)
    if not wanted.is_header(list(row)) or not (layout := wanted.recognise(list(row))):
        return False
    answers = [row[layout[part]] for part in ("chosen", "rejected")]
    if all(map(is_empty, answers)):  # Rows of another kind may have these columns, unfilled.
        return not columns.is_header([name for name in row if not is_empty(row[name])])
    return all(verdict(answer) is None for answer in answers)


def preference_examples(row: Preference, encoder: AnswerEncoder, report: Report) -> list[Example]:
    """The example of a row, or none if the two answers can't be compared."""
    own = Report(report.name)  # What both answers lose is counted once.
    sides = [encoder.examples(conversation, own) for conversation in (row.chosen, row.rejected)]
    report.facts |= own.facts
    chosen, rejected = ([example.ids.tolist() for example in side] for side in sides)
    if not (chosen and rejected):
        reasons = (loss for loss in own.losses if loss.startswith("skipped"))
        report.count(next(reasons, "skipped for an empty answer"), row.place)
        return []
    if chosen == rejected:
        report.count("skipped, as the answers don't differ within the sequence length", row.place)
        return []
    for loss in own.losses:
        report.count(loss, row.place)
    ids = np.concatenate(chosen + rejected)
    labels = [[mark, *x.labels[1:]] for mark, side in zip(_MARKS, sides, strict=True) for x in side]
    return [Example(ids, np.concatenate(labels), sum(x.byte_count for x in sides[0]))]


def sequences(ids: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each sequence of an example: 0 for the chosen answer's or else 1, its ids and its labels.

    An answer has several if it is several turns, and the template rewrites the earlier ones.
    """
    starts = np.flatnonzero(np.isin(labels, _MARKS))
    for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
        yield _MARKS.index(labels[start]), ids[start:end], np.r_[IGNORED, labels[start + 1 : end]]
