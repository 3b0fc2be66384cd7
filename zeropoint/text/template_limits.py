"""Jinja's sandbox, with limits on the time that a template takes and the size of what it makes.

Each result is measured after it is made. Only the few operations that can make gigabytes in one
step are judged before they run, all by one rough bound.
"""

import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, MappingView, Sequence, Sized
from contextvars import ContextVar
from types import GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from zeropoint.base.errors import ZeroPointError

MAX_TEMPLATE_CHARACTERS = 200_000
MAX_OUTPUT_CHARACTERS = 20_000_000
MAX_SECONDS = 5.0
MAX_NUMBER_BITS = 10_000

_ITEM = 8  # what any value counts for at least, in characters
_MEASURED = (nodes.Call, nodes.Filter, nodes.List, nodes.Dict, nodes.Mod)
# The filters and methods that repeat an argument, or pad to a width that one gives.
_GROWING = frozenset(
    {"batch", "center", "expandtabs", "format", "format_map", "indent", "join", "ljust", "replace"}
    | {"rjust", "round", "slice", "to_bytes", "tojson", "translate", "urlize", "wordwrap", "zfill"}
)
_FIELD_WIDTH = re.compile(r"(?:%|\{[\w.\[\]!]*:)[^\s\d]{0,12}(?:\d{1,3}\.)?0*(\d{1,12})")

_deadline: ContextVar[float] = ContextVar("deadline")


def start_clock() -> None:
    """Begin a rendering. Its clock is processor time, so a busy machine fails no good template."""
    _deadline.set(time.thread_time() + MAX_SECONDS)


class LimitedSandbox(ImmutableSandboxedEnvironment):
    """A sandbox whose templates check the limits as they run."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def compile_limited(self, template: str) -> jinja2.Template:
        """Compile `template`. Call this once, after adding filters and globals."""
        if len(template) > MAX_TEMPLATE_CHARACTERS:
            _refuse(f"is longer than {MAX_TEMPLATE_CHARACTERS:,} characters")
        self.globals.pop("lipsum")
        for name in _GROWING & self.filters.keys():
            self.filters[name] = _bounded(name, self.filters[name])
        self.filters["within_limits"] = self.finalize = _within_limits
        return self.from_string(_CheckEveryStep().visit(self.parse(template)).set_environment(self))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            _check_growth("format", left, right if isinstance(right, tuple) else [right])
        elif isinstance(left, int) and isinstance(right, int) and "*" in operator:
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > MAX_NUMBER_BITS:
                _refuse(f"makes a number of more than {MAX_NUMBER_BITS:,} bits")
        elif operator == "*" and (isinstance(left, Sequence) or isinstance(right, Sequence)):
            _check_size(_width(left) * _width(right))
        elif isinstance(left, Sequence) and isinstance(right, Sequence):
            # By length alone: templates build lists of messages an item at a time.
            _check_size((len(left) + len(right)) * (1 if isinstance(left, str) else _ITEM))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps str.format.
        name, owner = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        if name in _GROWING and isinstance(owner, str | bytes | int):
            args = tuple(map(_settled, args))
            given = [*args, *(x for key, x in kwargs.items() if not key.startswith("_"))]
            _check_growth(name, *((args[0], [owner]) if name == "join" else (owner, given)))
        return super().call(context, function, *args, **kwargs)

    def concat(self, pieces: Iterable[str]) -> str:
        """Join output. Jinja calls this for the whole template, and for each macro and block."""
        return "".join(_counted(pieces, least=0))


class _CheckEveryStep(NodeTransformer):
    """Rewrites a template so that it checks the limits in every loop and after every operation."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            # A loop's condition runs for every item, even those that it skips.
            node.test = self._checked(node.test or nodes.Const(True), node.lineno)
        elif isinstance(node, nodes.CallBlock) and isinstance(node.call, nodes.Filter):
            node.call = node.call.node  # Jinja needs the bare call here.
        elif isinstance(node, nodes.Concat):  # a ~ b is [a, b] | join, whose list can be measured.
            parts = self._checked(nodes.List(node.nodes), node.lineno)
            return nodes.Filter(parts, "join", [], [], None, None, lineno=node.lineno)
        elif isinstance(node, _MEASURED) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return self._checked(node, node.lineno)
        return node

    @staticmethod
    def _checked(value: nodes.Node, line: int) -> nodes.Filter:
        return nodes.Filter(value, "within_limits", [], [], None, None, lineno=line)


@jinja2.pass_context  # This stops Jinja from running the check once, while it compiles.
def _within_limits(context: Context, value: Any) -> Any:
    if time.thread_time() > _deadline.get():
        _refuse(f"ran for more than {MAX_SECONDS:g} seconds")
    if isinstance(value, GeneratorType):
        return _counted(value, least=_ITEM)
    _size(value)
    return value


def _counted(items: Iterable[Any], least: int) -> Iterator[Any]:
    size = 0
    for item in items:
        _check_size(size := size + max(_size(item), least))
        yield item


def _size(value: Any) -> int:
    """About how many characters `value` prints as, if that is within the limit."""
    if isinstance(value, (str, bytes)):
        return _check_size(len(value))
    size, unseen = 0, [value]
    while unseen:
        item = unseen.pop()
        if isinstance(item, Namespace):
            item = item._Namespace__attrs
        if isinstance(item, (list, tuple, dict, MappingView)):
            unseen += [*item, *item.values()] if isinstance(item, dict) else item  # type: ignore[arg-type]
            size += _ITEM * len(item)
        _check_size(size := size + (len(item) if isinstance(item, (str, bytes)) else 0))
    return max(size, _ITEM)


def _width(value: Any) -> int:
    return abs(value) if isinstance(value, int) else _size(value)


def _check_growth(name: str, subject: Any, given: Sequence[Any]) -> None:
    """Refuse a call if the places that it may fill, times its widest argument, pass the limit."""
    if not given:
        return
    places, widths = len(subject) if isinstance(subject, Sized) else 1, list(map(_width, given))
    if name == "replace":
        places, widths = str(subject).count(str(given[0])), widths[1:2]
    elif name.startswith("format"):
        pattern = str(subject)
        places = pattern.count("%") + pattern.count("{")
        if not re.search(r"%\S{0,12}\*|:\S{0,12}\{", pattern):  # No value is used as a width.
            widths = list(map(_size, given))
        widths += map(int, _FIELD_WIDTH.findall(pattern))
    elif name in ("indent", "expandtabs", "wordwrap", "tojson"):
        places = _size(subject) // _ITEM
    elif name not in ("join", "translate", "urlize"):
        places = 1
    _check_size(max(places, 1) * max(widths, default=0))


def _bounded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = int(hasattr(function, "jinja_pass_arg"))  # Some filters get Jinja's own state first.

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        args = (*args[:at], *map(_settled, args[at:]))
        _check_growth(name, args[at], [*args[at + 1 :], *kwargs.values()])
        return function(*args, **kwargs)

    return run


def _settled(value: Any) -> Any:
    """A list in place of an iterator, which can't be measured."""
    return list(value) if isinstance(value, Iterator) else value


def _check_size(size: int) -> int:
    if size > MAX_OUTPUT_CHARACTERS:
        _refuse(f"makes more than {MAX_OUTPUT_CHARACTERS:,} characters")
    return size


def _refuse(fault: str) -> NoReturn:
    raise ZeroPointError(
        f"The chat template {fault}, which is the limit. "
        "Unless the chat is huge, the template is faulty: correct or replace it."
    )
