"""Arrays that lie on a device, and the copies to and from the host.

NumPy is the namespace of every array: through `__array_ufunc__` and `__array_function__`, a call
goes to the library of its arguments, and `like=` makes a new array where another one is. An array
on a device must have those two, a `__dlpack_device__`, and a `get` that copies it to the host.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

_HOST = 1  # DLPack's number for the CPU


def on_device(values: Any) -> bool:
    """Whether this is an array that NumPy can pass calls to, and can't read."""
    return (
        type(values) is not np.ndarray
        and hasattr(values, "__dlpack_device__")
        and hasattr(values, "__array_function__")
        and values.__dlpack_device__()[0] != _HOST
    )


def is_ndarray(values: Any) -> bool:
    """Whether this is an array, on the host or on a device."""
    return isinstance(values, np.ndarray) or on_device(values)


def asarray(values: Any, dtype: DTypeLike | None = None, order: Any = None) -> np.ndarray:
    """`np.asarray`, but an array on a device stays there."""
    if type(values) is np.ndarray or not on_device(values):
        return np.asarray(values, dtype, order)
    return np.asarray(values, dtype, order, like=values)


def beside(values: Any, other: Any) -> Any:
    """`values` on the device of `other`. If that has none, they are returned as they are."""
    return np.asarray(values, like=other) if on_device(other) else values


def to_host(values: Any) -> Any:
    """A NumPy copy of an array on a device. Anything else is returned as it is."""
    return values.get() if on_device(values) else values


def vecdot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`np.vecdot`, which a device's library may lack."""
    return np.vecdot(a, b) if isinstance(a, np.ndarray) else (a * b).sum(axis=-1)
