"""Which files, or which rows in memory, the user means, and a folder's splits."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.data.arrow_rows import PARQUET_MARK, ArrowFile
from zeropoint.data.decoding import TextFile, check_encoding
from zeropoint.data.folders import FORMATS, Folder, format_of
from zeropoint.data.report import Report
from zeropoint.hub import datasets

Input = TextFile | ArrowFile | list[Any]


@dataclass
class Dataset:
    """Data whose files have been chosen. `notes` say what its folders hold besides."""

    inputs: list[Input] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def repos(self) -> list[str]:
        """The datasets on the Hub that the files are from."""
        files = (source.path for source in self.inputs if not isinstance(source, list))
        return list(dict.fromkeys(filter(None, map(datasets.cached_repo, files))))


Data = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Mapping[str, Any]] | Dataset

_SUFFIXES = "|".join(suffix[1:] for suffix in FORMATS)
_LIKE_A_PATH = re.compile(
    rf"""  .*\.({_SUFFIXES}|gz|zip|xlsx?|pdf|docx?)           # my notes.txt
        | (?!\w+://)[\w.~:-]*([/\\][\w.~-]*)+                 # data/notes
        | (~|\.\.?|[a-z]:)?[/\\]\w.*                          # ./my notes
    """,
    re.IGNORECASE | re.VERBOSE,
)
_WORD = r"[\w./\\~*-]*[\w/\\*]"
_LONGEST_PATH = 1024


def select_data(data: Data, split: str | None = None, encoding: str | None = None) -> Dataset:
    """`data`, with its files to be read in `encoding`.

    A folder that has splits gives `split` ("train", "validation" or "test"), or with None, all.
    """
    return _select(data, split, encoding, use_validation_files=False)[0]


def training_data(
    data: Data, val_data: Data | None, encoding: str | None, *, use_validation_files: bool = True
) -> tuple[Dataset, Dataset | None]:
    """What to train on, and what to validate on: `val_data`, or the folders' validation files."""
    training, validation = _select(
        data, "train", encoding, use_validation_files and val_data is None
    )
    if val_data is not None:
        validation = select_data(val_data, "validation", encoding)
    if both := sorted(_paths(training) & _paths(validation)):
        notice(f"Training and validating on {listing(both)}: the validation loss will be too low.")
    return training, validation if validation.inputs else None


def open_inputs(data: Data, *, quiet: bool = False) -> tuple[list[Input], list[Report]]:
    """The inputs in reading order, and an empty report for each. A notice names what is left."""
    dataset = select_data(data)
    if dataset.notes and not quiet:
        notice("\n".join(dataset.notes))
    return dataset.inputs, [Report(name_of(source)) for source in dataset.inputs]


def name_of(source: Input) -> str:
    """What messages call an input."""
    return "The list" if isinstance(source, list) else source.name


def _paths(data: Dataset) -> set[Path]:
    return {source.path.resolve() for source in data.inputs if not isinstance(source, list)}


def _select(
    data: Data, split: str | None, encoding: str | None, use_validation_files: bool
) -> tuple[Dataset, Dataset]:
    """The inputs of `split`, and the validation files if they are wanted too."""
    check_encoding(encoding)
    chosen, validation = Dataset(), Dataset()
    if isinstance(data, Dataset):
        return data, validation
    items = _items(data)
    if not _are_paths(items):
        return Dataset([items]), validation
    for item in items:
        folder, opened = _find(item, encoding)
        if isinstance(folder, Path):
            chosen.inputs.append(opened(folder))
            continue
        files = folder.files(split)
        held_out = folder.splits.get("validation", []) if use_validation_files else []
        chosen.inputs += map(opened, files)
        validation.inputs += map(opened, held_out)
        chosen.notes += folder.notes(files, held_out) + (
            folder.doubts() if split == "train" else []
        )
    return chosen, validation


def _find(item: Any, encoding: str | None) -> tuple[Path | Folder, Callable[[Path], Input]]:
    """The file or folder that `item` names, and what makes an input of a file that is there.

    Of a dataset on the Hub, only those files are downloaded.
    """
    if not isinstance(item, str | os.PathLike):
        raise ZeroPointError(f"The data mixes paths with rows such as {item!r:.60}. Give one kind.")
    if not datasets.is_address(item):
        path = _existing_path(item)
        return Folder(path) if path.is_dir() else path, lambda file: _input(file, encoding)
    repo = datasets.DatasetRepo(item)
    names = {Path(repo.id, name): name for name in repo.names}

    def downloaded(file: Path) -> Input:
        return _input(repo.fetch(names[file]), encoding, datasets.PREFIX + file.as_posix())

    top = Path(repo.id, repo.folder)
    return top if repo.is_file else Folder(top, names), downloaded


def _input(path: Path, encoding: str | None, name: str | None = None) -> Input:
    kind = format_of(path)
    with suppress(OSError), path.open("rb") as file:  # Its reader says why it can't be opened.
        kind = "Parquet" if file.read(len(PARQUET_MARK)) == PARQUET_MARK else kind
    is_arrow = kind in ("Parquet", "Arrow")
    return ArrowFile(path, str(kind), name) if is_arrow else TextFile(path, encoding, name)


def _items(data: Any) -> list[Any]:
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable | os.PathLike):
        raise ZeroPointError(
            "The data must be a path, a list of paths, or a list of strings or dicts, "
            f"not {type(data).__name__}."
        )
    if isinstance(data, str | os.PathLike):
        data = [Path(data)] if data else []
    if not (items := list(data)):
        raise ZeroPointError("No data was given. Name a file or folder, or pass some rows.")
    return items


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
    if item.startswith("hf://"):
        return True
    # Unlike Path.exists, this is False for an empty string and for an impossible name.
    return os.path.exists(item) or bool(_LIKE_A_PATH.fullmatch(item.strip()))  # noqa: PTH110


def _existing_path(item: str | os.PathLike[str]) -> Path:
    path = Path(os.path.expanduser(item))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if not os.path.exists(path):  # noqa: PTH110
        advice = ' If these strings are texts, not paths, pass them as [{"text": ...}, ...].'
        raise ZeroPointError(
            f"There is no file or folder {os.fspath(item)[:200]!r}. Check the name."
            + ("" if format_of(path) else datasets.address_advice(path.as_posix()))
            + (advice if isinstance(item, str) else "")
        )
    if not (path.is_file() or path.is_dir()):
        raise ZeroPointError(f"{path} is a pipe or a device. Save its content to a file first.")
    return path
