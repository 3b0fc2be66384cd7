"""`tools` and `tool_choice`, and the grammar that holds a reply to them."""

import re
from dataclasses import dataclass
from typing import Any

from zeropoint.base.errors import ZeroPointError
from zeropoint.inference.constraints import Grammar, json_rule, literal
from zeropoint.server.fields import Fields

MAX_TOOLS = 128

# A call is in tags or bare, as the model prefers: these are the forms that `parse_reply` reads.
_CALLS = r"""
call: "{{\"name\": " ({functions}) "}}"
key: "\"arguments\": " | "\"parameters\": "
rest: "\n"? call "\n"? "</tool_call>"
calls: "<tool_call>" rest{more} | call | "[" call{listed} "]"
"""
# Words in which `parse_reply` would find no call, or words and then calls.
_WORDS = r"""
answer: WORDS? | opening rest{more}
opening[lazy]: OPENING
OPENING: /(?s:.*)<tool_call>/ & ~BARE
WORDS: /(?s:.+)/ & ~/(?s:.*<tool_call>.*)/ & ~BARE
BARE: /(?s:(.*<\/think>)?[\s\[]*\{{.*)/
"""


@dataclass(frozen=True)
class Tools:
    """What a request says of tools."""

    schemas: list[dict[str, Any]]  # for the chat template; none if there may be no call
    is_required: bool
    callable: list[dict[str, Any]]  # the functions that the reply may call
    is_parallel: bool

    @classmethod
    def read(cls, fields: Fields) -> "Tools":
        given = fields.sections("tools", MAX_TOOLS)
        functions = [_function(tool) for tool in given]
        if len({function["name"] for function in functions}) < len(functions):
            fields.refuse("tools", "each must have a name of its own")
        if isinstance(fields.get("tool_choice", None), dict):
            fields.section("tool_choice").only(type="function")
            name = fields.section("tool_choice").section("function").text("name")
            choice, functions = "named", [f for f in functions if f["name"] == name]
        else:
            choice = fields.choice("tool_choice", ("none", "auto", "required"), "auto")
        if (is_required := choice in ("named", "required")) and not functions:
            fields.refuse("tool_choice", "tools has no such function")
        is_parallel = fields.flag("parallel_tool_calls", True) and choice != "named"
        schemas = [] if choice == "none" else [tool.values for tool in given]
        return cls(schemas, is_required, functions, is_parallel)

    def grammar(self, answer: Grammar | None) -> Grammar | None:
        """The grammar of a reply that may call tools, and is otherwise an `answer`.

        None if nothing was asked that needs one.
        """
        is_strict = any(function.get("strict") for function in self.callable)
        if self.is_parallel and not (self.is_required or is_strict or answer):
            return None
        more = r' ("\n"? "<tool_call>" rest)*' * self.is_parallel
        listed = ' (", " call)*' * self.is_parallel
        functions = " | ".join(_function_rule(x, self.is_required) for x in self.callable)
        rules = _CALLS.format(functions=functions, more=more, listed=listed)
        if self.is_required:
            return Grammar(f"start: calls{rules}", "tools")
        rules += answer.lark.replace("start", "answer", 1) if answer else _WORDS.format(more=more)
        return Grammar(f"start: calls | answer{rules}", "tools", answer.literals if answer else ())


def _function(tool: Fields) -> dict[str, Any]:
    tool.only(type="function")
    function = tool.section("function")
    if not re.fullmatch(r"[\w.-]{1,64}", function.text("name"), re.ASCII):
        function.refuse("name", "it must be 1 to 64 letters, digits, dots, dashes or underscores")
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        function.refuse("parameters", "it must be the JSON schema of an object")
    function.flag("strict")
    function.get("description", None)
    tool.check_all_read(())
    return function.values


def _function_rule(function: dict[str, Any], is_required: bool) -> str:
    """The Lark for a name and its arguments. A strict or required schema must be enforced."""
    subject = f"The schema of {function['name']}"
    schema = function.get("parameters") or {"additionalProperties": False}
    try:
        arguments = json_rule(schema | {"type": "object"}, subject)
        Grammar(f"start: {arguments}", subject)
    except ZeroPointError:
        if is_required or function.get("strict"):
            raise
        arguments = json_rule({"type": "object"}, subject)
    return f"{literal(literal(function['name']) + ', ')} key {arguments}"
