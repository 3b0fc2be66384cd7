"""The metadata and the tensors of a GGUF file, read and written through the `gguf` package."""

import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.optional import require
from zeropoint.base.settings import MAX_VALUES
from zeropoint.gguf import blocks
from zeropoint.kernels.formats import BFLOAT16, DTYPES, Matrix, QuantizedMatrix, quantize

if TYPE_CHECKING:
    import gguf
else:
    gguf = require("gguf", "Reading or writing GGUF")

_Value = gguf.GGUFValueType
_FLOATS = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": BFLOAT16}
_VALUE_TYPES = {bool: _Value.BOOL, int: _Value.UINT32, np.int32: _Value.INT32}
_VALUE_TYPES |= {float: _Value.FLOAT32, str: _Value.STRING, list: _Value.ARRAY}
_LENGTH = struct.Struct("<Q")
_MOST_ENTRIES = 50_000  # of the tensors, and of the keys


class StoredTensor(NamedTuple):
    """Where a tensor is in a file. `kind` is its type, such as "Q4_K"."""

    kind: str
    shape: tuple[int, ...]
    offset: int = 0

    @property
    def nbytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.kind]]
        return math.prod(self.shape) // weights * size

    @property
    def is_quantized(self) -> bool:
        """Whether it is read as a `QuantizedMatrix`."""
        return self.kind in blocks.BLOCK_TYPES and len(self.shape) == 2

    @property
    def dtype(self) -> np.dtype:
        """That of what `read` gives."""
        if self.is_quantized:
            return DTYPES[f"int{blocks.BLOCK_TYPES[self.kind].bits}"]
        return _FLOATS.get(self.kind, np.dtype(np.float32))

    @property
    def is_widened(self) -> bool:
        """Whether it is quantized in a way that a `QuantizedMatrix` can't hold."""
        return self.kind not in _FLOATS and not self.is_quantized

    def split(self, rows: int) -> tuple["StoredTensor", "StoredTensor"]:
        """The first `rows` rows, and the others."""
        first = self._replace(shape=(min(rows, self.shape[0]), *self.shape[1:]))
        rest = (self.shape[0] - first.shape[0], *self.shape[1:])
        return first, StoredTensor(self.kind, rest, self.offset + first.nbytes)

    def read(self, stream: BinaryIO) -> Matrix:
        stream.seek(self.offset)
        data = np.fromfile(stream, np.uint8, self.nbytes).reshape(*self.shape[:-1], -1)
        if self.kind in _FLOATS:
            return data.view(self.dtype)
        kind = gguf.GGMLQuantizationType[self.kind]
        if self.is_widened:
            return gguf.dequantize(data, kind)
        return blocks.decode(data, self.kind, gguf.GGML_QUANT_SIZES[kind][1])


class _Reader(gguf.GGUFReader):
    """The package's reader, which here notices the file's end, and reads a vocabulary quickly."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError(f"it ends after {len(self.data):,} bytes, and its header calls for more")
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != _Value.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = _Value(self._get(orig_offs, np.uint32)[0])
        count, at = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if count > MAX_VALUES or kind == _Value.ARRAY:
            raise ValueError(f"it has an array of arrays, or of more than {MAX_VALUES:,} values")
        if kind != _Value.STRING:
            numbers = self._get(at, self.gguf_scalar_to_np[kind], count)
            return 12 + numbers.nbytes, [numbers], [0], [_Value.ARRAY, kind]
        data, texts = self.data.data, []
        for _ in range(count):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0]
            texts.append(data[start:at])
        return at - orig_offs, [texts], [0], [_Value.ARRAY, kind]


def read_header(path: Path, where: str) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The metadata and the tensors of a file, if it is whole."""
    try:
        with path.open("rb") as stream:
            start = stream.read(24)
        if not b"GGUF".startswith(start[:4]):
            raise ZeroPointError(f"{where} is not a GGUF file: it doesn't begin as one does.")
        version, *counts = struct.unpack("<4xIQQ", start)
        if version not in (2, 3):
            raise ZeroPointError(
                f"{where} is in GGUF version {version}. ZeroPoint reads little-endian files of "
                "versions 2 and 3."
            )
        if max(counts) > _MOST_ENTRIES:
            raise ValueError(f"it claims more than {_MOST_ENTRIES:,} tensors or keys")
        reader = _Reader(path)
        metadata = {key: _value_of(field) for key, field in reader.fields.items()}
    except OSError as error:
        raise ZeroPointError(f"Can't read {where}: {error.strerror}.") from error
    except (EOFError, KeyError, OverflowError, ValueError, struct.error) as error:
        if found := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise _unknown_type(where, f"number {found[1]}") from error
        cause = "it ends inside its header" if isinstance(error, struct.error) else error
        raise ZeroPointError(
            f"{where} is truncated or damaged ({cause!s:.200}). Get a new copy."
        ) from error
    tensors = {tensor.name: _stored(tensor, where) for tensor in reader.tensors}
    _check_places(tensors, int(reader.data_offset), int(reader.alignment), where)
    return metadata, tensors


def _check_places(tensors: dict[str, StoredTensor], at: int, alignment: int, where: str) -> None:
    """Tensors lie end to end, as llama.cpp demands. A damaged offset or type breaks that."""
    for name in sorted(tensors, key=lambda name: tensors[name].offset):
        if tensors[name].offset != at:
            raise ZeroPointError(
                f"{where} is damaged: {name:.80} begins at byte {tensors[name].offset:,}, and "
                f"should at {at:,}. Get a new copy."
            )
        at += gguf.GGUFWriter.ggml_pad(tensors[name].nbytes, alignment)


def _value_of(field: gguf.ReaderField) -> Any:
    if field.types == [_Value.ARRAY, _Value.STRING]:
        return [str(text, "utf-8") for text in field.parts[-1]]
    if field.types == [_Value.FLOAT32]:
        return float(str(field.parts[-1][0]))  # 1e-05, and not 9.999999747e-06
    return field.parts[-1].tolist() if field.types[0] == _Value.ARRAY else field.contents()


def _stored(tensor: gguf.ReaderTensor, where: str) -> StoredTensor:
    kind = tensor.tensor_type
    if not (tensor.n_bytes and len(tensor.shape)):
        raise ZeroPointError(f"{where} is damaged: {tensor.name:.80} is empty. Get a new copy.")
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        raise _unknown_type(where, f"{kind.name} ({tensor.name:.80})") from None
    return StoredTensor(kind.name, tuple(tensor.shape.tolist()[::-1]), tensor.data_offset)


def _unknown_type(where: str, kind: str) -> ZeroPointError:
    return ZeroPointError(
        f"{where} has a tensor of an unknown type, {kind}. Use a file in F16, BF16, Q8_0, Q4_0 or "
        "a K mix such as Q4_K_M."
    )


def write_file(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Sequence[tuple[str, StoredTensor, Callable[[], Matrix]]],
) -> None:
    """Write a file. Each tensor's values are asked for in turn, so one is held at a time."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    for name, stored, _ in tensors:
        kind = gguf.GGMLQuantizationType[stored.kind]
        writer.add_tensor_info(name, stored.shape, np.dtype(np.float32), stored.nbytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as stream:  # The writer uses NumPy's tofile, which can miss a full disk.
        writer.write_padding(stream, stream.tell())
        for name, stored, values in tensors:
            written = stream.write(_encoded(name, values(), stored.kind).ravel().data)
            assert written == stored.nbytes
            writer.write_padding(stream, written)


def _encoded(name: str, values: Matrix, kind: str) -> np.ndarray:
    """`values` as `kind`. They are rounded unless they are on its grid already."""
    own = blocks.own_type(values) if isinstance(values, QuantizedMatrix) else None
    if isinstance(values, QuantizedMatrix) and own and kind in (own, "Q8_0"):
        return blocks.encode(values, kind)
    values = np.asarray(values, np.float32, order="C")
    limit = np.finfo(np.float32 if kind == "F32" else np.float16).max
    if not -limit <= values.min() <= values.max() <= limit:
        raise ZeroPointError(f"{name} has values that are NaN or too large for {kind}.")
    if kind == "Q4_0":
        return _encoded(name, quantize(values, DTYPES["int4"]), kind)
    return gguf.quantize(values, gguf.GGMLQuantizationType[kind])
