"""What transformers calls the weights of an encoder and its head."""

from collections.abc import Collection

from zeropoint.hub.tensors import TensorReader
from zeropoint.models.encoders.encoder import Encoder
from zeropoint.models.weights import WeightNames

_OLD_ENDINGS = {"gamma": "weight", "beta": "bias"}
_INSIDE = ("embeddings.", "encoder.", "transformer.", "layers.", "final_norm.", "pooler.")
_SHARED_HEADS = {"classifier": "classifier", "tagger.classifier": "classifier"}
_LACKED_HEADS = ("cls.seq_relationship", "qa_outputs")


class EncoderNames(WeightNames):
    """The encoder has its family's prefix only in a model with a `head`, named by its attribute."""

    def __init__(self, encoder: Encoder, head: str | None) -> None:
        prefix = encoder.PREFIX if head else ""
        super().__init__(prefix, encoder.RENAMES, ignored=(".position_ids", ".token_type_ids"))
        self._family_prefix = encoder.PREFIX
        self._heads = {**_SHARED_HEADS, **encoder.HEADS}
        self._of_any_head = (*self._heads.values(), *_LACKED_HEADS, f"{prefix}pooler")
        if head != "classifier":
            self._heads["pooler.dense_proj"] = f"{prefix}pooler.dense"

    def stored(self, name: str) -> str:
        for ours, theirs in self._heads.items():
            if f"{name}.".startswith(f"{ours}."):
                return theirs + name.removeprefix(ours)
        return super().stored(name)

    def found(self, files: TensorReader) -> dict[str, str]:
        return {
            self._modern(name): name for name in files.shapes if not name.endswith(self.ignored)
        }

    def of_other_heads(self, names: Collection[str], own: Collection[str]) -> list[str]:
        """Those of these stored `names` that belong to a head, and are not among the `own`."""
        heads = tuple(f"{head}." for head in self._of_any_head)
        return [name for name in names if name not in own and f"{name}.".startswith(heads)]

    def _modern(self, name: str) -> str:
        layer, _, ending = name.removeprefix(self._family_prefix).rpartition(".")
        prefix = self.prefix if f"{layer}.".startswith(_INSIDE) else ""
        return f"{prefix}{layer}.{_OLD_ENDINGS.get(ending, ending)}"
