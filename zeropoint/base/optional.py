"""Packages that only an extra installs. They load on first use."""

import importlib
import importlib.util
from types import ModuleType

from zeropoint.base.errors import ZeroPointError

_EXTRAS = {"numba": "fast", "matplotlib": "plot", "mpi4py": "mpi", "gguf": "gguf"}
_EXTRAS |= {"pyarrow": "parquet", "starlette": "serve", "uvicorn": "serve"}
_EXTRAS |= {"llguidance": "constraints"}


def is_installed(package: str) -> bool:
    """Whether `package` can be found, without the cost of importing it."""
    return importlib.util.find_spec(package) is not None


def require(module: str, purpose: str) -> ModuleType:
    """Import `module`, or raise an error that names the extra which `purpose` needs."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        extra = _EXTRAS[package]
        raise ZeroPointError(
            f"{purpose} needs {package}, which did not load ({error}). Install the `{extra}` "
            f'extra: in a clone of ZeroPoint, pip install ".[{extra}]".'
        ) from error
