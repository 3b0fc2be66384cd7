"""Recognising which columns of a row hold its text, its prompt and completion, or its chat."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from zeropoint.base.errors import ZeroPointError

# Each maps the parts of an example to column names. The first that a row has all of is used.
_KNOWN_LAYOUTS = (
    {"messages": "messages"},
    {"messages": "conversations"},
    {"messages": "conversation"},
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "prompt", "completion": "response"},
    {"prompt": "question", "completion": "answer"},
    {"prompt": "instruction", "completion": "output"},
    {"prompt": "instruction", "completion": "response"},
    {"prompt": "input", "completion": "output"},
    {"text": "text"},
)
# Parts that a layout with the first key also takes, where a row has them.
_OPTIONAL_COLUMNS = (
    ("prompt", "input", "input"),
    ("prompt", "input", "context"),
    ("prompt", "system", "system"),
    ("messages", "system", "system"),
    ("messages", "tools", "tools"),
)


@dataclass(frozen=True)
class Columns:
    """The columns to train on, where their names aren't the usual ones: text, or the other two."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None

    def __post_init__(self) -> None:
        if self.text and (self.prompt or self.completion):
            raise ZeroPointError("Name a text column or prompt and completion columns, not both.")
        if self.prompt and self.prompt == self.completion:
            raise ZeroPointError(f"{self.prompt!r} can't be both the prompt and the completion.")

    def recognise(self, names: Sequence[str]) -> dict[str, str] | None:
        """Which of `names` holds each part: {"prompt": "Question", "completion": "Answer"}."""
        return _recognise(self, tuple(names))

    def expectation(self) -> str:
        """What a row should have, for a message about one that doesn't."""
        if named := [repr(name) for name in (self.text, self.prompt, self.completion) if name]:
            partner = (
                " and a column for the other half of the pair"
                if len(named) == 1 and not self.text
                else ""
            )
            return f"Expected the named {' and '.join(named)}{partner}: check the names."
        return (
            "Expected text, prompt and completion, question and answer, instruction and output, "
            "or messages. Name others with --text-column, or with --prompt-column and "
            "--completion-column."
        )


def find_column(names: Sequence[str], wanted: str) -> str | None:
    """The one of `names` that is `wanted`, apart from letter case, spaces and punctuation."""
    if wanted in names:
        return wanted
    matches = [name for name in names if _simplified(name) == _simplified(wanted) != ""]
    if len(set(matches)) > 1:
        raise ZeroPointError(
            f"the columns {matches[0]!r} and {matches[1]!r} could both be {wanted!r}. Rename one."
        )
    return matches[0] if matches else None


def _simplified(name: object) -> str:
    return re.sub(r"[\W_]+", "", str(name)).casefold()


@lru_cache(maxsize=64)
def _recognise(columns: Columns, names: tuple[str, ...]) -> dict[str, str] | None:
    named = {part: name for part, name in vars(columns).items() if name}
    for layout in _KNOWN_LAYOUTS:
        if not named.keys() <= layout.keys():
            continue
        wanted = (layout | named).items()
        found = {part: column for part, name in wanted if (column := find_column(names, name))}
        if len(set(found.values())) == len(layout):
            return found if columns.prompt else _with_optional_columns(found, names)
    return None


def _with_optional_columns(found: dict[str, str], names: Sequence[str]) -> dict[str, str]:
    for required, part, name in _OPTIONAL_COLUMNS:
        if required in found and part not in found:
            column = find_column(names, name)
            if column and column not in found.values():
                found[part] = column
    return found
