"""The sizes, grids and seeds of a comparison, which are fixed before any run."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

# Every design of the slot model that was tried on validation data, the present one last.
VARIANTS = (
    "Random first weights, and a count term that starts at 1. It lost to the window",
    "Random first weights, and a count term that starts at 0. It lost to the window",
    "As the second, with slots that keep their positions. It lost to the window",
    "Heads that start as copiers, in every arm, and a count term that starts at 1",
    "Heads that start as copiers, in every arm, and a count term that starts at 0",
)


@dataclass(frozen=True)
class Training:
    """Each arm trains at every rate with one seed, and then at its best rate with the `seeds`."""

    config: Mapping[str, Any]
    length: int
    batch_size: int
    steps: int
    rates: tuple[float, ...]
    scored: int  # the most sequences in a validation or a test
    tuning_seed: int = 0
    seeds: tuple[int, ...] = (1, 2, 3)


@dataclass(frozen=True, kw_only=True)
class RecallTraining(Training):
    """An example is filler with pairs in its first `stretch` tokens, a `gap`, then questions."""

    counts: tuple[int, ...]
    stretch: int
    gap: int
    questions: int


@dataclass(frozen=True)
class Reading:
    """Texts of one length, each of which every arm reads once."""

    length: int
    slot_counts: tuple[int, ...]  # each a mean over heads
    texts: int  # from each set of documents
    questions: int  # of each kind, in each text
    even_slots: bool = False  # whether slots without their budgets are an arm too


@dataclass(frozen=True)
class Stream:
    """One text past the original's context. Each of the `ways` is changes to the model's config."""

    length: int
    facts: int
    ways: tuple[Mapping[str, float], ...]


@dataclass(frozen=True)
class Converted:
    readings: tuple[Reading, ...]
    stream: Stream
    timed_lengths: tuple[int, ...]  # Prefill is timed up to the last, and decoding at each.
    timed_turns: int
    wordings: str = "test"


@dataclass(frozen=True)
class Plan:
    language: Training
    recall: RecallTraining
    converted: Converted
    is_quick: bool = False
    variants: tuple[str, ...] = VARIANTS


def _config(layers: int, width: int, slots: int, vocabulary: int) -> dict[str, Any]:
    return {
        "model_type": "zeropoint",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": width * 8 // 3 // 32 * 32,
        "num_hidden_layers": layers,
        "num_attention_heads": width // 32,
        "num_slots": slots,
        "block_size": slots // 2,
        "tie_word_embeddings": True,
        "initializer_range": width**-0.5 / 2,
    }


FULL = Plan(
    language=Training(
        _config(2, 96, 32, 1024),
        512,
        4,
        1000,
        rates=(2.5e-3, 5e-3, 1e-2, 2e-2),
        scored=128,
        seeds=(1, 2, 3, 4, 5, 6, 7, 8),
    ),
    # With the token shift, one layer can look up what followed a key.
    recall=RecallTraining(
        _config(1, 64, 16, 160),
        248,
        16,
        800,
        rates=(5e-4, 2e-3, 8e-3, 32e-3, 128e-3),
        scored=500,
        counts=(4, 8, 16, 32, 64),
        stretch=176,
        gap=40,
        questions=16,
    ),
    converted=Converted(
        readings=(Reading(2048, (128,), 3, 4, even_slots=True), Reading(8192, (512, 256), 2, 8)),
        stream=Stream(
            32768,
            48,
            ways=(
                {"num_slots": 2048, "slot_horizon": 4096, "slot_decay": 0},
                {"num_slots": 512, "slot_horizon": 4096, "slot_decay": 0},
                {"num_slots": 512},
            ),
        ),
        timed_lengths=(512, 2048, 8192),
        timed_turns=3,
    ),
)

_BRIEF: dict[str, Any] = {"steps": 20, "rates": (1e-3, 1e-2, 1e-1), "scored": 10, "seeds": (1, 2)}
QUICK = Plan(
    language=replace(FULL.language, config=_config(2, 64, 16, 512), length=128, **_BRIEF),
    recall=replace(FULL.recall, batch_size=4, **_BRIEF),
    converted=Converted(
        (Reading(384, (32,), 1, 1),), Stream(384, 2, ({"num_slots": 32},)), (256,), 1
    ),
    is_quick=True,
)
