"""A conversion from start to end."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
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
from zeropoint.conversion import budgets, texts
from zeropoint.conversion.assembly import fitted_parameters, slot_settings, with_settings
from zeropoint.conversion.fitting import fit_read, fit_write
from zeropoint.conversion.observer import Observation, observe
from zeropoint.conversion.progress import Progress
from zeropoint.data import Columns, Data, load_examples
from zeropoint.functional.losses import IGNORED
from zeropoint.models.attention import Attention
from zeropoint.models.slots import Slots
from zeropoint.models.weights import stored_dtype
from zeropoint.nn import lora

_HELD_OUT = 4  # sequences that are only scored
_REPEATS = 4  # sequences that are also read twice, for the budgets
_TERM_TEXTS = 8  # sequences that the read terms are fitted on
_TERM_SLOTS = 128  # With more, merges are too few to learn from. The terms carry over.


@dataclass(frozen=True)
class Plan:
    """The slots to make, and how many `sequences` of `seq_len` tokens to fit them on.

    `slots` is the mean over the heads. With `even`, each head has that many.
    """

    slots: int = 512
    block: int = 64
    sequences: int = 24
    seq_len: int = 2048
    seed: int = 0
    text_column: str | None = None
    even: bool = False

    def __post_init__(self) -> None:
        for key in "slots", "block", "sequences", "seq_len", "seed":
            checks.integer(checks.option(key), getattr(self, key), int(key != "seed"), 2**31 - 1)
        checks.instance(checks.option("even"), self.even, bool, "True or False")
        if self.seq_len < (least := max(self.slots + 3 * self.block, 12 * self.block, 32)):
            raise ZeroPointError(
                f"{checks.option('seq_len')} is {self.seq_len}, but slots and blocks of this size "
                f"need at least {least}."
            )


class Conversion(NamedTuple):
    """The slot model, and how it was made. `recipe["perplexity"]` has the held-out results."""

    model: ZeroPoint
    recipe: dict[str, Any]


def convert(
    base: ZeroPoint, data: Data, plan: Plan, out: Path | None = None, overwrite: bool = False
) -> Conversion:
    """Give `base` slots that are fitted on `data`. Its weights stay; an adapter is merged first.

    Unfinished work is kept in `out`, and resumed from there. `overwrite` is that of `Progress`.
    """
    settings = slot_settings(base, plan.slots, plan.block)
    if lora.adapters(base):
        base.merge_adapter()
    model, tokenizer = with_settings(base, **settings), base._require_tokenizer()
    length = base.model.check_length(plan.seq_len)
    examples = load_examples(data, tokenizer, seq_len=length, columns=Columns(plan.text_column))
    rng = np.random.default_rng(plan.seed)
    stretches = texts.cut(examples, length, plan.sequences + _HELD_OUT, rng)
    held_out, kept = np.split(stretches, [min(_HELD_OUT, len(stretches) // 4 or 1)])
    sequences = [texts.plant(ids, tokenizer, rng) for ids in kept[: plan.sequences]]
    _check_memory(model, (len(sequences) + _REPEATS) * length)
    inputs = {
        "model": [fingerprint(base), repr(sorted(base.config.items()))],
        "data": examples.fingerprint,
        "version": __version__,
    }
    progress = Progress(out, inputs | asdict(plan), overwrite)
    notice(f"Fitting on {len(sequences)} sequences of {length:,} tokens.")
    with using_threads():
        model = _fit(model, sequences, plan, progress)

    notice(f"Scoring the second half of {len(held_out)} held-out sequences.")
    arms = {"original": base, "window": equal_window(model), "slots": model}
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
        "config": {
            key: model.config[key] for key in [*settings, "slot_budgets"] if key in model.config
        },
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


def _fit(
    model: ZeroPoint, sequences: list[texts.Sequence], plan: Plan, progress: Progress
) -> ZeroPoint:
    """Two sweeps, since the read terms depend on the budgets, and those on every layer."""
    repeats = [] if plan.even else sequences[:_REPEATS]
    count, repeats = len(sequences), [texts.read_twice(one.ids) for one in repeats]
    layers = model.model.layers
    with tqdm(total=2 * len(layers), initial=progress.steps, unit="layer") as bar:
        for index, attention, seen in _sweep(model, sequences + repeats, progress, 0):
            mixer = cast(Slots, attention.mixer)
            fit_write(mixer, seen[:count], plan.seed)
            if repeats:
                curves = budgets.worth_curves(seen[:count], seen[count:], mixer.layout)
                progress.arrays[f"worth.{index}"] = curves
            bar.update()
        if repeats:
            worth = np.array([progress.arrays[f"worth.{index}"] for index in range(len(layers))])
            table = budgets.allocate(worth, plan.slots, model.config["num_sinks"])
            model = with_settings(model, slot_budgets=table)
        small = with_settings(model, num_slots=min(plan.slots, _TERM_SLOTS)).model.layers
        for index, attention, seen in _sweep(model, sequences[:_TERM_TEXTS], progress, len(layers)):
            layout = cast(Slots, small[index].self_attn.mixer).layout
            o_proj = np.asarray(attention.o_proj.weight, np.float32)
            fit_read(cast(Slots, attention.mixer), seen, layout, o_proj, plan.seed)
            bar.update()
    # Numbers that the base's dtype can hold keep the checkpoint as small as the base's.
    for parameter in fitted_parameters(model).values():
        parameter.data = parameter.data.astype(stored_dtype(model.config)).astype(np.float32)
    return model


def _sweep(
    model: ZeroPoint, sequences: list[texts.Sequence], progress: Progress, first_step: int
) -> Iterator[tuple[int, Attention, list[Observation]]]:
    """Take all sequences through a layer of the original, yield it to be fitted, and go on.

    So one layer's observations are held at a time. Layers that `progress` has are passed over.
    """
    fitted, layers = fitted_parameters(model), model.model.layers
    for name in fitted.keys() & progress.arrays.keys():
        fitted[name].data = progress.arrays[name]
    if (done := progress.steps - first_step) == 0:
        with no_grad():
            ids = np.array([one.ids for one in sequences])
            progress.arrays["hidden"] = model.model.embed_tokens(ids).data
    recalls = [one.recalls for one in sequences]
    for index in range(done, len(layers)):
        seen = observe(layers[index], progress.arrays["hidden"], recalls)
        yield index, layers[index].self_attn, seen
        seen.clear()
        progress.advance({name: parameter.data for name, parameter in fitted.items()})


def _check_memory(model: ZeroPoint, tokens: int) -> None:
    attention = model.model.layers[0].self_attn
    numbers = 4 * model.config["hidden_size"] + 4 * attention.heads * attention.head_dim
    require_memory(4 * tokens * numbers, "The conversion", f"Lower {checks.option('sequences')}.")
