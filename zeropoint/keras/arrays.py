"""Turning what a user gives into arrays, and refusing what can't be trained on."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.nn.trees import is_array, leaves, map_tree, named_leaves

Batch = tuple[Any, Any]  # x and y, each an array or a tree of them. y is None if absent.


def as_arrays(values: Any, name: str) -> Any:
    """An array of numbers, floats being float32. A dict or a list of arrays stays one."""
    if isinstance(values, Mapping):
        return {key: as_arrays(item, f"{name}[{key!r}]") for key, item in values.items()}
    if isinstance(values, list | tuple) and values and all(is_array(x) and x.ndim for x in values):
        return [as_arrays(item, f"{name}[{index}]") for index, item in enumerate(values)]
    return _as_array(values, name)


def _as_array(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise ZeroPointError(
            f"The rows of {name} differ in length. Pad them with zeropoint.pad_sequences."
        ) from None
    if array.dtype.kind not in "biuf":
        raise ZeroPointError(
            f"{name} must hold numbers, and has dtype {array.dtype}. Encode text and categories "
            "as numbers first, and fill in what is missing."
        )
    with np.errstate(over="ignore"):  # What overflows is refused later, as infinite.
        return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def checked_batch(x: Any, y: Any, where: str = "") -> Batch:
    """x and y as arrays, if all have the same number of rows and every value is finite."""
    x, y = as_arrays(x, "x"), None if y is None else as_arrays(y, "y")
    arrays = named_leaves(x, "x") + ([] if y is None else named_leaves(y, "y"))
    if not arrays:
        raise ZeroPointError(f"x{where} is empty. Give at least one example.")
    for name, array in arrays:
        if not array.ndim or not array.size:
            raise ZeroPointError(
                f"{name}{where} has shape {array.shape}. It needs a row for each example."
            )
        if len(array) != len(arrays[0][1]):
            raise ZeroPointError(
                f"{arrays[0][0]}{where} has {len(arrays[0][1])} rows and {name} has {len(array)}. "
                f"Every array needs one row for each example.{_LIST_HINT * isinstance(x, list)}"
            )
        if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
            place = tuple(np.argwhere(~np.isfinite(array))[0])
            kind = "NaN" if np.isnan(array[place]) else "a value too large for float32"
            raise ZeroPointError(
                f"{name}{where} has {kind} in row {place[0]}. Remove such rows, or fill them in."
            )
    return x, y


_LIST_HINT = " A list of arrays is read as several inputs: if these are examples, np.stack them."


def row_count(batch: Batch) -> int:
    """The number of examples."""
    return len(leaves(batch[0])[0])


def take_rows(batch: Batch, rows: slice | np.ndarray) -> Batch:
    """These rows of every array."""
    return map_tree(lambda array: None if array is None else array[rows], batch)


def pad_sequences(
    sequences: Iterable[Sequence[Any]],
    maxlen: int | None = None,
    dtype: DTypeLike | None = None,
    padding: str = "pre",
    truncating: str = "pre",
    value: float = 0,
) -> np.ndarray:
    """Sequences as one array of shape (sequences, maxlen, ...). By default the longest fits.

    "pre" pads or cuts at the start, which suits a GRU's last state, and "post" at the end.
    """
    if not {padding, truncating} <= {"pre", "post"}:
        raise ZeroPointError('padding and truncating must each be "pre" or "post".')
    rows = [_as_array(row, f"sequence {index}") for index, row in enumerate(sequences)]
    filled = [row for row in rows if row.size]
    if any(not row.ndim for row in rows) or len({row.shape[1:] for row in filled}) > 1:
        raise ZeroPointError("pad_sequences takes a list of sequences, whose steps have one shape.")
    length = max(map(len, rows), default=0) if maxlen is None else checks.integer("maxlen", maxlen)
    dtype = dtype or np.result_type(*{row.dtype for row in filled}, value)
    result = np.full((len(rows), length, *(filled[0].shape[1:] if filled else ())), value, dtype)
    for target, row in zip(result, rows, strict=True):
        kept = row[-length:] if truncating == "pre" else row[:length]
        if kept.size:
            start = length - len(kept) if padding == "pre" else 0
            target[start : start + len(kept)] = kept
    return result
