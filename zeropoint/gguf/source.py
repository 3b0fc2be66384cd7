"""A GGUF file with the face of a checkpoint, so that all else loads it like any other."""

import json
import os
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings
from zeropoint.gguf.families import family_of_file
from zeropoint.gguf.file import read_header
from zeropoint.gguf.vocabulary import tokenizer_files
from zeropoint.hub.layout import CARD, CONFIG, quantization_config
from zeropoint.hub.source import Source
from zeropoint.kernels.formats import Matrix
from zeropoint.models.architectures import find_architecture

# From the keys of generation_config.json to those after "general.sampling.".
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# Keys that repeat what the tensors show, or change no logit.
_INERT_KEYS = ("vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length")


class GgufSource(Source):
    """The small files that the model in `parent`'s `file` would have."""

    def __init__(self, parent: Source, file: str) -> None:
        self.name = f"{parent.name}/{file}" if parent.repo_id else str(Path(parent.name, file))
        self.repo_id, self.commit, self.gguf_file = parent.repo_id, parent.commit, file
        self._parent, self._path = parent, parent.path(file)
        self._version = _version(self._path.stat())
        metadata, self._tensors = read_header(self._path, self.name)
        _check_is_a_whole_model(metadata, self._tensors, self.name)
        self._family = family_of_file(metadata.get("general.architecture"), self.name)
        config = self._read_config(metadata)
        files, ends = tokenizer_files(metadata, self.name)
        files |= {CONFIG: config, "generation_config.json": _generation_config(metadata, ends)}
        self._files = {name: json.dumps(values).encode() for name, values in files.items()}
        if isinstance(license := metadata.get("general.license"), str) and not self._has_card():
            self._files[CARD] = f"---\nlicense: {json.dumps(license)}\n---\n".encode()

    def _read_config(self, metadata: dict[str, Any]) -> dict[str, Any]:
        prefix, where = f"{self._family.name}.", self.name
        values = {k.removeprefix(prefix): x for k, x in metadata.items() if k.startswith(prefix)}
        if values.get("expert_count"):
            raise ZeroPointError(f"{where} is a mixture of experts, which ZeroPoint can't run.")
        with self._open() as stream:
            for name in [name for name in self._tensors if name.startswith("rope_")]:
                values[name] = np.asarray(self._tensors.pop(name).read(stream)).ravel().tolist()
        settings = Settings(values, where)
        settings.only(**{"attention.causal": True})
        self._tensors = self._family.unpacked(self._tensors, settings)
        shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        config = self._family.config(settings, shapes)
        if unread := settings.unread(_INERT_KEYS):
            notice(
                f"ZeroPoint doesn't use {listing(f'{key:.60}' for key in unread)} in {where}, so "
                "results may differ from llama.cpp's."
            )
        if quantized := [x.dtype.name for x in self._tensors.values() if x.is_quantized]:
            return config | {"dtype": "float32"} | quantization_config(min(quantized))
        return config | {"dtype": self._tensors["token_embd.weight"].dtype.name}

    def _has_card(self) -> bool:
        """A repo's card is about its files. What lies in a folder may be about anything."""
        return self.repo_id is not None and self._parent.has(CARD)

    def has(self, file: str) -> bool:
        return file in self._files or (file == CARD and self._has_card())

    def files(self, folder: str = "") -> list[str]:
        return [] if folder else sorted(self._files)

    def _fetch(self, file: str) -> Path:
        return self._parent.path(file)

    def read_bytes(self, file: str) -> bytes:
        return self._files.get(file) or super().read_bytes(file)

    def _open(self) -> BinaryIO:
        stream = self._path.open("rb")
        if _version(os.fstat(stream.fileno())) != self._version:
            stream.close()
            raise ZeroPointError(f"{self.name} was replaced while it was being read. Try again.")
        return stream


class GgufWeights:
    """A file's tensors with the names and layouts of a checkpoint. It is a `TensorReader`."""

    def __init__(self, source: Source) -> None:
        assert isinstance(source, GgufSource)
        self._family, self._stream = source._family, source._open()
        weakref.finalize(self, self._stream.close)
        self._config = Settings(source.read_json(CONFIG) or {}, source.name)
        self._names = find_architecture(self._config).names
        self._tensors = {
            self._family.tensor_name(name, for_file=False): tensor
            for name, tensor in source._tensors.items()
        }
        self.dtypes = {name: tensor.dtype for name, tensor in self._tensors.items()}
        self.quantized: Collection[str] = {n for n, x in self._tensors.items() if x.is_quantized}
        self.shapes = {
            name: self._family.shape(
                name, x.shape[:: -1 if self._is_transposed(name) else 1], False
            )
            for name, x in self._tensors.items()
        }
        if widened := {tensor.kind for tensor in self._tensors.values() if tensor.is_widened}:
            notice(
                f"{source.name} has weights in {listing(sorted(widened))}, which ZeroPoint holds "
                "as float32. That rounds nothing, but takes far more memory than the file."
            )

    def _is_transposed(self, name: str) -> bool:
        return name not in self.quantized and name.endswith(self._names.transposed)

    def read(self, name: str) -> Matrix:
        stored = self._tensors[name].read(self._stream)
        values = self._names.oriented(
            name, self._family.arranged(name, stored, self._config, False)
        )
        return values.reshape(self.shapes[name]) if isinstance(values, np.ndarray) else values


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _check_is_a_whole_model(metadata: dict[str, Any], tensors: dict[str, Any], where: str) -> None:
    if metadata.get("split.count", 1) not in (0, 1):
        raise ZeroPointError(
            f"{where} is one part of a split model. Join the parts with llama.cpp's "
            "llama-gguf-split."
        )
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ZeroPointError(f"{where} holds no model: its general.type is {kind!r:.40}.")
    if "token_embd.weight" not in tensors:
        raise ZeroPointError(f"{where} holds no language model: it has no token_embd.weight.")


def _generation_config(metadata: dict[str, Any], ends: list[int]) -> dict[str, Any]:
    keys = {ours: f"general.sampling.{theirs}" for ours, theirs in SAMPLING_KEYS.items()}
    config = {ours: metadata[theirs] for ours, theirs in keys.items() if theirs in metadata}
    if config.pop("temperature", 0):
        config |= {"temperature": metadata[keys["temperature"]], "do_sample": True}
    return config | ({"eos_token_id": ends} if ends else {})
