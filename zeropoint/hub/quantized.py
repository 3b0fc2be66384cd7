"""Quantized matrices in a safetensors file, laid out so that kernels can read them in place.

A matrix's codes are the tensor of its name, beside NAME.scales and any NAME.offsets. The file's
metadata gives the shape of each such matrix.
"""

import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.kernels.formats import Matrix, QuantizedMatrix

SHAPES_KEY = "zeropoint_quantized"
_DTYPES = {"I8": "int8", "U8": "uint8", "F16": "float16", "F32": "float32"}
_PARTS = {"codes": "", "scales": ".scales", "offsets": ".offsets"}
_CACHE_LINE = 64


def stored_arrays(tensors: Mapping[str, Matrix]) -> dict[str, np.ndarray]:
    """The tensors as a file holds them, in its order: all codes, then the wider numbers first.

    So every array is aligned, and those of matrices that are multiplied together lie end to end.
    """
    matrices = {name: x.arrays() for name, x in tensors.items() if isinstance(x, QuantizedMatrix)}
    arrays = [
        (name + ending, parts[part])
        for part, ending in _PARTS.items()
        for name, parts in matrices.items()
        if part in parts
    ]
    arrays += [(name, x) for name, x in tensors.items() if isinstance(x, np.ndarray)]
    return dict(sorted(arrays, key=lambda item: (item[0] not in matrices, -item[1].itemsize)))


def write_file(path: Path, tensors: Mapping[str, Matrix]) -> None:
    """The library's writer would sort the tensors by name, and align them to only 8 bytes."""
    shapes = {name: x.shape for name, x in tensors.items() if isinstance(x, QuantizedMatrix)}
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {SHAPES_KEY: json.dumps(shapes)}}
    arrays, end = stored_arrays(tensors), 0
    for name, array in arrays.items():
        place = end, (end := end + array.nbytes)
        header[name] = {
            "dtype": codes[array.dtype.name],
            "shape": array.shape,
            "data_offsets": place,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _CACHE_LINE)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for array in arrays.values():
            stream.write(np.ascontiguousarray(array).data)


def mapped_matrices(path: Path, where: str) -> dict[str, QuantizedMatrix]:
    """The quantized matrices of a file that safetensors has checked, as views of its pages."""
    with path.open("rb") as stream:
        # Copy on write: compiled code takes only writable arrays, though it never writes to these.
        content = np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    start = 8 + int.from_bytes(content[:8], "little")

    def array(name: str) -> np.ndarray:
        entry = header[name]
        at, shape = start + entry["data_offsets"][0], entry["shape"]
        dtype = np.dtype(_DTYPES[entry["dtype"]])
        return content[at : at + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)

    try:
        header = json.loads(content[8:start].tobytes())
        return {
            name: QuantizedMatrix.from_arrays(
                {part: array(name + end) for part, end in _PARTS.items() if name + end in header},
                (int(rows), int(columns)),
            )
            for name, (rows, columns) in json.loads(header["__metadata__"][SHAPES_KEY]).items()
        }
    except (
        AttributeError,
        ArithmeticError,
        KeyError,
        TypeError,
        ValueError,
        ZeroPointError,
    ) as error:
        raise ZeroPointError(
            f"The quantized weights of {where} are damaged ({error!s:.300}). Get a new copy."
        ) from error
