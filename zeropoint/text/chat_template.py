"""Rendering a repo's chat template in Jinja's sandbox, to the same text as transformers."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SecurityError
from jinja2.utils import Namespace

from zeropoint.base.errors import ZeroPointError
from zeropoint.text.messages import REASONING_KEYS
from zeropoint.text.template_limits import LimitedSandbox, start_clock


@dataclass
class Clock:
    """The time that `strftime_now` gives, and whether a template has asked for it."""

    now: datetime
    was_read: bool = False


_clock: ContextVar[Clock | None] = ContextVar("clock", default=None)


@contextmanager
def fixed_date(now: datetime) -> Iterator[Clock]:
    """In this block, templates take `now` for the date and time."""
    token = _clock.set(clock := Clock(now))
    try:
        yield clock
    finally:
        _clock.reset(token)


def render_chat_template(
    template: str, messages: Sequence[Mapping[str, Any]], /, **variables: Any
) -> str:
    """The text that `template` makes of `messages`, which are in the normal form."""
    messages = [  # Templates differ in their name for the reasoning.
        {**m, **dict.fromkeys(REASONING_KEYS, m["reasoning_content"])}
        if "reasoning_content" in m
        else m
        for m in messages
    ]
    variables = {"tools": None, "documents": None, **variables, "messages": messages}
    start_clock()
    try:
        return _compile(template).render(variables)
    except ZeroPointError:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise ZeroPointError(
            f"The chat template is not valid Jinja at line {error.lineno}: {error.message} "
            "Correct chat_template.jinja, or chat_template in tokenizer_config.json."
        ) from error
    except Exception as error:  # A template is a program, and can fail in any of Python's ways.
        raise ZeroPointError(
            f"The chat template failed on these messages ({type(error).__name__}: {error}). "
            "Check that they have the roles and fields that this model expects."
        ) from error


@lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    """With the settings of transformers."""
    sandbox = LimitedSandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
    )
    sandbox.filters.update(tojson=_to_json)
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    sandbox.globals.update(namespace=_PublicNamespace, dict=_dict)
    return sandbox.compile_limited(template)


class _PublicNamespace(Namespace):
    """Like that of transformers, it takes no name that could shadow Python's own attributes."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a name in a namespace can't start with _, as {name!r} does")
        super().__setitem__(name, value)


def _dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    """`dict` as a function, so that a template can't reach the methods of the class."""
    return dict(*args, **kwargs)


_dict.fromkeys = dict.fromkeys  # type: ignore[attr-defined]


class _GenerationBlock(Extension):
    """`{% generation %}...{% endgeneration %}` marks the assistant's words and prints them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which would change the prompt."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise ZeroPointError(f"The model's chat template refuses these messages: {message}")


def _strftime_now(pattern: str) -> str:
    clock = _clock.get() or Clock(datetime.now())
    clock.was_read = True
    return clock.now.strftime(pattern)
