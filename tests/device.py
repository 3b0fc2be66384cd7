"""A stand-in for an array on a GPU. NumPy does its arithmetic, under the limits of CuPy 14.

It mixes with scalars, and takes the host's arrays and lists as indices. Any other use beside a host
array raises a TypeError, and so does `np.asarray`. A reduction gives an array with no axes.
"""

import numpy as np

from zeropoint import Tensor

_SCALARS = int, float, np.generic
_METHODS = {"all", "any", "argmax", "argmin", "astype", "copy", "cumsum", "max", "mean", "min"}
_METHODS |= {"ravel", "repeat", "reshape", "sum", "swapaxes", "transpose", "var"}
_UPLOADS = np.array, np.asarray  # with `like=`, and the only calls that take a host array
_LACKING = {np.vecdot, np.maximum.reduce, np.minimum.reduce}


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    __slots__ = ("__weakref__", "_values")

    def __init__(self, values):
        self._values = np.asarray(values)

    def get(self):
        return self._values.copy()

    def __dlpack_device__(self):
        return 2, 0

    def __array__(self, dtype=None, copy=None):
        raise TypeError("An array on the device is not converted implicitly.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        call = ufunc if method == "__call__" else getattr(ufunc, method)
        operands = (*inputs, *options.get("out", ()))
        if not all(isinstance(x, (DeviceArray, np.ndarray, *_SCALARS)) for x in operands):
            return NotImplemented
        if call in _LACKING or "where" in options:
            return NotImplemented
        result = _run(call, inputs, options)
        return options["out"][0] if "out" in options else result

    def __array_function__(self, function, kinds, args, options):
        if not all(issubclass(kind, DeviceArray | np.ndarray) for kind in kinds):
            return NotImplemented
        if function in _UPLOADS and not isinstance(args[0], DeviceArray):
            return DeviceArray(function(*args, **options).copy())
        result = _run(function, args, options)
        is_same = function is np.asarray and result._values is args[0]._values
        return args[0] if is_same else result

    def __getattr__(self, name):
        if name in ("dtype", "item", "nbytes", "ndim", "shape", "size", "tolist"):
            return getattr(self._values, name)
        if name in ("T", "mT"):
            return DeviceArray(getattr(self._values, name))
        if name in _METHODS:
            return lambda *args, **options: _run(getattr(self._values, name), args, options)
        raise AttributeError(name)

    def __getitem__(self, index):
        return DeviceArray(self._values[_index(index)])

    def __setitem__(self, index, values):
        if not isinstance(values, (DeviceArray, *_SCALARS)):
            raise TypeError("Values on the host can't be assigned to an array on the device.")
        self._values[_index(index)] = _unwrapped(values)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return map(DeviceArray, self._values)

    def __bool__(self):
        return bool(self._values)

    def __int__(self):
        return int(self._values)

    def __float__(self):
        return float(self._values)


def _run(function, args, options):
    if lacking := options.keys() & {"device", "initial"}:  # `np.ones(like=x)` passes the first.
        raise TypeError(f"No function on the device takes {lacking}.")
    return _wrapped(function(*_unwrapped(args), **{k: _unwrapped(x) for k, x in options.items()}))


def _unwrapped(value):
    if isinstance(value, np.ndarray):
        raise TypeError("An array on the host doesn't mix with one on the device.")
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_unwrapped, value))
    return value._values if isinstance(value, DeviceArray) else value


def _wrapped(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_wrapped, value))
    return DeviceArray(value) if isinstance(value, np.ndarray | np.generic) else value


def _index(index):
    if isinstance(index, tuple):
        return tuple(map(_index, index))
    return index._values if isinstance(index, DeviceArray) else index


def moved(module):
    """`module`, with its weights and its other tensors on the stand-in."""
    attributes = [x for _, part in module.named_modules() for x in vars(part).values()]
    for tensor in [*module.parameters(), *attributes]:
        if isinstance(tensor, Tensor) and isinstance(tensor.data, np.ndarray):
            tensor.data = DeviceArray(tensor.data.copy())
    return module
