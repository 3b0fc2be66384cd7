"""The tokenizer aborts the process when it lacks memory, so it never gets a huge text at once."""

import pytest

from tests.tiny import tiny_model
from zeropoint import ZeroPointError

CALLS = {
    "generate": lambda model, text: model.generate(text),
    "chat": lambda model, text: model.chat([{"role": "user", "content": text}]),
    "score": lambda model, text: model.score(text),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("model_type", "megabytes", "message"),
    [
        ("llama", 9, "pass the model's context"),
        ("llama", 20, "limit"),
        ("zeropoint", 19, "limit of 10 MB"),
    ],
)
def test_a_huge_prompt_is_refused(capped, call, model_type, megabytes, message):
    model, text = tiny_model(model_type), "a cat sat " * 100_000 * megabytes
    with capped(), pytest.raises(ZeroPointError, match=message):
        CALLS[call](model, text)
