"""A row, and which of its columns hold its text, its prompt and completion, or its chat."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple
from unicodedata import normalize

from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError
from zeropoint.data.report import Report
from zeropoint.text.values import is_empty, plain

# Says whether these are column names that the caller can use. It lets a reader find the rows
# under a title or inside a wrapper, while knowing nothing of what the columns mean.
HeaderTest = Callable[[Sequence[str]], bool]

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
_ANSWERS = {"chosen": "chosen", "rejected": "rejected"}
_PROMPT_NAMES = ("prompt", "question", "instruction", "input")
_PREFERENCE_LAYOUTS = (
    *({"prompt": name, **_ANSWERS} for name in _PROMPT_NAMES),
    *({"prompt": name, **_ANSWERS} for name in ("messages", "conversations", "conversation")),
    _ANSWERS,  # Each answer then begins with the prompt.
)
# Parts that a layout with the first key also takes, where a row has them.
_OPTIONAL_COLUMNS = (
    ("prompt", "input", "input"),
    ("prompt", "input", "context"),
    ("prompt", "history", "history"),
    *(
        (required, part, name)
        for required in ("prompt", "messages", "chosen")
        for part, name in (
            ("system", "system"),
            ("tools", "tools"),
            ("tools", "functions"),
            ("chat_template_kwargs", "chat_template_kwargs"),
        )
    ),
)
_ROW_NUMBER = re.compile(r"|(.*[_ ])?(id|idx|uid|uuid)|index|unnamed: 0", re.IGNORECASE)
# Values that may be meant to keep a row out of training. Rows with one are counted apart.
_MARKS = ("0", "0.0", "false", "test", "valid", "validation", "val", "dev", "eval")


class Row(NamedTuple):
    """Values by column name, and their place in the input, such as "line 7"."""

    values: Mapping[str, Any]
    place: str


@dataclass(frozen=True)
class Columns:
    """The columns to train on, where their names aren't the usual ones: text, or the other two.

    With `preferences`, rows must have a chosen and a rejected answer. Without, such a row gives
    its chosen answer if it fits no other layout.
    """

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    preferences: bool = False

    def __post_init__(self) -> None:
        if self.text and (self.prompt or self.completion):
            raise ZeroPointError("Name a text column or prompt and completion columns, not both.")
        if self.prompt and self.prompt == self.completion:
            raise ZeroPointError(f"{self.prompt!r} can't be both the prompt and the completion.")

    def recognise(self, names: Sequence[str]) -> dict[str, str] | None:
        """Which of `names` holds each part: {"prompt": "Question", "completion": "Answer"}."""
        return _recognise(self, tuple(names))

    def is_header(self, names: Sequence[str]) -> bool:
        """Whether a row with these columns can be used."""
        try:
            return self.recognise(names) is not None
        except ZeroPointError:
            return True  # The names are ambiguous, which is reported with the first row's line.

    def expectation(self) -> str:
        """What a row should have, for a message about one that doesn't."""
        if self.preferences:
            prompt = repr(self.prompt) if self.prompt else "prompt"
            return f"Training on preferences expects {prompt}, chosen and rejected."
        if named := [repr(name) for name in (self.text, self.prompt, self.completion) if name]:
            partner = (
                " and a column for the other half of the pair"
                if len(named) == 1 and not self.text
                else ""
            )
            return f"Expected the named {' and '.join(named)}{partner}: check the names."
        return (
            "Expected text, prompt and completion, question and answer, instruction and output, "
            f"messages, or chosen and rejected. Name others with {option('text_column')}, or with "
            f"{option('prompt_column')} and {option('completion_column')}."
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


def report_columns(layout: dict[str, str], row: Row, report: Report) -> None:
    """Note which column gave which part of `row`, and count each other that says something."""
    report.note(", ".join(f"{part} from {name!r}" for part, name in layout.items()))
    for name, value in row.values.items():
        if name in layout.values() or is_empty(value) or _ROW_NUMBER.fullmatch(str(name)):
            continue
        word = str(value).strip().lower() if isinstance(plain(value), str | Real) else ""
        mark = f"{word} in " if word in _MARKS else ""
        report.count(f"with {mark}the column {name!r:.40}, which is not used", row.place)


def _simplified(name: object) -> str:
    return re.sub(r"[\W_]+", "", normalize("NFKC", str(name))).casefold()


@lru_cache(maxsize=64)
def _recognise(columns: Columns, names: tuple[str, ...]) -> dict[str, str] | None:
    given = {"text": columns.text, "prompt": columns.prompt, "completion": columns.completion}
    named = {part: name for part, name in given.items() if name}
    for layout in (*(() if columns.preferences else _KNOWN_LAYOUTS), *_PREFERENCE_LAYOUTS):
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
