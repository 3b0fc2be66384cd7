"""Getting calls and reasoning back out of a reply."""

import pytest

from tests.text.small_tokenizers import chatty
from zeropoint.text.tools import Parts, parse_reply

CALL = {"name": "say", "arguments": {"words": "</tool_call>"}}
JSON = '{"name": "say", "arguments": {"words": "</tool_call>"}}'
BROKEN = '<tool_call>{"name": "say", "arg</tool_call>'


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        (" Plain. ", (" Plain. ", None, [])),
        (f"So:\n<tool_call>{JSON}</tool_call>\n<tool_call>\n{JSON}\n", ("So:", None, [CALL, CALL])),
        (f"{BROKEN} <tool_call>{JSON}</tool_call>", (BROKEN, None, [CALL])),
        (JSON.replace("arguments", "parameters"), ("", None, [CALL])),
        (f"[TOOL_CALLS] [{JSON}]", ("", None, [CALL])),
        ('{"name": "Ann"}', ('{"name": "Ann"}', None, [])),
        ("<think>\nHm\n</think>\n\nYes", ("Yes", "Hm", [])),
        ("<think>\n\n</think>\n\nYes", ("Yes", None, [])),
        (f"<think><tool_call>{JSON}", ("", f"<tool_call>{JSON}", [])),
        ("Write </think> to close.", ("Write </think> to close.", None, [])),
        pytest.param("[" * 9999, ("[" * 9999, None, []), id="deep"),
    ],
)
def test_parts(reply, parts):
    assert parse_reply(reply, tools=[{"name": "say"}]) == Parts(*parts)


def test_the_prompt_may_open_the_block():
    assert parse_reply("Hm</think>Yes", "assistant\n<think>\n") == Parts("Yes", "Hm", [])


@pytest.mark.parametrize(
    ("form", "is_named"),
    [("{{ f | tojson }}", False), ("<function={{ f.name }}>{{ f.arguments | tojson }}", True)],
)
def test_calls_that_cant_be_parsed_are_named(form, is_named, caplog):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for f in m.tool_calls or [] %}{% set f = f.function %}" + form + "{% endfor %}\n"
        "{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    chat = [{"role": "user", "content": "Hi"}]
    chatty(template=template).chat_prompts([chat], [{"name": "say"}], None, None)
    assert ("aren't JSON" in caplog.text) == is_named
