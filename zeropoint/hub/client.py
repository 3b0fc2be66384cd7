"""Calls through the Hub's client: which failures are retried, and what each one means.

The client is slow to import, so each function imports the part that it needs.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from huggingface_hub import constants

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError, holds_token
from zeropoint.base.notices import notice
from zeropoint.base.version import __version__

# As in the client: None finds the user's token, True insists on one, False sends none.
Token = str | bool | None
Result = TypeVar("Result")

COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
_REPO_ID = re.compile(r"(?!.*(--|\.\.|\.git$))(\b[\w.-]{1,96}\b/)?\b[\w.-]{1,96}\b", re.ASCII)
_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"
_RETRY_WAITS = (0.5, 1.0, 2.0)
_LONGEST_WAIT = 10.0


class HubError(ZeroPointError):
    """A request failed. `status` is that of the reply, or None if there was none."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class RepoNotFound(HubError):
    """The repo is missing, or private. The Hub doesn't say which."""


class RevisionNotFound(HubError):
    """The repo has no such branch, tag or commit."""


@dataclass(frozen=True)
class Listing:
    """A repo at one commit."""

    commit: str
    files: frozenset[str]


def is_repo_id(text: str) -> bool:
    """Whether `text` has the form of a repo id. A token in the wrong place is not one."""
    return _REPO_ID.fullmatch(text) is not None and not holds_token(text)


def find_token(token: Token) -> str | None:
    """The token to send, checked here because the client's own complaint would quote it."""
    from huggingface_hub.utils import get_token_to_send

    checks.instance("token", token, str | bool | None, "a string, True or False")
    try:
        found = get_token_to_send(None if token == "" else token)
    except OSError as error:
        raise HubError(f"No Hugging Face token could be read. {_LOG_IN}.") from error
    if found is not None and not re.fullmatch(r"[!-~]+", found.strip()):
        raise HubError(f"The token holds characters that no token has. {_LOG_IN}.")
    return found and found.strip()


def get_json(route: str, token: Token) -> Any:
    """GET from the Hub's API.

    `HfApi` takes half as long again to import, and may make a second request for its user
    agent. Both would be paid at every start.
    """
    from huggingface_hub.utils import get_session, hf_raise_for_status

    headers = {"user-agent": f"zeropoint/{__version__}"}
    if found := find_token(token):
        headers["authorization"] = f"Bearer {found}"
    response = get_session().get(
        f"{constants.ENDPOINT}/api/{route}", headers=headers, timeout=constants.HF_HUB_ETAG_TIMEOUT
    )
    hf_raise_for_status(response)
    return response.json()


def list_repo(repo_id: str, revision: str, token: Token) -> Listing:
    """The commit that `revision` points to and the files in it, in one request."""
    info = get_json(f"models/{repo_id}/revision/{quote(revision, safe='')}", token)
    if not isinstance(info, dict) or not COMMIT_HASH.fullmatch(str(info.get("sha"))):
        raise ValueError("its reply names no commit")
    files = frozenset(file["rfilename"] for file in info.get("siblings") or ())
    return Listing(info["sha"], files)


def is_transient(error: BaseException) -> bool:
    """Whether a second try is likely to go better. With no network at all, it is not."""
    from huggingface_hub.utils import httpx

    if isinstance(error, httpx.ReadError | httpx.WriteError | httpx.RemoteProtocolError):
        return True
    return status_of(error) in (408, 429, 500, 502, 503, 504)


def status_of(error: BaseException) -> int | None:
    """The HTTP status that `error` reports, if it is a reply at all."""
    from huggingface_hub.errors import HfHubHTTPError

    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def retried(
    request: Callable[[], Result], when: Callable[[BaseException], bool] = is_transient
) -> Result:
    """Make `request`, and again a few times within seconds if it fails as `when` says."""
    for wait in _RETRY_WAITS:
        try:
            return request()
        except Exception as error:
            wait = max(wait, _wait_asked_for(error))
            if not when(error) or wait > _LONGEST_WAIT:
                raise
            problem = f"answered {status_of(error)}" if status_of(error) else "did not answer"
            notice(f"The Hub {problem}. Trying again in {wait:g} s.")
        time.sleep(wait)
    return request()


def _wait_asked_for(error: Any) -> float:
    seconds = error.response.headers.get("Retry-After", "") if status_of(error) else ""
    return float(seconds) if seconds.isdecimal() else 0.0


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn what the client raises into a `HubError`: "Could not <action>: <why>"."""
    from huggingface_hub.utils import httpx

    try:
        yield
    except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
        cause = _first_cause(error)
        kind, reason = _diagnose(cause)
        # A server's message can quote the request, and the request holds the token.
        reason = re.sub(r"\bBearer \S+", "(token)", reason)
        raise kind(f"Could not {action}: {reason}", status_of(cause)) from None


def _first_cause(error: BaseException) -> BaseException:
    """The client wraps failed look-ups and transfers in errors that hide the reason."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    while isinstance(error, LocalEntryNotFoundError | RuntimeError) and error.__cause__:
        error = error.__cause__
    return error


def _diagnose(error: BaseException) -> tuple[type[HubError], str]:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    host = urlsplit(constants.ENDPOINT).hostname
    match error:
        case errors.GatedRepoError():
            return HubError, f"the repo is gated. Ask for access on its Hub page. {_LOG_IN}."
        case errors.RevisionNotFoundError():
            return RevisionNotFound, "the repo has no such branch, tag or commit."
        case errors.RepositoryNotFoundError() if "expired" not in (error.server_message or ""):
            return RepoNotFound, (
                "the Hub has no such repo, or it is private. Check the spelling. For a private "
                "repo, log in with `hf auth login`, or set HF_TOKEN."
            )
        case errors.HfHubHTTPError():
            return HubError, _diagnose_reply(error.response.status_code, error.server_message)
        case errors.OfflineModeIsEnabled():
            return HubError, "offline mode is on. Unset HF_HUB_OFFLINE."
        case httpx.TransportError():
            return HubError, (
                f"the connection to {host} failed ({str(error) or type(error).__name__}). "
                "Check the network and try again."
            )
        case OSError(strerror=str()):
            return HubError, (
                f"{error.strerror} ({error.filename or 'writing to the cache'}). Make room or "
                "allow access there. HF_HUB_CACHE moves the cache to another folder."
            )
    return HubError, f"the exchange with {host} went wrong ({error!s:.300})."


def _diagnose_reply(status: int, server_message: str | None) -> str:
    reply = f"{status}: {server_message:.300}" if server_message else str(status)
    if status == 401:
        return f"the token is invalid or has expired ({reply}). {_LOG_IN} to a valid one."
    if status == 403:
        return f"access was denied ({reply}). {_LOG_IN}, with a token that has this right."
    if status == 429:
        return f"the Hub is limiting requests ({reply}). Try again in a few minutes."
    if status >= 500:
        return f"the Hub is failing ({reply}). Try again later."
    return f"the Hub refused ({reply})."
