"""Publishing a saved checkpoint on the Hub, as one commit.

This module imports the Hub's client, which is slow: import it where a push begins.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from json import JSONDecodeError
from os import PathLike

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.constants import DEFAULT_REVISION
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.utils import get_session

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing, without_tokens
from zeropoint.base.notices import notice
from zeropoint.hub import client
from zeropoint.hub.access import check_repo, connect
from zeropoint.hub.cards import addressed_to
from zeropoint.hub.client import Token
from zeropoint.hub.layout import ADAPTER_CONFIG, CARD, CONFIG, is_resume_file
from zeropoint.hub.ownership import Digests, Remote, describe, digests_of
from zeropoint.hub.upload import Upload, check_no_token, gather

_SILENCE_LIMIT = 300.0  # seconds without a byte from the Hub
_OVERWRITE = "`zeropoint push --overwrite` (overwrite=True in Python)"


def check_push(
    repo_id: str, *, private: bool | None = None, token: Token = None, overwrite: bool = False
) -> None:
    """Raise now what a push at the end of a long run would raise. Creates nothing."""
    with _pushing(repo_id):
        api, repo_id, account = connect(repo_id, token)
        exists = client.retried(lambda: check_repo(api, repo_id, account, private, False))
        if exists and not overwrite:
            remote = client.retried(lambda: Remote(api, repo_id, DEFAULT_REVISION))
            at_risk = {name for name in remote.foreign - {CARD} if not is_resume_file(name)}
            _refuse_to_replace(repo_id, at_risk)


def push_folder(
    folder: str | PathLike[str],
    repo_id: str,
    *,
    with_optimizer: bool = False,
    private: bool | None = None,
    revision: str | None = None,
    create_pr: bool = False,
    commit_message: str | None = None,
    token: Token = None,
    overwrite: bool = False,
) -> CommitInfo:
    """Push the checkpoint in `folder`, creating the repo and the branch if need be.

    What earlier pushes wrote is replaced, or removed if it is stale. Anything else in the repo
    is never removed, and is replaced only with `overwrite`. `folder` is only read.
    """
    checks.instance("revision", revision, str | None, "a string")
    checks.instance("commit_message", commit_message, str | None, "a string")
    title = without_tokens(commit_message or "Upload a checkpoint with ZeroPoint")
    upload = gather(folder, with_optimizer)
    branch = revision or DEFAULT_REVISION
    with _pushing(repo_id):
        api, repo_id, account = connect(repo_id, token)
        check_no_token(upload, str(api.token))
        if isinstance(card := upload.get(CARD), bytes):
            upload[CARD] = addressed_to(card.decode(), repo_id).encode()
        digests = {name: digests_of(content) for name, content in upload.items()}

        # Each try looks at the repo afresh: the last one's commit may have been made unheard.
        def commit() -> CommitInfo:
            if not check_repo(api, repo_id, account, private, create_pr):
                api.create_repo(repo_id, private=private, exist_ok=True)
                check_repo(api, repo_id, account, private, create_pr)
            remote, is_new_branch = _open_branch(api, repo_id, branch, create_pr)
            names = _files_to_send(repo_id, digests, remote, overwrite)
            if is_new_branch:
                api.create_branch(repo_id, branch=branch, revision=remote.commit, exist_ok=True)
            additions = _transfer(api, repo_id, {n: upload[n] for n in names}, branch, create_pr)
            stale = sorted(remote.ours - {CARD, *names})
            return api.create_commit(
                repo_id,
                [*additions, *map(CommitOperationDelete, stale)],
                commit_message=title,
                commit_description=describe({name: digests[name] for name in names}),
                revision=branch,
                create_pr=create_pr,
                parent_commit=remote.commit,
            )

        return client.retried(commit, when=_deserves_another_try)


@contextmanager
def _pushing(repo_id: str) -> Iterator[None]:
    """Explain failures, and give the client a timeout meanwhile: it has none of its own."""
    session = get_session()
    timeout, session.timeout = session.timeout, _SILENCE_LIMIT
    try:
        with client.explained(f"push to {repo_id}"):
            yield
    finally:
        session.timeout = timeout


def _open_branch(api: HfApi, repo_id: str, branch: str, create_pr: bool) -> tuple[Remote, bool]:
    """The files that the commit will land on, and whether the branch is yet to be created."""
    try:
        return Remote(api, repo_id, branch), False
    except RevisionNotFoundError:
        if create_pr or branch.startswith("refs/") or client.COMMIT_HASH.fullmatch(branch):
            raise
        return Remote(api, repo_id, DEFAULT_REVISION), True


def _files_to_send(
    repo_id: str, digests: Mapping[str, Digests], remote: Remote, overwrite: bool
) -> list[str]:
    left = remote.foreign - {CARD, *digests}
    rivals = {CONFIG, ADAPTER_CONFIG}
    if CONFIG in digests:
        rivals.add("model.safetensors")  # Readers prefer it to shards.
    if left & rivals:
        raise ZeroPointError(
            f"{repo_id} holds {listing(sorted(left & rivals))}, which ZeroPoint did not write and "
            "never deletes, and which could be loaded in place of this checkpoint. Nothing was "
            "pushed. Delete it on the Hub, or push to another repo."
        )
    shared = remote.foreign & set(digests)
    # An equal file is not sent, so that it doesn't become ours to remove later.
    equal = {name for name in shared if remote.digests[name] in digests[name]}
    kept = set() if overwrite else shared - equal
    _refuse_to_replace(repo_id, kept - {CARD})
    if kept:
        notice(f"Keeping the {CARD} in {repo_id}, its owner's work. {_OVERWRITE} replaces it.")
    if left:
        notice(f"{repo_id} keeps {listing(sorted(left))}, which this checkpoint did not bring.")
    return [name for name in digests if name not in kept | equal]


def _transfer(
    api: HfApi, repo_id: str, upload: Upload, branch: str, create_pr: bool
) -> list[CommitOperationAdd]:
    """Send the large files ahead of their commit."""
    additions = [CommitOperationAdd(name, content) for name, content in upload.items()]
    api.preupload_lfs_files(
        repo_id,
        additions,
        revision=branch,
        create_pr=create_pr,
        free_memory=False,
        # By the repo's own .gitignore, the client could leave out the weights without a word.
        gitignore_content="# Nothing is ignored.",
    )
    return additions


def _refuse_to_replace(repo_id: str, names: set[str]) -> None:
    if names:
        raise ZeroPointError(
            f"{repo_id} holds {listing(sorted(names))}, which ZeroPoint did not write. Nothing "
            f"was pushed. Push to another repo, or allow replacing with {_OVERWRITE}."
        )


def _deserves_another_try(error: BaseException) -> bool:
    if client.status_of(error) == 412:  # The branch moved since we looked.
        return True
    if isinstance(error, JSONDecodeError):  # The card's check parses even an error page.
        return True
    url = str(getattr(getattr(error, "response", None), "url", ""))
    retried_by_client = "/preupload/" in url or "/info/lfs/" in url
    return client.is_transient(error) and not retried_by_client
