"""Where a checkpoint is read from: a folder, or one commit of a Hub repo."""

from abc import ABC, abstractmethod
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice, size_text
from zeropoint.base.settings import parse_json
from zeropoint.hub import client
from zeropoint.hub.cache import RepoCache
from zeropoint.hub.client import HubError, RevisionNotFound, Token
from zeropoint.hub.folders import finish_save
from zeropoint.hub.layout import check_format

# The largest tokenizer.json files in use are about a third of this.
MAX_TEXT_BYTES = 100_000_000
_LFS_POINTER = b"version https://git-lfs."


class Source(ABC):
    """The files of a checkpoint, by names relative to its top, with `/` between folders."""

    name: str
    repo_id: str | None = None
    commit: str | None = None

    @abstractmethod
    def has(self, file: str) -> bool:
        """Whether `file` is there. Downloads nothing."""

    @abstractmethod
    def files(self, folder: str = "") -> list[str]:
        """The sorted names directly inside `folder`. Those of folders end in `/`."""

    @abstractmethod
    def _fetch(self, file: str) -> Path:
        """Where `file`, which is there, can be read."""

    def path(self, file: str) -> Path:
        """The place of `file` on disk, downloaded if need be. Never write to it."""
        if not self.has(file):
            raise ZeroPointError(f"{self.name} has no {file}. Found there: {self.contents()}.")
        path = self._fetch(file)
        if self._read(file, path, len(_LFS_POINTER)) == _LFS_POINTER:
            raise ZeroPointError(
                f"{file} in {self.name} is a Git LFS pointer, not the file itself. Run "
                "`git lfs pull` in the clone, or get the model with `hf download`."
            )
        return path

    def read_bytes(self, file: str) -> bytes:
        """The content of `file`, which must be there and small enough to be text."""
        path = self.path(file)
        if (size := path.stat().st_size) > MAX_TEXT_BYTES:
            raise ZeroPointError(
                f"{file} in {self.name} is {size_text(size)}, past the limit of "
                f"{size_text(MAX_TEXT_BYTES)} for a text file. Check that it is the right file."
            )
        return self._read(file, path, size)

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
        return listing([name for name in self.files() if name[0] != "."], most=10) or "no files"

    def _read(self, file: str, path: Path, size: int) -> bytes:
        try:
            with path.open("rb") as stream:
                return stream.read(size)
        except OSError as error:
            raise ZeroPointError(f"Can't read {file} in {self.name}: {error.strerror}.") from error


class _Folder(Source):
    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self._folder = folder.absolute()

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
    """One commit of a repo. When the Hub can't tell which, the one that the cache holds."""

    repo_id: str
    commit: str

    def __init__(
        self,
        repo_id: str,
        revision: str,
        subfolder: str,
        token: Token,
        cache: RepoCache,
        offline: bool,
    ) -> None:
        self.repo_id = repo_id
        self.name = repo_id + (f"@{revision}" if revision != constants.DEFAULT_REVISION else "")
        self.name += f"/{subfolder}" if subfolder else ""
        self._prefix = f"{subfolder}/" if subfolder else ""
        self._revision, self._token, self._cache, self._offline = revision, token, cache, offline
        self._listing: frozenset[str] | None = None
        self._failure: HubError | None = None

        if cached := cache.commit(revision):
            self.commit, self._listing = cached, cache.listing(cached)
        elif offline:
            raise self._not_cached(f"{self.name} is not a folder here, and")
        # A branch may have moved. A commit never does.
        if not offline and cached != revision:
            self._ask_hub(cached=cached is not None)

    def has(self, file: str) -> bool:
        name = self._prefix + _inside(file, self.name)
        if (self._cache.snapshot(self.commit) / name).is_file():
            return True
        if self._cache.is_absent(self.commit, name):
            return False
        if self._listing is None and not (self._offline or self._failure):
            self._ask_hub(cached=True)
        if self._listing is None:
            return self._assume_absent(file)
        if name not in self._listing:
            self._cache.record_absence(self.commit, name)
        return name in self._listing

    def files(self, folder: str = "") -> list[str]:
        prefix = self._prefix + (f"{folder.strip('/')}/" if folder else "")
        names = self._listing or self._cache.downloaded(self.commit)
        inside = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
        return sorted({"".join(name.partition("/")[:2]) for name in inside})

    def _fetch(self, file: str) -> Path:
        path = self._cache.snapshot(self.commit) / self._prefix / file
        if not path.is_file():
            if self._offline:
                raise self._not_cached(f"{file} of {self.name}")
            if self._failure:
                raise ZeroPointError(f"{file} is not in the cache. {self._failure}")
            path = self._download(file)
        self._cache.record_commit(self._revision, self.commit)
        return path

    def _ask_hub(self, cached: bool) -> None:
        def list_repo() -> client.Listing:
            return client.list_repo(self.repo_id, self._revision, self._token)

        try:
            with client.explained(f"open {self.name}"):
                # With a copy at hand, a Hub in trouble is not worth waiting for.
                found = list_repo() if cached else client.retried(list_repo)
        except HubError as error:
            if not cached or isinstance(error, RevisionNotFound):
                raise
            self._failure = error
            notice(f"Using the cached copy. {error}")
            return
        is_new = cached and self._cache.commit(found.commit) is None
        if is_new and self._cache.is_read_only():
            self._failure = HubError(
                f"{self.name} has a newer commit, but the cache at {self._cache.root} is "
                "read-only. HF_HUB_CACHE moves the cache to another folder."
            )
            notice(f"Using the cached copy. {self._failure}")
        else:
            self.commit, self._listing = found.commit, found.files

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        def download() -> str:
            return hf_hub_download(
                self.repo_id,
                self._prefix + file,
                revision=self.commit,
                cache_dir=self._cache.root,
                token=client.find_token(self._token) or False,
            )

        # The client itself retries everything but a server error during the transfer.
        with client.explained(f"download {file} from {self.name}"):
            return Path(client.retried(download, lambda e: (client.status_of(e) or 0) >= 500))

    def _assume_absent(self, file: str) -> bool:
        """Answer for a file that the cache has no record of, if the user chose the cache."""
        if self._failure:
            raise ZeroPointError(
                f"The cache doesn't show whether {self.name} has {file}. {self._failure} "
                "To make do with the cached files, set HF_HUB_OFFLINE=1."
            )
        notice(f"Offline, and the cache has no record of {file} in {self.name}: taken as absent.")
        return False

    def _not_cached(self, subject: str) -> ZeroPointError:
        return ZeroPointError(
            f"{subject} is not in the cache at {self._cache.root}. Downloads are off: load it "
            "once without HF_HUB_OFFLINE and local_files_only."
        )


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

    A repo costs one request, which pins its commit and lists its files. A folder, offline mode
    and a cached commit hash cost none, and leave the Hub's client unimported.
    """
    if not isinstance(source, str | PathLike) or source == "":
        raise ZeroPointError(f"Expected a folder or a repo id like owner/name, not {source!r:.80}.")
    checks.instance("revision", revision, str | None, "a string")
    checks.instance("subfolder", subfolder, str | PathLike | None, "a string")
    checks.instance("cache_dir", cache_dir, str | PathLike | None, "a path")
    checks.instance("local_files_only", local_files_only, int | None, "True or False")
    subfolder = Path(subfolder).as_posix() if isinstance(subfolder, PathLike) else subfolder
    subfolder = _inside(subfolder.strip("/"), str(source)) if subfolder else ""
    try:
        path = Path(source).expanduser()
        is_folder, is_file = path.is_dir(), path.is_file()
    except (OSError, RuntimeError) as error:
        raise ZeroPointError(f"Can't open {source!s:.200}: {error!s:.200}.") from error
    if is_folder:
        if not (path / subfolder).is_dir():
            raise ZeroPointError(
                f"{source} has no subfolder {subfolder}. Found there: {_Folder(path).contents()}."
            )
        finish_save(path / subfolder)
        return _Folder(path / subfolder)
    if is_file:
        raise ZeroPointError(f"{source} is a file. Give the folder that holds the checkpoint.")
    if not isinstance(source, str) or not client.is_repo_id(source):
        raise ZeroPointError(
            f"There is no folder {source}. Give a folder, or a repo id like owner/name."
        )
    revision = _inside(revision or constants.DEFAULT_REVISION, source)
    offline = local_files_only or constants.is_offline_mode()
    try:
        return _Repo(source, revision, subfolder, token, RepoCache(source, cache_dir), offline)
    except client.RepoNotFound as error:
        raise client.RepoNotFound(f"There is no folder {source} here. {error}") from None


def _inside(name: str, where: str) -> str:
    """Return `name`, which becomes part of a path, unless it could lead out of its folder."""
    parts = name.split("/")
    if "" in parts or ".." in parts or len(name) > 250 or any(c in name for c in "\\:\0"):
        raise ZeroPointError(f"{name!r:.80} is not a name inside {where}.")
    return name
