"""Rows that say which texts belong together: an anchor, its positive, and perhaps negatives."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.data.columns import Row, find_column, report_columns
from zeropoint.data.examples import Example, Examples, store
from zeropoint.data.files import Data, Input, open_inputs
from zeropoint.data.report import Report, located, summary
from zeropoint.data.rows import MissingHeaderError, holds_rows, read_rows
from zeropoint.text.batching import Fitter
from zeropoint.text.values import cell_text

_ANCHORS = ("anchor", "query")
_NEGATIVE = re.compile(r"\s*(hard[\W_]*)?negatives?[\W_]*\d*\s*", re.IGNORECASE)


@dataclass(frozen=True)
class PairColumns:
    """The columns of anchors and of positives, where their names aren't the usual ones."""

    anchor: str | None = None
    positive: str | None = None

    def recognise(self, names: Sequence[str]) -> dict[str, str] | None:
        """Which of `names` holds the anchor, the positive, and each negative."""
        anchors = (find_column(names, x) for x in ([self.anchor] if self.anchor else _ANCHORS))
        anchor = next(filter(None, anchors), None)
        positive = find_column(names, self.positive or "positive")
        if not anchor or not positive or anchor == positive:
            return None
        others = [x for x in names if x not in (anchor, positive) and _NEGATIVE.fullmatch(str(x))]
        negatives = {f"negative {n}".removesuffix(" 1"): x for n, x in enumerate(others, start=1)}
        return {"anchor": anchor, "positive": positive, **negatives}

    def is_header(self, names: Sequence[str]) -> bool:
        return self.recognise(names) is not None

    def error(self, where: str, found: str) -> ZeroPointError:
        return ZeroPointError(
            f"{where}: expected {self.anchor or 'anchor'!r} and {self.positive or 'positive'!r}, "
            f"but {found}. Name yours with {option('text_column')} and {option('pair_column')}."
        )


def load_pairs(
    data: Data, columns: PairColumns, fit: Fitter, prepared: Callable[[str, bool], str]
) -> Examples:
    """An example for each row: its texts one after another, labelled 0, 1 and so on.

    `prepared(text, is_anchor)` is the text to tokenize.
    """
    inputs, reports = open_inputs(data)

    def examples() -> Iterator[Example]:
        for source, report in zip(inputs, reports, strict=True):
            for texts, place in _texts(source, columns, report):
                fitted = [fit(prepared(text, not number)) for number, text in enumerate(texts)]
                if any(is_cut for _, is_cut in fitted):
                    report.count(f"with a text cut to {fit.limit} tokens", place)
                ids = [tokens.ids for tokens, _ in fitted]
                if not all(map(len, ids)):
                    report.count("skipped for a text that has no tokens", place)
                    continue
                report.rows += 1
                yield Example(np.concatenate(ids), np.repeat(range(len(ids)), [*map(len, ids)]), 0)

    if (stored := store((example, row) for row, example in enumerate(examples()))) is None:
        raise ZeroPointError(f"The data has no row with both of its texts.\n{summary(reports)}")
    notice(summary(reports))
    return stored


def texts_of(examples: Examples, row: int) -> list[np.ndarray]:
    """The ids of a row's anchor, its positive and its negatives."""
    ids, numbers = examples[row]
    return np.split(ids, np.flatnonzero(np.diff(numbers)) + 1)


def _texts(source: Input, columns: PairColumns, report: Report) -> Iterator[tuple[list[str], str]]:
    if not isinstance(source, list):
        if not holds_rows(source):
            raise columns.error(report.name, "it is plain text")
        report.note(source.encoding)
    try:
        for row in read_rows(source, columns.is_header, report):
            texts = _cells(row, columns, report) if row.values else [""]
            if all(text.strip() for text in texts[:2]):
                yield [text for text in texts if text.strip()], row.place
            else:
                report.count("skipped for an empty anchor or positive", row.place)
    except MissingHeaderError as error:
        raise columns.error(report.name, str(error)) from None


def _cells(row: Row, columns: PairColumns, report: Report) -> list[str]:
    """A cell of negatives may hold a list of them."""
    texts = []
    with located(report, row.place):
        for part, name in (layout := columns.recognise(list(row.values)) or {}).items():
            value = row.values[name]
            are_several = part.startswith("negative") and isinstance(value, list | tuple)
            texts += [cell_text(each, part) for each in (value if are_several else [value])]
    if not layout:
        found = f"it has {listing(map(repr, row.values), 10)}"
        raise columns.error(f"{report.name}, {row.place}", found)
    report_columns(layout, row, report)
    return texts
