"""New models to train from scratch: sizes that suit a CPU, and the settings that go with them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from zeropoint.api import checkpoint
from zeropoint.api.language_model import ZeroPoint
from zeropoint.api.task import ModelTask
from zeropoint.base.checks import option
from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice
from zeropoint.base.settings import Settings
from zeropoint.data import Columns, Data, read_texts
from zeropoint.data.files import Dataset, select_data
from zeropoint.hub.source import open_source
from zeropoint.text.new_tokenizer import train_tokenizer
from zeropoint.text.tokenizer import Tokenizer
from zeropoint.text.tokenizer_files import load_tokenizer
from zeropoint.training.config import TrainConfig
from zeropoint.training.objectives.base import TrainingObjective

# A "transformer" is a plain Llama, so that transformers loads it too.
MODEL_TYPES = {"zeropoint": "zeropoint", "transformer": "llama"}


@dataclass(frozen=True)
class Preset:
    config: Mapping[str, Any]
    slots: Mapping[str, Any]  # the keys that only a slot model has
    tokenizer: str
    defaults: TrainConfig

    def task(self, model: ZeroPoint, data: Data, val_data: Data | None) -> ModelTask:
        """Training `model` on `data`, with this preset's settings as the defaults."""

        def objective_for(given: TrainConfig, dataset: Dataset) -> TrainingObjective:
            return model._objective(replace(given, beta=0), dataset)  # DPO needs a trained model.

        task = model._task(data, val_data)
        return replace(task, objective_for=objective_for, preset=self.defaults)


PRESETS = {
    "tiny": Preset(
        {"hidden_size": 128, "intermediate_size": 352, "num_hidden_layers": 4},
        {"num_slots": 32, "block_size": 32, "copy_init": False},  # Copying characters is no help.
        "char",
        TrainConfig(
            steps=1000, batch_size=6, seq_len=256, lr=4e-3, weight_decay=0.1, save_every=250
        ),
    ),
    "small": Preset(
        {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 6},
        {"num_slots": 128, "block_size": 64},
        "bpe",
        TrainConfig(
            steps=1000, batch_size=4, seq_len=1024, lr=2e-3, weight_decay=0.1, save_every=100
        ),
    ),
}


def python_manual() -> list[str]:
    """The text behind Python's `help()`: most of its language reference, a topic to a string."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ZeroPointError(
            f"This Python came without its manual. Give {option('data')}."
        ) from None
    return list(dict.fromkeys(topics.values()))  # Some topics have two names.


def find_tokenizer(name: str, vocab_size: int | None, data: Data, given: TrainConfig) -> Tokenizer:
    """A "char" or "bpe" tokenizer trained on `data`, or else that of the model `name`."""
    if name in ("char", "bpe"):
        columns = Columns(given.text_column, given.prompt_column, given.completion_column)
        texts = read_texts(select_data(data, "train", given.encoding), columns)
        return train_tokenizer(texts, name, vocab_size)
    if vocab_size is not None:
        raise ZeroPointError(
            f"{option('vocab_size')} is for a new tokenizer, and {name} has its own."
        )
    if (tokenizer := load_tokenizer(open_source(name))) is None:
        raise ZeroPointError(f"{name} has no tokenizer. Give char, bpe or a model that has one.")
    return tokenizer


def new_model(
    arch: str, preset: Preset, changes: Mapping[str, Any], tokenizer: Tokenizer, given: TrainConfig
) -> ZeroPoint:
    """The model of `preset`, with the keys in `changes` laid over its config."""
    model_type = changes.get("model_type", MODEL_TYPES[arch])
    config = {
        "model_type": model_type,
        "vocab_size": tokenizer.vocab_size,
        "num_attention_heads": 4,
        "max_position_embeddings": given.over(preset.defaults).seq_len,
        "tie_word_embeddings": True,
        **preset.config,
        **(preset.slots if model_type == "zeropoint" else {}),
        **changes,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    model = ZeroPoint.from_config(config, tokenizer=tokenizer, seed=given.seed or 0)
    if len(model.lm_head.weight) < tokenizer.vocab_size:
        raise ZeroPointError(
            f"The config's vocab_size is below the tokenizer's {tokenizer.vocab_size}. Omit it."
        )
    checkpoint.init_empty(ZeroPoint, settings := Settings(config, "the config"), None)
    if unread := settings.unread(checkpoint.inert_keys(settings)):
        notice(f"Check the spelling of {listing(unread)} in the config: it changes nothing.")
    # Greedy text from so small a model goes round in circles.
    model.generation_config = {"do_sample": True, "temperature": 0.8, "top_k": 50}
    return model
