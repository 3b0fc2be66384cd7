"""Quantizing a checkpoint from start to end, with one block of the original in memory at a time."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from zeropoint.api.checkpoint import Checkpoint, open_weights
from zeropoint.api.language_model import ZeroPoint
from zeropoint.autograd import Tensor, no_grad
from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.base.machine import require_memory
from zeropoint.base.notices import notice
from zeropoint.base.threads import using_threads
from zeropoint.data import Columns, Data, load_examples
from zeropoint.hub.layout import quantized_dtype
from zeropoint.inference.sampling import log_softmax
from zeropoint.kernels.formats import DTYPES, QuantizedMatrix
from zeropoint.nn import Module, Parameter, lora
from zeropoint.nn.linear import Linear, fused_groups
from zeropoint.quantization import texts
from zeropoint.quantization.blocks import calibrate, whole_rows

_SCORED_AT_ONCE = 64  # tokens, each with a logit for every word


@dataclass(frozen=True)
class Plan:
    """The bits of a weight, and how many `sequences` of `seq_len` tokens to calibrate on."""

    bits: int = 4
    sequences: int = 32
    seq_len: int = 512
    seed: int = 0
    text_column: str | None = None

    def __post_init__(self) -> None:
        for key, least in {"sequences": 1, "seq_len": 2, "seed": 0}.items():
            checks.integer(checks.option(key), getattr(self, key), least, 2**31 - 1)

    @property
    def dtype(self) -> str:
        return f"int{self.bits}"


class Divergence(NamedTuple):
    """How far a model's next-token distributions are from the original's, over some `tokens`."""

    tokens: int
    kl: float  # nats a token
    same_top: float  # the share of tokens at which both find the same word likeliest
    perplexity: float
    original_perplexity: float


class Losses(NamedTuple):
    """What rounding lost on text that the model wrote. The rest is known only with data."""

    written: Divergence
    written_if_plain: Divergence | None
    held_out: Divergence | None


def divergence(parts: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Divergence:
    """From the original's logits (tokens, vocab), the other model's, and the true next tokens."""
    measures = []
    for exact, rounded, targets in parts:
        log_p, log_q = log_softmax(exact), log_softmax(rounded)
        true = np.arange(len(targets)), targets
        kl, same = np.vecdot(np.exp(log_p), log_p - log_q), log_p.argmax(1) == log_q.argmax(1)
        measures.append(np.array([kl, same, -log_q[true], -log_p[true]], np.float64))
    table = np.hstack(measures)
    kl, same, *losses = table.mean(axis=1).tolist()
    return Divergence(table.shape[1], kl, same, *np.exp(losses).tolist())


def quantize_model(found: Checkpoint, data: Data | None, plan: Plan) -> tuple[ZeroPoint, Losses]:
    """The rounded model, with any adapter merged. Without `data`, rounding is plain."""
    if stored := quantized_dtype(found.config.values):
        raise ZeroPointError(
            f"{found.base.name} is in {stored} already. Quantize the model that it was made from."
        )
    if data is not None and found.config.get("model_type", None) == "gemma4_text":
        raise ZeroPointError(
            "Gemma 4 can't be calibrated, as its blocks share keys and values. Leave out "
            f"{checks.option('data')}."
        )
    model = ZeroPoint._load(found, plan.dtype, None)
    original = _Original(model, found, DTYPES[plan.dtype])
    no_rows = np.zeros((0, 1), np.int64)
    kept, held_out = (no_rows, no_rows) if data is None else _read(model, data, plan)
    written, given = texts.written_by(model, plan.seed)
    ids = texts.stacked(written, held_out)
    own = np.s_[: len(written), given - 1 : written.shape[1]]
    other = np.s_[len(written) :, : held_out.shape[1]]
    with using_threads(), no_grad():
        plain = None if data is None else _reading(model, ids[: len(written)])
        hidden = _round_blocks(model, original, kept, ids, DTYPES[plan.dtype])
        exact, rounded = _Reading(original.copy_of(model.lm_head), hidden), _reading(model, ids)
        losses = Losses(
            written=exact.against(rounded, ids, own),
            written_if_plain=exact.against(plain, ids, own) if plain else None,
            held_out=exact.against(rounded, ids, other) if len(held_out) else None,
        )
    if not all(np.isfinite(x.kl) for x in losses if x):
        raise ZeroPointError(f"{found.source.name} gives logits that are not finite.")
    return model, losses


class _Original:
    """Gives parts of a model that was rounded on loading their stored weights again."""

    def __init__(self, model: ZeroPoint, found: Checkpoint, dtype: np.dtype) -> None:
        self._files, self._names, self._dtype = open_weights(found.base), model._spec.names, dtype
        written = model._match_weights(self._files, found.base.name)
        stored = {id(p): self._names.stored(name) for name, p in model.named_parameters()}
        self._places = {key: (x, written[x]) for key, x in stored.items() if x in written}

    def values(self, parameter: Parameter) -> np.ndarray:
        name, written = self._places[id(parameter)]
        return np.asarray(self._names.oriented(name, self._files.read(written)), np.float32, "C")

    def copy_of(self, layer: Linear) -> Linear:
        """A second layer, with the stored weight."""
        result = copy.copy(layer)
        result.weight = Parameter(self.values(layer.weight))
        return result

    @contextmanager
    def restored(self, *parts: Module) -> Iterator[None]:
        """As float32, with adapters merged in. What is left so at the end is rounded plainly."""
        matrices = [p for part in parts for p in part.parameters() if p._quantizable]
        for parameter in matrices:
            parameter.data = self.values(parameter)
        for part in parts:
            lora.merge(part)
        yield
        for parameter in matrices:
            if not isinstance(parameter.data, QuantizedMatrix):
                parameter._assign(parameter.data, self._dtype)
        for group in (group for part in parts for group in fused_groups(part)):
            group.weight()  # It lets go of the floats.


def _read(model: ZeroPoint, data: Data, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    tokenizer, length = model._require_tokenizer(), min(plan.seq_len, model.context or plan.seq_len)
    examples = load_examples(data, tokenizer, seq_len=length, columns=Columns(plan.text_column))
    kept, held_out = texts.from_data(
        examples, tokenizer.markers[0], plan.sequences, length, plan.seed
    )
    layers = [x for _, x in model.model.layers[-1].named_modules() if isinstance(x, Linear)]
    widest = max(layer.weight.shape[1] for layer in layers)
    numbers = kept.size * sum(sum(layer.weight.shape) for layer in layers) + 10 * widest**2
    require_memory(4 * numbers, "Calibration", f"Lower {checks.option('sequences')}.")
    notice(f"Calibrating on {kept.size:,} tokens.")
    if len(kept) < plan.sequences:
        notice(
            f"The data is short of the {plan.sequences * length:,} that were asked for. With more, "
            "both the rounding and its measures are more reliable."
        )
    return kept, held_out


def _round_blocks(
    model: ZeroPoint, original: _Original, kept: np.ndarray, judged: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """Round each block anew. Return the original's last hidden states for `judged`."""
    decoder = model.model

    def embedded() -> np.ndarray:
        return decoder.embed(kept, whole_rows(*kept.shape)).data

    def blocks(exact: np.ndarray, seen: np.ndarray) -> Iterator[tuple[Module, None]]:
        for block in tqdm(decoder.layers, unit="layer"):
            with original.restored(block):
                yield block, None
                if kept.size:
                    exact, seen = calibrate(block, exact, seen, dtype)

    seen = embedded()
    with original.restored(*(x for x in vars(decoder).values() if isinstance(x, Module))):
        context = whole_rows(*judged.shape)
        return decoder.hidden_states(judged, context, blocks(embedded(), seen)).data


@dataclass(frozen=True)
class _Reading:
    """A model's last `hidden` states (rows, time, width), and the output layer that reads them."""

    head: Linear
    hidden: np.ndarray

    def logits(self, part: tuple[slice, slice]) -> Iterator[np.ndarray]:
        """Those that predict the later tokens in a `part` of the rows, a chunk at a time."""
        hidden = self.hidden[part][:, :-1]
        for chunk in _chunks(hidden.reshape(-1, hidden.shape[-1])):
            yield self.head(Tensor(chunk)).data

    def against(self, other: "_Reading", ids: np.ndarray, part: tuple[slice, slice]) -> Divergence:
        targets = _chunks(ids[part][:, 1:].ravel())
        return divergence(zip(self.logits(part), other.logits(part), targets, strict=True))


def _reading(model: ZeroPoint, ids: np.ndarray) -> _Reading:
    """That of the model as it is now."""
    return _Reading(model.lm_head, model.model(ids).data)


def _chunks(tokens: np.ndarray) -> list[np.ndarray]:
    return np.split(tokens, range(_SCORED_AT_ONCE, len(tokens), _SCORED_AT_ONCE))
