"""One normal form for messages, whatever layout they came in. It is that of transformers:

    {"role": "system", "user", "assistant", "tool" or the data's own,
     "content": text, which may be empty,
     "reasoning_content": text,
     "tool_calls": [{"type": "function", "function": {"name": text, "arguments": dict}}],
     "weight": 0 for a turn that is context only}

The last three are there only where they apply. Other fields are kept, unless they are empty.
Reasoning that is written into the content, in a <think> block, stays there as it is.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from numbers import Real
from typing import Any

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.text.values import cell_text, from_json, is_absent, is_empty, json_text, plain

Message = dict[str, Any]

THINK, END_THINK = "<think>", "</think>"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
KNOWN_KEYS = frozenset({"role", "content", "reasoning_content", "tool_calls", "weight"})

_CALL_ROLES = ("function_call", "tool_call")  # Their content is a call, as JSON.
_RESULT_ROLES = ("function", "observation", "ipython", "function_response", "tool_response")
_ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "bot", "model", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(_RESULT_ROLES, "tool"),
}
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable")
_MASK_KEYS = ("mask", "masked")  # True means a weight of 0.
_CALL_KEYS = ("tool_calls", "function_call")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_USUAL_ROLES = ("system", "user", "assistant", "tool")
# The fields of a part that are read, or that say nothing of its text or of how to learn it.
_PART_KEYS = frozenset(
    {"type", "text", "refusal", *REASONING_KEYS, "id", "name", "function", *_ARGUMENT_KEYS}
    | {"content", "tool_use_id", "cache_control", "signature", "annotations", "logprobs"}
)
_EXAMPLE = '{"role": "user", "content": "Hello"}'


def normalize_messages(messages: Any, doubts: list[str] | None = None) -> list[Message]:
    """`messages` in the normal form. The caller's own are not changed.

    `doubts` gains a phrase for each thing that the normal form drops, moves or doesn't know.
    """
    messages = plain(messages)
    if not isinstance(messages, list | tuple) or not messages:
        raise ZeroPointError(
            f"A chat is a list of one or more messages, such as [{_EXAMPLE}], not {messages!r:.60}."
        )
    result: list[Message] = []
    for number, given in enumerate(messages, start=1):
        _add_message(result, plain(given), f"message {number}", [] if doubts is None else doubts)
    return result


def in_call_order(messages: Sequence[Message]) -> list[Message]:
    """With each run of tools' results in the order of their calls, if all have a call's id."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run, calls = list(group), ordered[-1].get("tool_calls", ()) if ordered else ()
        ids = [call["id"] for call in calls if "id" in call]
        if is_result and all(message.get("tool_call_id") in ids for message in run):
            run.sort(key=lambda message: ids.index(message["tool_call_id"]))
        ordered += run
    return ordered


def verdict(label: Any) -> bool | None:
    """A label of true or false says whether an answer is a good one. Any other is a class."""
    is_simple = isinstance(plain(label), bool | str)
    return {"true": True, "false": False}.get(str(label).strip().lower()) if is_simple else None


def normalize_tools(tools: Any) -> list[dict[str, Any]] | None:
    """A list of JSON schemas, each bare or under "function" as it was given. None for no tools."""
    schemas = [plain(tool) for tool in _as_list(from_json(tools, "tools"))]
    for number, schema in enumerate(schemas, start=1):
        if not isinstance(schema, Mapping) or not isinstance(function_of(schema).get("name"), str):
            raise ZeroPointError(
                f'Tool {number} must be a JSON schema with a name, as in {{"name": "get_time", '
                f'"description": ..., "parameters": ...}}, but is {schema!r:.60}.'
            )
    return [dict(schema) for schema in schemas] or None


def normalize_call(given: Any, subject: str) -> dict[str, Any]:
    """One tool call in the normal form."""
    call = plain(given)
    function = dict(function_of(call)) if isinstance(call, Mapping) else {}
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise ZeroPointError(f'A tool call in {subject} must have a "name", but is {given!r:.60}.')
    key = next((key for key in _ARGUMENT_KEYS if not is_absent(function.get(key))), "arguments")
    arguments = from_json(function.get(key), f"arguments in {subject}")
    if not isinstance(arguments, Mapping | None):
        raise ZeroPointError(
            f"The arguments in {subject} must be a JSON object, but are {arguments!r:.60}."
        )
    function["arguments"] = dict(arguments or {})
    if not isinstance(call.get("function"), Mapping):
        function = {"name": function["name"], "arguments": function["arguments"]}
        call = {"id": call.get("id")}
    present = {key: value for key, value in call.items() if value is not None}
    return present | {"type": "function", "function": function}


def function_of(item: Mapping[str, Any]) -> Mapping[str, Any]:
    """The part of a tool or of a call that has its name."""
    return item["function"] if isinstance(item.get("function"), Mapping) else item


def split_reasoning(content: str) -> tuple[str | None, str]:
    """The text of a <think> block at the start, or None, and what follows it.

    The opening tag may be missing, as it is from a reply whose prompt ended with it.
    """
    reasoning, closed, rest = content.partition(END_THINK)
    return (reasoning.lstrip().removeprefix(THINK), rest) if closed else (None, content)


def _add_message(result: list[Message], given: Any, subject: str, doubts: list[str]) -> None:
    items = given.items() if isinstance(given, Mapping) else ()
    fields = {_field_name(key): plain(value) for key, value in items}
    named_role = cell_text(_take(fields, "role", "from"), f"role of {subject}").strip().lower()
    if not named_role or not fields.keys() & {"content", "value", "refusal", *_CALL_KEYS}:
        raise ZeroPointError(
            f'{subject} must have a "role" and "content", as in {_EXAMPLE}, but is {given!r:.60}.'
        )
    role, content = _ROLES.get(named_role, named_role), _take(fields, "content", "value")
    if role not in _USUAL_ROLES:
        doubts.append(f"the unknown role {role!r:.40}, which is neither a user nor an assistant")
    if is_empty(content) and fields.get("refusal"):
        content = fields.pop("refusal")
    if role == "assistant" and verdict(fields.get("label")) is not None:
        fields |= {} if verdict(fields.pop("label")) else {"weight": 0}
    reasoning = _take(fields, *REASONING_KEYS) or ""
    checks.instance(f"the reasoning of {subject}", reasoning, str, "a string")
    calls = _as_list(from_json(_take(fields, *_CALL_KEYS) or None, f"calls in {subject}"))
    text = ""
    if named_role in _CALL_ROLES:
        if isinstance(content, str) and content.lstrip().startswith(THINK):
            thought, content = split_reasoning(content)
            reasoning += thought or ""
        calls += _as_list(from_json(content, f"call in {subject}"))
    elif role == "tool":
        text = _result_text(content, subject)
    elif not isinstance(content, list | tuple):
        text = cell_text(content, f"content of {subject}")
    else:
        gap = ""  # Texts on either side of a call don't run on.
        for part in map(plain, content):
            kind = part.get("type") if isinstance(part, Mapping) else None
            if isinstance(part, Mapping):
                doubts += _unused({k: part[k] for k in part if k not in _PART_KEYS}, "a part")
            if kind in REASONING_KEYS:
                reasoning += _part_text(part, subject, kind)
            elif kind in ("tool_use", "tool_call"):
                calls.append(part)
                gap = "\n\n" if text.strip() else ""
            elif kind == "tool_result":
                answered = {"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}
                output = _result_text(part.get("content"), subject)
                result.append({"role": "tool", "content": output, **answered})
            elif words := _part_text(part, subject, "refusal" if kind == "refusal" else "text"):
                if gap and words.strip():
                    doubts.append("text on both sides of a tool call, which is all put before it")
                text, gap = text + gap * bool(text[-1:].strip() and words[0].strip()) + words, ""
        if content and not text and role == "user" and result and result[-1]["role"] == "tool":
            return  # It held only results.
    if reasoning.strip() and text.lstrip().startswith(THINK) and END_THINK in text:
        inline, text = split_reasoning(text)
        thoughts = dict.fromkeys([reasoning.strip(), (inline or "").strip()])
        reasoning, text = "\n\n".join(filter(None, thoughts)), text.lstrip()
    weight = _weight(fields, subject)
    # Exports fill absent fields with null, which a template would take for a field being there.
    fields |= {"reasoning_content": reasoning if reasoning.strip() else None}
    fields |= {"tool_calls": [normalize_call(call, subject) for call in calls]}
    others = {key: value for key, value in fields.items() if value and not is_absent(value)}
    doubts += _unused({key: fields[key] for key in fields if key not in others}, "a message")
    message = {"role": role, "content": text, **others, **weight}
    last = result[-1] if result else {}
    is_same_turn = last.get("role") == role and last.get("weight") == message.get("weight")
    if named_role in _CALL_ROLES and is_same_turn and "reasoning_content" not in message:
        last["tool_calls"] = last.get("tool_calls", []) + message.get("tool_calls", [])
    else:
        result.append(message)


def _unused(fields: Mapping[str, Any], owner: str) -> list[str]:
    """A phrase for each of these fields that says something. A 0 or a false may well be a mask."""
    return [
        f"the field {key!r:.40} in {owner}, which is not used"
        for key, value in fields.items()
        if not is_empty(value) and (value or key not in ("is_error", "prefix", "index", "id"))
    ]


def _field_name(key: Any) -> str:
    """The four main fields are found in any letter case, as columns are."""
    simple = re.sub(r"[\W_]+", "", str(key)).casefold()
    return simple if simple in ("role", "from", "content", "value") else key


def _take(fields: dict[str, Any], *keys: str) -> Any:
    """Remove these names for one field, and return the first value that is not empty."""
    values = [value for key in keys if not is_absent(value := fields.pop(key, None))]
    return next(filter(None, values), values[0] if values else None)


def _weight(fields: dict[str, Any], subject: str) -> dict[str, float]:
    """The mark for whether a turn is learned, as a "weight" field, if there is one."""
    weights = []
    for key in (*_WEIGHT_KEYS, *_MASK_KEYS):
        mark = fields.pop(key, None)
        value = from_json(mark.lower() if isinstance(mark, str) else mark, f"{key} in {subject}")
        if not isinstance(value, Real | None):
            raise ZeroPointError(f"{key} in {subject} must be 0 or 1, not {mark!r:.60}.")
        if value is not None:
            weights.append(float(not value if key in _MASK_KEYS else value))
    return {"weight": min(weights)} if weights else {}


def _part_text(part: Any, subject: str, key: str = "text") -> str:
    if isinstance(part, Mapping):
        if part.get(key) is None and part.get("text") is None:
            raise ZeroPointError(
                f"{subject} has a part that is not text, {part!r:.60}, and the model reads only "
                "text. Remove it."
            )
        part = part.get(key) or part.get("text")
    return cell_text(part, f"content of {subject}")


def _result_text(content: Any, subject: str) -> str:
    """What a tool returned: text, parts that are text, or any other value as JSON."""
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(part, Mapping) and _is_text_part(part) for part in parts):
        return "".join(_part_text(part, subject) for part in parts)
    is_nested = isinstance(content, Mapping | list | tuple)
    return cell_text(json_text(content) if is_nested else content, f"content of {subject}")


def _is_text_part(part: Mapping[str, Any]) -> bool:
    return {key for key, value in part.items() if value is not None} - {"type"} == {"text"}


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return [] if value in (None, {}) else [value]
