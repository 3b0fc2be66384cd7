"""A user's arrays and iterators as checked batches, and the Dataloader that gives them."""

from __future__ import annotations

import copy
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.nn.symbols import as_texts, holds_text
from zeropoint.nn.trees import is_array, leaves, map_tree, named_leaves
from zeropoint.training.batches import RowBatches

# x and y, each an array or a tree of them, and then any sample weights. y is None if absent.
Batch = tuple[Any, ...]

_BUFFER = 10_000  # the items of a stream that are shuffled among one another


class Dataloader:
    """Batches of `x` and `y`, which are arrays, or lists or dicts of arrays.

    `x` may also be a stream of `(x, y)` examples, or with `batch_size=None` of whole batches: an
    iterable, a function that returns one for each epoch, or an iterator, whose items are kept
    for later epochs. Without a `seed`, shuffling follows that of `fit`.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = 32,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        self.shuffle = shuffle
        self.seed = None if seed is None else checks.integer("seed", seed, least=0)
        self._arrays: Batch | None = None
        self._epochs_given = 0
        if is_stream(x):
            if y is not None:
                raise ZeroPointError("An iterator gives (x, y) pairs itself, so leave out y.")
            self._open = _opener(x)
            self.batch_size = (
                None if batch_size is None else checks.integer("batch_size", batch_size)
            )
        else:
            self._arrays = checked_batch(x, y)
            self.batch_size = checks.integer("batch_size", batch_size)

    def __len__(self) -> int:
        """The batches in an epoch."""
        if self._arrays is None:
            raise TypeError("A Dataloader over an iterator has no length.")
        return len(self._rows(self._arrays, None))

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """The `(x, y)` batches of the next epoch, or if there is no y, the x alone."""
        self._epochs_given += 1
        batches = self._epoch(self._epochs_given - 1, 0, 0 if self.shuffle else None)
        return (batch[0] if batch[1] is None else batch for batch in batches)

    def split(self, fraction: float) -> tuple[Dataloader, Dataloader]:
        """Loaders for training and for validation, which gets `fraction` of the examples.

        They are picked from all over the data, and are the same every time.
        """
        training, validation = self._two_copies(fraction)
        if self._arrays is None:
            training._open = lambda: _share(self._open(), fraction, held_out=False)
            validation._open = lambda: _share(self._open(), fraction, held_out=True)
            return training, validation
        order = np.random.default_rng(0).permutation(row_count(self._arrays))
        held_out = _part_of(len(order), round(fraction * len(order)), fraction)
        training._arrays = take_rows(self._arrays, np.sort(order[held_out:]))
        validation._arrays = take_rows(self._arrays, np.sort(order[:held_out]))
        return training, validation

    def _split_off_end(self, fraction: float) -> tuple[Dataloader, Dataloader]:
        """As `split`, but validation gets the last rows, as in Keras."""
        training, validation = self._two_copies(fraction)
        if self._arrays is None:
            raise ZeroPointError("A stream has no last rows to split off. Pass validation_data.")
        rows = row_count(self._arrays)
        kept = _part_of(rows, int(rows * (1 - fraction)), fraction)
        training._arrays = take_rows(self._arrays, slice(kept))
        validation._arrays = take_rows(self._arrays, slice(kept, None))
        return training, validation

    def _two_copies(self, fraction: float) -> tuple[Dataloader, Dataloader]:
        if not 0 < fraction < 1:
            raise ZeroPointError(f"The share to validate on must be between 0 and 1: {fraction}.")
        training, validation = copy.copy(self), copy.copy(self)
        validation.shuffle = False
        return training, validation

    def _epoch(self, number: int, start: int = 0, seed: int | None = None) -> Iterator[Batch]:
        """An epoch's batches from index `start` on. Without a `seed` they are never shuffled."""
        if seed is not None:
            seed = None if not self.shuffle else seed if self.seed is None else self.seed
        if (arrays := self._arrays) is not None:
            return (take_rows(arrays, i) for i in self._rows(arrays, seed).epoch(number, start))
        items = iter(self._open())
        if seed is not None:
            # A batch counts as a hundred examples, so that the buffer stays of a like size.
            size = _BUFFER if self.batch_size else _BUFFER // 100
            items = _shuffled(items, size, np.random.default_rng([seed, number]))
        groups = enumerate(_groups(items, self.batch_size or 1), start=1)
        return (self._joined(*group) for group in itertools.islice(groups, start, None))

    def _fingerprint(self) -> list[Any]:
        """The settings and checksums of the data (of a stream's first batch), for resuming."""
        whole = self._arrays or next(self._epoch(0))
        arrays = [np.ascontiguousarray(array) for array in leaves(whole) if array is not None]
        return [row_count(whole), self.shuffle, self.seed, *map(_checksum, arrays)]

    def _rows(self, arrays: Batch, seed: int | None) -> RowBatches:
        return RowBatches(np.ones(row_count(arrays), np.int8), self.batch_size or 1, seed, 1)

    def _joined(self, number: int, items: list[Any]) -> Batch:
        pairs = [item if isinstance(item, tuple) else (item, None) for item in items]
        if any(len(pair) != 2 for pair in pairs):
            raise ZeroPointError(
                "An iterator must give (x, y) pairs. Put several inputs in a dict."
            )
        x, y = pairs[0] if self.batch_size is None else map(_stacked, zip(*pairs, strict=True))
        return checked_batch(x, y, f" in batch {number}")


def _part_of(rows: int, part: int, fraction: float) -> int:
    if not 0 < part < rows:
        raise ZeroPointError(f"{rows} examples are too few to hold out {fraction}.")
    return part


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(json.dumps(array.tolist()).encode() if array.dtype == object else array.data)


def as_loader(
    x: Any, y: Any, batch_size: int | None, shuffle: bool = False, sample_weight: Any = None
) -> Dataloader:
    """The data that `fit`, `evaluate` or `predict` got. A bare iterator gives whole batches."""
    if sample_weight is not None:
        if is_stream(x):
            raise ZeroPointError("sample_weight needs x and y as arrays, not a stream or a loader.")
        loader = as_loader(x, y, batch_size, shuffle)
        data = first_rows(loader)
        loader._arrays = (*data, _checked_weights(sample_weight, row_count(data)))
        return loader
    if isinstance(x, Dataloader):
        if y is not None or batch_size not in (None, x.batch_size):
            raise ZeroPointError("A Dataloader brings its own y and batch_size, so leave them out.")
        return x
    if is_stream(x):
        return Dataloader(x, y, batch_size, shuffle and batch_size is not None)
    return Dataloader(x, y, 32 if batch_size is None else batch_size, shuffle)


def _checked_weights(given: Any, rows: int) -> Any:
    weights = map_tree(np.float32, as_arrays(given, "sample_weight"))
    for name, array in named_leaves(weights, "sample_weight"):
        if array.shape[:1] != (rows,):
            raise ZeroPointError(f"{name} has shape {array.shape}, and there are {rows} examples.")
        if len(wrong := np.argwhere(~(np.isfinite(array) & (array >= 0)))):
            raise ZeroPointError(
                f"{name} must be finite and at least 0, and row {wrong[0][0]} has "
                f"{array[tuple(wrong[0])]:g}."
            )
    return weights


def first_rows(loader: Dataloader) -> Batch:
    """All that can be checked ahead: the whole of arrays, or a stream's first batch."""
    if (data := loader._arrays or next(loader._epoch(0), None)) is None:
        raise ZeroPointError("The iterator gave no examples.")
    return data


def is_stream(x: Any) -> bool:
    """Whether `x` gives its examples one after another, and is not something like an array."""
    if isinstance(x, list) and x and isinstance(x[0], tuple) and len(x[0]) == 2:
        return not np.isscalar(x[0][0])  # (x, y) pairs, unless they are rows of two numbers
    is_whole = isinstance(x, Mapping | Sequence) or hasattr(x, "__array__")
    return not is_whole and (callable(x) or isinstance(x, Iterable))


def _opener(source: Any) -> Callable[[], Iterable[Any]]:
    if isinstance(source, Iterator):
        (start,) = itertools.tee(source, 1)
        return lambda: copy.copy(start)
    return source if callable(source) else lambda: source


def _share(items: Iterable[Any], fraction: float, held_out: bool) -> Iterator[Any]:
    """Held-out items lie at uneven gaps, so that data with a period can't fall in step."""
    golden = (5**0.5 - 1) / 2
    return (item for i, item in enumerate(items, 1) if (i * golden % 1 < fraction) == held_out)


def _groups(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while group := list(itertools.islice(items, size)):
        yield group


def _shuffled(items: Iterator[Any], size: int, rng: np.random.Generator) -> Iterator[Any]:
    for group in _groups(items, size):
        yield from (group[index] for index in rng.permutation(len(group)))


def _stacked(examples: Sequence[Any]) -> Any:
    if examples[0] is None:
        return None
    trees = [as_arrays(example, "An example", with_texts=True) for example in examples]
    try:
        return map_tree(lambda *rows: np.stack(rows), *trees)
    except (ValueError, LookupError):
        raise ZeroPointError(
            "The examples of one batch differ in shape. Pad them with zeropoint.pad_sequences, or "
            "give whole batches and batch_size=None."
        ) from None


def as_arrays(values: Any, name: str, with_texts: bool = False) -> Any:
    """An array of numbers, floats being float32. A dict or a list of arrays stays one."""
    if isinstance(values, Mapping):
        return {key: as_arrays(x, f"{name}[{key!r}]", with_texts) for key, x in values.items()}
    if isinstance(values, list | tuple) and values and all(is_array(x) and x.ndim for x in values):
        return [as_arrays(x, f"{name}[{index}]", with_texts) for index, x in enumerate(values)]
    if with_texts and holds_text(values):
        return as_texts(values, name)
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
    x, y = as_arrays(x, "x", with_texts=True), None if y is None else as_arrays(y, "y")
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
