"""The thread that owns the engines. Routes hand it replies to write, and await their deltas."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from queue import SimpleQueue

from zeropoint.inference.engine import Engine, Request
from zeropoint.inference.replies import Completion, Reply

Event = tuple[int, Completion | Exception]  # a reply's index in its job, and its news


class Job:
    """The replies of one HTTP request. No other request holds its queue of events."""

    def __init__(self, engine: Engine, replies: Sequence[Reply], is_streamed: bool) -> None:
        self.engine, self.replies, self.is_streamed = engine, replies, is_streamed
        self.events: asyncio.Queue[Event] = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[tuple[int, Completion]]:
        """Each reply's deltas as they come or, if the job isn't streamed, each whole reply."""
        unfinished = len(self.replies)
        while unfinished:
            index, news = await self.events.get()
            if isinstance(news, Exception):
                raise news
            unfinished -= news.finish_reason is not None
            yield index, news


class Worker:
    """Steps each busy engine in turn, and between steps lets jobs join and leave."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._owners: dict[Request, tuple[Job, int]] = {}
        self._news: list[tuple[Job, Event]] = []
        self._thread = threading.Thread(target=self._run, name="engines", daemon=True)
        self._thread.start()

    def start(self, job: Job) -> None:
        self._orders.put(partial(self._add, job))

    def cancel(self, job: Job) -> None:
        """Stop whatever is left of `job`."""
        self._orders.put(partial(self._remove, job))

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            if self._owners and self._orders.empty():
                for engine in dict.fromkeys(job.engine for job, _ in self._owners.values()):
                    self._step(engine)
            elif order := self._orders.get():
                order()
            else:
                return
            if self._news:  # Waking the event loop is costly, so it is done once for all.
                self._loop.call_soon_threadsafe(_deliver, self._news)
                self._news = []

    def _add(self, job: Job) -> None:
        try:
            for index, reply in enumerate(job.replies):
                self._owners[reply.request] = job, index
                job.engine.add(reply.request)
        except Exception as error:
            self._fail(job, error)

    def _remove(self, job: Job) -> None:
        for reply in job.replies:
            if self._owners.pop(reply.request, None):
                job.engine.remove(reply.request)

    def _fail(self, job: Job, error: Exception) -> None:
        self._news.append((job, (0, error)))
        self._remove(job)

    def _step(self, engine: Engine) -> None:
        try:
            requests = engine.step()
        except Exception as error:  # No one request is at fault, and none may be left waiting.
            for job in {job for job, _ in self._owners.values() if job.engine is engine}:
                self._fail(job, error)
            return
        for request in requests:
            if request in self._owners:
                self._report(*self._owners[request])

    def _report(self, job: Job, index: int) -> None:
        reply = job.replies[index]
        try:
            if job.is_streamed:
                self._news.append((job, (index, reply.delta())))
            else:
                reply.read()  # It may find a stop string.
                if reply.request.ended_by:
                    self._news.append((job, (index, reply.completion())))
            if reply.request.ended_by:
                del self._owners[reply.request]
                job.engine.remove(reply.request)
        except Exception as error:
            self._fail(job, error)


def _deliver(news: list[tuple[Job, Event]]) -> None:
    for job, event in news:
        job.events.put_nowait(event)
