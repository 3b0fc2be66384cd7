"""The generation loop, for one prompt or a batch of them."""

import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.inference.sampling import Options, Sampler
from zeropoint.text.tokenizer import Tokenizer

PREFILL_CHUNK = 512  # A prompt is read this many tokens at a time, to bound the memory.


class Predictor(Protocol):
    """What generation needs of a model."""

    @property
    def context(self) -> int | None: ...

    def new_cache(self, batch_size: int = 1) -> Any: ...

    def _next_logits(self, rows: Sequence[Sequence[int]], cache: Any) -> np.ndarray: ...


class Generation:
    """An iterator of text pieces for one prompt; `texts` gives the results of a batch.

    As it runs, `new_tokens` counts the tokens chosen, and `prefill_seconds` and `decode_seconds`
    the time up to the first of them and since. `ended_by` becomes "end token", "stop string",
    "length" or "context" for each prompt.
    """

    def __init__(
        self,
        model: Predictor,
        tokenizer: Tokenizer,
        prompts: Sequence[list[int]],
        options: Options,
        end_tokens: Collection[int],
        cache: Any = None,
    ) -> None:
        self.new_tokens, self.prefill_seconds, self.decode_seconds = 0, 0.0, 0.0
        self._rows = [
            _Row(prompt, index, model.context, tokenizer, options, end_tokens)
            for index, prompt in enumerate(prompts)
        ]
        self._model, self._cache = model, cache
        # Even a cached prompt's last token is read again, for its logits.
        self._reused = 0 if cache is None else cache.keep_prefix(prompts[0][:-1])
        self.prompt_tokens = sum(map(len, prompts)) - self._reused
        self._pieces = (pieces[0] for pieces in self._steps() if pieces[0])

    @property
    def ended_by(self) -> list[str | None]:
        return [row.ended_by for row in self._rows]

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def texts(self) -> list[str]:
        """Run to the end, and return each prompt's continuation."""
        steps = list(self._steps())
        return ["".join(pieces[index] for pieces in steps) for index in range(len(self._rows))]

    def _steps(self) -> Iterator[list[str]]:
        """For each step, the text that it adds to each prompt, which may be empty."""
        rows = self._rows
        cache = self._model.new_cache(len(rows)) if self._cache is None else self._cache
        # Past some length the cache may as well grow on demand: most replies end long before.
        cache.reserve(max(len(row.tokens) + min(row.limit, 1024) for row in rows))
        unread = [row.tokens[self._reused :] for row in rows]
        while not all(row.ended_by for row in rows):
            started = time.perf_counter()
            active = [row.ended_by is None for row in rows]
            logits = self._read(unread, cache)
            if self._cache is not None:
                cache.remember(rows[0].tokens)
            pieces = [row.advance(scores) for row, scores in zip(rows, logits, strict=True)]
            unread = [[] if row.ended_by else row.tokens[-1:] for row in rows]
            if self.new_tokens:
                self.decode_seconds += time.perf_counter() - started
            else:
                self.prefill_seconds = time.perf_counter() - started
            self.new_tokens += sum(active)
            yield pieces

    def _read(self, unread: list[list[int]], cache: Any) -> np.ndarray:
        """Chunks are counted from the end, so the last one holds every row's last token."""
        for back in reversed(range(0, max(map(len, unread)), PREFILL_CHUNK)):
            chunk = [tokens[-back - PREFILL_CHUNK : -back or None] for tokens in unread]
            logits = self._model._next_logits(chunk, cache)
        return logits


class _Row:
    """One prompt's progress."""

    def __init__(
        self,
        prompt: list[int],
        index: int,
        context: int | None,
        tokenizer: Tokenizer,
        options: Options,
        end_tokens: Collection[int],
    ) -> None:
        self.tokens = list(prompt)
        self.limit, self._limited_by = _new_token_limit(len(prompt), context, options)
        self.ended_by = None if self.limit else self._limited_by
        self._count, self._least = 0, options.min_new_tokens
        self._end_tokens, self._vocab_size = end_tokens, tokenizer.vocab_size
        self._sampler = Sampler(options, index)
        self._decoder = tokenizer.decoder(prompt)
        self._stop = StopFilter(options.stop)

    def advance(self, logits: np.ndarray) -> str:
        """Choose a token, and return the text that is ready."""
        if self.ended_by:
            return ""
        logits = logits[: self._vocab_size]  # A model may have spare rows that are no token.
        banned = (
            [t for t in self._end_tokens if t < len(logits)] if self._count < self._least else []
        )
        token = self._sampler.choose(logits, self.tokens, banned)
        self.tokens.append(token)
        self._count += 1
        if token in self._end_tokens:
            text, self.ended_by = "", "end token"
        else:
            text = self._decoder.push(token)
            self.ended_by = self._limited_by if self._count == self.limit else None
        text = self._stop.push(text + self._decoder.flush() if self.ended_by else text)
        if self._stop.stopped:
            self.ended_by = "stop string"
        return text + self._stop.flush() if self.ended_by else text


def _new_token_limit(prompt_length: int, context: int | None, options: Options) -> tuple[int, str]:
    """The most tokens to add, and what sets that. What was asked for must fit the context."""
    asked = options.max_new_tokens
    limit = max(options.usual_new_tokens, options.min_new_tokens) if asked is None else asked
    if options.min_new_tokens > limit:
        raise ZeroPointError(
            f"min_new_tokens is {options.min_new_tokens}, more than max_new_tokens, {limit}."
        )
    if context is None or prompt_length + limit <= context:
        return limit, "length"
    room, needed = context - prompt_length, asked or options.min_new_tokens
    if room < max(needed, 1):
        fewer = f", or ask for at most {room} new tokens" if room > 0 else ""
        raise ZeroPointError(
            f"The prompt has {prompt_length} tokens, and with {max(needed, 1)} more it would pass "
            f"the model's context of {context}. Shorten the prompt{fewer}."
        )
    return room, "context"


class StopFilter:
    """Passes text on up to the first stop string to be completed, which is left out."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def push(self, piece: str) -> str:
        """The text that is now known not to belong to a stop string."""
        text = self._held + piece
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        doubtful = (at for at in range(len(text)) if self._may_begin(text[at:]))
        safe = next(doubtful, len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The text held back, when no more will come."""
        held, self._held = self._held, ""
        return held

    def _may_begin(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
