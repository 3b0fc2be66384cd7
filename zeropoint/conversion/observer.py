"""Watching a layer of the original model: what does it look up beyond the window?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.kernels.numpy.attention import causal_softmax_in_place, ungroup, unpack
from zeropoint.kernels.numpy.slots import Layout
from zeropoint.models.attention import ForwardContext, SoftmaxAttention
from zeropoint.models.decoder import DecoderBlock
from zeropoint.models.slots import Slots
from zeropoint.training.workers import Workers

_RECALL_WEIGHT = 12  # A query that copies a planted sentence counts as this many more.


class Observation(NamedTuple):
    """One layer's work on one sequence. Only attention from beyond the window counts."""

    x: np.ndarray  # (time, width)
    qkv: np.ndarray  # (1, time, heads + 2 * kv_heads, head_dim)
    result: np.ndarray  # (1, time, heads * head_dim)
    demand: np.ndarray  # (time, kv_heads): the RMS attention to each token
    query_energy: np.ndarray  # (kv_heads, head_dim): squared queries, weighted by their attention
    # (time, kv_heads): the most that a token adds to a hidden state in the second half of the
    # sequence, as a share of that state's norm
    worth: np.ndarray


@dataclass
class Notes:
    """What the observer is told of one sequence, in place of a cache, and what it finds."""

    recalls: np.ndarray  # (time,): true for the queries that copy a planted sentence
    norms: np.ndarray  # (time,): of the layer's input, before it is normalized
    observation: Observation | None = None


def observe(
    layer: DecoderBlock, hidden: np.ndarray, recalls: Sequence[np.ndarray]
) -> list[Observation]:
    """Take `hidden` (sequences, time, width) through a slot layer with full attention, in place."""
    attention, time = layer.self_attn, hidden.shape[1]
    mixer, o_proj = cast(Slots, attention.mixer), np.asarray(attention.o_proj.weight, np.float32)
    context = ForwardContext.after(np.array([0]), np.array([time]), time)

    def read(row: int) -> Any:
        notes = Notes(recalls[row], np.linalg.norm(hidden[row], axis=-1))
        hidden[row] = layer(Tensor(hidden[row : row + 1]), context, notes).data[0]
        return notes.observation

    attention.mixer = Observer(mixer.kv_heads, mixer.head_dim, mixer.layout, o_proj)
    try:
        with Workers() as workers:
            return workers.evaluate(read, range(len(hidden)))
    finally:
        attention.mixer = mixer


class Observer(SoftmaxAttention):
    """Full attention that takes notes. `o_proj` is the matrix that its result goes through."""

    def __init__(self, kv_heads: int, head_dim: int, layout: Layout, o_proj: np.ndarray) -> None:
        super().__init__(kv_heads, head_dim)
        by_head = o_proj.T.reshape(kv_heads, -1, head_dim, len(o_proj))
        self.layout, self.gram = layout, by_head @ by_head.mT  # |W v|² is v · gram v

    def forward(self, qkv: Tensor, x: Tensor, span: ForwardContext, state: Any) -> Tensor:
        time, block, sinks = qkv.shape[1], self.layout.block_size, self.layout.num_sinks
        queries, keys, values = (
            array[0] for array in unpack(qkv.data, self.kv_heads, self.head_dim**-0.5)
        )
        group_size, result = queries.shape[1] // time, np.empty_like(queries)
        emphasis = np.float32(1) + np.float32(_RECALL_WEIGHT) * state.recalls.repeat(group_size)
        squares, readers = np.zeros((self.kv_heads, time), np.float32), np.zeros(time, np.float32)
        peaks = np.zeros((self.kv_heads, group_size, time), np.float32)
        energy = np.zeros((self.kv_heads, self.head_dim))
        for first in range(0, time, block):
            last, far = min(first + block, time), slice(sinks, max(first - block, 0))
            rows = slice(first * group_size, last * group_size)
            weights = np.matmul(queries[:, rows], keys[:, :last].mT, order="C")
            causal_softmax_in_place(weights, group_size)
            result[:, rows] = weights @ values[:, :last]
            squared = np.maximum(weights[..., far], 1e-12)  # Subnormal numbers are slow.
            squared *= squared
            squares[:, far] += emphasis[rows] @ squared
            readers[far] += last - first
            energy += (squared.sum(axis=-1, keepdims=True) * queries[:, rows] ** 2).sum(axis=1)
            if first >= time // 2:
                squared = squared.reshape(self.kv_heads, last - first, group_size, -1)
                squared /= state.norms[first:last, None, None] ** 2 + 1e-12
                np.maximum(peaks[..., far], squared.max(axis=1), out=peaks[..., far])
        mixed = ungroup(result[None], time).reshape(1, time, -1)
        demand = np.sqrt(squares / np.maximum(readers, 1)).T
        peaks *= np.vecdot(values[:, None] @ self.gram, values[:, None])
        worth = np.sqrt(peaks.max(axis=1, initial=0)).T
        state.observation = Observation(x.data[0], qkv.data, mixed, demand, energy, worth)
        return Tensor(mixed)
