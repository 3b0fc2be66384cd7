import pytest

from tests.gguf.samples import exportable
from zeropoint.api.export import export
from zeropoint.kernels.dispatch import using_backend


@pytest.fixture(autouse=True)
def without_compiling():
    with using_backend("numpy"):
        yield


@pytest.fixture
def file(tmp_path):
    """A tiny Llama in F16, with a tokenizer and a chat template."""
    export(exportable(), tmp_path / "tiny.gguf")
    return tmp_path / "tiny.gguf"
