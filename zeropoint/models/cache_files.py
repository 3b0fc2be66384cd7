"""A cache as one safetensors file.

The tensors are `tokens.ROW`, `layers.INDEX.NAME` and `snapshots.ROW.LENGTH.INDEX.NAME`. The
metadata has a header in JSON, with the format, the model that wrote the cache and each tensor's
checksum, and the CRC-32 of that header.
"""

import json
import zlib
from array import array
from collections.abc import Mapping, Sequence
from numbers import Real
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.hub.folders import checked_path, staged_file
from zeropoint.hub.layout import FORMAT_KEY, check_format
from zeropoint.kernels.arrays import beside, is_ndarray, to_host

FORMAT = 2
_KEY, _CRC_KEY = "zeropoint_cache", "zeropoint_cache_crc32"


class Origin(NamedTuple):
    """The model that a cache belongs to: the fingerprint of its weights, and its config."""

    weights: str
    config: Mapping[str, Any]


def write(
    path: str | PathLike[str],
    origin: Origin | None,
    dtype: str,
    notes: Mapping[str, Any],
    tokens: Sequence[array],
    layers: Sequence[object],
    snapshots: Sequence[Sequence[tuple[int, Mapping[int, object]]]],
) -> None:
    """`snapshots` has, for each row, lengths with the states of some layers then."""
    tensors = {f"tokens.{row}": np.array(ids, np.int32) for row, ids in enumerate(tokens)}
    states = {f"layers.{index}": layer for index, layer in enumerate(layers)}
    for row, kept in enumerate(snapshots):
        for length, held in kept:
            states |= {f"snapshots.{row}.{length}.{index}": x for index, x in held.items()}
    for prefix, state in states.items():
        for name, _, _, values in _leaves(prefix, state):
            tensors[name] = np.asarray(to_host(values), order="C")
    header = {
        FORMAT_KEY: FORMAT,
        "dtype": dtype,
        "notes": notes,
        "origin": origin and origin._asdict(),
        "snapshots": [[length for length, _ in kept] for kept in snapshots],
        "checksums": {name: _checksum(values) for name, values in tensors.items()},
    }
    text = json.dumps(header, sort_keys=True)
    with staged_file(path) as staging:
        try:
            save_file(tensors, staging, {_KEY: text, _CRC_KEY: str(zlib.crc32(text.encode()))})
        except SafetensorError as error:
            raise OSError(str(error)) from error


class CacheFile:
    """An open file. `tokens` and the lengths of the `snapshots` are lists with one for each row."""

    def __init__(self, path: str | PathLike[str]) -> None:
        checks.instance("The cache's path", path, str | PathLike, "a path")
        self.path = checked_path(path)
        if not self.path.is_file():
            raise ZeroPointError(f"There is no file {path}. Give one that cache.save wrote.")
        try:
            self._reader = safe_open(self.path, "np", backend="pread")
        except (SafetensorError, OSError) as error:
            raise self._damaged(error) from error
        metadata = self._reader.metadata() or {}
        if (text := metadata.get(_KEY)) is None:
            raise ZeroPointError(f"{path} holds tensors, but not a cache that cache.save wrote.")
        if str(zlib.crc32(text.encode())) != metadata.get(_CRC_KEY):
            raise self._damaged("its header is not as it was written")
        try:
            check_format(header := json.loads(text), str(path))
            self.dtype, self._checksums = header["dtype"], dict(header["checksums"])
            origin, self.notes = header["origin"], dict(header["notes"])
            self.origin = origin and Origin(str(origin["weights"]), dict(origin["config"]))
            self.snapshots = [[int(length) for length in row] for row in header["snapshots"]]
            rows = range(len(self.snapshots))
            self.tokens = [array("i", self._read(f"tokens.{row}").tolist()) for row in rows]
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise self._damaged(f"its header can't be read: {error!r}") from error
        if not self.tokens or self.dtype not in ("float32", "float16"):
            raise self._damaged("its header makes no sense")

    def fill(self, prefix: str, state: object, is_users: bool) -> None:
        """Give `state` its saved values. Only a user's own may change the shapes of its arrays."""
        for name, holder, attribute, old in _leaves(prefix, state):
            values = beside(self._read(name), old)
            if is_users:
                setattr(holder, attribute, values if is_ndarray(old) else values.item())
            elif is_ndarray(old):
                if (values.shape, values.dtype) != (old.shape, old.dtype):
                    raise ZeroPointError(
                        f"{self.path} is another model's cache: {name} is {values.dtype} of shape "
                        f"{values.shape}, where this model has {old.dtype} of shape {old.shape}."
                    )
                old[...] = values

    def _read(self, name: str) -> np.ndarray:
        try:
            values = self._reader.get_tensor(name)
        except (SafetensorError, OSError, TypeError) as error:
            raise self._damaged(error) from error
        if _checksum(values) != self._checksums.get(name):
            raise self._damaged(f"{name} is not as it was written")
        return values

    def _damaged(self, cause: object) -> ZeroPointError:
        return ZeroPointError(
            f"{self.path} is not a saved cache, or is truncated or damaged ({cause!s:.200}). "
            "Read the text again, and save a new one."
        )


def _leaves(prefix: str, state: object) -> list[tuple[str, object, str, Any]]:
    """The name, holder, attribute and value of each array, and of each number of a user's state."""
    is_ours, found = hasattr(state, "eager_every"), []
    for attribute, value in vars(state).items():
        name = f"{prefix}.{attribute}"
        if is_ndarray(value) or (not is_ours and isinstance(value, Real)):
            found.append((name, state, attribute, value))
        elif hasattr(value, "nbytes"):
            found += _leaves(name, value)
        elif not is_ours and not isinstance(value, str):
            raise ZeroPointError(
                f"A state of type {type(state).__name__} can't be kept in a file: its {attribute} "
                f"is a {type(value).__name__}. Hold all of it in arrays and numbers."
            )
    return found


def _checksum(values: np.ndarray) -> int:
    """The sum of the 64-bit words. It shows damage, and is as fast as memory is."""
    data = values.reshape(-1).view(np.uint8)
    whole = len(data) // 8 * 8
    return (int(data[:whole].view("<u8").sum()) + int(data[whole:].sum())) % 2**64
