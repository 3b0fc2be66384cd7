"""The kinds of pretrained model, and what to say when one is taken for the other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from zeropoint.base.errors import ZeroPointError
from zeropoint.base.settings import Settings
from zeropoint.models.architectures import model_types
from zeropoint.models.encoders.families import ENCODERS


@dataclass(frozen=True)
class Kind:
    class_name: str
    description: str
    uses: str


DECODER = Kind(
    "ZeroPoint",
    "a language model, which writes text and has no embeddings, masks or labels",
    "generate or chat, or `zeropoint generate`",
)
ENCODER = Kind(
    "Bert",
    "a BERT encoder, which reads text and can't write any",
    "fill_mask, embed or classify, or `zeropoint embed`",
)


def kind_of(config: Settings) -> Kind:
    """The kind that a config's `model_type` belongs to."""
    model_type = config.choice("model_type", [*model_types(), *ENCODERS])
    return ENCODER if model_type in ENCODERS else DECODER


def require_kind(config: Settings, wanted: Kind) -> None:
    """Refuse a config of another kind, and say what runs it."""
    if not isinstance(config, Settings):
        raise ZeroPointError(
            f"Make a model with {wanted.class_name}.from_pretrained or from_config."
        )
    if (kind := kind_of(config)) != wanted:
        raise ZeroPointError(
            f"{config.where} is that of {kind.description}. Load it with "
            f"{kind.class_name}.from_pretrained, and use {kind.uses}."
        )


def wrong_kind(kind: Kind) -> Callable[..., NoReturn]:
    """A stand-in, on a model of this kind, for a method of the other kind."""
    other = ENCODER if kind == DECODER else DECODER

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        """Not for this kind of model: the error says what to use."""
        raise ZeroPointError(
            f"This is {kind.description}. Use {kind.uses}; or load another model with "
            f"{other.class_name}.from_pretrained."
        )

    return refuse
