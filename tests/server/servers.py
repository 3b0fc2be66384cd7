"""Servers of tiny models, in a thread of the test's process."""

import threading
import time
from contextlib import contextmanager

import openai
import pytest

from tests.text.small_tokenizers import chatty
from zeropoint import ZeroPoint
from zeropoint.server.app import listen, new_server
from zeropoint.server.guards import Access
from zeropoint.server.models import Models


def chat_model():
    """A random model whose tokens can spell any text."""
    tokenizer = chatty()
    config = {
        "model_type": "llama",
        "vocab_size": tokenizer.vocab_size,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 100_000,
        "initializer_range": 0.2,
    }
    return ZeroPoint.from_config(config, tokenizer=tokenizer)


@contextmanager
def serving(models, max_queue=64, **access):
    """The official client of a server on a free port of loopback."""
    server = new_server(Models(models), Access(**access), max_queue)
    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        key = access.get("api_key", "none")
        try:
            with openai.OpenAI(base_url=url, api_key=key, max_retries=0) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def wait_until(condition):
    """The limit only turns a hang into a failure."""
    for _ in range(30_000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("It never came about.")
