"""The engine: continuous batching of requests, on token ids.

It has one cache, and each running request has a row of it. In a step, waiting requests join, every
running one has its unread tokens read, and those that have ended leave. A row keeps its tokens when
its request leaves, so a later request that starts alike reads only the rest.
"""

from __future__ import annotations

import itertools
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from zeropoint.base.machine import free_memory
from zeropoint.functional.losses import LOGITS_AT_ONCE
from zeropoint.inference.requests import Request
from zeropoint.inference.steps import PREFILL_CHUNK, Feed, Predictor
from zeropoint.models.cache import MOST_SNAPSHOTS, Cache, common_prefix

BATCH_SIZE = 32  # More rows than this add memory, and hardly any speed.
_WORTH_SHARING = 16  # tokens that make it pay to wait for another request to read them
_DRAFTED_STEP = 16  # Drafts fill a step up to this many tokens. Beyond it, no token comes free.
_SNAPSHOTS_BACK = (8, 64, 512)  # from a prompt's end, for the next prompt to branch off from


@dataclass
class _Row:
    """What the engine knows of a row of its cache."""

    request: Request | None = None
    model: Predictor | None = None  # whose tokens the row holds
    stops: set[int] = field(default_factory=set)  # the lengths at which to take a snapshot
    left_at: int = 0  # the step in which its last request left


class Engine:
    """Serves requests for `model`, or for models that differ from it only in their adapters.

    At most `batch_size` run at once, and fewer if their rows could outgrow a third of the free
    memory. Given a `cache` of one row, they run in that, one by one. If it `remembers`, a cache
    that can't rewind keeps snapshots for requests still to come. Only one thread may call it.
    """

    def __init__(
        self,
        model: Predictor,
        batch_size: int | None = None,
        dtype: str = "float32",
        cache: Cache | None = None,
        remembers: bool = False,
    ) -> None:
        self.waiting: deque[Request] = deque()
        self.cache = cache or model.decoder.new_cache(1, dtype)
        can_batch = cache is None and self.cache.has_rows
        self.batch_size = (batch_size or BATCH_SIZE) if can_batch else 1
        self._model, self._remembers = model, remembers
        self._rows, self._steps = [_Row(model=model)], 0
        self._memory = free_memory() if self.batch_size > 1 else None
        self._row_bytes: dict[int, int] = {}

    @property
    def running(self) -> list[Request]:
        return [row.request for row in self._rows if row.request and not row.request.ended_by]

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Forget a request, wherever it is."""
        if request in self.waiting:
            self.waiting.remove(request)
        for row in self._rows:
            if row.request is request:
                row.request, row.left_at = None, self._steps

    def run(self, requests: Iterable[Request]) -> Iterator[list[Request]]:
        """The result of each step until all `requests` have ended. They are taken as needed."""
        requests = iter(requests)
        while True:
            self.waiting.extend(itertools.islice(requests, self.batch_size - len(self.waiting)))
            if not self.is_busy:
                return
            yield self.step()

    def results(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Each of `requests` as it ends. The first error is raised."""
        for request in itertools.chain.from_iterable(self.run(requests)):
            if request.error is not None:
                raise request.error
            if request.ended_by:
                yield request

    def step(self) -> list[Request]:
        """Advance the running requests, and return those that have new tokens or have ended.

        An exception ends only the requests that it concerns.
        """
        self._steps += 1
        self._release_ended()
        changed = self._admit() if self.waiting else []
        if not self.cache.packs:
            self._close_gaps()
        for model, feeds in self._plan().items():
            changed += self._advance(model, feeds)
        self._release_ended()
        return changed

    def _release_ended(self) -> None:
        for row in self._rows:
            if row.request and row.request.ended_by:
                row.request, row.left_at = None, self._steps

    # Reading

    def _plan(self) -> dict[Predictor, dict[int, Feed]]:
        """What each row is fed in this step, by model. Those nearest their next token go first."""
        lengths = self.cache.lengths.tolist()
        jobs = [(i, row, row.request) for i, row in enumerate(self._rows) if row.request]
        jobs.sort(key=lambda job: job[2].awaited.stop - lengths[job[0]])
        # While some wait for each token, a long prompt is read in smaller chunks.
        is_writing = any(lengths[index] >= request.prompt_length for index, _, request in jobs)
        room = PREFILL_CHUNK // 2 if is_writing else PREFILL_CHUNK
        logit_room = LOGITS_AT_ONCE // len(self._model.head.weight)
        plan: dict[Predictor, dict[int, Feed]] = {}
        for index, row, request in jobs:
            start, awaited = lengths[index], request.awaited
            stops = (stop for stop in row.stops if stop > start)
            end = min(awaited.stop, start + max(room, 1), *stops)
            end = min(end, awaited.start + max(logit_room, 1))
            drafts = _DRAFTED_STEP // len(jobs) - (end - start)
            if (short := self.cache.short_length) is not None and start <= short:
                # LongRoPE reads all again past this length. So go there at once, or not too early.
                is_due = min(awaited.start, awaited.stop - 1) >= short
                end = short + 1 if is_due else min(end, short)
                drafts = min(drafts, short - end)
            tokens = request.tokens[start:end].tolist()
            # A cache that can't rewind reads a failed draft's step again, and must first catch up.
            if end == len(request.tokens) and (len(tokens) == 1 or self.cache.rewinds):
                tokens += request.draft(drafts)
            wanted = max(start + len(tokens) - awaited.start, 0)
            plan.setdefault(request.model, {})[index] = Feed(tokens, wanted)
            room, logit_room = room - len(tokens), logit_room - wanted
        return plan

    def _advance(self, model: Predictor, feeds: dict[int, Feed]) -> list[Request]:
        cache, starts = self.cache, self.cache.lengths.tolist()
        requests = {i: request for i in feeds if (request := self._rows[i].request)}
        try:
            before_drafts = {
                index: cache.snapshot(index, starts[index])
                for index, request in requests.items()
                if starts[index] + len(feeds[index].tokens) > len(request.tokens)
            }
            results = model.read(feeds, cache)
        except Exception as error:
            for index, request in requests.items():
                request.fail(error)
                self._rows[index].model = None
            return list(requests.values())
        changed = []
        for index, request in requests.items():
            tokens, start = feeds[index].tokens, starts[index]
            try:
                if isinstance(logits := results[index], Exception):
                    raise logits
                valid = _give(request, tokens, start, logits)
            except Exception as error:
                request.fail(error)
                self._rows[index].model, valid = None, len(tokens)
            if valid < len(tokens):
                cache.rewind(index, start + valid, before_drafts[index])
            elif start + valid in self._rows[index].stops:
                cache.keep_snapshot(index)
            if not request.ended_by and cache.lengths[index] >= request.awaited.stop:
                request.ended_by = "length"
            if request.ended_by or feeds[index].wanted:
                changed.append(request)
        return changed

    # Joining

    def _admit(self) -> list[Request]:
        """Give rows to waiting requests, in their order, and return any that end meanwhile."""
        ended = []
        for request in list(itertools.islice(self.waiting, self.batch_size)):
            try:
                if not request.ended_by:
                    if not self._make_room(request):
                        break
                    if not self._seat(request):
                        continue
            except Exception as error:
                request.fail(error)
            self.waiting.remove(request)
            ended += [request] if request.ended_by else []
        return ended

    def _make_room(self, request: Request) -> bool:
        """Whether there is a free row, after changing their number if the memory calls for it."""
        running = self.running
        if len(running) >= self.batch_size:
            return False
        allowed = self._rows_allowed(max(x.most_tokens for x in (request, *running)))
        if len(running) >= allowed:
            return False
        wanted = min(len(running) + len(self.waiting), allowed)
        if not wanted <= len(self._rows) <= allowed:
            self._resize(min(max(wanted, 2 * len(running)), allowed))
        return True

    def _rows_allowed(self, length: int) -> int:
        if self._memory is None:
            return self.batch_size
        length = -(-length * 3 // 256) * 128  # A cache grows by half at a time.
        if length not in self._row_bytes:
            # Memory grows at most in step with the length, and only a probe knows by how much.
            probe, sizes = self._new_cache(1), []
            for size in min(length, 2048), min(length, 4096):
                probe.reserve(size)
                sizes.append(probe.nbytes)
            growth = (sizes[1] - sizes[0]) * max(length - 4096, 0) // 2048
            fixed = sum(layer.nbytes for layer in probe.layers if not layer.rewinds)
            snapshots = MOST_SNAPSHOTS if self._remembers else 1
            self._row_bytes[length] = max(sizes[1] + growth + snapshots * fixed, 1)
        return min(max(self._memory // 3 // self._row_bytes[length], 1), self.batch_size)

    def _resize(self, count: int) -> None:
        """Move to a cache of `count` rows. Free rows come along only if it is a larger one."""
        grows = count > len(self._rows)
        longest = max(request.most_tokens for request in (*self.running, self.waiting[0]))
        kept = [
            index
            for index, row in enumerate(self._rows)
            if row.request or (grows and 0 < self.cache.lengths[index] <= longest)
        ]
        cache = self._new_cache(count)
        cache.reserve(int(self.cache.lengths[kept].max(initial=0)))
        for target, index in enumerate(kept):
            cache.take(target, self.cache, index)
        rows = [self._rows[index] for index in kept]
        self.cache, self._rows = cache, rows + [_Row() for _ in range(count - len(rows))]

    def _seat(self, request: Request) -> bool:
        """Put a request in a free row, with the most of its start that any row has read.

        Return False if it had better wait, as a running request is about to read much more.
        """
        cache, rows = self.cache, self._rows
        prompt = np.array(request.tokens[: request.awaited.start])
        held = [
            cache.reusable(index, prompt) if row.model == request.model else 0
            for index, row in enumerate(rows)
        ]
        best = max(held)
        for index, row in enumerate(rows):
            other, read = row.request, cache.lengths[index]
            if other and other.model == request.model and read < other.prompt_length:
                shared = common_prefix(prompt, other.tokens[: other.awaited.start])
                if shared >= best + _WORTH_SHARING and shared > read:
                    row.stops |= set() if cache.rewinds else {shared}
                    return False
        free = [index for index, row in enumerate(rows) if not row.request]
        # A row whose tokens are mostly of use here goes first, and then the longest unused.
        fitting = [index for index in free if 2 * held[index] > cache.lengths[index]]
        index = max(fitting, key=held.__getitem__, default=min(free, key=lambda i: rows[i].left_at))
        # Most replies end long before their limit, so beyond this the cache grows on demand.
        cache.reserve(min(request.most_tokens, len(request.tokens) + max(1024 // len(rows), 32)))
        rows[index].model = None
        if best:
            cache.take(index, cache, index if held[index] == best else held.index(best), best)
        elif cache.lengths[index] or not cache.is_whole(index):
            cache.take(index, self._new_cache(1), 0)
        rows[index], request.reused = _Row(request, request.model), best
        if self._remembers and not cache.rewinds:
            rows[index].stops = {request.prompt_length - back for back in _SNAPSHOTS_BACK}
            cache.keep_snapshot(index)
        if best == request.awaited.stop:  # There is nothing to read.
            request.ended_by = "length"
            self._release_ended()
        return True

    def _close_gaps(self) -> None:
        """Move running rows to the front, as a step on this cache computes all rows before them."""
        rows = self._rows
        while True:
            first = next((i for i, row in enumerate(rows) if not row.request), len(rows))
            last = max((i for i, row in enumerate(rows) if row.request), default=-1)
            if last < first:
                return
            spare = self._new_cache(1)
            spare.take(0, self.cache, first)
            self.cache.take(first, self.cache, last)
            self.cache.take(last, spare, 0)
            rows[first], rows[last] = rows[last], rows[first]

    def _new_cache(self, rows: int) -> Cache:
        return self._model.decoder.new_cache(rows, self.cache.dtype)


def _give(request: Request, fed: Sequence[int], start: int, logits: np.ndarray) -> int:
    """Give a request the logits of the last tokens `fed`. Count those that are truly its own."""
    tokens: array = request.tokens
    for offset, scores in enumerate(logits, len(fed) - len(logits)):
        position = start + offset
        if request.ended_by or position >= len(tokens) or tokens[position] != fed[offset]:
            return offset
        if position in request.awaited:
            request.take(position, scores)
    return len(fed)
