"""The routes, and the process that serves them."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NoReturn

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from zeropoint.api.bert import Bert
from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.errors import ZeroPointError
from zeropoint.inference.replies import Reply
from zeropoint.server import encoding, prompts
from zeropoint.server.answers import Answer, ChatAnswer, TextAnswer
from zeropoint.server.errors import Refusal
from zeropoint.server.fields import Fields
from zeropoint.server.guards import Access, Guard, Places
from zeropoint.server.models import Models
from zeropoint.server.worker import Job, Worker

DRAIN_SECONDS = 300


class Routes:
    """Slow work goes to threads, so that the event loop is always free to pass tokens on."""

    def __init__(self, models: Models, places: Places) -> None:
        self.models, self.places, self._started = models, places, int(time.time())

    @asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        self._worker = Worker()
        with ThreadPoolExecutor(4) as self._readers, ThreadPoolExecutor(1) as self._encoder:
            yield
        self._worker.close()

    async def health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok", "queue": self.places.taken})

    async def model_list(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(self._card, self.models.by_name))})

    async def model(self, request: Request) -> Response:
        return JSONResponse(self._card(request.path_params["name"]))

    async def chat(self, request: Request) -> Response:
        fields = await self._read(Fields.parse, request.state.body)
        return await self._generate(request, fields, 1, prompts.chat_replies, ChatAnswer)

    async def completions(self, request: Request) -> Response:
        fields = await self._read(Fields.parse, request.state.body)
        count = len(await self._read(prompts.prompts_of, fields))
        return await self._generate(request, fields, count, prompts.text_replies, TextAnswer)

    async def encode(self, answer: encoding.Route, request: Request) -> Response:
        fields = await self._read(Fields.parse, request.state.body)
        run = partial(asyncio.get_running_loop().run_in_executor, self._encoder)
        body = await answer(self.models.asked_for(fields, Bert), fields, run)
        return await self._read(JSONResponse, body | {"model": fields.text("model")})

    async def _generate(
        self,
        request: Request,
        fields: Fields,
        prompt_count: int,
        replies_to: Callable[[ZeroPoint, Fields], list[Reply]],
        answer_class: type[Answer],
    ) -> Response:
        model, name = self.models.asked_for(fields, ZeroPoint), fields.text("model")
        is_streamed, count = fields.flag("stream"), prompts.choice_count(fields)
        with_usage = fields.section("stream_options").flag("include_usage")
        fields.section("stream_options").only(include_obfuscation=False)
        if prompt_count * count > self.places.count:
            raise Refusal(
                f"This asks for {prompt_count * count:,} sequences, and the queue has "
                f"{self.places.count} places. Send fewer at a time."
            )
        self.places.take(prompt_count * count - 1, request.state.cleanup)  # It has one already.
        replies = await self._read(replies_to, model, fields)
        job = Job(self.models.engines[name], replies, is_streamed)
        request.state.cleanup.callback(self._worker.cancel, job)
        self._worker.start(job)
        answer = answer_class(job, name, model._require_tokenizer(), count)
        if not is_streamed:
            return JSONResponse(await answer.whole())
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        return StreamingResponse(answer.events(with_usage), headers=headers)

    async def _read(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._readers, function, *arguments)

    def _card(self, name: str) -> dict[str, Any]:
        facts = {"created": self._started, "context_length": self.models.named(name).context}
        return {"id": name, "object": "model", "owned_by": "zeropoint"} | facts


def new_server(models: Models, access: Access, max_queue: int) -> uvicorn.Server:
    """A server to `run` on a listening socket. At SIGTERM or Ctrl+C, it ends its requests first."""
    routes = Routes(models, Places(max_queue))
    posts: dict[str, Callable[..., Any]] = {
        "/v1/chat/completions": routes.chat,
        "/v1/completions": routes.completions,
        "/v1/embeddings": partial(routes.encode, encoding.embeddings),
        "/v1/rerank": partial(routes.encode, encoding.rerank),
    }
    middleware = [Middleware(Guard, access, routes.places)]
    if access.origins:
        cors = Middleware(CORSMiddleware, list(access.origins), ["GET", "POST"], ["*"])
        middleware.insert(0, cors)
    app = Starlette(
        routes=[
            Route("/health", routes.health),
            Route("/v1/models", routes.model_list),
            Route("/v1/models/{name:path}", routes.model),
            *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
        ],
        middleware=middleware,
        exception_handlers={HTTPException: _name_the_routes},
        lifespan=routes.lifespan,
    )
    config = uvicorn.Config(
        app,
        ws="none",
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    return uvicorn.Server(config)


def _name_the_routes(request: Request, error: Exception) -> NoReturn:
    """Refuse an unknown path or method. The `Guard` sends the refusal."""
    assert isinstance(error, HTTPException)
    routes = (f"{min(route.methods)} {route.path_format}" for route in request.app.routes)
    raise Refusal(f"{error.detail}. This server has {', '.join(routes)}.", error.status_code)


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Clients that connect before the server runs wait for it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError, UnicodeError) as error:
        raise ZeroPointError(f"Can't listen on {host!r:.80}, port {port}: {error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Each token goes out at once.
    return listener
