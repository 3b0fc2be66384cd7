"""Getting calls and reasoning back out of a reply."""

import pytest

from zeropoint.text.tools import Reply, parse_reply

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
    assert parse_reply(reply, tools=[{"name": "say"}]) == Reply(*parts)


def test_the_prompt_may_open_the_block():
    assert parse_reply("Hm</think>Yes", "assistant\n<think>\n") == Reply("Yes", "Hm", [])
