"""Named arrays in safetensors files, sharded or not."""

import json
import math
import os
import re
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.hub import quantized
from zeropoint.hub.source import Source
from zeropoint.kernels.arrays import to_host
from zeropoint.kernels.formats import Matrix, QuantizedMatrix

MAX_SHARDS = 10_000
_PICKLES = (".bin", ".bin.index.json", ".pt", ".pth", ".ckpt", ".pkl")
_UNITS = {"B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_NUMPY_DTYPES = {
    "BOOL": "bool",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class TensorReader(Protocol):
    """A model's weights by their names in a checkpoint, whichever kind of file they are in.

    Those that are `quantized` are read as a `QuantizedMatrix`, which is always (outputs, inputs).
    """

    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, np.dtype]
    quantized: Collection[str]

    def read(self, name: str) -> Matrix: ...


class TensorFiles:
    """The tensors in `<stem>.safetensors` or its shards, which are downloaded if need be.

    Opening reads only the headers, for `shapes`, `dtypes` and `metadata`. The files stay open
    as long as this object lives, so a save that replaces them doesn't disturb it. A save
    between `open_source` and now is an error, so open the weights after the small files.
    """

    def __init__(self, source: Source, stem: str = "model") -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype] = {}
        self.metadata: dict[str, str] = {}
        self._source = source
        self._files: dict[str, tuple[str, Any]] = {}  # each tensor's file name and reader

        try:
            if source.has(file := f"{stem}.safetensors"):
                self._open(file)
            elif source.has(index := f"{stem}.safetensors.index.json"):
                self._open_shards(index)
            else:
                raise _no_tensors(source, file)
        finally:  # A save is also the true cause of a shard that went missing meanwhile.
            source.check_unchanged()

    def read(self, name: str) -> np.ndarray:
        """A new, writable array in the dtype that the tensor is stored in."""
        if name not in self._files:
            raise ZeroPointError(f"{self._source.name} has no tensor {name}.")
        file, reader = self._files[name]
        try:
            return reader.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise self._damaged(file, error) from error

    def _open(self, file: str) -> None:
        try:
            # Mapped pages would count towards the process's memory beside their copies.
            reader = safe_open(self._source.path(file), "np", backend="pread")
        except (SafetensorError, OSError) as error:
            raise self._damaged(file, error) from error
        self.metadata.update(reader.metadata() or {})
        for name in reader.offset_keys():
            if name in self._files:
                raise ZeroPointError(
                    f"{name} is in both {self._files[name][0]} and {file} in {self._source.name}. "
                    "The shards come from different saves: get a new copy."
                )
            header = reader.get_slice(name)
            self.shapes[name] = tuple(header.get_shape())
            self.dtypes[name] = _dtype(header.get_dtype(), f"{file} in {self._source.name}", name)
            self._files[name] = file, reader

    def _open_shards(self, index: str) -> None:
        weight_map = _read_index(self._source, index)
        for file in sorted(set(weight_map.values())):
            self._open(file)
        found = {(name, file) for name, (file, _) in self._files.items()}
        if wrong := sorted({name for name, _ in found ^ set(weight_map.items())}):
            raise ZeroPointError(
                f"{index} in {self._source.name} disagrees with its shards about "
                f"{listing(wrong)}. They come from different saves: get a new copy."
            )

    def _damaged(self, file: str, error: Exception) -> ZeroPointError:
        remedy = "Get a new copy."
        if self._source.repo_id:
            remedy = f"Fetch it again: hf download {self._source.repo_id} {file} --force-download"
        return ZeroPointError(
            f"{file} in {self._source.name} is truncated or damaged ({error!s:.200}). {remedy}"
        )


class WeightFiles:
    """The `TensorReader` of model.safetensors or its shards. Quantized matrices are mapped."""

    def __init__(self, source: Source) -> None:
        self._files = files = TensorFiles(source)
        self._matrices: dict[str, QuantizedMatrix] = {}
        try:
            for file, reader in dict(files._files.values()).items():
                if quantized.SHAPES_KEY in (reader.metadata() or {}):
                    where = f"{file} in {source.name}"
                    self._matrices |= quantized.mapped_matrices(source.path(file), where)
        finally:
            source.check_unchanged()
        parts = quantized.stored_arrays(self._matrices)
        self.quantized: Collection[str] = self._matrices.keys()
        self.shapes = {name: x for name, x in files.shapes.items() if name not in parts}
        self.dtypes = {name: files.dtypes[name] for name in self.shapes}
        for name, matrix in self._matrices.items():
            self.shapes[name], self.dtypes[name] = matrix.shape, matrix.dtype

    def read(self, name: str) -> Matrix:
        return self._matrices[name] if name in self._matrices else self._files.read(name)


def _read_index(source: Source, index: str) -> dict[str, str]:
    """The file of each tensor, all checked before the first is downloaded."""
    where = f"{index} in {source.name}"
    weight_map = (source.read_json(index) or {}).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ZeroPointError(f"{where} has no weight_map from tensors to files. Get a new copy.")
    for file in weight_map.values():
        if not isinstance(file, str) or not re.fullmatch(r"[^/\\:\0]+\.safetensors", file):
            raise ZeroPointError(
                f"{where} points to {file!r:.80}. A shard must be a .safetensors file in the "
                "same folder as its index."
            )
    files = sorted(set(weight_map.values()))
    if len(files) > MAX_SHARDS:
        raise ZeroPointError(f"{where} names {len(files)} shards; the limit is {MAX_SHARDS}.")
    if missing := [file for file in files if not source.has(file)]:
        raise ZeroPointError(f"{where} names missing shards: {listing(missing)}. Get a new copy.")
    return weight_map


def _no_tensors(source: Source, file: str) -> ZeroPointError:
    pickles = [name for name in source.files() if name.endswith(_PICKLES)]
    if pickles := [name for name in pickles if name != "training_args.bin"]:
        return ZeroPointError(
            f"{source.name} has no {file}, only pickled weights ({listing(pickles, 3)}). Opening "
            "a pickle can run code, so ZeroPoint never does. Convert them to safetensors, for "
            "instance by loading and saving the model with transformers."
        )
    return ZeroPointError(f"{source.name} has no {file}. Found there: {source.contents()}.")


def _dtype(code: str, where: str, name: str) -> np.dtype:
    if code == "BF16":
        import ml_dtypes  # Also what teaches safetensors to return this dtype.

        return np.dtype(ml_dtypes.bfloat16)
    if code not in _NUMPY_DTYPES:
        raise ZeroPointError(
            f"{where} stores {name} as {code}, which ZeroPoint can't read. Use a copy of the "
            "model in F32, F16 or BF16."
        )
    return np.dtype(_NUMPY_DTYPES[code])


def write_tensors(
    folder: str | PathLike[str],
    tensors: Mapping[str, Matrix],
    *,
    stem: str = "model",
    max_shard_size: str | int = "5GB",
) -> None:
    """Write `<stem>.safetensors`, or shards and their index, into a folder from `staged`.

    Equal tensors in the same order give equal bytes. One that is larger than `max_shard_size`
    gets a shard to itself.
    """
    arrays = {
        name: x if isinstance(x, QuantizedMatrix) else np.asarray(to_host(x))
        for name, x in tensors.items()
    }
    shards = _split(arrays, _byte_count(max_shard_size))
    if len(shards) == 1:
        _write_file(Path(folder, f"{stem}.safetensors"), shards[0])
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_file(Path(folder, file), shard)
        weight_map.update(dict.fromkeys(quantized.stored_arrays(shard), file))
    totals = {
        "total_parameters": sum(math.prod(array.shape) for array in arrays.values()),
        "total_size": sum(array.nbytes for array in arrays.values()),
    }
    index = json.dumps({"metadata": totals, "weight_map": weight_map}, indent=2, sort_keys=True)
    Path(folder, f"{stem}.safetensors.index.json").write_bytes(f"{index}\n".encode())


def _byte_count(size: str | int) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?B)?", str(size).upper())
    if not match or float(match[1]) == 0:
        raise ZeroPointError(
            f'max_shard_size must be a number of bytes or a size like "500MB", not {size!r}.'
        )
    return float(match[1]) * _UNITS[match[2] or "B"]


def _split(arrays: dict[str, Matrix], limit: float) -> list[dict[str, Matrix]]:
    shards: list[dict[str, Matrix]] = [{}]
    size = 0
    for name, array in arrays.items():
        if shards[-1] and size + array.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = array
        size += array.nbytes
    return shards


def _write_file(path: Path, arrays: dict[str, Matrix]) -> None:
    if any(isinstance(array, QuantizedMatrix) for array in arrays.values()):
        return quantized.write_file(path, arrays)
    # The writer ignores strides, and orders metadata at random if there are several keys.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    # Its file is private to the user. An empty one shows the mode that the umask allows.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(contiguous, path, metadata={"format": "pt"})
    except SafetensorError as error:
        if found := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from error
        raise ZeroPointError(f"Could not write {path.name}: {error}.") from error
    path.chmod(mode)
