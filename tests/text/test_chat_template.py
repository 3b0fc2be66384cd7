import pytest

from tests.text.small_tokenizers import chatty
from zeropoint.base.errors import ZeroPointError
from zeropoint.text import template_limits
from zeropoint.text.chat_template import render_chat_template

MESSAGES = [{"role": "user", "content": "<Hi> & {{ x }}"}, {"role": "assistant", "content": "é"}]
RENDERINGS = [
    ("{{ messages[0].content }}\n", "<Hi> & {{ x }}"),
    (
        '  {% if true %}\n  {{ {"k": "<é>", "a": 1} | tojson }}\n  {% endif %}\n',
        '  {"k": "<é>", "a": 1}\n',
    ),
    ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
    ("{% for m in messages %}{{ m.role }}{% break %}{% endfor %}", "user"),
    ("{% for m in messages %}{{ loop.last }}{{ loop.length }}{% endfor %}", "False2True2"),
    ("{% for m in messages if m.role == 'x' %}a{% else %}none{% endfor %}", "none"),
    ("{% generation %}\n{{ messages[1].content }}{% endgeneration %}\n!", "é!"),
    ("{% set n = namespace(a=2) %}{% set n.a = n.a * 3 ** 2 % 10 %}{{ n.a ~ '-' * 2 }}", "8--"),
    ("{% macro m() %}[{{ caller() }}]{% endmacro %}{% call m() %}a{% endcall %}", "[a]"),
    ("{% filter upper | trim %} b {% endfilter %}{% set x | upper %}c{% endset %}{{ x }}", "BC"),
    ("{{ tools is none }} {{ missing is defined }} {{ strftime_now('%%') }}", "True False %"),
    (
        "{{ 'on: 20240101 %-2s|' % 'a' }}{{ '{{\"n\": 9999999999}}{0:>2}'.format(1) }}",
        'on: 20240101 a |{"n": 9999999999} 1',
    ),
    (
        "{{ [1, 2] | reverse | join(',') }}{{ '-'.join(messages | map(attribute='role')) }}",
        "2,1user-assistant",
    ),
    (
        "{{ 1 ~ missing ~ none ~ [2] }}{% for k, v in {'a': 1}.items() %}{{ (k, v) }}{% endfor %}",
        "1None[2]('a', 1)",
    ),
    ("{{ 'a\nb' | indent(1) | replace('a', 'c') | center(6) }}{{ 1.26 | round(1) }}", " c\n b 1.3"),
]


@pytest.mark.parametrize(("template", "expected"), RENDERINGS)
def test_rendering(template, expected):
    assert render_chat_template(template, MESSAGES) == expected


def test_templates_see_special_tokens_and_keywords():
    tokenizer = chatty(template="{{ eos_token }} {{ add_generation_prompt }} {{ thinking }}")
    assert tokenizer.render_chat(MESSAGES, thinking="no") == "<|endoftext|> True no"


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hi", "list of one or more"),
        ([], "list of one or more"),
        (MESSAGES[0], "list of one or more"),
        (["Hi"], "message 1 must have"),
        ([*MESSAGES, {"content": "Hi"}], "message 3 must have"),
        ([{"role": "user", "text": "Hi"}], 'message 1 must have a "role" and "content"'),
        ([{"role": "user", "content": {"a": 3}}], "content of message 1 must be a string"),
    ],
)
def test_malformed_messages(messages, message):
    with pytest.raises(ZeroPointError, match=message):
        chatty().render_chat(messages)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("a\n{% for m in messages %}", "not valid Jinja at line 2"),
        ("{{ raise_exception('No system role') }}", "refuses these messages: No system role"),
        ("{{ messages[0].name + 'x' }}", "UndefinedError"),
        ("{{ messages.pop() }}", "SecurityError"),
        ("{{ namespace(_x=1) }}", "SecurityError.*'_x'"),
        ("{% set n = namespace() %}{% set n._x = 1 %}", "SecurityError.*'_x'"),
        ("{{ dict.update({}, a=1) }}", "UndefinedError"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "RecursionError"),
        pytest.param("x" * 200_001, "longer than 200,000", id="long"),
        ("{{ 'x' * 10 ** 12 }}", "more than 20,000,000 characters"),
        ("{{ 9 ** 99999999 }}", "more than 10,000 bits"),
        ("{% set s = 'x' * 9999 %}{% for _ in range(9999) %}{{ s }}{% endfor %}", "20,000,000"),
        (
            "{% set n = namespace(s='x') %}{% for _ in range(26) %}{% set n.s = n.s ~ n.s %}"
            "{% endfor %}",
            "20,000,000",
        ),
    ],
)
def test_faulty_templates(template, message):
    with pytest.raises(ZeroPointError, match=message):
        render_chat_template(template, MESSAGES)


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
    ],
)
def test_endless_silent_work_is_stopped(monkeypatch, template):
    monkeypatch.setattr(template_limits, "MAX_SECONDS", 0.05)
    with pytest.raises(ZeroPointError, match="ran for more than"):
        render_chat_template(template, MESSAGES)


@pytest.mark.peers
@pytest.mark.parametrize(("template", "expected"), RENDERINGS)
def test_transformers_renders_the_same(template, expected):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(tokenizer_object=chatty().backend, chat_template=template)
    assert theirs.apply_chat_template(MESSAGES, tokenize=False) == expected
