"""Working out which files, or which rows in memory, the user means."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from zeropoint.base.errors import ZeroPointError, listing

Data = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Mapping[str, Any]]
Input = Path | list[Any]

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
}

_SUFFIXES = "|".join(suffix[1:] for suffix in FORMATS)
_LIKE_A_PATH = re.compile(
    rf"""  .*\.({_SUFFIXES}|gz|zip|parquet|xlsx?|pdf|docx?)   # my notes.txt
        | (?!\w+://)[\w.~:-]*([/\\][\w.~-]*)+                 # data/notes
        | (~|\.\.?|[a-z]:)?[/\\]\w.*                          # ./my notes
    """,
    re.IGNORECASE | re.VERBOSE,
)
_WORD = r"[\w./\\~*-]*[\w/\\*]"
_LONGEST_PATH = 1024


def find_inputs(data: Data) -> tuple[list[Input], list[Path]]:
    """The inputs in reading order, and the files in folders that were passed over."""
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable | os.PathLike):
        raise ZeroPointError(
            "The data must be a path, a list of paths, or a list of strings or dicts, "
            f"not {type(data).__name__}."
        )
    if isinstance(data, str | os.PathLike):
        data = [Path(data)] if data else []
    items: list[Any] = list(data)
    if not items:
        raise ZeroPointError("No data was given. Name a file or folder, or pass some rows.")
    if not _are_paths(items):
        return [items], []
    inputs: list[Input] = []
    passed_over: list[Path] = []
    for item in items:
        path = _existing_path(item)
        found, others = _search_folder(path) if path.is_dir() else ([path], [])
        inputs += found
        passed_over += others
    return inputs, passed_over


def format_of(path: Path) -> str | None:
    """One of "text", "json" and "table", going by the name of a file that may be gzipped."""
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def _are_paths(items: list[Any]) -> bool:
    """Tell paths from texts. Doubt means paths: a missing file is an error, a short text isn't."""
    if any(isinstance(item, os.PathLike) for item in items):
        return True
    if not all(isinstance(item, str) for item in items):
        return False
    if any(map(_is_clearly_a_path, items)):
        return True
    name = rf"{_WORD}( {_WORD}){{0,2}}" if len(items) == 1 else _WORD
    return all(len(item) <= _LONGEST_PATH and re.fullmatch(name, item) for item in items)


def _is_clearly_a_path(item: str) -> bool:
    if len(item) > _LONGEST_PATH:
        return False
    # Unlike Path.exists, this is False for an empty string and for an impossible name.
    return os.path.exists(item) or bool(_LIKE_A_PATH.fullmatch(item.strip()))  # noqa: PTH110


def _existing_path(item: Any) -> Path:
    if not isinstance(item, str | os.PathLike):
        raise ZeroPointError(f"The data mixes paths with rows such as {item!r:.60}. Give one kind.")
    path = Path(os.path.expanduser(item))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if not os.path.exists(path):  # noqa: PTH110
        advice = ' If these strings are texts, not paths, pass them as [{"text": ...}, ...].'
        raise ZeroPointError(
            f"There is no file or folder {os.fspath(item)[:200]!r}. Check the name."
            + (advice if isinstance(item, str) else "")
        )
    if not (path.is_file() or path.is_dir()):
        raise ZeroPointError(f"{path} is a pipe or a device. Save its content to a file first.")
    return path


def _search_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """The data files at any depth, in an order that is the same on every system, and the rest."""
    files = []
    for parent, folders, names in os.walk(folder, onerror=_refuse_folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if Path(parent) != folder and _holds_a_model(names):
            folders.clear()
            continue
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    files.sort(key=lambda path: path.parts)
    found = [path for path in files if format_of(path) and path.is_file()]
    if any(format_of(path) != "text" for path in found):
        # Beside rows, these describe the data set and are no part of it.
        found = [path for path in found if path.stem.lower() not in ("readme", "license")]
    if not found:
        raise ZeroPointError(
            f"The folder {folder} has no file ending in {listing(FORMATS, len(FORMATS))}. "
            "A text file with another ending is read if you name it."
        )
    return found, sorted(set(files) - set(found))


def _holds_a_model(names: list[str]) -> bool:
    """A run's output often lies inside the folder of its data."""
    return "history.jsonl" in names or any(name.endswith(".safetensors") for name in names)


def _refuse_folder(error: OSError) -> None:
    raise ZeroPointError(f"The folder {error.filename} can't be read: {error.strerror}.")
