"""Writing a language model as GGUF, for llama.cpp and Ollama."""

import functools
import tempfile
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np

from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings
from zeropoint.gguf.blocks import own_type
from zeropoint.gguf.families import family_of_model
from zeropoint.gguf.families.base import Family
from zeropoint.gguf.file import StoredTensor, write_file
from zeropoint.gguf.source import SAMPLING_KEYS
from zeropoint.gguf.vocabulary import vocabulary_metadata
from zeropoint.hub.cards import Card, write_card
from zeropoint.hub.folders import checked_path, staged_file
from zeropoint.hub.layout import CARD
from zeropoint.kernels.formats import BLOCK, Matrix, QuantizedMatrix
from zeropoint.models.weights import quantized_as
from zeropoint.nn import Parameter, lora
from zeropoint.nn.linear import Linear

_FILE_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 7}  # the values of general.file_type


def export(model: ZeroPoint, path: str | PathLike[str], kind: str | None = None) -> str:
    """Write `model` with its adapter merged, whole or not at all, and return the file's type.

    `kind` is "F16", "Q8_0" or "Q4_0". By default it is the smallest that rounds nothing again.
    """
    _check_source_survives(model, checked_path(path))
    family, config = (
        family_of_model(model.config["model_type"]),
        Settings(model.config, "The model"),
    )
    adapted = {
        id(layer.weight): layer
        for _, layer in model.named_modules()
        if isinstance(layer, Linear) and layer.adapter is not None
    }
    weights = {model._spec.names.stored(name): weight for name, weight in model.named_parameters()}
    weights = {name: weight for name, weight in weights.items() if ".adapter." not in name}
    # The type of each quantized weight that has one, unless an adapter takes it off that grid.
    grids = {
        name: None if id(weight) in adapted else own_type(cast(QuantizedMatrix, weight.data))
        for name, weight in weights.items()
        if isinstance(weight.data, QuantizedMatrix)
    }
    kind = kind or min((grid or "F16" for grid in grids.values()), default="F16")
    is_int4 = quantized_as(model) == "int4"
    kinds = {
        name: _kind_for(x, kind, grids.get(name) if is_int4 else None)
        for name, x in weights.items()
    }

    def values(name: str) -> Matrix:
        layer = adapted.get(id(weights[name]))
        data = lora.merged_weight(layer) if layer else weights[name].data
        return family.arranged(name, data, config, for_file=True)

    metadata, arrays = _metadata(model, family, config, kind)
    tensors = [(name, StoredTensor("F32", x.shape), x.copy) for name, x in arrays.items()] + [
        (
            family.tensor_name(name, for_file=True),
            StoredTensor(kinds[name], family.shape(name, weight.shape, for_file=True)),
            functools.partial(values, name),
        )
        for name, weight in weights.items()
    ]
    _report_rounding(weights, kinds, grids, kind)
    with staged_file(path) as staging:
        write_file(staging, family.name, metadata, tensors)
    return kind


def _check_source_survives(model: ZeroPoint, path: Path) -> None:
    base = model._provenance.base
    with suppress(OSError):  # Either file may be absent.
        if base and base.gguf_file and not base.repo_id and path.samefile(base.name):
            raise ZeroPointError(
                f"Can't export to {path}: the model's weights come from that file, and would be "
                "lost. Name another file."
            )


def _kind_for(weight: Parameter, kind: str, kept: str | None) -> str:
    """The type of one tensor in a file of `kind`. `kept` is that which an int4 model chose."""
    if not weight._quantizable:
        return "F32"
    if kind in ("Q8_0", "Q4_0") and weight.shape[1] % BLOCK:
        return "F16"
    return (kept or ("Q8_0" if weight._sensitive else kind)) if kind == "Q4_0" else kind


def _report_rounding(
    weights: dict[str, Parameter], kinds: dict[str, str], grids: dict[str, str | None], kind: str
) -> None:
    again = [n for n, grid in grids.items() if kinds[n] != "F16" and grid not in (kinds[n], "Q4_0")]
    if again:
        notice(
            f"{len(again)} matrices were quantized before, and are rounded a second time for "
            f"{kind}. To avoid that, export from the unquantized model, or as f16."
        )
    if kind != "F16" and (wide := list(kinds.values()).count("F16")):
        notice(f"{wide} matrices are written as F16, as {BLOCK} doesn't divide their rows.")


def _metadata(
    model: ZeroPoint, family: Family, config: Settings, kind: str
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The file's keys, and the settings that it stores as tensors."""
    own = family.metadata(config, model.model)
    arrays = {
        key: own.pop(key) for key, value in list(own.items()) if isinstance(value, np.ndarray)
    }
    metadata = {
        "general.type": "model",
        "general.file_type": _FILE_TYPES[kind],
        "general.quantization_version": 2,
        "general.license": model._provenance.card_facts(model).license.get("license"),
        **_sampling(Settings(model.generation_config, "generation_config.json")),
        **{f"{family.name}.{key}": value for key, value in own.items()},
    }
    size, ends = len(model.lm_head.weight), model._end_tokens()
    return metadata | vocabulary_metadata(model._require_tokenizer(), size, ends), arrays


def _sampling(config: Settings) -> dict[str, Any]:
    keys = SAMPLING_KEYS if config.flag("do_sample") else ["repetition_penalty"]
    return {
        f"general.sampling.{SAMPLING_KEYS[key]}": (
            np.int32(config.integer(key, least=0)) if key == "top_k" else config.number(key, 1.0)
        )
        for key in keys
        if config.get(key, None) is not None or key == "temperature"
    }


def push(model: ZeroPoint, path: Path, repo_id: str, **options: Any) -> Any:
    """Publish the file that `export` wrote, with a card. `options` are those of `push_file`."""
    from zeropoint.hub.push import push_file  # The Hub's client is slow to import.

    facts = model._provenance.card_facts(model)
    card = Card(
        architecture=model.config["model_type"],
        parameters=sum(p.size for name, p in model.named_parameters() if ".adapter." not in name),
        base_model=facts.base_model,
        license=facts.license,
        training=facts.training,
        changed_since=facts.changed_since,
        usage="gguf",
        quantized="GGUF",
    )
    with tempfile.TemporaryDirectory() as folder:
        write_card(folder, card)
        return push_file(path, Path(folder, CARD).read_bytes(), repo_id, **options)
