"""Rows that each stay one example: a text to embed, or a text or a pair with its label."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize

import numpy as np

from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.data.columns import find_column, report_columns
from zeropoint.data.decoding import TextFile
from zeropoint.data.examples import Example, Examples, store
from zeropoint.data.files import Data, Input, open_inputs
from zeropoint.data.report import Report, counted, located, summary
from zeropoint.data.rows import MissingHeaderError, Row, holds_rows, read_rows
from zeropoint.functional.losses import IGNORED
from zeropoint.text.batching import Fitter, Tokens
from zeropoint.text.tokenizer import Tokenizer
from zeropoint.text.values import cell_text

_USUAL_NAMES = {"text": ("text", "sentence"), "label": ("label", "labels")}
_USUAL_PAIRS = (
    *((f"{stem}{a}", f"{stem}{b}") for stem in ("text", "sentence") for a, b in ("12", "ab")),
    *(("query", second) for second in ("document", "passage", "text")),
    *(("question", second) for second in ("passage", "sentence", "answer")),
    *(("text", "text_pair"), ("question1", "question2"), ("premise", "hypothesis")),
)
_ROW_NUMBERS = re.compile(r"|(.*[\W_])?(id|idx|index|key|uuid)|unnamed: \d+", re.IGNORECASE)


@dataclass(frozen=True)
class _Wanted:
    """For each part of a row, "text" and perhaps "pair" and "label": the column that was named."""

    named: Mapping[str, str | None]

    def recognise(self, names: Sequence[str]) -> dict[str, str] | None:
        """Which of `names` holds each part. The last part may be the last column left."""
        if list(self.named) == ["text", "label"] and not self.named["text"]:
            for pair in _USUAL_PAIRS:
                texts = dict(zip(("text", "pair"), pair, strict=True))
                if layout := _Wanted(texts | {"label": self.named["label"]}).recognise(names):
                    return layout
        found = {}
        for part, name in self.named.items():
            columns = (find_column(names, x) for x in ([name] if name else _USUAL_NAMES[part]))
            if column := next(filter(None, columns), None):
                found[part] = column
        missing = [part for part in self.named if part not in found]
        unused = (name for name in names if name not in found.values())
        others = [name for name in unused if not _ROW_NUMBERS.fullmatch(str(name))]
        if len(found) == len(missing) == len(others) == 1 and not self.named[missing[0]]:
            found[missing[0]] = others[0]
        return found if len(set(found.values())) == len(self.named) else None

    def is_header(self, names: Sequence[str]) -> bool:
        try:
            return self.recognise(names) is not None
        except ZeroPointError:
            return True  # The names are ambiguous, which is reported with the first row's line.

    def error(self, where: str, found: str) -> ZeroPointError:
        expected = " and ".join(repr(name or part) for part, name in self.named.items())
        flags = " and ".join(option(f"{part}_column") for part in self.named)
        return ZeroPointError(
            f"{where}: expected {expected}, but {found}. Name yours with {flags}."
        )


def has_labelled_pairs(names: Sequence[str], text: str | None, pair: str | None) -> bool:
    """Whether these columns are two of texts, perhaps with the given names, and "label"."""
    layout = _labelled(text, pair, "label").recognise(names)
    return "pair" in (layout or ())


def _labelled(text: str | None, pair: str | None, label: str | None) -> _Wanted:
    return _Wanted({"text": text, **({"pair": pair} if pair else {}), "label": label})


def read_row_texts(data: Data, column: str | None = None) -> list[str]:
    """The text of each row, or of each line of a text file. An empty cell keeps its place."""
    texts, wanted = [], _Wanted({"text": column})
    inputs, reports = open_inputs(data)
    for source, report in zip(inputs, reports, strict=True):
        for parts, place in _parts(source, wanted, report):
            if not parts["text"].strip():
                report.count("kept with an empty text", place)
            texts.append(parts["text"])
            report.rows += 1
    if not texts:
        raise ZeroPointError(f"The data has no texts.\n{summary(reports)}")
    notice(summary(reports))
    return texts


def load_labelled(
    data: Data,
    tokenizer: Tokenizer,
    *,
    seq_len: int,
    text_column: str | None = None,
    label_column: str | None = None,
    pair_column: str | None = None,
    labels: Sequence[str] | None = None,
) -> tuple[Examples, list[str]]:
    """Examples whose last label is the number of their row's, and the names of those numbers.

    The first label of a pair is where its second segment starts, if the tokenizer marks that.
    Given `labels`, any other is an error. Else they are those of the data, in natural order.
    """
    rows, known, fit = [], set(labels or ()), Fitter(tokenizer, seq_len)
    wanted = _labelled(text_column, pair_column, label_column)
    inputs, reports = open_inputs(data)
    for source, report in zip(inputs, reports, strict=True):
        for parts, place in _parts(source, wanted, report):
            label = parts["label"].strip()
            if not all(cell.strip() for cell in parts.values()):
                report.count("skipped for an empty text or label", place)
                continue
            if labels and label not in known:
                raise _unknown_label(f"{report.name}, {place}", label, labels)
            tokens, is_cut = fit(
                (parts["text"], parts["pair"]) if "pair" in parts else parts["text"]
            )
            if is_cut:
                report.count(f"cut to {seq_len} tokens", place)
            rows.append((Tokens(np.array(tokens.ids, np.int32), tokens.second), label))
            report.rows += 1
    if not rows:
        raise ZeroPointError(f"The data has no row with a text and a label.\n{summary(reports)}")
    notice(summary(reports))
    names = list(labels or _found_labels(Counter(label for _, label in rows)))
    numbers = {name: number for number, name in enumerate(names)}
    examples = store((_example(ids, numbers[name]), row) for row, (ids, name) in enumerate(rows))
    assert examples is not None
    return examples, names


def _parts(source: Input, wanted: _Wanted, report: Report) -> Iterator[tuple[dict[str, str], str]]:
    """The wanted cells of each row, and its place."""
    current = wanted
    try:
        for row in _rows(source, wanted, report):
            if not row.values:
                yield dict.fromkeys(wanted.named, ""), row.place
                continue
            with located(report, row.place):
                layout = current.recognise(list(row.values)) or {}
                parts = {part: _cell(row.values[name], part) for part, name in layout.items()}
            if not layout:
                found = f"it has {listing(map(repr, row.values), 10) or 'no columns'}"
                raise current.error(f"{report.name}, {row.place}", found)
            current = _Wanted(layout)  # The first row settles the columns.
            report_columns(layout, row, report)
            yield parts, row.place
    except MissingHeaderError as error:
        raise wanted.error(report.name, str(error)) from None


def _rows(source: Input, wanted: _Wanted, report: Report) -> Iterator[Row]:
    if isinstance(source, TextFile):
        report.note(source.encoding)
    if not isinstance(source, TextFile) or holds_rows(source):
        yield from read_rows(source, wanted.is_header, report)
        return
    if any(wanted.named.values()) or "label" in wanted.named:
        raise ZeroPointError(
            f"{report.name} is read as plain text, which has no columns. Give a file that ends in "
            ".csv, .tsv, .jsonl or .json."
        )
    report.note("a text to a line")
    with source.open() as lines:
        for number, line in enumerate(lines, start=1):
            if line.strip():
                yield Row({"text": line.rstrip("\r\n")}, f"line {number}")
            else:
                report.count("skipped as empty", f"line {number}")


def _cell(value: Any, part: str) -> str:
    if part != "label":
        return cell_text(value, part)
    if isinstance(value, list | tuple | dict):
        raise ZeroPointError(f"the label must be one name or number, but is {value!r:.60}.")
    value = value.item() if isinstance(value, np.generic) else value
    label = cell_text(float(value) if isinstance(value, float) else value, part)  # 1.50 is 1.5.
    # A column of whole numbers with a gap in it comes out of pandas as 1.0, 2.0 and so on.
    return re.sub(r"^\s*(-?\d+)\.0+\s*$", r"\1", label)


def _found_labels(counts: Counter[str]) -> list[str]:
    """Sorted so that 10 follows 9, and labels that are the numbers from 0 keep those numbers."""
    names = sorted(counts, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name) + name)
    if len(names) < 2:
        raise ZeroPointError(
            f"Every row has the label {names[0]!r:.60}, and a classifier needs at least two. "
            f"Check the data and {option('label_column')}."
        )
    if len(names) == counts.total() > 20:
        raise ZeroPointError(
            f"Each of the {len(names):,} rows has a label of its own, such as {names[0]!r:.60}, "
            f"so this is not a column of classes. Check {option('label_column')}."
        )
    spellings = Counter(map(_plain_spelling, names))
    if alike := [repr(name) for name in names if spellings[_plain_spelling(name)] > 1]:
        notice(
            "These labels differ only in letter case, spacing, a full stop or Unicode form, "
            f"and are kept apart: {listing(alike)}"
        )
    if rare := [repr(name) for name in names if counts[name] == 1]:
        notice(f"{counted(len(rare), 'label')} with only one row: {listing(rare)}")
    return names


def _plain_spelling(label: str) -> str:
    return "".join(normalize("NFKC", label).casefold().split()).rstrip(".")


def _unknown_label(where: str, label: str, labels: Sequence[str]) -> ZeroPointError:
    close = get_close_matches(label[:200], labels, n=1)
    return ZeroPointError(
        f"{where}: the label {label!r:.60} is unknown. "
        + (f"Did you mean {close[0]!r}? " if close else "")
        + f"Use one of the classifier's, {listing(map(repr, labels), 10)}; or train one for all "
        f"the data's labels, by fine-tuning with {option('new_head', True)}."
    )


def _example(tokens: Tokens, label: int) -> Example:
    labels = np.full(len(tokens.ids), IGNORED)
    labels[0] = tokens.second or IGNORED
    labels[-1] = label
    return Example(np.asarray(tokens.ids), labels, 0)
