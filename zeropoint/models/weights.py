"""Moving a model's weights to and from the names, layouts and dtypes of a checkpoint."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.machine import require_memory
from zeropoint.base.notices import notice
from zeropoint.hub.layout import quantized_dtype
from zeropoint.hub.tensors import TensorReader
from zeropoint.kernels.arrays import to_host
from zeropoint.kernels.dispatch import backend
from zeropoint.kernels.formats import (
    BFLOAT16,
    DTYPES,
    INT4,
    INT8,
    Matrix,
    QuantizedMatrix,
    by_columns,
    bytes_per_weight,
    dequantize,
    quantize,
)
from zeropoint.models.multimodal import text_weights
from zeropoint.nn import Module, Parameter
from zeropoint.nn.linear import fused_groups
from zeropoint.nn.module import check_shapes

_SHORT_ROW = 1024  # numbers
STORED_DTYPES = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": BFLOAT16,
}


@dataclass(frozen=True)
class WeightNames:
    """How a checkpoint's names differ from ours, which are Llama's."""

    prefix: str = "model."  # of the decoder's weights; some files leave it out
    renames: Mapping[str, str] = field(default_factory=dict)  # whole parts of a dotted name
    transposed: tuple[str, ...] = ()  # endings of the matrices that are stored as (in, out)
    ignored: tuple[str, ...] = (".rotary_emb.inv_freq",)  # endings of tensors that aren't weights

    def stored(self, name: str) -> str:
        """What the checkpoint calls our weight `name`."""
        for ours, theirs in self.renames.items():
            name = name.replace(f".{ours}", f".{theirs}")
        return re.sub(r"^model\.", self.prefix, name)

    def oriented(self, stored_name: str, values: Matrix) -> Matrix:
        """From our layout to the checkpoint's, or back. A quantized matrix has only ours."""
        if isinstance(values, np.ndarray) and stored_name.endswith(self.transposed):
            return values.T
        return values

    def found(self, files: TensorReader) -> dict[str, str]:
        """The weights in `files`: from the name in full to the name as it is written there."""
        names = text_weights(files.shapes)
        bare = not any(name.startswith(self.prefix) for name in names)
        return {
            self.prefix + name if bare and not name.startswith("lm_head.") else name: written
            for name, written in names.items()
            if not name.endswith(self.ignored)
        }


def fold_tied(files: TensorReader, found: dict[str, str], copy: str, original: str) -> bool:
    """Leave only `original` in `found`, unless the two differ. Return whether they are tied.

    A tied weight may be stored under either name, or twice.
    """
    if (written := found.get(copy)) is None:
        return True
    first = found.setdefault(original, written)
    if is_tied := first == written or np.array_equal(files.read(written), files.read(first)):
        del found[copy]
    return is_tied


def stored_dtype(config: Mapping[str, Any]) -> np.dtype:
    """The dtype of the weights' file as the config states it, or else the narrowest possible."""
    if quantized := quantized_dtype(config):
        return DTYPES[quantized]
    return STORED_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), BFLOAT16)


def keeps_codes(requested: str, quantized: str | None) -> bool:
    """Whether a model that is `quantized` so has no more bits than requested, and stays as it is.

    One in int4 may have some matrices of 8 bits.
    """
    return quantized in ("int8", "int4") and requested in ("auto", "int8", quantized)


def _report_second_rounding(subject: str, requested: str, quantized: str | None) -> None:
    if quantized and requested != "float32" and not keeps_codes(requested, quantized):
        notice(f"{subject} is quantized already, and {requested} rounds it a second time.")


def held_dtype(requested: str, stored: np.dtype) -> np.dtype:
    """The format to hold a matrix in. "auto" loses nothing, and keeps BF16 if that is faster."""
    if keeps_codes(requested, stored.name):
        return stored
    if requested != "auto":
        return DTYPES[requested]
    return BFLOAT16 if stored == BFLOAT16 and backend() == "numba" else DTYPES["float32"]


def held_bytes(model: Module, dtype: np.dtype) -> int:
    """About how much memory the weights take with the matrices held as `dtype`."""
    return sum(
        int(p.size * (bytes_per_weight(dtype, p._sensitive) if p._quantizable else 4))
        for p in model.parameters()
    )


def quantized_as(model: Module) -> str | None:
    """Either "int4" or "int8", if any weight is held in so few bits."""
    found = (p.dtype.name for p in model.parameters() if isinstance(p.data, QuantizedMatrix))
    return min(found, default=None)


def require_room(model: Module, dtype: np.dtype, where: str) -> None:
    """Refuse a model whose weights would not fit in memory."""
    advice = f"Try dtype {'int4' if dtype == np.int8 else 'int8 or int4'}, or a smaller model."
    advice = "Pick a smaller model." if dtype == INT4 else advice
    require_memory(held_bytes(model, dtype), f"Holding {where} as {dtype.name}", advice)


def load_weights(
    model: Module,
    files: TensorReader,
    found: Mapping[str, str],
    names: WeightNames,
    dtype: str,
    where: str,
) -> None:
    """Give every parameter its value from `files`, one at a time, or raise before reading any."""
    parameters = {names.stored(name): parameter for name, parameter in model.named_parameters()}
    quantized = {name for name, written in found.items() if written in files.quantized}
    check_shapes(
        {
            n: (p if n in quantized else names.oriented(n, p.data)).shape
            for n, p in parameters.items()
        },
        {name: files.shapes[written] for name, written in found.items()},
        f"The weights in {where} don't match its config.json",
    )
    sizes: Counter[np.dtype] = Counter()
    for name, written in found.items():
        sizes[stored := files.dtypes[written]] += math.prod(files.shapes[written])
        if name not in quantized and stored.kind != "f" and stored != BFLOAT16:
            raise ZeroPointError(
                f"{written} in {where} is stored as {stored}. ZeroPoint reads F32, F16 "
                'and BF16 weights: load the unquantised model, with dtype="int8" to save memory.'
            )
    narrowest = next((bits.name for bits in (INT4, INT8) if bits in sizes), None)
    _report_second_rounding(where, dtype, narrowest)
    dtype = "auto" if keeps_codes(dtype, narrowest) else dtype
    require_room(model, held_dtype(dtype, sizes.most_common(1)[0][0]), where)
    # Fusing each group as soon as it is whole lets the next one reuse the memory of its parts.
    completes = {id(group.layers[-1].weight): group for group in fused_groups(model)}
    for name, parameter in parameters.items():
        values: Any = names.oriented(name, files.read(found[name]))
        held = held_dtype(dtype, values.dtype)
        is_for_blas = parameter._quantizable and held == np.float32 and backend() == "numpy"
        if name in quantized and dtype == "auto" and parameter._quantizable:
            parameter.data = values
        elif is_for_blas and values.shape[1] <= _SHORT_ROW:
            parameter.data = by_columns(values)
        else:
            parameter._assign(values, held)
        if group := completes.get(id(parameter)):
            group.weight()


def saved_dtype(model: Module, config: Mapping[str, Any], requested: str | None) -> str:
    """How to store a model's weights. Unless it is `requested`, no precision is lost.

    A model that was only rounded to int8 on loading is stored in floats, which any library reads.
    """
    held = quantized_as(model)
    if requested is not None:
        return held if held and keeps_codes(requested, held) else requested
    if held and _is_all_quantized(model) and (held == "int4" or quantized_dtype(config)):
        return held
    return exact_dtype(model, stored_dtype(config).name)


def exact_dtype(model: Module, preferred: str) -> str:
    """`preferred` if every weight can be stored in it unchanged, else "float32"."""

    def survives(parameter: Parameter) -> bool:
        if parameter.dtype == STORED_DTYPES[preferred]:
            return True
        values = to_host(dequantize(parameter.data))
        with np.errstate(over="ignore"):
            return np.array_equal(values.astype(STORED_DTYPES[preferred]), values)

    exact = preferred in ("float16", "bfloat16") and all(map(survives, model.parameters()))
    return preferred if exact else "float32"


def stored_weights(model: Module, names: WeightNames, dtype: str) -> dict[str, Matrix]:
    """The weights as a checkpoint holds them. Beside quantized matrices, the rest is float32."""
    _report_second_rounding("The model", dtype, held := quantized_as(model))
    weights = {}
    for name, parameter in model.named_parameters():
        values: Any = to_host(parameter.data)
        if dtype in STORED_DTYPES or not parameter._quantizable:
            with np.errstate(over="ignore"):
                values = np.asarray(values, STORED_DTYPES.get(dtype, np.float32))
        elif not (isinstance(values, QuantizedMatrix) and keeps_codes(dtype, held)):
            with np.errstate(invalid="ignore"):
                values = quantize(values, DTYPES[dtype], parameter._sensitive)
        if dtype == "float16" and np.isinf(values).any():
            raise ZeroPointError(f"{name} is too large for float16. Use bfloat16.")
        if isinstance(values, QuantizedMatrix) and not np.isfinite(values.scales).all():
            raise ZeroPointError(f"{name} has values that are NaN or too large for {dtype}.")
        weights[names.stored(name)] = names.oriented(names.stored(name), values)
    return weights


def is_stored_as_held(model: Module, dtype: str) -> bool:
    """Whether a checkpoint in `dtype` would load as these very weights, codes included."""
    if dtype in STORED_DTYPES:
        return not quantized_as(model) and exact_dtype(model, dtype) == dtype
    return _is_all_quantized(model) and keeps_codes(dtype, quantized_as(model))


def _is_all_quantized(model: Module) -> bool:
    return all(isinstance(p.data, QuantizedMatrix) for p in model.parameters() if p._quantizable)


def fingerprint(model: Module, with_adapters: bool = False) -> str:
    """A quick hash of the weights. It reads one row of each, and one column."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if with_adapters or ".adapter." not in name:
            data = parameter.data
            samples: tuple[np.ndarray, ...]
            if isinstance(data, QuantizedMatrix):
                samples = data.edges()
            else:
                samples = (data[0], data[:, 0]) if data.ndim > 1 else (data,)
            for sample in samples:
                digest.update(np.asarray(to_host(sample), np.float32).tobytes())
    return digest.hexdigest()
