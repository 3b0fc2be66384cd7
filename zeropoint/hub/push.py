"""Publishing a saved checkpoint on the Hub, as one commit.

This module imports the Hub's client, which is slow: import it where a push begins.
"""

from collections.abc import Mapping
from json import JSONDecodeError
from os import PathLike
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.constants import DEFAULT_REVISION
from huggingface_hub.errors import (
    BadRequestError,
    GatedRepoError,
    HfHubHTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, listing, without_tokens
from zeropoint.base.notices import notice
from zeropoint.hub import client
from zeropoint.hub.cards import addressed_to, is_based_on
from zeropoint.hub.client import Token
from zeropoint.hub.folders import checked_path
from zeropoint.hub.layout import ADAPTER_CONFIG, CARD, CONFIG, is_gguf, is_resume_file
from zeropoint.hub.ownership import Digests, Remote, describe, digests_of
from zeropoint.hub.source import Source, open_source
from zeropoint.hub.upload import Upload, check_no_token, gather

_WHOAMI = "whoami-v2"  # The Hub limits this route strictly, so it is asked only when needed.


def check_push(
    repo_id: str, *, private: bool | None = None, token: Token = None, overwrite: bool = False
) -> None:
    """Raise now what a push at the end of a long run would raise. Creates nothing."""
    with client.explained(f"push to {repo_id}"):
        api, repo_id = _connect(repo_id, token)

        def check() -> None:
            if not _check_repo(api, repo_id, private, create_pr=False):
                _check_may_create(api, repo_id)
            elif not overwrite:
                foreign = Remote(api, repo_id, DEFAULT_REVISION).foreign - {CARD}
                _refuse_to_replace(repo_id, {name for name in foreign if not is_resume_file(name)})

        client.retried(check)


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
    if is_gguf(Path(folder).name) and checked_path(folder).is_file():
        raise ZeroPointError(f"{folder} is no folder. `zeropoint export` can publish GGUF.")
    upload = gather(source := open_source(Path(folder)), with_optimizer)
    options = (private, token, overwrite, revision or DEFAULT_REVISION, create_pr)
    return _push(upload, repo_id, title, *options, source=source)


def push_file(
    path: Path, card: bytes, repo_id: str, *, private: bool | None, overwrite: bool
) -> CommitInfo:
    """Push a model that is one file. A checkpoint in the repo stays, and so does its card."""
    upload: Upload = {path.name: path, CARD: card}
    title = without_tokens(f"Upload {path.name} with ZeroPoint")
    return _push(upload, repo_id, title, private, None, overwrite, alone=path.name)


def _push(
    upload: Upload,
    repo_id: str,
    title: str,
    private: bool | None,
    token: Token,
    overwrite: bool,
    branch: str = DEFAULT_REVISION,
    create_pr: bool = False,
    *,
    source: Source | None = None,
    alone: str | None = None,
) -> CommitInfo:
    with client.explained(f"push to {repo_id}"):
        api, repo_id = _connect(repo_id, token)
        check_no_token(upload, str(api.token))
        saved_card = upload.pop(CARD, None)
        card = saved_card.decode() if isinstance(saved_card, bytes) else None
        digests = {name: digests_of(content) for name, content in upload.items()}

        # Each try looks at the repo afresh: the last try may have committed, and lost the reply.
        def commit() -> CommitInfo:
            is_new_repo = not _check_repo(api, repo_id, private, create_pr)
            if is_new_repo:
                if card is not None:
                    _validate_card(api, addressed_to(card, repo_id))
                _create_repo(api, repo_id, private)
                _check_repo(api, repo_id, private, create_pr)
            remote, is_new_branch = _open_branch(api, repo_id, branch, create_pr, alone)
            if card is not None and not (alone and remote.has_checkpoint):
                replaced = remote.text(CARD) if is_based_on(card, repo_id) else ""
                upload[CARD] = (addressed := addressed_to(card, repo_id, replaced)).encode()
                digests[CARD] = digests_of(upload[CARD])
            names = _files_to_send(repo_id, digests, remote, overwrite)
            if CARD in names and not is_new_repo:
                _validate_card(api, addressed)
            if is_new_branch:
                api.create_branch(repo_id, branch=branch, revision=remote.commit, exist_ok=True)
            additions = _transfer(api, repo_id, {n: upload[n] for n in names}, branch, create_pr)
            if source is not None:
                source.check_unchanged()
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


def _connect(repo_id: str, token: Token) -> tuple[HfApi, str]:
    """A client with the user's token, and the repo id with its owner."""
    if not isinstance(repo_id, str) or not client.is_repo_id(repo_id):
        raise ZeroPointError(
            f"Can't push to {repo_id!r:.120}. A repo id is owner/name, in letters, digits and -_."
        )
    if not (found := client.find_token(token)):
        raise ZeroPointError(
            f"Pushing to {repo_id} needs a token with write access. Log in with "
            "`hf auth login`, or set HF_TOKEN."
        )
    if "/" not in repo_id:
        repo_id = f"{client.request(_WHOAMI, found, retry=True)['name']}/{repo_id}"
    return HfApi(token=found, library_name="zeropoint"), repo_id


def _check_repo(api: HfApi, repo_id: str, private: bool | None, create_pr: bool) -> bool:
    """Refuse a push that would be denied or be more public than asked. Say if the repo exists."""
    try:
        info = api.model_info(repo_id)
    except GatedRepoError:
        raise
    except RepositoryNotFoundError:
        return False
    if private and not info.private:
        raise ZeroPointError(
            f"{repo_id} already exists and is public, but a private push was asked for. Nothing "
            "was uploaded. Make the repo private in its settings, or choose another name."
        )
    if not create_pr:  # Anyone may propose a change.
        api.auth_check(repo_id, write=True)
    return True


def _check_may_create(api: HfApi, repo_id: str) -> None:
    account = client.request(_WHOAMI, api.token)
    token = (account.get("auth") or {}).get("accessToken") or {}
    fine_grained = token.get("fineGrained")
    if token.get("role") == "read" or (fine_grained and "write" not in str(fine_grained)):
        raise ZeroPointError(
            f"Can't create {repo_id}: the token can only read. Log in with a token that has "
            "write access."
        )
    organizations = [org for org in account.get("orgs") or () if org.get("roleInOrg") != "read"]
    owners = [owner["name"] for owner in (account, *organizations)]
    if repo_id.split("/")[0].lower() not in map(str.lower, owners):
        raise ZeroPointError(
            f"Can't push to {repo_id}: the token sees no such repo, and can create one only "
            f"under {', '.join(owners)}. Check the spelling, or log in as its owner."
        )


def _create_repo(api: HfApi, repo_id: str, private: bool | None) -> None:
    try:
        api.create_repo(repo_id, private=private, exist_ok=True)
    except HfHubHTTPError as error:
        if client.status_of(error) == 403:
            _check_may_create(api, repo_id)  # The account shows why.
        raise


def _validate_card(api: HfApi, card: str) -> None:
    """Ask what `create_commit` asks, which is only once the repo is made and the weights sent."""
    try:
        client.request("validate-yaml", api.token, body={"content": card, "repoType": "model"})
    except BadRequestError as error:
        reasons = [str(item.get("message")) for item in error.response.json().get("errors", ())]
        raise ZeroPointError(
            f"Invalid metadata in {CARD}: {listing(reasons) or error.server_message}. Nothing was "
            "pushed. Correct the lines between the --- marks at its top."
        ) from None


def _open_branch(
    api: HfApi, repo_id: str, branch: str, create_pr: bool, alone: str | None
) -> tuple[Remote, bool]:
    """The files that the commit will land on, and whether the branch is yet to be created."""
    try:
        return Remote(api, repo_id, branch, alone), False
    except RevisionNotFoundError:
        if create_pr or branch.startswith("refs/") or client.COMMIT_HASH.fullmatch(branch):
            raise
        return Remote(api, repo_id, DEFAULT_REVISION, alone), True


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
        notice(f"Keeping the {CARD} in {repo_id}, its owner's work. {_how_to_replace()}")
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
            f"was pushed. Push to another repo. {_how_to_replace()}"
        )


def _how_to_replace() -> str:
    """A training run's option of that name is for its folder, so this says whose is meant."""
    overwrite = checks.option("overwrite", True)
    return f"Given {overwrite}, `zeropoint push`, `zeropoint export` or push_to_hub replaces it."


def _deserves_another_try(error: BaseException) -> bool:
    if client.status_of(error) == 412:  # The branch moved since we looked.
        return True
    if isinstance(error, JSONDecodeError):  # The card's check parses even an error page.
        return True
    url = str(getattr(getattr(error, "response", None), "url", ""))
    retried_by_client = "/preupload/" in url or "/info/lfs/" in url
    return client.is_transient(error) and not retried_by_client
