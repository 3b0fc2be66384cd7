"""A dataset repo on the Hub, by its address: hf://datasets/OWNER/NAME[@REVISION][/PATH]."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import constants

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.hub.client import is_repo_id
from zeropoint.hub.download import RepoCache, Snapshot

PREFIX = "hf://datasets/"
# A Path, which is what the commands pass on, has lost one of the two slashes.
_ON_THE_HUB = re.compile(r"(hf:/|https?:/+(www\.)?(huggingface|hf)\.co/)/*")
_ADDRESS = re.compile(
    r"hf://?datasets/(?P<repo>[^/@]+/[^/@]+)"
    r"(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/(?P<path>.*))?"
)
_IN_THE_CACHE = re.compile(r"/datasets--([^/]+?)--([^/]+)/snapshots/")


def is_address(name: str | os.PathLike[str]) -> bool:
    """Whether `name` is meant as a place on the Hub, and not as a path."""
    return _ON_THE_HUB.match(_text(name)) is not None


def cached_repo(path: Path) -> str | None:
    """The dataset repo that `path` was downloaded from, if it lies in the Hub's cache."""
    found = _IN_THE_CACHE.search(f"{path.absolute().as_posix()}/")
    return "/".join(found.groups()) if found else None


def address_advice(name: str) -> str:
    """For a path that is missing, and may be a dataset's name: how to give that. Else nothing."""
    if not is_repo_id(name):
        return ""
    return f" For a dataset on the Hub, give {PREFIX}{name if '/' in name else f'OWNER/{name}'}."


class DatasetRepo:
    """The files at an address, by their names in the repo. None is downloaded until it is fetched.

    `names` is one file if `is_file`. Otherwise it is all under `folder`, or all that match PATH.
    """

    def __init__(self, address: str | os.PathLike[str]) -> None:
        self.id, revision, path = _parsed(_text(address))
        cache, offline = RepoCache(self.id, "", None, "dataset"), constants.is_offline_mode()
        self._snapshot = Snapshot(PREFIX + self.id, self.id, revision, cache, None, offline)
        known = self._snapshot.listing()
        files = sorted(name for name in known or self._snapshot.files() if _is_inside(name))
        self.is_file = path in files
        if known is None and not self.is_file:  # A part of the files would pass for all of them.
            raise ZeroPointError(
                f"The cache has no list of the files in {PREFIX}{self.id}, and the Hub can't be "
                "asked. Use the dataset once online, or add a cached file's name to the address."
            )
        self.names = [name for name in files if f"{name}/".startswith(path and f"{path}/")]
        self.folder = path if self.names else ""
        self.names = self.names or [name for name in files if fnmatchcase(name, path)]
        if not self.names:
            raise ZeroPointError(
                f"{PREFIX}{self.id} has no file or folder {path!r:.200}. Found there: "
                f"{listing((name for name in files if name[0] != '.'), 10) or 'no files'}."
            )

    def fetch(self, name: str) -> Path:
        """The path of a file in the cache, downloaded if need be."""
        return self._snapshot.fetch(name)


def _parsed(address: str) -> tuple[str, str, str]:
    """The repo's id, the revision and the path in it."""
    found = _ADDRESS.fullmatch(address)
    revision = unquote((found and found["revision"]) or constants.DEFAULT_REVISION)
    if found and is_repo_id(found["repo"]) and _is_inside(revision):
        return found["repo"], revision, (found["path"] or "").strip("/")
    repo = "/".join(_ON_THE_HUB.sub("", address, 1).removeprefix("datasets/").split("/")[:2])
    guess = f" Try {PREFIX}{repo}." if "/" in repo and is_repo_id(repo) else ""
    raise ZeroPointError(
        f"A dataset's address is {PREFIX}OWNER/NAME, and perhaps a revision after @ and a path "
        f"after /. This is not one: {address!r:.200}.{guess}"
    )


def _is_inside(name: str) -> bool:
    """Whether `name`, as part of a path, stays within its folder."""
    return {"", ".."}.isdisjoint(name.split("/")) and "\\" not in name and "\0" not in name


def _text(name: str | os.PathLike[str]) -> str:
    return name if isinstance(name, str) else Path(name).as_posix()
