"""Fitting one layer's slots to what the original did: the metric, the gate, then the read terms."""

from collections.abc import Sequence

import numpy as np

from zeropoint import functional as F
from zeropoint import optim
from zeropoint.autograd import Tensor
from zeropoint.conversion.observer import Observation
from zeropoint.functional.slots import slot_attention
from zeropoint.kernels.numpy.slot_attention import GATE_BOUND
from zeropoint.kernels.numpy.slots import Layout
from zeropoint.models.slots import Slots
from zeropoint.nn import Module
from zeropoint.training.batches import RowBatches
from zeropoint.training.loop import Loop
from zeropoint.training.workers import LossOutput, Objective

_VALUE_SHARE = 0.2  # the variance of values in the metric, where that of keys is 1
_GATE_STEPS, _GATE_BATCH, _GATE_RATE = 400, 512, 3e-3
_TERM_STEPS, _TERM_RATE = 32, 0.15


def fit_write(mixer: Slots, seen: Sequence[Observation], seed: int) -> None:
    """Set the metric and the gate of `mixer`, which decide what is merged."""
    mixer.metric.data = _metric(mixer, seen)
    mixer.gate_weight.data, mixer.gate_bias.data = _gate(mixer, seen, seed)


def fit_read(
    mixer: Slots, seen: Sequence[Observation], layout: Layout, o_proj: np.ndarray, seed: int
) -> None:
    """Set the read terms that, with the slots of `layout`, best give the original's output.

    `o_proj` is the matrix that the mixer's result goes through.
    """
    fitted, half = Module(), len(seen[0].x) // 2
    moves = fitted.add_weight("moves", (3, mixer.kv_heads), "zeros")

    def terms() -> list[Tensor]:
        # Adam moves each number about as far, so each term gets a stride that suits it.
        return [1 + moves[0], 4 * moves[1], 0.3 * moves[2]]

    def objective(rows: np.ndarray) -> LossOutput:
        one = seen[rows[0]]
        gates = mixer.gates(Tensor(one.x[None])).detach()
        result = slot_attention(Tensor(one.qkv), gates, terms(), mixer.metric.data, layout)
        error = F.linear((result - one.result)[:, half:], Tensor(o_proj))
        # The logarithm makes the steps independent of the layer's scale.
        return LossOutput(((error * error).mean() + 1e-20).log(), 1)

    batches = RowBatches(np.ones(len(seen), np.int64), 1, seed, 1)
    _minimize(fitted, objective, batches, _TERM_STEPS, _TERM_RATE)
    mixer.count_bias.data, mixer.spread_bias.data, mixer.spread_scale.data = (
        term.data for term in terms()
    )


def _metric(mixer: Slots, seen: Sequence[Observation]) -> np.ndarray:
    """A key's channel matters as much as distant queries use it."""
    kv_heads, sinks = mixer.kv_heads, mixer.layout.num_sinks
    variance = np.mean([one.qkv[0, sinks:, -2 * kv_heads :].var(axis=0) for one in seen], axis=0)
    energy = np.sum([one.query_energy for one in seen], axis=0)
    # The two channels that RoPE turns together share a scale, so position changes no distance.
    energy += np.roll(energy, mixer.head_dim // 2, axis=1)
    keys = energy / ((energy * variance[:kv_heads]).sum(axis=1, keepdims=True) + 1e-30)
    values = _VALUE_SHARE / (variance[kv_heads:].sum(axis=1, keepdims=True) + 1e-30)
    return np.sqrt(np.hstack(np.broadcast_arrays(keys, values))).astype(np.float32)


def _gate(mixer: Slots, seen: Sequence[Observation], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A Poisson regression, so that a token's mass is the demand that it can expect.

    Fitting the logarithm of the demand instead would neglect tokens that are rarely but badly
    needed.
    """
    judged = slice(mixer.layout.num_sinks, len(seen[0].x) * 13 // 16)  # The rest had few readers.
    x = np.concatenate([one.x[judged] for one in seen])
    demand = np.concatenate([one.demand[judged] for one in seen])
    demand /= demand.mean(axis=0)
    centre, scale = x.mean(axis=0), x.std(axis=0) + 1e-6
    x -= centre
    x /= scale
    fitted = Module()
    weight = fitted.add_weight("weight", mixer.gate_weight.shape, "zeros")
    bias = fitted.add_weight("bias", mixer.gate_bias.shape, "zeros")

    def objective(rows: np.ndarray) -> LossOutput:
        log_mass = GATE_BOUND * F.tanh(F.linear(x[rows], weight, bias) / GATE_BOUND)
        return LossOutput((log_mass.exp() - demand[rows] * log_mass).sum(), len(rows))

    batches = RowBatches(np.ones(len(x), np.int64), _GATE_BATCH, seed, _GATE_BATCH)
    _minimize(fitted, objective, batches, _GATE_STEPS, _GATE_RATE)
    return weight.data / scale, bias.data - weight.data @ (centre / scale)


def _minimize(
    fitted: Module, objective: Objective, batches: RowBatches, steps: int, rate: float
) -> None:
    optimizer = optim.AdamW(fitted.parameters(), betas=(0.85, 0.99))
    schedule = optim.WarmupLinear(rate, steps, warmup=steps // 20)
    Loop(fitted, objective, batches, optim.Updater(optimizer, schedule=schedule), steps).run()
