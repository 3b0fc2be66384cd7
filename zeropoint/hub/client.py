"""Calls through the Hub's client: which failures are retried, and what each one means.

The client is slow to import, so each function imports the part that it needs.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
MOVE_CACHE = "HF_HUB_CACHE moves the cache to another folder."
_REPO_ID = re.compile(r"(?!.*(--|\.\.|\.git$))(\b[\w.-]{1,96}\b/)?\b[\w.-]{1,96}\b", re.ASCII)
_XET_REFUSAL = re.compile(r"HTTP status \w+ error \((\d{3})\b")
_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"
_RETRY_WAITS = (0.5, 1.0, 2.0)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TIMEOUT = 300.0  # seconds without a byte from the Hub


class HubError(ZeroPointError):
    """A request to the Hub failed."""


class RepoNotFound(HubError):
    """The repo is missing, or private. The Hub doesn't say which."""


class RevisionNotFound(HubError):
    """The repo has no such branch, tag or commit."""


def is_repo_id(text: str) -> bool:
    """Whether `text` has the form of a repo id. A token in the wrong place is not one."""
    return _REPO_ID.fullmatch(text) is not None and not holds_token(text)


def find_token(token: Token) -> str | None:
    """The token to send, checked here because the client's own complaint would quote it."""
    from huggingface_hub.errors import OIDCError
    from huggingface_hub.utils import get_token_to_send

    checks.instance("token", token, str | bool | None, "a string, True or False")
    try:
        found = get_token_to_send(None if token == "" else token)
    except OIDCError as error:
        raise HubError(f"Logging in by OIDC failed ({error!s:.300}). {_LOG_IN}.") from None
    except OSError as error:
        raise HubError(f"No Hugging Face token could be read. {_LOG_IN}.") from error
    if found is not None and not re.fullmatch(r"[!-~]+", found.strip()):
        raise HubError(f"The token holds characters that no token has. {_LOG_IN}.")
    return found and found.strip()


def request(route: str, token: Token, *, retry: bool = False, body: Any = None) -> Any:
    """The JSON reply of the Hub's API to a GET, or to a POST of `body`.

    `HfApi` takes half as long again to import, may make a second request for its user agent,
    and doesn't retry these routes.
    """
    from huggingface_hub.utils import hf_raise_for_status, http_backoff

    headers = {"user-agent": f"zeropoint/{__version__}"}
    if found := find_token(token):
        headers["authorization"] = f"Bearer {found}"
    response = http_backoff(
        "GET" if body is None else "POST",
        f"{constants.ENDPOINT}/api/{route}",
        max_retries=len(_RETRY_WAITS),
        base_wait_time=_RETRY_WAITS[0],
        retry_on_exceptions=_dropped_connections() if retry else (),
        retry_on_status_codes=_TRANSIENT_STATUSES if retry else (),
        headers=headers,
        json=body,
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
    )
    hf_raise_for_status(response)
    return response.json()


def list_repo(
    repo_id: str, revision: str, token: Token, retry: bool, kind: str = "model"
) -> tuple[str, frozenset[str]]:
    """The commit that `revision` points to and the files in it, in one request."""
    info = request(f"{kind}s/{repo_id}/revision/{quote(revision, safe='')}", token, retry=retry)
    if not isinstance(info, dict) or not COMMIT_HASH.fullmatch(str(info.get("sha"))):
        raise ValueError("its reply names no commit")
    return info["sha"], frozenset(file["rfilename"] for file in info.get("siblings") or ())


def is_transient(error: BaseException) -> bool:
    """Whether a second try is likely to go better. With no network at all, it is not."""
    return isinstance(error, _dropped_connections()) or status_of(error) in _TRANSIENT_STATUSES


def _dropped_connections() -> tuple[type[Exception], ...]:
    from huggingface_hub.utils import httpx

    return httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError


def status_of(error: BaseException) -> int | None:
    """The HTTP status that `error` reports, if it is a reply at all."""
    from huggingface_hub.errors import HfHubHTTPError

    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


def retried(
    call: Callable[[], Result], when: Callable[[BaseException], bool] = is_transient
) -> Result:
    """Make a `call` that the client doesn't retry, and again if it fails as `when` says."""
    for wait in _RETRY_WAITS:
        try:
            return call()
        except Exception as error:
            if not when(error):
                raise
            wait = max(wait, _wait_asked_for(error))
            problem = f"answered {status_of(error)}" if status_of(error) else "did not answer"
            notice(f"The Hub {problem}. Trying again in {wait:g} s.")
        time.sleep(wait)
    return call()


def _wait_asked_for(error: Any) -> float:
    """The seconds that the client's own retries would wait for this reply: one more than asked."""
    from huggingface_hub.utils import parse_ratelimit_headers

    headers = error.response.headers if status_of(error) else {}
    if (limit := parse_ratelimit_headers(headers)) and limit.remaining == 0:
        return limit.reset_in_seconds + 1
    seconds = headers.get("Retry-After", "")
    return int(seconds) + 1 if seconds.isdecimal() else 0


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn what the client raises into a `HubError`: "Could not <action>: <why>".

    The client also gets a timeout for the block, as most of its calls have none.
    """
    from huggingface_hub.errors import RevisionResolutionError
    from huggingface_hub.utils import get_session, httpx

    try:
        session = get_session()
        timeout, session.timeout = session.timeout, _TIMEOUT
        try:
            yield
        finally:
            session.timeout = timeout
    except (httpx.HTTPError, OSError, RuntimeError, ValueError, RevisionResolutionError) as error:
        cause = _first_cause(error)
        kind, reason = _diagnose(cause)
        # A server's message can quote the request, and the request holds the token.
        reason = re.sub(r"\bBearer \S+", "(token)", reason)
        raise kind(f"Could not {action}: {reason}") from None


def _first_cause(error: BaseException) -> BaseException:
    """The client wraps failed look-ups and transfers in errors that hide the reason."""
    from huggingface_hub.errors import LocalEntryNotFoundError, RevisionResolutionError

    wrappers = LocalEntryNotFoundError | RevisionResolutionError | RuntimeError
    while isinstance(error, wrappers) and error.__cause__:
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
        # Xet transfers run in Rust, and report a refusal as the text of a network error.
        case OSError() | RuntimeError() if refusal := _XET_REFUSAL.search(str(error)):
            return HubError, _diagnose_reply(int(refusal[1]), None)
        case OSError(strerror=str()):
            return HubError, (
                f"{error.strerror} ({error.filename or 'writing to the cache'}). Make room or "
                f"allow access there. {MOVE_CACHE}"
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
