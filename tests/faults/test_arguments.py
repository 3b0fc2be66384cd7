"""An argument of the wrong type is refused by name."""

from pathlib import Path

import numpy as np
import pytest

from tests.tiny import tiny_model
from zeropoint import ZeroPoint, ZeroPointError

CHAT = [{"role": "user", "content": "Hi"}]
LOADING = ["revision", "subfolder", "token", "cache_dir", "local_files_only", "dtype", "num_slots"]


@pytest.mark.parametrize("value", [1.5, b"x", [2], {"a": 1}, np.arange(3), object()], ids=type)
def test_no_wrong_type_gives_a_raw_error(hub, value):
    model = tiny_model()
    for call in (
        model.generate,
        model.stream,
        model.chat,
        model.score,
        model.save_pretrained,
        model.push_to_hub,
        ZeroPoint.from_pretrained,
    ):
        with pytest.raises(ZeroPointError):
            call(value)
    for name in (
        "max_new_tokens",
        "do_sample",
        "top_p",
        "stop",
        "seed",
        "stream",
        "cache",
        "cache_dtype",
    ):
        with pytest.raises(ZeroPointError, match=name):
            model.chat(CHAT, **{name: value})
    hub.add_repo("me/slots", {"config.json": b'{"model_type": "zeropoint"}'})
    for name in LOADING:
        with pytest.raises(ZeroPointError, match=name):
            ZeroPoint.from_pretrained("me/slots", **{name: value})


def test_a_subfolder_may_be_a_path(base):
    assert ZeroPoint.from_pretrained(base.parent, subfolder=Path(base.name)).tokenizer


@pytest.mark.parametrize(("path", "message"), [("~no-such-user/x", "home"), ("a\0b", "zero byte")])
def test_an_impossible_path(path, message):
    with pytest.raises(ZeroPointError, match=message):
        tiny_model().save_pretrained(path)
