import pytest

from tests.models.bert.samples import REFERENCES
from tests.server.servers import chat_model, serving
from zeropoint import Bert


@pytest.fixture(scope="module")
def models():
    return {
        "me/chat": chat_model(),
        "embedder": Bert.from_pretrained(REFERENCES / "plain"),
        "reranker": Bert.from_pretrained(REFERENCES / "reranker"),
    }


@pytest.fixture(scope="module")
def client(models):
    with serving(models) as client:
        yield client
