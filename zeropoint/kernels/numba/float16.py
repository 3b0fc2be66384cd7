"""Reading float16 with the CPU's own instruction, which NumPy's cast doesn't use."""

import numpy as np

from zeropoint.kernels.numba.jit import FEATURES, TRIPLE, compiled
from zeropoint.kernels.numba.pool import in_numpy
from zeropoint.kernels.numba.simd import LANES, load, store
from zeropoint.kernels.numpy import float16 as reference

# On x86 without that instruction, LLVM would call a function that Numba doesn't link.
_HAS_FLOAT16 = "+f16c" in FEATURES or TRIPLE.startswith(("aarch64", "arm64"))


def is_loadable(stored: np.ndarray) -> bool:
    """Whether compiled code can `load` the rows of a cache's array."""
    return not stored.shape[-1] % LANES and (_HAS_FLOAT16 or stored.dtype != reference.FLOAT16)


def loadable(stored: np.ndarray) -> np.ndarray:
    """Numba has no float16, so `load` and `store` take its bits as int16."""
    return stored.view(np.int16) if stored.dtype == reference.FLOAT16 else stored


def widen_into(out: np.ndarray, stored: np.ndarray) -> None:
    if not is_loadable(stored):
        return in_numpy(reference.widen_into, out, stored)
    for head in np.ndindex(stored.shape[:-2]):  # Each is contiguous, though the whole may not be.
        _widen(out[head].ravel(), loadable(stored[head].ravel()))


@compiled
def _widen(out: np.ndarray, stored: np.ndarray) -> None:
    for at in range(0, len(out), LANES):
        store(out, at, load(stored, at))
