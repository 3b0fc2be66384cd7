"""One commit of a Hub repo, in the download cache that all Hugging Face tools share.

Only the Hub's client writes the cache. We read it directly, because importing the client's
download functions would slow every start with a cached model.

    models--OWNER--NAME/         or datasets--OWNER--NAME/
        refs/REVISION            the commit that a branch or tag last pointed to
        snapshots/COMMIT/FILE    a file that was downloaded whole
        trees/COMMIT.json        all the commit's files, as `snapshot_download` listed them
        .no_exist/COMMIT/FILE    an empty marker: the commit has no such file
"""

import glob
import json
import os
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.base.settings import parse_json
from zeropoint.hub import client
from zeropoint.hub.client import COMMIT_HASH, HubError, RevisionNotFound, Token
from zeropoint.hub.folders import checked_path
from zeropoint.hub.layout import ADAPTER_CONFIG, CONFIG, MAX_TEXT_BYTES, is_checkpoint_file, is_gguf


class RepoCache:
    """What the cache holds of one repo, whose checkpoint's files all start with `prefix`."""

    def __init__(
        self, repo_id: str, prefix: str, cache_dir: str | PathLike[str] | None, kind: str = "model"
    ) -> None:
        try:
            self.root = checked_path(cache_dir or constants.HF_HUB_CACHE).absolute()
        except ZeroPointError as error:
            raise ZeroPointError(f"{error} {client.MOVE_CACHE}") from None
        self.prefix, self.kind = prefix, kind
        self._folder = self.root / f"{kind}s--{repo_id.replace('/', '--')}"

    def is_read_only(self) -> bool:
        """Whether the cache, which holds a commit of this repo, can take no other."""
        return not os.access(self._folder / "snapshots", os.W_OK)

    def snapshot(self, commit: str) -> Path:
        """The folder of the files downloaded from `commit`."""
        return self._folder / "snapshots" / commit

    def downloaded(self, commit: str) -> frozenset[str]:
        """The names of the files downloaded from `commit`."""
        top = self.snapshot(commit)
        return frozenset(p.relative_to(top).as_posix() for p in top.rglob("*") if p.is_file())

    def listing(self, commit: str) -> frozenset[str] | None:
        """The names of all files in `commit`, if they are on record."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            tree = json.loads((self._folder / "trees" / f"{commit}.json").read_bytes())
            if tree["format_version"] == 1:
                return frozenset(tree["files"])
        return None

    def is_absent(self, commit: str, name: str) -> bool:
        """Whether a marker says that `commit` has no such file."""
        return (self._folder / ".no_exist" / commit / name).is_file()

    def ref(self, revision: str) -> str | None:
        """The commit that `revision` last pointed to. A commit hash points to itself."""
        with suppress(OSError, ValueError):
            if not COMMIT_HASH.fullmatch(revision):
                revision = (self._folder / "refs" / revision).read_text("ascii").strip()
        return revision if COMMIT_HASH.fullmatch(revision) else None

    def best_commit(self, revision: str) -> str | None:
        """The commit to use for `revision` without the Hub, if any was downloaded.

        Other tools move a ref before they download. If that left it at a partial commit, this
        is the whole one that was downloaded last, of those that no other branch or tag names.
        """
        if (commit := self.ref(revision)) is None:
            return None
        with suppress(OSError):
            if commit != revision and not self.is_whole(commit):
                refs = self._folder / "refs"
                named = {self.ref(path.relative_to(refs).as_posix()) for path in refs.rglob("*")}
                snapshots = self._folder.glob("snapshots/*")
                whole = [p for p in snapshots if p.name not in named and self.is_whole(p.name)]
                if whole:
                    return max(whole, key=lambda path: path.stat().st_mtime_ns).name
            if self.snapshot(commit).is_dir():
                return commit
        return None

    def is_whole(self, commit: str) -> bool:
        """Whether the config, the tokenizer and all the weights of `commit` were downloaded."""
        top, downloaded = self.snapshot(commit) / self.prefix, self.downloaded(commit)
        known = downloaded.union(self.listing(commit) or ())

        def exists(name: str) -> bool:
            return self.prefix + name in known

        needed = set(filter(exists, ["tokenizer.json"]))
        for config, stem in ((CONFIG, "model"), (ADAPTER_CONFIG, "adapter_model")):
            if exists(file := f"{stem}.safetensors"):
                needed |= {config, file}
            elif exists(index := f"{file}.index.json"):
                needed |= {config, index, *_shards(top / index)}
        has_weights = any(name.endswith(".safetensors") for name in needed)
        return has_weights and {self.prefix + name for name in needed} <= downloaded


def _shards(index: Path) -> list[str]:
    """The files that `index` names. `TensorFiles` reports one that is missing or damaged."""
    with suppress(OSError, ZeroPointError, ValueError, KeyError, TypeError, AttributeError):
        if index.stat().st_size <= MAX_TEXT_BYTES:
            return list(map(str, parse_json(index.read_text("utf-8"), "")["weight_map"].values()))
    return []


class Snapshot:
    """The commit that `revision` points to, or if the Hub can't say, the one in the cache.

    Files are named relative to the checkpoint's folder. `name` is for messages.
    """

    commit: str

    def __init__(
        self, name: str, repo_id: str, revision: str, cache: RepoCache, token: Token, offline: bool
    ) -> None:
        self._name, self._repo_id, self._revision = name, repo_id, revision
        self._cache, self._token, self._offline = cache, token, offline
        self._listing: frozenset[str] | None = None
        self._failure: str | None = None  # why the Hub can't be used
        self._may_move_ref = self._lacks_listing = False

        if cached := cache.best_commit(revision):
            self.commit, self._listing = cached, cache.listing(cached)
        elif offline:
            is_model = cache.kind == "model"
            raise self._not_cached(f"{name} is not a folder here, and" if is_model else name)
        if not offline and cached != revision:  # A branch may have moved. A commit never does.
            self._ask_hub(is_cached=cached is not None)
        if (offline or self._failure) and cached != cache.ref(revision):
            notice(f"The latest commit of {name} is not whole in the cache. Using {cached}.")

    def __getstate__(self) -> dict[str, Any]:
        """A pickled model holds its source, and must not hold a token."""
        return vars(self) | ({"_token": None} if isinstance(self._token, str) else {})

    def __deepcopy__(self, memo: object) -> "Snapshot":
        return self

    def has(self, file: str) -> bool:
        name = self._cache.prefix + file
        if (self._cache.snapshot(self.commit) / name).is_file():
            return True
        if self._cache.is_absent(self.commit, name):
            return False
        if (listing := self.listing()) is not None:
            return name in listing
        if self._failure and is_checkpoint_file(file):
            raise ZeroPointError(
                f"The cache doesn't show whether {self._name} has {file}. {self._failure} "
                "To make do with the cached files, set HF_HUB_OFFLINE=1."
            )
        notice(f"The cache has no record of {file} in {self._name}, so it is taken as absent.")
        return False

    def files(self) -> list[str]:
        """All files that are known, also those in subfolders."""
        names, prefix = self._listing or self._cache.downloaded(self.commit), self._cache.prefix
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def listing(self) -> frozenset[str] | None:
        """All files of the repo, unless neither the cache nor the Hub can say."""
        if self._listing is None and not (self._offline or self._failure):
            self._ask_hub(is_cached=True)
        return self._listing

    def fetch(self, file: str) -> Path:
        """The path of `file` in the cache, downloaded if need be."""
        name = self._cache.prefix + file
        path = self._cache.snapshot(self.commit) / name
        if not path.is_file():
            if self._offline:
                raise self._not_cached(f"{file} of {self._name}")
            if self._failure:
                raise ZeroPointError(f"{file} is not in the cache. {self._failure}")
            with client.explained(f"download {file} from {self._name}"):
                # The client retries everything but a server error during the transfer.
                path = client.retried(lambda: self._download(name), _is_failed_transfer)
        elif self._lacks_listing and not self._cache.is_read_only():
            # An older client cached this commit. Have its files listed, for loading offline.
            self._lacks_listing = False
            with suppress(HubError), client.explained(f"list {self._name}"):
                self._download(name)
        if self._may_move_ref:
            self._move_ref()
        return path

    def _ask_hub(self, is_cached: bool) -> None:
        try:
            with client.explained(f"open {self._name}"):
                # With a copy at hand, a Hub in trouble is not worth waiting for.
                commit, files = client.list_repo(
                    self._repo_id, self._revision, self._token, not is_cached, self._cache.kind
                )
            is_new = is_cached and commit != self.commit and not self._cache.is_whole(commit)
            if is_new and self._cache.is_read_only():
                raise HubError(
                    f"{self._name} has a newer commit, but the cache at {self._cache.root} is "
                    f"read-only. {client.MOVE_CACHE}"
                )
        except HubError as error:
            if not is_cached or isinstance(error, RevisionNotFound):
                raise
            self._failure = str(error)
            notice(f"Using the cached copy. {error}")
        else:
            self.commit, self._listing = commit, files
            self._may_move_ref = commit != self._cache.ref(self._revision)
            self._lacks_listing = self._cache.listing(commit) is None

    def _download(self, name: str) -> Path:
        """Download by commit hash, which leaves the ref where it is."""
        from huggingface_hub import hf_hub_download, snapshot_download
        from huggingface_hub.utils import tqdm

        class NoBar(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})

        options = self._client_options(self.commit)
        # This also records the commit's listing. Weights don't go this way, because it
        # downloads in threads, which Ctrl+C has to wait for.
        # Nor do data files: every repo has the small .gitattributes to go in their place.
        is_data = self._cache.kind == "dataset"
        is_weights = name.endswith(".safetensors") or is_gguf(name)
        if self._lacks_listing if is_data else not is_weights:
            is_replaced = is_data and ".gitattributes" in (self._listing or ())
            pattern = ".gitattributes" if is_replaced else glob.escape(name)
            snapshot_download(self._repo_id, allow_patterns=pattern, tqdm_class=NoBar, **options)
            self._lacks_listing = False
        return Path(hf_hub_download(self._repo_id, name, **options))

    def _move_ref(self) -> None:
        """Point the cache's ref at this commit, unless that trades a whole one for a part."""
        old = self._cache.ref(self._revision)
        if old and self._cache.is_whole(old) and not self._cache.is_whole(self.commit):
            return
        self._may_move_ref = False
        if self._cache.is_read_only():
            return
        from huggingface_hub import resolve_revision

        options = self._client_options(self._revision)
        try:
            with client.explained(f"record the commit of {self._name} for loading offline"):
                client.retried(lambda: resolve_revision(self._repo_id, **options))
        except HubError as error:
            notice(str(error))

    def _client_options(self, revision: str) -> dict[str, Any]:
        token = client.find_token(self._token) or False
        where = {"cache_dir": self._cache.root, "repo_type": self._cache.kind}
        return {"revision": revision, "token": token, **where}

    def _not_cached(self, subject: str) -> ZeroPointError:
        return ZeroPointError(
            f"{subject} is not in the cache at {self._cache.root}. Downloads are off: load it "
            "once without HF_HUB_OFFLINE and local_files_only."
        )


def _is_failed_transfer(error: BaseException) -> bool:
    return (client.status_of(error) or 0) >= 500
