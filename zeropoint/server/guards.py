"""What stands before the routes: who may ask, how much, and what happens when a client leaves."""

import asyncio
import hmac
import ipaddress
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from zeropoint.base.notices import size_text
from zeropoint.server.errors import Refusal

MAX_BODY_BYTES = 4_000_000
PATIENCE = 60  # seconds for a client to send its body, or to take a part of the reply


@dataclass(frozen=True)
class Access:
    """Who may use the server. "*" among the `hosts` or the `origins` allows any."""

    api_key: str | None = None
    hosts: Collection[str] = ()  # besides loopback, and the address that a request came to
    origins: Collection[str] = ()

    def check_site(self, request: Request) -> None:
        """Refuse what a web page could make a browser send.

        A page on another site has a foreign Origin. One whose name was pointed at this machine
        has a foreign Host.
        """
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        name = ""
        with suppress(ValueError):
            name = "" if "@" in host else urlsplit(f"//{host}").hostname or ""
        ours = {request.scope["server"][0], *(allowed.lower() for allowed in self.hosts)}
        if not (is_loopback(name) or ours & {name, "*"}):
            raise Refusal(f"The Host {host!r:.80} is not among this server's allowed hosts.", 403)
        if origin not in (None, f"http://{host}") and not {origin, "*"} & {*self.origins}:
            raise Refusal(
                f"The Origin {origin!r:.80} is not among this server's allowed origins.", 403
            )

    def check_key(self, request: Request) -> None:
        if self.api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "The API key is wrong or missing. Send it as `Authorization: Bearer KEY`."
            raise Refusal(message, 401, code="invalid_api_key")


def is_loopback(name: str) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


class Places:
    """The places in the queue: one for each sequence or request that is waiting or running."""

    def __init__(self, count: int) -> None:
        self.count, self.taken = count, 0

    def take(self, number: int, until: ExitStack) -> None:
        if self.taken + number > self.count:
            message = f"The queue is full: it has {self.count} places. Try again shortly."
            raise Refusal(message, 429, code="queue_full")
        self.taken += number
        until.callback(self._free, number)

    def _free(self, number: int) -> None:
        self.taken -= number


class Guard:
    """Middleware that admits a request, and cancels its route if the client disconnects.

    The route finds the body in `request.state.body`. What it adds to `request.state.cleanup` is
    undone when the request ends, however that comes about.
    """

    def __init__(self, app: ASGIApp, access: Access, places: Places) -> None:
        self.app, self.access, self.places = app, access, places

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request, has_begun = Request(scope, receive), False

        async def send_in_time(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            async with asyncio.timeout(PATIENCE):
                await send(message)

        try:
            with ExitStack() as request.state.cleanup:
                self.access.check_site(request)
                if scope["path"] != "/health":
                    self.access.check_key(request)
                if request.method == "POST":
                    self.places.take(1, request.state.cleanup)
                    request.state.body = await _read_body(request)
                await self._answer(scope, receive, send_in_time)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not has_begun:
                await Refusal.of(error).response()(scope, receive, send)
            elif not isinstance(error, TimeoutError):
                raise

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnect() -> Message:
            while (message := await receive())["type"] != "http.disconnect":
                pass
            return message

        gone = asyncio.ensure_future(disconnect())
        route = asyncio.ensure_future(self.app(scope, lambda: asyncio.shield(gone), send))
        try:
            await asyncio.wait([gone, route], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            route.cancel()
        await asyncio.wait([route])
        if not route.cancelled():
            route.result()


async def _read_body(request: Request) -> bytes:
    too_large = f"The body is past the limit of {size_text(MAX_BODY_BYTES)}."
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise Refusal(too_large, 413)
    body = bytearray()
    try:
        async with asyncio.timeout(PATIENCE):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise Refusal(too_large, 413)
    except TimeoutError:
        raise Refusal(f"The body took more than {PATIENCE} seconds to arrive.", 408) from None
    return bytes(body)
