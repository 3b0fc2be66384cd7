"""Keeping track of how inputs were read, to tell the user."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from zeropoint.base.errors import ZeroPointError, listing

_MOST_INPUTS_SHOWN = 10
_MOST_UNUSED_NAMED = 50  # Every row may have fields of its own.


class Report:
    """How one input was read, and what of it was skipped or cut."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rows = 0
        self.targets = 0
        self.facts: dict[str, None] = {}  # A set that keeps its order.
        self.losses: Counter[str] = Counter()
        self.first_places: dict[str, str] = {}

    def note(self, fact: str) -> None:
        """Record something about the whole input, such as its encoding."""
        self.facts[fact] = None

    def count(self, loss: str, place: str) -> None:
        """Record that the row at `place` was skipped or cut. `loss` says which, and why.

        One that begins "with" is about a part of a row, and only so many of those are listed.
        """
        if (
            loss.startswith("with ")
            and loss not in self.losses
            and len(self.losses) >= _MOST_UNUSED_NAMED
        ):
            self.note("more is not used than can be listed")
            return
        self.losses[loss] += 1
        self.first_places.setdefault(loss, place)

    def __str__(self) -> str:
        size, rows = counted(self.targets, "target token"), counted(self.rows, "row")
        if self.rows:  # Rows with labels, and those to embed, have no target tokens.
            size = f"{size} in {rows}" if self.targets else rows
        lines = [f"{self.name}: {'; '.join([*self.facts, size])}"]
        for loss, count in self.losses.items():
            lines.append(f"  {counted(count, 'row')} {loss} (first at {self.first_places[loss]})")
        return "\n".join(lines)


@contextmanager
def located(report: Report, place: str) -> Iterator[None]:
    """Put the file and line in front of an error about one row."""
    try:
        yield
    except ZeroPointError as error:
        raise ZeroPointError(f"{report.name}, {place}: {error}") from error


def summary(reports: Sequence[Report]) -> str:
    """A few lines on every input. Those of a large folder are added up."""
    if len(reports) <= _MOST_INPUTS_SHOWN:
        return "\n".join(map(str, reports))
    total = Report(counted(len(reports), "file"))
    names_by_fact: dict[str, list[str]] = {}
    for report in reports:
        total.rows += report.rows
        total.targets += report.targets
        total.losses += report.losses
        for loss, place in report.first_places.items():
            total.first_places.setdefault(loss, f"{report.name}, {place}")
        for fact in report.facts:
            names_by_fact.setdefault(fact, []).append(report.name)
    facts = [f"  {fact}: {listing(names, 2)}" for fact, names in names_by_fact.items()]
    return "\n".join([str(total), *facts])


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
