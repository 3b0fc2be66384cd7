"""Which of a repo's files ZeroPoint wrote, and so may replace or remove unasked.

Each push lists its files, with their digests, in the description of its commit. A file is ours
while its content is one that some push listed.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

from zeropoint.hub import client
from zeropoint.hub.cards import is_generated
from zeropoint.hub.layout import CARD, CONFIG, FORMAT_KEY, is_checkpoint_file

# The Hub knows a large file by its SHA-256, and a small one by Git's hash. Which of the two a
# file will be is the server's choice, so both are kept.
Digests = tuple[str, str]

_HEADING = "Files written by ZeroPoint, with their SHA-256 and Git hashes:"
_ENTRY = re.compile(r"^([0-9a-f]{64}) ([0-9a-f]{40}) (.+?)\r?$", re.MULTILINE)
_MERGED_PULL_REQUEST = re.compile(r"\(#(\d+)\)$")


def digests_of(content: Path | bytes) -> Digests:
    """The SHA-256 and the Git hash of a file."""
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    sha256, git = hashlib.sha256(), hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    for block in [content] if isinstance(content, bytes) else _blocks(content):
        sha256.update(block)
        git.update(block)
    return sha256.hexdigest(), git.hexdigest()


def _blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            yield block


def describe(files: Mapping[str, Digests]) -> str:
    """The description of a commit that holds `files`."""
    return "\n".join([_HEADING, "", *(f"{' '.join(files[name])} {name}" for name in files)])


class Remote:
    """The checkpoint files and card of a repo at one revision, split into ours and foreign.

    With `alone`, that one file stands in for the checkpoint's.
    """

    def __init__(self, api: HfApi, repo_id: str, revision: str, alone: str | None = None) -> None:
        self._api, self._repo_id = api, repo_id
        info = api.model_info(repo_id, revision=revision, files_metadata=True)
        self.commit = str(info.sha)
        checkpoint = {x.rfilename for x in info.siblings or () if is_checkpoint_file(x.rfilename)}
        self.has_checkpoint = bool(checkpoint)
        self.digests = {
            file.rfilename: file.lfs.sha256 if file.lfs else file.blob_id
            for file in info.siblings or ()
            if file.rfilename in ({alone} if alone else checkpoint) or file.rfilename == CARD
        }
        self.ours = self._find_ours() if self.digests else set()
        self.foreign = set(self.digests) - self.ours

    def _find_ours(self) -> set[str]:
        listed = self._listed(self.commit, follow_merges=True)
        ours = {name for name, digest in self.digests.items() if (name, digest) in listed}
        if CARD not in ours and is_generated(self.text(CARD)):
            ours.add(CARD)
        # With no push on record, another tool may have uploaded a checkpoint that we saved.
        if not listed and (CARD in ours or FORMAT_KEY in self._config()):
            ours |= set(self.digests) - {CARD}
        return ours

    def _listed(self, revision: str, follow_merges: bool) -> set[tuple[str, str]]:
        """Each (name, digest) that a push in the history of `revision` lists."""
        try:
            commits = self._api.list_repo_commits(self._repo_id, revision=revision)
        except HfHubHTTPError as error:
            if client.status_of(error) == 404:  # A pull request's ref can be deleted.
                return set()
            raise
        listed: set[tuple[str, str]] = set()
        for commit in commits:
            if _HEADING in commit.message:
                for sha256, git, name in _ENTRY.findall(commit.message):
                    listed |= {(name, sha256), (name, git)}
            # Merging writes a new description. The push's own is still on the pull request.
            elif follow_merges and (merged := _MERGED_PULL_REQUEST.search(commit.title)):
                listed |= self._listed(f"refs/pr/{merged[1]}", follow_merges=False)
        return listed

    def _config(self) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if isinstance(config := json.loads(self.text(CONFIG)), dict):
                return config
        return {}

    def text(self, name: str) -> str:
        """The content of one of these files, or "" if the repo lacks it."""
        if name not in self.digests:
            return ""
        # Not into the cache, which may be read-only, and would take this for a cached model.
        with TemporaryDirectory() as scratch:
            path = self._api.hf_hub_download(
                self._repo_id, name, revision=self.commit, cache_dir=scratch
            )
            return Path(path).read_bytes().decode(errors="replace")
