"""From replies to the JSON of a completion, whole or as server-sent events."""

import asyncio
import json
import secrets
import string
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from zeropoint.inference.replies import Completion, ToolCall
from zeropoint.server.errors import Refusal
from zeropoint.server.worker import Job
from zeropoint.text.token_bytes import token_bytes
from zeropoint.text.tokenizer import Tokenizer

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class Answer(ABC):
    """The answer to a job that has `count` choices for each prompt."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, job: Job, model: str, tokenizer: Tokenizer, count: int) -> None:
        self._job, self._tokenizer, self._count = job, tokenizer, count
        name = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()  # the choices of which some part has been given out
        self._offsets: Counter[int] = Counter()  # the characters in each choice's scored tokens

    async def whole(self) -> Json:
        choices = {index: self._choice(index, reply) async for index, reply in self._job}
        body = {"choices": [choices[index] for index in sorted(choices)], "usage": self._usage()}
        return self._head | {"object": self.whole_object} | body

    async def events(self, with_usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": self.chunk_object} | ({"usage": None} if with_usage else {})
        try:
            async for index, delta in self._job:
                if delta.text or delta.reasoning or delta.logprobs or delta.finish_reason:
                    yield _event(head | {"choices": [self._choice(index, delta)]})
                    await asyncio.sleep(0)  # A backlog mustn't hide that the client has left.
        except Exception as error:  # The status has been sent, so the error goes in the stream.
            yield _event(Refusal.of(error).body())
            return
        if with_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    @abstractmethod
    def _content(self, index: int, part: Completion) -> Json:
        """The fields of a choice that hold its text."""

    @abstractmethod
    def _logprobs(self, index: int, scored: list[tuple[int, float, dict[int, float]]]) -> Json:
        """Each of `scored` is a token, its log-probability, and those of the likeliest."""

    def _choice(self, index: int, part: Completion) -> Json:
        logprobs = None
        if part.logprobs is not None and part.top_logprobs is not None:
            ends = self._job.replies[index].request.end_tokens
            scored = zip(part.token_ids, part.logprobs, part.top_logprobs, strict=True)
            logprobs = self._logprobs(index, [entry for entry in scored if entry[0] not in ends])
        ending = {"logprobs": logprobs, "finish_reason": part.finish_reason}
        return {"index": index} | self._content(index, part) | ending

    def _usage(self) -> Json:
        firsts = [reply.request for reply in self._job.replies[:: self._count]]
        read = sum(request.prompt_length for request in firsts)
        written = sum(reply.token_count for reply in self._job.replies)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(x.reused for x in firsts)},
        }

    def _bytes(self, token: int) -> bytes:
        spelled = token_bytes(self._tokenizer)[token]
        return spelled or (self._tokenizer.backend.id_to_token(token) or "").encode()

    def _text(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, part: Completion) -> Json:
        message: Json = {} if index in self._begun else {"role": "assistant", "refusal": None}
        self._begun.add(index)
        message["content"] = part.text or (None if part.tool_calls else "")
        if part.reasoning:
            message["reasoning_content"] = part.reasoning
        calls = list(map(_tool_call, part.tool_calls))
        if calls and self._job.is_streamed:
            calls = [{"index": number} | call for number, call in enumerate(calls)]
        message |= {"tool_calls": calls} if calls else {}
        return {"delta" if self._job.is_streamed else "message": message}

    def _logprobs(self, index: int, scored: list[tuple[int, float, dict[int, float]]]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            spelling = {"token": self._text(token), "bytes": list(self._bytes(token))}
            return spelling | {"logprob": max(logprob, _LOWEST_LOGPROB)}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
            for token, logprob, top in scored
        ]
        return {"content": content, "refusal": None}


class TextAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, index: int, part: Completion) -> Json:
        return {"text": part.text}

    def _logprobs(self, index: int, scored: list[tuple[int, float, dict[int, float]]]) -> Json:
        offsets = []
        for token, _, _ in scored:
            offsets.append(self._offsets[index])
            spelled = token_bytes(self._tokenizer)[token]
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in spelled)  # first bytes
        return {
            "tokens": [self._text(token) for token, _, _ in scored],
            "token_logprobs": [max(logprob, _LOWEST_LOGPROB) for _, logprob, _ in scored],
            "top_logprobs": [
                {self._text(token): max(x, _LOWEST_LOGPROB) for token, x in top.items()}
                for _, _, top in scored
            ],
            "text_offset": offsets,
        }


def _tool_call(call: ToolCall) -> Json:
    # Mistral's templates take back only ids of nine letters and digits.
    name = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": name, "type": "function", "function": function}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
