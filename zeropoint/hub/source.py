"""Where a checkpoint is read from: a folder, or one commit of a Hub repo."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import constants

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice, size_text
from zeropoint.base.settings import parse_json
from zeropoint.hub import client
from zeropoint.hub.client import Token
from zeropoint.hub.download import RepoCache, Snapshot
from zeropoint.hub.folders import checked_path, checkpoint_version, finish_save
from zeropoint.hub.layout import MAX_TEXT_BYTES, check_format

_LFS_POINTER = b"version https://git-lfs."


class Source(ABC):
    """The files of a checkpoint, by names relative to its top, with `/` between folders."""

    name: str
    repo_id: str | None = None
    commit: str | None = None
    gguf_file: str | None = None  # the file that stands in for all of these, if one does

    @abstractmethod
    def has(self, file: str) -> bool:
        """Whether `file` is there. Downloads nothing."""

    @abstractmethod
    def files(self, folder: str = "") -> list[str]:
        """The sorted names directly inside `folder`. Those of folders end in `/`."""

    @abstractmethod
    def _fetch(self, file: str) -> Path:
        """Where `file`, which is there, can be read."""

    def check_unchanged(self) -> None:  # noqa: B027 (a commit never changes)
        """Raise if the files that were read so far may come from different saves."""

    def path(self, file: str) -> Path:
        """The place of `file` on disk, downloaded if need be. Never write to it."""
        if not self.has(file):
            raise ZeroPointError(f"{self.name} has no {file}. Found there: {self.contents()}.")
        with self._opened(file, path := self._fetch(file)) as stream:
            start = stream.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            raise ZeroPointError(
                f"{file} in {self.name} is a Git LFS pointer, not the file itself. Run "
                "`git lfs pull` in the clone, or get the model with `hf download`."
            )
        return path

    def read_bytes(self, file: str) -> bytes:
        """The content of `file`, which must be there and small enough to be text."""
        with self._opened(file, self.path(file)) as stream:
            if (size := os.fstat(stream.fileno()).st_size) > MAX_TEXT_BYTES:
                raise ZeroPointError(
                    f"{file} in {self.name} is {size_text(size)}, past the limit of "
                    f"{size_text(MAX_TEXT_BYTES)} for a text file. Check that it is the right file."
                )
            return stream.read(size)

    def read_text(self, file: str) -> str | None:
        """The UTF-8 text of `file`, or None if it is absent."""
        if not self.has(file):
            return None
        try:
            return self.read_bytes(file).decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise ZeroPointError(
                f"{file} in {self.name} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
            ) from error

    def read_json(self, file: str) -> dict[str, Any] | None:
        """The JSON object in `file`, or None if it is absent. A later format is refused."""
        if (text := self.read_text(file)) is None:
            return None
        where = f"{file} in {self.name}"
        try:
            value = parse_json(text, where)
        except ValueError as error:
            raise ZeroPointError(
                f"{where} is not valid JSON ({error}). Repair it, or get a new copy."
            ) from error
        if not isinstance(value, dict):
            raise ZeroPointError(f"{where} must hold a JSON object, {{...}}.")
        check_format(value, where)
        return value

    def contents(self) -> str:
        """A few words on what is there, for an error about what is not."""
        self.check_unchanged()  # A save takes files away for a moment: then that is the cause.
        return listing([name for name in self.files() if name[0] != "."], most=10) or "no files"

    @contextmanager
    def _opened(self, file: str, path: Path) -> Iterator[BinaryIO]:
        try:
            with path.open("rb") as stream:
                yield stream
        except OSError as error:
            raise ZeroPointError(f"Can't read {file} in {self.name}: {error.strerror}.") from error


class _Folder(Source):
    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self._folder = folder.absolute()
        self._version = checkpoint_version(self._folder)

    def check_unchanged(self) -> None:
        if self._version is None or self._version != checkpoint_version(self._folder):
            raise ZeroPointError(
                f"A checkpoint was saved into {self.name} while it was being read. Try again."
            )

    def has(self, file: str) -> bool:
        # A dangling link counts, so that it is reported and not taken for an absent option.
        path = self._folder / _inside(file, self.name)
        try:
            return path.is_file() or (path.is_symlink() and not path.exists())
        except OSError as error:
            raise ZeroPointError(f"Can't read {file} in {self.name}: {error.strerror}.") from error

    def files(self, folder: str = "") -> list[str]:
        paths = (self._folder / folder).glob("*")
        return sorted(path.name + "/" * path.is_dir() for path in paths)

    def _fetch(self, file: str) -> Path:
        return self._folder / file


class _Repo(Source):
    def __init__(self, name: str, repo_id: str, snapshot: Snapshot) -> None:
        self.name, self.repo_id, self.commit = name, repo_id, snapshot.commit
        self._snapshot = snapshot

    def has(self, file: str) -> bool:
        return self._snapshot.has(_inside(file, self.name))

    def files(self, folder: str = "") -> list[str]:
        prefix = f"{folder.strip('/')}/" if folder else ""
        names = (name for name in self._snapshot.files() if name.startswith(prefix))
        return sorted({"".join(name.removeprefix(prefix).partition("/")[:2]) for name in names})

    def _fetch(self, file: str) -> Path:
        return self._snapshot.fetch(file)


def open_source(
    source: str | PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    token: Token = None,
    cache_dir: str | PathLike[str] | None = None,
    local_files_only: bool = False,
) -> Source:
    """Open a folder, or else a repo id. No file is downloaded until it is asked for.

    A cached repo costs one request, which pins its commit and lists its files. A folder, offline
    mode and a cached commit hash cost none, and leave the Hub's client unimported.
    """
    if not isinstance(source, str | PathLike) or source == "":
        raise ZeroPointError(f"Expected a folder or a repo id like owner/name, not {source!r:.80}.")
    checks.instance("revision", revision, str | None, "a string")
    checks.instance("subfolder", subfolder, str | PathLike | None, "a string")
    checks.instance("cache_dir", cache_dir, str | PathLike | None, "a path")
    checks.instance("local_files_only", local_files_only, int | None, "True or False")
    subfolder = Path(subfolder).as_posix() if isinstance(subfolder, PathLike) else subfolder
    subfolder = _inside(subfolder.strip("/"), str(source)) if subfolder else ""
    if (path := checked_path(source)).is_dir():
        if not checked_path(path / subfolder).is_dir():
            raise ZeroPointError(
                f"{source} has no subfolder {subfolder}. Found there: {_Folder(path).contents()}."
            )
        if revision:
            notice(f"{source} is a folder, so the revision {revision!r:.60} is not used.")
        finish_save(path / subfolder)
        return _Folder(path / subfolder)
    if path.is_file():
        raise ZeroPointError(f"{source} is a file. Give the folder that holds the checkpoint.")
    if not isinstance(source, str) or not client.is_repo_id(source):
        raise ZeroPointError(
            f"There is no folder {source}. Give a folder, or a repo id like owner/name."
        )
    revision = _inside(revision or constants.DEFAULT_REVISION, source)
    offline = local_files_only or constants.is_offline_mode()
    name = source + f"@{revision}" * (revision != constants.DEFAULT_REVISION)
    name += f"/{subfolder}" if subfolder else ""
    cache = RepoCache(source, subfolder and f"{subfolder}/", cache_dir)
    try:
        return _Repo(name, source, Snapshot(name, source, revision, cache, token, offline))
    except client.RepoNotFound as error:
        raise client.RepoNotFound(f"There is no folder {source} here. {error}") from None


def _inside(name: str, where: str) -> str:
    """Return `name`, which becomes part of a path, unless it could lead out of its folder."""
    parts = name.split("/")
    if "" in parts or ".." in parts or len(name) > 250 or any(c in name for c in "\\:\0"):
        raise ZeroPointError(f"{name!r:.80} is not a name inside {where}.")
    return name
