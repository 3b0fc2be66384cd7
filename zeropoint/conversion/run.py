"""A conversion from start to end."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from tqdm import tqdm

from zeropoint.api.language_model import ZeroPoint
from zeropoint.api.provenance import fingerprint
from zeropoint.autograd import no_grad
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.machine import require_memory
from zeropoint.base.notices import notice
from zeropoint.base.threads import using_threads
from zeropoint.base.version import __version__
from zeropoint.conversion import texts
from zeropoint.conversion.assembly import fitted_parameters, slot_settings, with_settings
from zeropoint.conversion.fitting import fit_layer
from zeropoint.conversion.observer import Observer
from zeropoint.data import Columns, Data, load_examples
from zeropoint.functional.losses import IGNORED
from zeropoint.models.attention import ForwardContext
from zeropoint.models.slots import Slots
from zeropoint.models.weights import stored_dtype
from zeropoint.nn import lora

_HELD_OUT = 4  # sequences


@dataclass(frozen=True)
class Plan:
    """The slots to make, and how many `sequences` of `seq_len` tokens to fit them on."""

    slots: int = 512
    block: int = 64
    sequences: int = 24
    seq_len: int = 2048
    seed: int = 0
    text_column: str | None = None

    def __post_init__(self) -> None:
        for key in "slots", "block", "sequences", "seq_len", "seed":
            checks.integer(checks.option(key), getattr(self, key), int(key != "seed"), 2**31 - 1)
        if self.seq_len < (least := max(self.slots + 3 * self.block, 12 * self.block, 32)):
            raise ZeroPointError(
                f"{checks.option('seq_len')} is {self.seq_len}, but slots and blocks of this size "
                f"need at least {least}."
            )


class Conversion(NamedTuple):
    """The slot model, and how it was made. `recipe["perplexity"]` has the held-out results."""

    model: ZeroPoint
    recipe: dict[str, Any]


def convert(base: ZeroPoint, data: Data, plan: Plan) -> Conversion:
    """Give `base` slots that are fitted on `data`. Its weights stay; an adapter is merged first."""
    settings = slot_settings(base, plan.slots, plan.block)
    if lora.adapters(base):
        base.merge_adapter()
    model, tokenizer = with_settings(base, **settings), base._require_tokenizer()
    arms = {"original": base, "window": equal_window(model), "slots": model}
    length = base.model.check_length(plan.seq_len)
    examples = load_examples(data, tokenizer, seq_len=length, columns=Columns(plan.text_column))
    rng = np.random.default_rng(plan.seed)
    stretches = texts.cut(examples, length, plan.sequences + _HELD_OUT, rng)
    held_out, kept = np.split(stretches, [min(_HELD_OUT, len(stretches) // 4 or 1)])
    sequences = [texts.plant_codes(ids, tokenizer, rng) for ids in kept[: plan.sequences]]
    notice(f"Fitting on {len(sequences)} sequences of {length:,} tokens.")
    with using_threads():
        _fit(model, sequences, plan.seed)

    notice(f"Scoring the second half of {len(held_out)} held-out sequences.")
    losses = {name: [second_half_loss(arm, ids) for ids in held_out] for name, arm in arms.items()}
    perplexity = {name: round(float(np.exp(np.mean(each))), 3) for name, each in losses.items()}
    training = asdict(plan) | {"sequences": len(sequences)}
    results = {f"perplexity_{name}": value for name, value in perplexity.items()}
    model._provenance.describe(model, training, results)
    source = base._provenance.base
    recipe = {
        "base_model": source and (source.repo_id or source.name),
        "revision": source and source.commit,
        "base_fingerprint": fingerprint(base),
        "config": settings,
        "plan": training,
        "data_fingerprint": examples.fingerprint,
        "perplexity": perplexity,
        "zeropoint_version": __version__,
    }
    return Conversion(model, recipe)


def equal_window(model: ZeroPoint) -> ZeroPoint:
    """An even window whose keys and values alone take the bytes of the slot model's state."""
    numbers = 2 * model.model.layers[0].self_attn.head_dim  # A slot has four more.
    entries = model.config["num_slots"] + 2 * model.config["block_size"]
    more = -(-4 * entries // numbers)
    size = model.config["num_slots"] + more
    return with_settings(model, mixer="window", num_slots=size, slot_budgets=None)


def second_half_loss(model: ZeroPoint, ids: np.ndarray) -> float:
    """The mean loss on the second half of one sequence, given all that precedes each token."""
    labels = np.where(np.arange(len(ids)) < len(ids) // 2, IGNORED, ids)
    with no_grad():
        return model.loss(ids[None], labels[None]).item()


def _fit(model: ZeroPoint, sequences: list[texts.Sequence], seed: int) -> None:
    """Take all sequences through a layer, fit it, and go on. So one layer's notes are held."""
    ids, recalls = map(np.array, zip(*sequences, strict=True))
    decoder, length = model.model, ids.shape[1]
    attention = decoder.layers[0].self_attn
    numbers = 3 * model.config["hidden_size"] + 4 * attention.heads * attention.head_dim
    require_memory(4 * ids.size * numbers, "The conversion", f"Lower {checks.option('sequences')}.")
    with no_grad():
        hidden = [decoder.embed_tokens(row[None]) for row in ids]
    span = ForwardContext.after(np.array([0]), np.array([length]), length)
    for layer in tqdm(decoder.layers, unit="layer"):
        mixer = cast(Slots, layer.self_attn.mixer)
        observer = Observer(mixer.kv_heads, mixer.head_dim, mixer.layout, recalls)
        layer.self_attn.mixer = observer
        with no_grad():
            for index, x in enumerate(hidden):
                hidden[index] = layer(x, span, None)
        layer.self_attn.mixer = mixer
        o_proj = np.asarray(layer.self_attn.o_proj.weight, np.float32)
        fit_layer(mixer, observer.observations, o_proj, seed)
    # Numbers that the base's dtype can hold keep the checkpoint as small as the base's.
    for parameter in fitted_parameters(model).values():
        parameter.data = parameter.data.astype(stored_dtype(model.config)).astype(np.float32)
