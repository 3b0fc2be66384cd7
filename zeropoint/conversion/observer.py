"""Watching a layer of the original model: what does it look up beyond the window?"""

from typing import NamedTuple

import numpy as np

from zeropoint.autograd import Tensor
from zeropoint.kernels.numpy.attention import causal_softmax_in_place, ungroup, unpack
from zeropoint.kernels.numpy.slots import Layout
from zeropoint.models.attention import ForwardContext, SoftmaxAttention

_RECALL_WEIGHT = 12  # A query that copies a planted code counts as this many more.


class Observation(NamedTuple):
    """One layer's work on one sequence."""

    x: np.ndarray  # (time, width)
    qkv: np.ndarray  # (1, time, heads + 2 * kv_heads, head_dim)
    result: np.ndarray  # (1, time, heads * head_dim)
    demand: np.ndarray  # (time, kv_heads): the RMS attention to each token from beyond the window
    query_energy: np.ndarray  # (kv_heads, head_dim): squared queries, weighted by that attention


class Observer(SoftmaxAttention):
    """Full attention that takes notes. `recalls` (sequences, time) marks the copying queries."""

    def __init__(self, kv_heads: int, head_dim: int, layout: Layout, recalls: np.ndarray) -> None:
        super().__init__(kv_heads, head_dim)
        self.layout, self.recalls = layout, recalls
        self.observations: list[Observation] = []

    def forward(self, qkv: Tensor, x: Tensor, span: ForwardContext, state: object) -> Tensor:
        time, block, sinks = qkv.shape[1], self.layout.block_size, self.layout.num_sinks
        queries, keys, values = (
            array[0] for array in unpack(qkv.data, self.kv_heads, self.head_dim**-0.5)
        )
        group_size, result = queries.shape[1] // time, np.empty_like(queries)
        recalls = self.recalls[len(self.observations)].repeat(group_size)
        emphasis = np.float32(1) + np.float32(_RECALL_WEIGHT) * recalls
        squares, readers = np.zeros((self.kv_heads, time), np.float32), np.zeros(time, np.float32)
        energy = np.zeros((self.kv_heads, self.head_dim))
        for first in range(0, time, block):
            last, far = first + block, slice(sinks, max(first - block, 0))
            rows = slice(first * group_size, last * group_size)
            weights = np.matmul(queries[:, rows], keys[:, :last].mT, order="C")
            causal_softmax_in_place(weights, group_size)
            result[:, rows] = weights @ values[:, :last]
            squared = np.maximum(weights[..., far], 1e-12) ** 2  # Subnormal numbers are slow.
            squares[:, far] += emphasis[rows] @ squared
            readers[far] += min(last, time) - first
            energy += (squared.sum(axis=-1, keepdims=True) * queries[:, rows] ** 2).sum(axis=1)
        mixed = ungroup(result[None], time).reshape(1, time, -1)
        demand = np.sqrt(squares / np.maximum(readers, 1)).T
        self.observations.append(Observation(x.data[0], qkv.data, mixed, demand, energy))
        return Tensor(mixed)
