"""Running an engine for one caller: a stream of text, or many replies in their order."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.inference.engine import Engine
from zeropoint.inference.replies import Reply
from zeropoint.inference.requests import Request


def in_order(engine: Engine, replies: Iterable[Reply], raises: bool = True) -> Iterator[Reply]:
    """Each of `replies` once it has ended. Any number may come, as few are held at a time.

    Unless it `raises`, a reply whose request has a ZeroPointError comes like any other.
    """
    unfinished: dict[Request, Reply] = {}
    order: deque[Reply] = deque()
    cut = 0

    def requests() -> Iterator[Request]:
        for reply in replies:
            unfinished[reply.request] = reply
            order.append(reply)
            yield reply.request

    for changed in engine.run(requests()):
        for request in changed:
            if raises or not isinstance(request.error, ZeroPointError):
                unfinished[request].read()
            if request.ended_by:
                del unfinished[request]
        while order and order[0].request not in unfinished:
            cut += order[0].breaks_constraint
            yield order.popleft()
    _report_cut(cut)


class Generation:
    """An iterator of the pieces of one reply.

    `prompt_tokens` counts the tokens that have to be read. As it runs, `new_tokens` counts those
    chosen, and `prefill_seconds` and `decode_seconds` are the time up to the first of them and
    since. `ended_by` becomes ["end token"], or another reason in a list.
    """

    def __init__(self, engine: Engine, reply: Reply) -> None:
        self.reply, self.prefill_seconds, self.decode_seconds = reply, 0.0, 0.0
        self._engine, self._is_over = engine, False
        self._cache_uses: int | None = None
        request = reply.request
        with engine.cache.locked():
            self._reusable = engine.cache.reusable(0, request.tokens[: request.awaited.start])
        engine.add(request)

    @property
    def prompt_tokens(self) -> int:
        request = self.reply.request
        reused = self._reusable if self._cache_uses is None else request.reused
        return max(request.prompt_length - reused, 0)

    @property
    def new_tokens(self) -> int:
        return self.reply.token_count

    @property
    def ended_by(self) -> list[str | None]:
        return [self.reply.request.ended_by]

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        while not self._is_over:
            started, is_decoding = time.perf_counter(), self.new_tokens > 0
            with self._own_cache():
                piece = self.reply.read() if self._engine.step() else ""
            if is_decoding:
                self.decode_seconds += time.perf_counter() - started
            else:
                self.prefill_seconds += time.perf_counter() - started
            if self.reply.request.ended_by:
                self._is_over = True
                _report_cut(self.reply.breaks_constraint)
            if piece:
                return piece
        raise StopIteration

    @contextmanager
    def _own_cache(self) -> Iterator[None]:
        """Nothing else may touch the cache between the first step and the last."""
        with (cache := self._engine.cache).locked():
            if self._cache_uses not in (None, cache.uses):
                raise ZeroPointError(
                    "This stream can't go on: it was interrupted in a step, or its cache has "
                    "served another call since. Ask again, or give each stream a cache of its own."
                )
            self._cache_uses = -1  # If the step doesn't finish, the stream can't go on.
            yield
            self._cache_uses = cache.uses


def _report_cut(count: int) -> None:
    if count:
        texts = "The text was" if count == 1 else f"{count:,} texts were"
        notice(
            f"{texts} cut short by the limit on new tokens, and may not match the constraint. "
            f"Raise {checks.option('max_new_tokens')}."
        )
