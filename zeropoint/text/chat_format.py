"""A chat template, with checks on what it makes of messages.

A template is a program, and many leave out what they don't know without a word. So nothing is
assumed of one: each question is answered by rendering messages that carry tracers, which are
unique words, and looking for those in the text.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from zeropoint.base.errors import ZeroPointError
from zeropoint.text import tools as convention
from zeropoint.text.chat_template import render_chat_template
from zeropoint.text.messages import (
    END_THINK,
    KNOWN_KEYS,
    THINK,
    Message,
    function_of,
    in_call_order,
    split_reasoning,
)

_TRACER = "zq{}tracer"
_ANSWER = _TRACER.format("answer")


class Turn(NamedTuple):
    """The text that generation is given for an answer, and the text that it should write."""

    prompt: str
    answer: str
    left_out: list[str]  # the parts of the message that `answer` lacks


@dataclass(frozen=True)
class ChatFormat:
    """A template, with the special tokens, tools and other variables that it sees.

    Its methods take messages in the normal form.
    """

    template: str
    tokens: Mapping[str, str]
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] | None = None
    has_convention: bool = False
    drops_ids: bool = False  # Then only their order ties results to calls.
    has_json_calls: bool = True  # Calls in any other form can't be parsed.

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        given = {str(name): value for name, value in (self.variables or {}).items()}
        variables = {**self.tokens, **given, "tools": self.tools}
        messages = in_call_order(messages) if self.drops_ids else messages
        return render_chat_template(
            self.template, messages, add_generation_prompt=add_generation_prompt, **variables
        )

    def with_convention(self) -> "ChatFormat":
        """This format, with the plain convention for whatever the template lacks of tools."""
        support = _try_tools(self.template, tuple(self.tokens.items()))
        tools = self.tools and [support.reshape(tool) for tool in self.tools]
        traits = support.is_ours, support.drops_ids, support.has_json_calls
        return ChatFormat(support.template, self.tokens, tools, self.variables, *traits)

    def unread(self, messages: Sequence[Message]) -> list[str]:
        """The other fields of `messages` that change nothing, and variables that go unnamed."""

        def text_without(key: Any) -> str | None:
            try:
                return self.render([{k: m[k] for k in m if k != key} for m in messages], False)
            except ZeroPointError:
                return None

        # A result's id and name only tie it to its call, as the order of the messages does too.
        ties = {*KNOWN_KEYS, "tool_call_id", "id", "name"}
        keys = {
            k: None
            for m in messages
            for k in m
            if k not in (ties if m["role"] == "tool" else KNOWN_KEYS)
        }
        whole = text_without(None) if keys else None
        fields = [key for key in keys if whole is not None and text_without(key) == whole]
        words = set(re.findall(r"\w+", self.template)) if self.variables else set()
        return [f"the field {key!r:.40}" for key in fields] + [
            f"the variable {name!r:.40}" for name in self.variables or () if name not in words
        ]

    def left_out(self, messages: Sequence[Message], *, last_only: bool = False) -> list[str]:
        """The parts of `messages`, and the tools, that don't reach the prompt, in words.

        With `last_only`, those of the last message that don't reach the finished chat. Reasoning
        is not traced, as templates drop that of earlier turns by design.
        """
        parts: list[str] = []

        def tracer(part: str) -> str:
            parts.append(part)
            return _TRACER.format(len(parts))

        def renamed(item: Mapping[str, Any], part: str) -> dict[str, Any]:
            function = {**function_of(item), "name": function_of(item)["name"] + tracer(part)}
            if "arguments" in function and part == "a tool call":
                function["arguments"] = {**function["arguments"], "x": tracer(part)}
            return function if function_of(item) is item else {**item, "function": function}

        traced, tools = [dict(message) for message in messages], self.tools
        for message in traced[-1:] if last_only else traced:
            if message["content"].strip():
                message["content"] += tracer(_describe_text(message))
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [renamed(call, "a tool call") for call in calls]
        if tools and not last_only:
            tools = [renamed(tool, "the tools") for tool in tools]
        text = replace(self, tools=tools).render(traced, not last_only).lower()
        lost = (part for n, part in enumerate(parts, start=1) if _TRACER.format(n) not in text)
        return list(dict.fromkeys(lost))

    def closing(self, messages: Sequence[Message]) -> str:
        """What the template writes after the words of an answer to `messages`."""
        try:
            return self._frame(messages, {"role": "assistant"})[1] or ""
        except ZeroPointError:  # A template may take a prompt that it takes no answer to.
            return ""

    def turn(self, messages: Sequence[Message]) -> Turn:
        """The last message as an answer to the others.

        The answer is what the template adds to the prompt for that message. Where that lacks some
        of the message's text, or leaves a <think> block open, the text is put in as it was given.
        """
        *earlier, message = messages
        prompt, whole = self.render(earlier), self.render(messages, False)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:  # The template opens a new answer otherwise than a finished one.
            opening = self._frame(earlier, {"role": "assistant"})[0].rstrip()
            answer = whole[len(opening) :].lstrip() if whole.startswith(opening) else ""
        is_open = prompt.rstrip().endswith(THINK)
        if not answer or _text_left_out(message, answer) or (is_open and not _closes(answer)):
            opening, rest = self._frame(earlier, message)
            if rest is not None:
                gap = opening[len(prompt) :] if opening.startswith(prompt) else ""
                words = _own_words(message, prompt)
                rest = rest if message["content"].strip() else rest.lstrip()
                answer = (gap if gap.isspace() else "") + words + rest
        if answer and is_open and not _closes(answer):
            raise ZeroPointError(f"this answer never closes its {THINK} block. Add {END_THINK}.")
        lost = _text_left_out(message, answer)
        if "tool_calls" in message:
            lost += self.left_out(messages, last_only=True)
        has_words = message["content"].strip() and _describe_text(message) not in lost
        has_calls = "tool_calls" in message and "a tool call" not in lost
        if not answer.strip() or not (has_words or has_calls):
            raise ZeroPointError(
                "the chat template leaves this answer out, so it can't be learned."
            )
        return Turn(prompt, answer, list(dict.fromkeys(lost)))

    def _frame(self, earlier: Sequence[Message], message: Message) -> tuple[str, str | None]:
        """The finished chat before and after the words of `message`. None if it has no place."""
        bare = {key: value for key, value in message.items() if key != "reasoning_content"}
        text = self.render([*earlier, bare | {"content": _ANSWER}], False)
        before, found, after = text.partition(_ANSWER)
        return before, after if found else None


def _describe_text(message: Message) -> str:
    if "tool_calls" in message:
        return "the text beside a tool call"
    return f"a message of the role {message['role']!r:.40}"


def _closes(answer: str) -> bool:
    """Whether `answer` can follow a prompt that has opened a <think> block."""
    return END_THINK in answer and not answer.lstrip().startswith(THINK)


def _text_left_out(message: Message, answer: str) -> list[str]:
    """Which of the reasoning and the words, in that order, `answer` lacks. Spaces may differ."""
    inline, words = split_reasoning(message["content"])
    reasoning = [message.get("reasoning_content", "")]
    reasoning += [] if inline is None else [inline, END_THINK]
    rest, words = "".join(answer.split()), "".join(words.split())
    before, found, _ = rest.rpartition(words) if words else (rest, "", "")
    lost = [_describe_text(message)] if words and not found else []
    if not all("".join(piece.split()) in (rest if lost else before) for piece in reasoning):
        lost.append("the reasoning")
    return lost


def _own_words(message: Message, prompt: str) -> str:
    """The text of `message` after `prompt`, with its reasoning in one closed <think> block."""
    text, is_open = message["content"].strip(), prompt.rstrip().endswith(THINK)
    reasoning = message.get("reasoning_content", "").strip()
    is_inline = END_THINK in text or text.startswith(THINK)
    if not is_open and prompt.rstrip().endswith(END_THINK):  # Reasoning is turned off.
        return split_reasoning(text)[1].lstrip()
    if reasoning or (is_open and not is_inline):
        text = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{text}"
    elif is_inline and not text.startswith(THINK):
        text = f"{THINK}\n{text}"
    if not is_open:
        return text
    return text.removeprefix(THINK).removeprefix(prompt[len(prompt.rstrip()) :])


class _ToolSupport(NamedTuple):
    template: str  # after each part of the convention that it needs
    is_ours: bool  # whether any text comes from the convention
    drops_ids: bool  # whether a result, or its call, is written without the call's id
    has_json_calls: bool
    reshape: Callable[[Any], Any]  # gives a tool's schema as the template takes it


def _wrapped(tool: Mapping[str, Any]) -> Any:
    return {"type": "function", "function": tool} if function_of(tool) is tool else tool


@lru_cache(maxsize=8)
def _try_tools(template: str, tokens: tuple[tuple[str, str], ...]) -> _ToolSupport:
    """Find by trials whether a template writes a list of tools, a call and a result."""
    schema = {"type": "object", "properties": {"x": {"type": "string", "description": "A value"}}}
    tool = {"name": "f", "description": "A function", "parameters": schema | {"required": ["x"]}}
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
    chat: list[Message] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "1", "name": "f", "tool_call_id": call["id"]},
    ]

    def joined(*parts: str) -> str:
        return "".join([convention.OPENING, *parts, template]) if any(parts) else template

    def writes(length: int, shape: Callable[[Any], Any], part: str = "") -> bool:
        try:
            trial = ChatFormat(joined(part), dict(tokens), [shape(tool)])
            return not trial.left_out(chat[:length], last_only=length > 1)
        except ZeroPointError:
            return False

    shapes = [shape for shape in (_wrapped, function_of) if writes(1, shape)]
    shape = shapes[0] if shapes else _wrapped
    own_calls = (part for part in ("", convention.ARGUMENTS_AS_TEXT) if writes(2, shape, part))
    calls = next(own_calls, convention.CALLS)
    results = "" if writes(3, shape, calls) else convention.RESULTS
    listing = "" if shapes else convention.TOOL_LIST
    is_ours = bool(results or listing) or calls == convention.CALLS
    whole = joined(calls, results, listing)
    trial, text, is_json = ChatFormat(whole, dict(tokens), [dict(shape(tool))]), "", True
    with suppress(ZeroPointError):
        text = trial.render(chat, False)
        is_json = convention.has_json_call(trial.turn(chat[:2]).answer)
    drops_ids = text.count(str(call["id"])) < 2
    return _ToolSupport(whole, is_ours, drops_ids, is_json, shape if len(shapes) == 1 else dict)
