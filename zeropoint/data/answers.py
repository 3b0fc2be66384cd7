"""Tokenizing pairs and chats so that only the answers, and their ends, are learned.

Each answer is trained after exactly the ids that generation would be given for it. Whatever of a
row doesn't reach the tokens is counted in the report.
"""

from collections.abc import Iterator

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.data.examples import Example, Taught
from zeropoint.data.records import Conversation
from zeropoint.data.report import Report
from zeropoint.functional.losses import IGNORED
from zeropoint.text.messages import Message
from zeropoint.text.tokenizer import Tokenizer

# Text past this many characters for each token of room can't fit, so it isn't tokenized.
_LONGEST_TOKEN = 256
_INNER_END = "with an end token written inside a message"

Turn = tuple[list[int], list[int]]  # the ids of all that comes before an answer, and its own


class AnswerEncoder:
    """Makes examples of conversations. `taught` gathers what generation must then do alike."""

    def __init__(self, tokenizer: Tokenizer, seq_len: int, end_token_id: int | None) -> None:
        self._tokenizer, self._seq_len = tokenizer, seq_len
        self._end = [] if end_token_id is None else [end_token_id]
        self.taught = Taught()

    def examples(self, conversation: Conversation, report: Report) -> list[Example]:
        """One example, or several if the template rewrites earlier turns as a chat goes on."""
        losses: list[str] = []
        if self._tokenizer.has_chat_template(conversation.tools) and not conversation.is_raw:
            turns = self._chat_turns(conversation, report, losses)
        else:
            turns = self._plain_turns(conversation, report, losses)
        examples: list[Example] = []
        ids: list[int] = []
        labels: list[int] = []
        byte_count, ending = 0, "skipped for having no assistant's answer"
        weights = [m.get("weight", 1) for m in conversation.messages if m["role"] == "assistant"]
        if weights and max(weights) <= 0:
            ending = "skipped, as every answer is marked as context"
        for prompt, answer in turns:
            room = self._seq_len - len(prompt)
            if room < 1:
                cut = "cut to" if ids else "skipped, as the prompt alone fills"
                ending = f"{cut} the sequence length of {self._seq_len}"
                break
            if prompt[: len(ids)] != ids:
                examples.append(Example(np.array(ids), np.array(labels), byte_count))
                labels, byte_count = [], 0
            labels = labels + [IGNORED] * (len(prompt) - len(labels)) + answer[:room]
            ids = prompt + answer[:room]
            byte_count += self._byte_count(ids) - self._byte_count(prompt)
            ending = f"cut to the sequence length of {self._seq_len}" if len(answer) > room else ""
        if ids:
            examples.append(Example(np.array(ids), np.array(labels), byte_count))
        for loss in dict.fromkeys(filter(None, [*(losses if ids else []), ending])):
            report.count(loss, conversation.place)
        return examples

    def _plain_turns(
        self, conversation: Conversation, report: Report, losses: list[str]
    ) -> Iterator[Turn]:
        if not conversation.is_pair:
            raise ZeroPointError(
                "this row is a chat, but the model has no chat template. "
                "Use an instruction-tuned model, or rows of prompt and completion."
            )
        report.note("answers learned straight after the prompt")
        if not self._end:
            report.note("no end token, so the model won't learn to stop")
        if conversation.tools:
            losses.append("learned without the tools, which need a chat template")
        *earlier, message = conversation.messages
        prompt = "\n\n".join(message["content"] for message in earlier)
        if prompt_ids := self._encode(self._tokenizer.without_bos(prompt), True):
            answer = self._continuation(prompt, message["content"])
            answer += self._end if answer[-1:] != self._end else []
            self._check_end(answer, bool(self._end), losses)
            yield prompt_ids, answer

    def _chat_turns(
        self, conversation: Conversation, report: Report, losses: list[str]
    ) -> Iterator[Turn]:
        tokenizer, messages = self._tokenizer, conversation.messages
        report.note("answers learned through the chat template")
        chat = tokenizer.chat_format(messages, conversation.tools, conversation.variables)
        if chat.has_convention:
            report.note("tools in a plain convention, as the template lacks its own")
            self.taught.templates[tokenizer.template_name(conversation.tools)] = chat.template
        answers = _answers(messages, report, losses)
        if not answers:
            return
        closing = chat.closing(messages[: answers[0]])
        end_id, end_of_turn = tokenizer.end_of_turn(closing)
        messages = self._with_markers_once(messages, end_id, losses)
        if not all(messages[n]["content"].strip() or "tool_calls" in messages[n] for n in answers):
            return  # An answer was only an end token.
        losses += map(
            _learned_without, chat.left_out(messages[: answers[-1]]) + chat.unread(messages)
        )
        for index in answers:
            prompt, text, left_out = chat.turn(messages[: index + 1])
            losses += map(_learned_without, left_out)
            if end_id is not None:  # What follows the end of the turn opens the next.
                is_usual = text.endswith(closing)
                text = text[: -len(closing)] + end_of_turn if is_usual else text.rstrip()
            answer = self._continuation(prompt, text)
            if end_id is None:
                answer += self._end
            elif answer[-1] not in tokenizer.special_ids:
                answer.append(end_id)
            self._check_end(answer, end_id is not None or bool(self._end), losses)
            yield self._encode(prompt), answer

    def _with_markers_once(
        self, messages: list[Message], end_id: int | None, losses: list[str]
    ) -> list[Message]:
        """Without a BOS at the start, or end tokens after an answer: the template writes those."""
        tokenizer = self._tokenizer
        end_ids = tokenizer.special_ids & {end_id, *self._end}
        ends = tuple(str(tokenizer.backend.id_to_token(token_id)) for token_id in end_ids)
        bos = tokenizer.special_tokens.get("bos_token", "")
        messages = [dict(message) for message in messages]
        if bos not in ("", *ends):
            messages[0]["content"] = messages[0]["content"].removeprefix(bos)
        for message in messages:
            while message["role"] == "assistant" and message["content"].rstrip().endswith(ends):
                text = message["content"].rstrip()
                message["content"] = text.removesuffix(next(filter(text.endswith, ends)))
            losses += [_INNER_END for end in ends if end in message["content"]]
        return messages

    def _check_end(self, answer: list[int], has_end: bool, losses: list[str]) -> None:
        """Record the token that ends `answer`, and count it if generation would stop before it."""
        if has_end:
            self.taught.end_ids.add(answer[-1])
            if not {answer[-1], *self._end}.isdisjoint(answer[:-1]):
                losses.append(_INNER_END)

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


def _answers(messages: list[Message], report: Report, losses: list[str]) -> list[int]:
    """The places of the messages to learn. Marks that can't be followed are counted."""
    answers = []
    for index, message in enumerate(messages):
        is_answer = message["role"] == "assistant"
        weight = message.get("weight", float(is_answer))
        if weight <= 0:
            if is_answer:
                report.note("turns marked as context are not learned")
        elif not is_answer:
            losses.append("with a weight on a message that is no answer, which is not learned")
        elif index == 0:
            losses.append("opening with an answer, which has no prompt and is not learned")
        else:
            answers.append(index)
            if weight != 1:
                losses.append("with a weight other than 0 or 1, which counts as 1")
    if answers and any(m.get("weight", 1) > 0 for m in messages[answers[-1] + 1 :]):
        losses.append("with messages after the last answer, which are not used")
    return answers


def _learned_without(part: str) -> str:
    return f"learned without {part}, which the chat template leaves out"
