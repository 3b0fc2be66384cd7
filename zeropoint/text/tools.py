"""A plain convention for tools, for templates that have none, and the parser for replies.

The convention is Jinja that goes in front of the model's own template and rewrites `messages`, so
any program that renders the saved template gets the same text. A chat without tools passes
through it unchanged.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zeropoint.base.errors import ZeroPointError
from zeropoint.text.messages import END_THINK, THINK, function_of, normalize_call, split_reasoning

OPENING = """\
{#- Added by ZeroPoint, for what the template below lacks of tools. #}
{%- macro text_of(message) %}
    {{- message.content if message.content is string
        else (message.content or []) | map(attribute='text') | join }}
{%- endmacro %}
"""

# For a template that writes calls itself, but needs their arguments as JSON text.
ARGUMENTS_AS_TEXT = """\
{%- set rewritten = namespace(messages=[], calls=[]) %}
{%- for message in messages %}
    {%- set rewritten.calls = [] %}
    {%- for call in message.tool_calls or [] %}
        {%- set given = call.function.arguments %}
        {%- set inner = dict(call.function, arguments=given if given is string else given|tojson) %}
        {%- set rewritten.calls = rewritten.calls + [dict(call, function=inner)] %}
    {%- endfor %}
    {%- set rewritten.messages = rewritten.messages
        + [dict(message, tool_calls=rewritten.calls) if rewritten.calls else message] %}
{%- endfor %}
{%- set messages = rewritten.messages %}
"""

# Calls follow the assistant's text, a line each.
CALLS = """\
{%- set rewritten = namespace(messages=[]) %}
{%- for message in messages %}
    {%- if message.tool_calls %}
        {%- set text %}
            {{- text_of(message) }}
            {%- for call in message.tool_calls %}
                {%- set call = call.function or call %}
                {{- '\\n' if text_of(message) or not loop.first }}
                {{- '<tool_call>{"name": ' ~ call.name | tojson ~ ', "arguments": ' }}
                {{- call.arguments if call.arguments is string else call.arguments | tojson }}
                {{- '}</tool_call>' }}
            {%- endfor %}
        {%- endset %}
        {%- set message = dict(message | items | rejectattr(0, 'eq', 'tool_calls'), content=text) %}
    {%- endif %}
    {%- set rewritten.messages = rewritten.messages + [message] %}
{%- endfor %}
{%- set messages = rewritten.messages %}
"""

# Results, and a user's message after them, become one user's message, so that roles alternate.
RESULTS = """\
{%- set rewritten = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set text = text_of(message) %}
    {%- if message.role == 'tool' %}
        {%- set text = '<tool_response>' ~ text ~ '</tool_response>' %}
        {%- set message = {'role': 'user', 'content': text} %}
    {%- endif %}
    {%- if message.role == 'user' and not loop.first and loop.previtem.role == 'tool' %}
        {%- set text = rewritten.messages[-1].content ~ '\\n' ~ text %}
        {%- set rewritten.messages = rewritten.messages[:-1] + [dict(message, content=text)] %}
    {%- else %}
        {%- set rewritten.messages = rewritten.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = rewritten.messages %}
"""

# The list joins the first message, as not every template takes a system message.
TOOL_LIST = """\
{%- if tools %}
    {%- set listed %}
        {{- 'Tools that you can call:' }}
        {%- for tool in tools %}
            {{- '\\n' ~ (tool.function or tool) | tojson }}
        {%- endfor %}
    {%- endset %}
    {%- set parts = [text_of(messages[0]), listed] %}
    {%- set text = (parts if messages[0].role == 'system' else parts[::-1]) | join('\\n\\n') %}
    {%- set messages = [dict(messages[0], content=text)] + messages[1:] %}
{%- endif %}
"""

_CALL_START = re.compile(r"<tool_call>\s*")
_CALL_END = re.compile(r"\s*(</tool_call>|\Z)")


@dataclass(frozen=True)
class Parts:
    """The parts of a reply. Each call is `{"name": text, "arguments": dict}`."""

    text: str
    reasoning: str | None
    tool_calls: list[dict[str, Any]]


def parse_reply(
    reply: str, prompt: str = "", tools: Sequence[Mapping[str, Any]] | None = None
) -> Parts:
    """Take the reasoning and the calls out of a reply to the rendered `prompt`.

    A call is JSON in <tool_call> tags (this convention's, and Qwen's), or the whole reply as JSON
    that names some of `tools` (Llama's and Mistral's). What doesn't parse stays in the text,
    and so does all of it if `tools` is given and empty.
    """
    reasoning, text = None, reply
    if prompt.rstrip().endswith(THINK) or reply.lstrip().startswith(THINK):
        reasoning, text = split_reasoning(reply)
        if reasoning is None:  # The reply was cut off inside the block.
            reasoning, text = reply.lstrip().removeprefix(THINK), ""
        reasoning, text = reasoning.strip() or None, text.lstrip()
    if tools is not None and not tools:
        return Parts(text, reasoning, [])
    bare = text.strip().removeprefix("[TOOL_CALLS]").lstrip()
    calls, end = _calls_at(bare, 0)
    names = {function_of(tool)["name"] for tool in tools or ()}
    if calls and end == len(bare) and all(call["name"] in names for call in calls):
        return Parts("", reasoning, calls)
    calls, kept, position = [], "", 0
    while start := _CALL_START.search(text, position):
        found, end = _calls_at(text, start.end())
        closing = _CALL_END.match(text, end) if found else None
        kept += text[position : start.start() if closing else start.end()]
        calls += found if closing else []
        position = (closing or start).end()
    kept += text[position:]
    return Parts(kept.strip() if calls else kept, reasoning, calls)


def certain_parts(
    reply: str, prompt: str = "", tools: Sequence[Mapping[str, Any]] | None = None
) -> tuple[str, str]:
    """How the text and the reasoning of `parse_reply` will begin, however `reply` goes on."""
    reasoning = ""
    if THINK.startswith(reply.lstrip()):
        return "", ""
    if prompt.rstrip().endswith(THINK) or reply.lstrip().startswith(THINK):
        finished, reply = split_reasoning(reply)
        if finished is None:
            return "", _before(reply.lstrip().removeprefix(THINK), END_THINK).strip()
        reasoning, reply = finished, reply.lstrip()
    may_be_bare_call = tools and reply.lstrip().startswith(("{", "["))
    return "" if may_be_bare_call else _before(reply, "<tool_call>").rstrip(), reasoning.strip()


def has_json_call(text: str) -> bool:
    return any(_calls_at(text, brace.start())[0] for brace in re.finditer(r"\{", text))


def _before(text: str, tag: str) -> str:
    """`text` up to `tag`, or up to an ending that may become it."""
    text = text.partition(tag)[0]
    begun = (size for size in range(len(tag) - 1, 0, -1) if text.endswith(tag[:size]))
    return text[: len(text) - next(begun, 0)]


def _calls_at(text: str, start: int) -> tuple[list[dict[str, Any]], int]:
    """The call or list of calls whose JSON begins at `start`, and where that ends."""
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
        calls = value if isinstance(value, list) else [value]
        return [normalize_call(call, "the reply")["function"] for call in calls], end
    except (ValueError, RecursionError, ZeroPointError):
        return [], start
