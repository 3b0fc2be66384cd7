"""Tokenizing pairs and chats so that only the answers, and their ends, are learned.

Each answer is trained after exactly the ids that generation would be given for it.
"""

from collections.abc import Iterator
from os.path import commonprefix
from typing import Any

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.data.examples import Example
from zeropoint.data.records import Conversation
from zeropoint.data.report import Report
from zeropoint.functional.losses import IGNORED
from zeropoint.text.tokenizer import Tokenizer

# Text past this many characters for each token of room can't fit, so it isn't tokenized.
_LONGEST_TOKEN = 256


class AnswerEncoder:
    """Makes examples of a conversation."""

    def __init__(self, tokenizer: Tokenizer, seq_len: int, end_token_id: int | None) -> None:
        self._tokenizer, self._seq_len = tokenizer, seq_len
        self._end = [] if end_token_id is None else [end_token_id]

    def examples(self, conversation: Conversation, report: Report) -> Iterator[Example]:
        """One example, or several if the template rewrites earlier turns as a chat goes on."""
        ids: list[int] = []
        labels: list[int] = []
        byte_count, loss = 0, "skipped for having no assistant's answer"
        for prompt, answer in self._turns(conversation, report):
            room = self._seq_len - len(prompt)
            if room < 1:
                cut = "cut to" if ids else "skipped, as the prompt alone fills"
                loss = f"{cut} the sequence length of {self._seq_len}"
                break
            if prompt[: len(ids)] != ids:
                yield Example(np.array(ids), np.array(labels), byte_count)
                labels, byte_count = [], 0
            labels = labels + [IGNORED] * (len(prompt) - len(labels)) + answer[:room]
            ids = prompt + answer[:room]
            byte_count += self._byte_count(ids) - self._byte_count(prompt)
            loss = f"cut to the sequence length of {self._seq_len}" if len(answer) > room else ""
        if ids:
            yield Example(np.array(ids), np.array(labels), byte_count)
        if loss:
            report.count(loss, conversation.place)

    def _turns(
        self, conversation: Conversation, report: Report
    ) -> Iterator[tuple[list[int], list[int]]]:
        """For each answer, the ids of all that comes before it, and its own."""
        messages = conversation.messages
        if self._tokenizer.chat_template is not None:
            report.note("answers learned through the chat template")
            for index, message in enumerate(messages[1:], start=1):
                if message["role"] == "assistant":
                    yield self._chat_turn(messages[: index + 1], conversation.tools)
        elif conversation.is_pair:
            report.note("answers learned straight after the prompt")
            if not self._end:
                report.note("no end token, so the model won't learn to stop")
            prompt = "\n\n".join(message["content"] for message in messages[:-1])
            if prompt_ids := self._encode(prompt, add_special_tokens=True):
                answer = self._continuation(prompt, messages[-1]["content"])
                yield prompt_ids, answer + (self._end if answer[-1:] != self._end else [])
        else:
            raise ZeroPointError(
                "this row is a chat, but the model has no chat template. "
                "Use an instruction-tuned model, or rows of prompt and completion."
            )

    def _chat_turn(self, messages: list[dict[str, Any]], tools: Any) -> tuple[list[int], list[int]]:
        """The last message's prompt and answer: the answer is what rendering it too adds."""
        prompt = self._tokenizer.render_chat(messages[:-1], tools=tools)
        whole = self._tokenizer.render_chat(messages, add_generation_prompt=False, tools=tools)
        content = messages[-1]["content"].strip()
        start = len(prompt)
        if not whole.startswith(prompt):
            # The template opens a new answer otherwise than a finished one, so find the words.
            start = whole.rfind(content, len(commonprefix([prompt, whole])))  # noqa: RUF071
        if start < 0 or not whole[start:].strip():
            raise ZeroPointError(
                "the chat template leaves this answer out, so it can't be learned."
            )
        answer = self._continuation(prompt, whole[start:])
        return self._encode(prompt), self._through_end_of_turn(answer, whole[start:], content)

    def _through_end_of_turn(self, ids: list[int], text: str, content: str) -> list[int]:
        """Cut `ids` after the special token that follows the content, or add the end token."""
        special_ids = self._tokenizer.special_ids
        ends = [index + 1 for index, token_id in enumerate(ids) if token_id in special_ids]
        if content and content in text:
            words = self._encode(text[: text.index(content) + len(content)])
            ends = ends[sum(token_id in special_ids for token_id in words) :][:1]
        return ids[: ends[-1]] if ends else ids + self._end

    def _continuation(self, prompt: str, text: str) -> list[int]:
        """The ids of `text` when it follows `prompt`, whose own ids must not change.

        If a token would span the two, a line break stands in for the prompt: encoded alone, the
        text would gain a leading space from some tokenizers.
        """
        for context in (prompt[-_LONGEST_TOKEN:], "\n"):
            before, both = self._encode(context), self._encode(context + text)
            if both[: len(before)] == before:
                return both[len(before) :]
        return self._encode(text)

    def _byte_count(self, ids: list[int]) -> int:
        return len(self._tokenizer.decode(ids).encode())

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        text = text[: _LONGEST_TOKEN * self._seq_len]
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
