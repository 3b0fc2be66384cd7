"""From tokens to text: stop strings, reasoning and tool calls, whole or as they come."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zeropoint.inference.requests import Continuation
from zeropoint.text.tokenizer import Tokenizer
from zeropoint.text.tools import certain_parts, parse_reply

CUT_SHORT = ("length", "context")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass
class Completion:
    """What the model wrote.

    For a chat, `text` is without the `reasoning` and the `tool_calls`. `token_ids` has every token,
    with the end token if there was one. `logprobs` has the model's own log-probability of each,
    and `top_logprobs` a dict from the likeliest ids to theirs, if they were asked for.
    `finish_reason` is "stop", "length" or "tool_calls".
    """

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    finish_reason: str | None
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None
    prompt_tokens: int = 0


class Reply:
    """The text of a request. It must be read after each step, for a stop string to end it.

    `text` is all that has been read, as the model wrote it. If the reply `has_parts`, a Completion
    holds its reasoning and its calls of `tools` apart.
    """

    def __init__(
        self,
        request: Continuation,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        has_parts: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self.request, self.text, self.token_count = request, "", 0
        prompt = request.tokens[: request.prompt_length]
        self._decoder, self._stop = tokenizer.decoder(prompt), StopFilter(stops)
        # Special tokens give no text, so a stop string sees one only if it spells that one out.
        specials = tokenizer.special_ids if stops else ()
        texts = {token: tokenizer.backend.id_to_token(token) or "" for token in specials}
        self._markers = {t: x for t, x in texts.items() if any(x in stop for stop in stops)}
        self._has_parts, self._tools, self._is_over = has_parts, tools, False
        self._opening = tokenizer.decode(prompt[-16:], skip_special_tokens=False) * has_parts
        self._sent = "", "", 0  # the text, the reasoning and the number of tokens in deltas so far

    @property
    def breaks_constraint(self) -> bool:
        return self.request.is_constrained and self.request.ended_by in CUT_SHORT

    def read(self) -> str:
        """The text that is new, and known not to belong to a stop string."""
        request, stop, piece = self.request, self._stop, ""
        if request.error is not None:
            raise request.error
        if self._is_over:
            return ""
        for token in request.tokens[request.prompt_length + self.token_count : request.settled]:
            self.token_count += 1
            is_end = token in request.end_tokens
            piece += stop.push(self._decoder.flush() if is_end else self._decoder.push(token))
            if token in self._markers and not stop.stopped:
                piece += stop.push(self._markers[token], is_hidden=True)
            if stop.stopped:
                break
        if request.ended_by and not stop.stopped:
            piece += stop.push(self._decoder.flush()) + stop.flush()
        if stop.stopped:
            request.ended_by = "stop string"
        self._is_over = request.ended_by is not None
        self.text += piece
        return piece

    def completion(self) -> Completion:
        """The whole reply, once its request has ended."""
        self.read()
        if not self._has_parts:
            return self._completion(self.text, None, 0)
        parts = parse_reply(self.text, self._opening, self._tools)
        calls = [ToolCall(call["name"], call["arguments"]) for call in parts.tool_calls]
        return self._completion(parts.text, parts.reasoning, 0, calls)

    def delta(self) -> Completion:
        """What is new since the last delta. Tool calls come whole, in the last."""
        self.read()
        text, reasoning, calls = self.text, "", []
        if self._is_over:
            whole = self.completion()
            text, reasoning, calls = whole.text, whole.reasoning or "", whole.tool_calls
        elif self._has_parts:
            text, reasoning = certain_parts(text, self._opening, self._tools)
        old_text, old_reasoning, first = self._sent
        self._sent = text, reasoning, self.token_count
        # The text beside a call loses the spaces that it began with.
        text = text[len(old_text if text.startswith(old_text) else old_text.lstrip()) :]
        return self._completion(text, reasoning[len(old_reasoning) :] or None, first, calls)

    def _completion(
        self, text: str, reasoning: str | None, first: int, calls: Sequence[ToolCall] = ()
    ) -> Completion:
        request, new = self.request, slice(first, self.token_count)
        reason = "length" if request.ended_by in CUT_SHORT else "tool_calls" if calls else "stop"
        is_scored, start = request.alternatives is not None, request.prompt_length
        return Completion(
            text,
            request.tokens[start + first : start + self.token_count].tolist(),
            request.logprobs[new] if is_scored else None,
            request.top_logprobs[new] if is_scored else None,
            reason if self._is_over else None,
            list(calls),
            reasoning,
            start,
        )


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
