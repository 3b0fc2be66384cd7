"""The generation loop, for one prompt or a batch of them."""

import itertools
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.inference.sampling import Options, Sampler
from zeropoint.inference.steps import Predictor
from zeropoint.models.cache import Cache
from zeropoint.text.tokenizer import Tokenizer

PREFILL_CHUNK = 512  # A prompt is read this many tokens at a time, to bound the memory.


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
        cache: Cache | None = None,
    ) -> None:
        self.new_tokens, self.prefill_seconds, self.decode_seconds = 0, 0.0, 0.0
        self._rows = [
            _Row(prompt, index, model.decoder.context, tokenizer, options, end_tokens)
            for index, prompt in enumerate(prompts)
        ]
        self._model, self._is_started = model, False
        dtype = options.cache_dtype or (cache.dtype if cache else "float32")
        if cache and cache.dtype != dtype:
            raise ZeroPointError(
                f"cache_dtype is {dtype}, and the cache is {cache.dtype}. Leave it out."
            )
        self._take(cache or model.decoder.new_cache(len(prompts), dtype), is_new=cache is None)

    @property
    def ended_by(self) -> list[str | None]:
        return [row.ended_by for row in self._rows]

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        while not all(self.ended_by):
            if piece := self._step()[0]:
                return piece
        raise StopIteration

    def texts(self) -> list[str]:
        """Run to the end, and return each prompt's continuation."""
        steps = []
        while not all(self.ended_by):
            steps.append(self._step())
        return ["".join(pieces[index] for pieces in steps) for index in range(len(self._rows))]

    def _step(self) -> list[str]:
        """Choose a token for each prompt, and give the text that this adds, which may be empty."""
        started, rows = time.perf_counter(), self._rows
        with self._own_cache() as cache:
            lengths = zip(rows, cache.lengths.tolist(), strict=True)
            unread = [[] if row.ended_by else row.tokens[length:] for row, length in lengths]
            # Chunks are counted from the end, so that the last one holds every row's last token.
            for back in reversed(range(0, max(map(len, unread)), PREFILL_CHUNK)):
                chunk = [tokens[-back - PREFILL_CHUNK : -back or None] for tokens in unread]
                logits = self._model.next_logits(chunk, cache)
            uses = cache.uses
        active = self.ended_by.count(None)
        pieces = [row.advance(scores) for row, scores in zip(rows, logits, strict=True)]
        if self.new_tokens:
            self.decode_seconds += time.perf_counter() - started
        else:
            self.prefill_seconds = time.perf_counter() - started
        self.new_tokens += active
        self._cache_uses = uses  # Until here, Ctrl+C leaves the stream unable to go on.
        return pieces

    def _take(self, cache: Cache, is_new: bool = False) -> None:
        """Reuse what `cache` holds of the prompt, but for the last token, whose logits we need."""
        with cache.locked():
            kept = 0 if is_new else self._model.keep_prefix(self._rows[0].tokens[:-1], cache)
            self._cache, self._cache_uses = cache, cache.uses
        self.prompt_tokens = sum(len(row.tokens) for row in self._rows) - kept

    @contextmanager
    def _own_cache(self) -> Iterator[Cache]:
        """The cache, which nothing else may touch between the first step and the last."""
        with (cache := self._cache).locked():
            if not self._is_started:
                if cache.uses != self._cache_uses:
                    self._take(cache)
                # Beyond this the cache may as well grow on demand: most replies end long before.
                cache.reserve(max(len(row.tokens) + min(row.limit, 1024) for row in self._rows))
                self._is_started = True
            if cache.uses != self._cache_uses:
                raise ZeroPointError(
                    "This stream can't go on: it was interrupted in a step, or its cache has "
                    "served another call since. Ask again, or give each stream a cache of its own."
                )
            yield cache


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
        self._count = 0
        self._end_tokens, self._vocab_size = end_tokens, tokenizer.vocab_size
        self._sampler = Sampler(options, index, end_tokens)
        self._decoder = tokenizer.decoder(prompt)
        self._stop = StopFilter(options.stop)
        # Special tokens give no text, so a stop string sees one only if it spells that one out.
        specials = tokenizer.special_ids if options.stop else ()
        texts = {token: tokenizer.backend.id_to_token(token) or "" for token in specials}
        self._markers = {t: x for t, x in texts.items() if any(x in stop for stop in options.stop)}

    def advance(self, logits: np.ndarray) -> str:
        """Choose a token, and return the text that is ready."""
        if self.ended_by:
            return ""
        logits = logits[: self._vocab_size]  # A model may have spare rows that are no token.
        token = self._sampler.choose(logits, self.tokens)
        self.tokens.append(token)
        self._count += 1
        if token in self._end_tokens:
            text, self.ended_by = "", "end token"
        else:
            text = self._decoder.push(token)
            self.ended_by = self._limited_by if self._count == self.limit else None
        text = self._stop.push(text + self._decoder.flush() if self.ended_by else text)
        if token in self._markers and not self._stop.stopped:
            text += self._stop.push(self._markers[token], is_hidden=True)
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
        self._is_shown: list[bool] = []  # for each held character

    def push(self, piece: str, is_hidden: bool = False) -> str:
        """The text now known not to belong to a stop string. A hidden piece is not passed on."""
        self._held = text = self._held + piece
        self._is_shown += [not is_hidden] * len(piece)
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            ready = self._release(min(found)[1])
            self.stopped, self._held = True, ""
            return ready
        doubtful = (at for at in range(len(text)) if self._may_begin(text[at:]))
        return self._release(next(doubtful, len(text)))

    def flush(self) -> str:
        """The text held back, when no more will come."""
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        ready = "".join(itertools.compress(self._held[:count], self._is_shown))
        self._held, self._is_shown = self._held[count:], self._is_shown[count:]
        return ready

    def _may_begin(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
