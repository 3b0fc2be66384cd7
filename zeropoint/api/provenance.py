"""Where a model's weights came from, for its card and for the adapters made on it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from zeropoint.base.errors import ZeroPointError
from zeropoint.hub.cards import CardFacts, read_card
from zeropoint.hub.layout import CONFIG
from zeropoint.hub.source import Source
from zeropoint.models.weights import fingerprint
from zeropoint.nn import Module


class Address(NamedTuple):
    """Where some weights are stored. There is no fingerprint if we hold them only rounded."""

    name: str  # a repo id, a folder or a GGUF file
    revision: str | None
    subfolder: str | None
    fingerprint: str | None
    config: dict[str, str]  # from `config_hashes`
    gguf_file: str | None = None

    @property
    def is_gguf(self) -> bool:
        return bool(self.gguf_file) or Path(self.name).is_file()


def config_hashes(source: Source) -> dict[str, str]:
    """A short hash of each value in config.json. The values themselves may hold private paths."""
    return {
        key: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
        for key, value in (source.read_json(CONFIG) or {}).items()
        if value is not None
    }


def _resolved(source: Source) -> Path:
    """A file keeps its own name, as it may be a link to a nameless one in the Hub's cache."""
    path = Path(source.name)
    return path.parent.resolve() / path.name if source.gguf_file else path.resolve()


@dataclass
class Provenance:
    loaded: Source | None = None  # what `from_pretrained` was given
    base: Source | None = None  # the same, or if that is an adapter, its base model
    training: Mapping[str, Any] = field(default_factory=dict)  # the latest run's settings
    evaluation: Mapping[str, float] = field(default_factory=dict)  # and its latest results
    _described: str | None = None  # the fingerprint of the weights that those two are true of
    _inherited: tuple[str, ...] = ()  # the fields of the loaded card that stand in for them
    _cards: dict[str, CardFacts] = field(default_factory=dict)  # by the name of their source
    _addresses: dict[str, Address] = field(default_factory=dict)  # by the fingerprint as held

    def describe(
        self, model: Module, training: Mapping[str, Any], evaluation: Mapping[str, float]
    ) -> None:
        """Note the run that gave `model` the weights that it has now, and their results."""
        self.training, self.evaluation, self._inherited = training, evaluation, ()
        self._described = fingerprint(model, with_adapters=True)

    def described_by_card(self, weights: str, is_exact: bool) -> None:
        """Note that the loaded card describes the weights that have this fingerprint.

        Its results are true of them only if they were loaded exactly.
        """
        self._described = weights
        self._inherited = ("training", "changed_since", *["evaluation"] * is_exact)
        # A folder may be saved over. A repo's card is downloaded only when one of ours is written.
        for source in (self.loaded, self.base):
            if source and not source.repo_id:
                self._card_of(source)

    @contextmanager
    def same_function(self, model: Module) -> Iterator[None]:
        """Wrap a change to the weights that leaves what `model` computes, such as a merge."""
        was_current = self._described == fingerprint(model, with_adapters=True)
        yield
        if was_current:
            self._described = fingerprint(model, with_adapters=True)

    def card_facts(self, model: Module) -> CardFacts:
        """What a card can truly say of the weights that `model` has now."""
        base = self._card_of(self.base)
        facts = CardFacts(
            license=base.license,
            base_model=(self.base and self.base.repo_id) or base.base_model,
            training=self.training,
            evaluation=self.evaluation,
        )
        inherited = {name: getattr(self._card_of(self.loaded), name) for name in self._inherited}
        facts = replace(facts, **inherited)
        if self._described not in (None, fingerprint(model, with_adapters=True)):
            return replace(facts, changed_since=True, evaluation={})
        return facts

    def _card_of(self, source: Source | None) -> CardFacts:
        if source and source.name not in self._cards:
            self._cards[source.name] = read_card(source)
        return self._cards[source.name] if source else CardFacts()

    def stored_in(
        self, model: Module, source: Source, subfolder: str | None = None, is_exact: bool = True
    ) -> str:
        """Note that `source` holds the weights that `model` has now, unless a repo is known to.

        Return their fingerprint.
        """
        known = self._addresses.get(held := fingerprint(model))
        if known is None or known.revision is None:
            name = source.repo_id or str(_resolved(source))
            subfolder = subfolder if source.repo_id else None  # A folder's name includes it.
            gguf_file = source.gguf_file if source.repo_id else None
            exact, config = held if is_exact else None, config_hashes(source)
            self._addresses = {
                held: Address(name, source.commit, subfolder, exact, config, gguf_file)
            }
        return held

    def address(self, model: Module) -> Address:
        """Where the weights of `model` are stored."""
        if (address := self._addresses.get(fingerprint(model))) is None:
            raise ZeroPointError(
                "An adapter names its base model, and these weights are not stored anywhere. "
                "Call save_pretrained before adding the adapter. Or train it with no output "
                "folder, and merge it."
            )
        return address
