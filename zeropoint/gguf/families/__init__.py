"""How llama.cpp spells each family: its name, the keys of its config, and its tensors."""

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.gguf.families.base import Family
from zeropoint.gguf.families.gemma import Gemma3, Gemma4
from zeropoint.gguf.families.gpt2 import Gpt2
from zeropoint.gguf.families.lfm2 import Lfm2
from zeropoint.gguf.families.llama import Llama, Phi3, Qwen2, Qwen3, SmolLm3
from zeropoint.gguf.families.qwen35 import Qwen35

FAMILIES: list[Family] = [
    family() for family in (Llama, Gemma3, Gemma4, Gpt2, Lfm2, Phi3, Qwen2, Qwen3, Qwen35, SmolLm3)
]


def family_of_model(model_type: str) -> Family:
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    if model_type == "zeropoint":
        raise ZeroPointError(
            "A slot model can't be written as GGUF, as llama.cpp has no slots. Export the model "
            "that it was converted from."
        )
    known = listing((name for family in FAMILIES for name in family.model_types), most=30)
    raise ZeroPointError(f"ZeroPoint writes GGUF for {known}, and this is {model_type!r:.60}.")


def family_of_file(name: object, where: str) -> Family:
    for family in FAMILIES:
        if name == family.name:
            return family
    known = listing((family.name for family in FAMILIES), most=30)
    raise ZeroPointError(f"{where} has the architecture {name!r:.60}. ZeroPoint reads {known}.")
