"""What a data folder holds: the files to read, their splits, and why the rest is not read."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from zeropoint.base.errors import ZeroPointError, listing

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    ".parquet": "Parquet",
    ".arrow": "Arrow",
}
_OF_ARROW = ("Parquet", "Arrow")

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# The splits that may serve for each, the best first.
_SERVED_BY = {
    "train": ("train",),
    "validation": ("validation", "test"),
    "test": ("test", "validation"),
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e)([._-].*)?", re.IGNORECASE)
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_UNREADABLE_DATA = (".feather", ".xlsx", ".xls", ".zip", ".zst", ".xz", ".bz2")
_SHARD = re.compile(r"-\d{5}-of-\d{5}(-[0-9a-f]+)?(?=\.(parquet|arrow)$)")  # as `datasets` names it
# These may mean a split or a topic, so a training file with one in its name gets a notice.
_DOUBTFUL_WORDS = {word for word, split in _SPLIT_WORDS.items() if split != "train"}
_DOUBTFUL_WORDS |= {"validate", "tests", "evals", "holdout", "heldout"}


def format_of(path: Path) -> str | None:
    """One of the values of FORMATS, going by the name of a file that may be gzipped."""
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


class Folder:
    """The data files under `path` at any depth, in an order that is the same on every system.

    `splits` has the files of each split. Those whose names give none belong to "train".
    With `listed`, the folder is not on this machine, and has those files.
    """

    def __init__(self, path: Path, listed: Iterable[Path] | None = None) -> None:
        self.path = path
        self._unread: dict[str, list[Path]] = defaultdict(list)  # by reason
        self._files = []
        found = sorted(self._walk() if listed is None else listed, key=lambda file: file.parts)
        every = set(found)
        for file in found:
            if any(part.startswith(".") for part in file.relative_to(path).parts):
                self._unread["hidden"].append(file)
            elif listed is None and not os.path.isfile(file):  # noqa: PTH113
                self._unread["a broken link, a pipe or a device"].append(file)
            elif not format_of(file):
                self._unread["not the ending of a data file"].append(file)
            elif file.name in _DESCRIPTIONS or _is_bookkeeping(file, every):
                self._unread["about the data"].append(file)
            elif _is_copy(file, every):
                self._unread["the same name as a file that is read"].append(file)
            else:
                self._files.append(file)
        # train.xlsx can't be read, but it shows that test.jsonl is not for training.
        unreadable = [file for file in found if file.suffix.lower() in _UNREADABLE_DATA]
        self._named = named = _named_splits(self._files + unreadable, path)
        self._leave_out_readmes(has_splits=len(set(named.values())) > 1)
        if not self._files:
            raise ZeroPointError(
                f"The folder {path} has no file ending in {listing(FORMATS, len(FORMATS))} to "
                "take data from. Any text file is read if you name it."
                + "".join(f"\n{note}" for note in self.notes([], []))
            )
        self.splits: dict[str, list[Path]] = {}
        beside_training = {file.parent for file, split in named.items() if split == "train"}
        for file in self._files:  # A shard's name is that of its split, such as "unsupervised".
            is_other = file.parent in beside_training and _SHARD.search(file.name)
            split = named.get(file, _names(file, path)[0] if is_other else "train")
            self.splits.setdefault(split, []).append(file)
        self._has_splits = len({*self.splits, *map(named.get, named.keys() & unreadable)}) > 1
        if not self._has_splits:
            self.splits = {"train": self._files}

    def files(self, split: str | None) -> list[Path]:
        """The files that serve for `split`. With None, or in a folder without splits, all."""
        if split is None or not self._has_splits:
            return self._files
        for name in _SERVED_BY[split]:
            if name in self.splits:
                return self.splits[name]
        kind, use = ("validation and test", "train on") if split == "train" else ("training", "use")
        raise ZeroPointError(
            f"The folder {self.path} has only {kind} files: {listing(self._files)}. To {use} "
            "them, name the files." + "".join(f"\n{note}" for note in self.notes([], []))
        )

    def doubts(self) -> list[str]:
        """Lines on training files that may have been meant to be held out, or to be chosen from."""
        files = [
            file
            for file in self.splits["train"]
            if self._named.get(file) != "train"
            if any(_words(name) & _DOUBTFUL_WORDS for name in _names(file, self.path))
        ]
        advice = "If they are for validation or tests, name the training files instead."
        lines = [f"Taken for training files: {listing(files)}. {advice}"] * bool(files)
        shards = (x.relative_to(self.path).as_posix() for x in self.splits["train"])
        subsets = dict.fromkeys(_SHARD.sub("-*", name) for name in shards if _SHARD.search(name))
        if len(subsets) > 1:
            lines.append(
                f"Training on {len(subsets)} subsets together: {listing(subsets)}. For one of "
                "them, add its folder or a pattern of its files to the path."
            )
        return lines

    def notes(self, read: list[Path], held_out: list[Path]) -> list[str]:
        """Lines that name everything in the folder but the files that are `read`."""
        notes = [f"Validating on {listing(held_out)}"] if held_out else []
        unread, used = dict(self._unread), {*read, *held_out}
        for name, files in self.splits.items() if read else ():
            if files[0] not in used:
                unread[f"the {name} split"] = files
        return notes + [f"Not read ({why}): {listing(sorted(x))}" for why, x in unread.items()]

    def _walk(self) -> Iterator[Path]:
        """Every file, entering each folder once. Links come last, so a folder keeps its name."""
        entered = set(self.path.resolve().parents)  # A link to one of these is a loop.
        folders, links = [self.path], list[Path]()
        while folders or links:
            folder = folders.pop() if folders else links.pop(0)
            if (target := folder.resolve()) in entered:
                self._unread["a link that repeats or loops"].append(folder)
                continue
            entered.add(target)
            entries = _entries(folder)
            if folder != self.path and any(map(_is_run_output, entries)):
                self._unread["a model or a run"].append(folder)
                continue
            for entry in entries:
                if entry.name.startswith("."):
                    self._unread["hidden"].append(entry)
                elif os.path.isdir(entry):  # noqa: PTH112 (pathlib's raises if it may not look)
                    (links if entry.is_symlink() else folders).append(entry)
                else:
                    yield entry

    def _leave_out_readmes(self, has_splits: bool) -> None:
        """A README or LICENSE is data only among other documents, or as a folder's one file.

        Beside Parquet files, any page is about the data.
        """
        has_arrow = any(format_of(file) in _OF_ARROW for file in self._files)
        readmes = {
            file
            for file in self._files
            if format_of(file) == "text"
            if _ABOUT_THE_DATA.fullmatch(file.name) or (has_arrow and file.suffix == ".md")
        }
        others = [file for file in self._files if file not in readmes]
        is_data_set = has_splits or any(format_of(file) != "text" for file in others)
        data_is_unreadable = not others and self._unread.keys() - {"hidden"}
        if readmes and (is_data_set or data_is_unreadable):
            self._unread["about the data"] += readmes
            self._files = others


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise ZeroPointError(f"The folder {folder} can't be read: {error.strerror}.") from error


def _is_bookkeeping(file: Path, every: set[Path]) -> bool:
    """What `datasets` keeps beside the rows that it saves: a state, and the results of `map`."""
    is_named_so = re.fullmatch(r"state\.json|cache-[0-9a-f]{16}.*\.arrow", file.name)
    return bool(is_named_so) and file.with_name("dataset_info.json") in every


def _is_copy(file: Path, every: set[Path]) -> bool:
    """Datasets often hold the same rows twice, as train.parquet and train.jsonl."""
    endings = (ending for ending, kind in FORMATS.items() if kind in ("json", "table"))
    twins = (file.with_suffix(ending + zipped) for ending in endings for zipped in ("", ".gz"))
    return format_of(file) in _OF_ARROW and not every.isdisjoint(twins)


def _is_run_output(path: Path) -> bool:
    """Weights, or a run's log of steps. A run's output often lies inside the folder of its data."""
    if path.name != "history.jsonl" or not os.access(path, os.R_OK) or not path.is_file():
        return path.suffix == ".safetensors"
    with path.open("rb") as file:
        return re.match(rb'\{"step": \d+, "|$', file.read(40)) is not None


def _named_splits(files: list[Path], top: Path) -> dict[Path, str]:
    """The split of each file whose name, or a subfolder's, gives one.

    A whole name wins over a word in one, and then the file's over a folder's. But in folders such
    as train_data and test_data, a word in a file's name is a topic. So is any word if no name
    gives "train": then only a whole name counts, and only for rows.
    """
    paths = {file: _names(file, top) for file in files}
    folders = {name for names in paths.values() for name in names[1:]}
    folders_decide = len({_split_in(name) for name in folders} - {None}) > 1
    named, plainly_named = {}, {}
    for file, names in paths.items():
        whole = [name for name in names if name.lower() in _SPLIT_WORDS]
        ranked = whole + (names[1:] + names[:1] if folders_decide else names)
        if split := next(filter(None, map(_split_in, ranked)), None):
            named[file] = split
            if whole and format_of(file) != "text":
                plainly_named[file] = split
    return named if "train" in named.values() else plainly_named


def _names(file: Path, top: Path) -> list[str]:
    """The name of a file without its ending, then those of its subfolders."""
    *folders, name = file.relative_to(top).parts
    name = _SHARD.sub("", name)
    stem, _, ending = name.lower().removesuffix(".gz").rpartition(".")
    is_page = ending in ("md", "rst")  # training.md is a page about training.
    return ["" if is_page else name[: len(stem)], *folders]


def _words(name: str) -> set[str]:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return {re.sub("(set|data)$", "", word.lower()) for word in words}


def _split_in(name: str) -> str | None:
    splits = {_SPLIT_WORDS[word] for word in _words(name) & _SPLIT_WORDS.keys()}
    return splits.pop() if len(splits) == 1 else None
