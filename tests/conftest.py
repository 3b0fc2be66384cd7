import pytest

from tests.tiny import tiny_model
from zeropoint.base.optional import is_installed
from zeropoint.kernels.dispatch import using_backend

pytest_plugins = ["tests.loopback_hub"]


@pytest.fixture(params=["numpy", "numba"])
def backend(request):
    """Run the test once on each backend."""
    if not is_installed(request.param):
        pytest.skip("needs the `fast` extra")
    with using_backend(request.param):
        yield request.param


@pytest.fixture
def base(tmp_path):
    """The folder of a tiny Llama with a tokenizer and a chat template."""
    tiny_model().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.fixture
def machine_code(monkeypatch):
    """The files whose compiled code has been called, since this list was cleared."""
    pytest.importorskip("numba")
    from zeropoint.kernels.numba import gemm, jit, pool

    files, call, pack = [], jit.compiled.__call__, pool.pack

    def noting(method):
        def noted(kernel, *arguments):
            if (file := kernel.name.split(".")[-2]) != "pool":  # Its workers may wake at any time.
                files.append(file)
            return method(kernel, *arguments)

        return noted

    monkeypatch.setattr(jit.compiled, "__call__", noting(call))
    monkeypatch.setattr(pool, "pack", noting(pack))
    monkeypatch.setattr(gemm, "SUITS_THIS_CPU", True)  # Right on any CPU, and quicker on some.
    return files
