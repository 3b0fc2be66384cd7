"""Where a model's weights came from, for its card and for the adapters made on it."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zeropoint.base.errors import ZeroPointError
from zeropoint.hub.cards import read_license
from zeropoint.hub.source import Source
from zeropoint.kernels.formats import Int8Matrix
from zeropoint.nn import Module


class Address(NamedTuple):
    """Where some weights are stored. There is no fingerprint if we hold them only rounded."""

    name: str  # a repo id or a folder
    revision: str | None
    subfolder: str | None
    fingerprint: str | None


@dataclass
class Provenance:
    loaded: Source | None = None  # what `from_pretrained` was given
    base: Source | None = None  # the same, or if that is an adapter, its base model
    training: Mapping[str, Any] = field(default_factory=dict)  # the latest run's settings
    evaluation: Mapping[str, float] = field(default_factory=dict)  # and its latest results
    _addresses: dict[str, Address] = field(default_factory=dict)  # by the fingerprint as held

    @functools.cached_property
    def license(self) -> str | None:
        """That of the base model. Its card is fetched only when one of ours is written."""
        return read_license(self.base) if self.base else None

    def stored_in(
        self, model: Module, source: Source, subfolder: str | None = None, exact: bool = True
    ) -> None:
        """Note that `source` holds the weights that `model` has now, unless a repo is known to."""
        known = self._addresses.get(held := fingerprint(model))
        if known is None or known.revision is None:
            name = source.repo_id or str(Path(source.name).resolve())
            subfolder = subfolder if source.repo_id else None  # A folder's name includes it.
            self._addresses = {
                held: Address(name, source.commit, subfolder, held if exact else None)
            }

    def address(self, model: Module) -> Address:
        """Where the weights of `model` are stored."""
        if (address := self._addresses.get(fingerprint(model))) is None:
            raise ZeroPointError(
                "An adapter names its base model, and these weights are not stored anywhere. "
                "Call save_pretrained before adding the adapter. Or train it with no output "
                "folder, and merge it."
            )
        return address


def fingerprint(model: Module) -> str:
    """A quick hash of the weights but for adapters. It reads one row of each, and one column."""
    digest = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if ".adapter." not in name:
            data = parameter.data
            data = data.values if isinstance(data, Int8Matrix) else data
            for sample in (data[0], data[:, 0]) if data.ndim > 1 else (data,):
                digest.update(np.asarray(sample, np.float32).tobytes())
    return digest.hexdigest()
