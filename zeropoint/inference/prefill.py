"""Pipelined prefill: each thread takes a chunk of a long prompt through all the layers.

A chunk needs only what the one before it has left in a layer's cache, so each thread follows one
layer behind the last. Every operation then runs side by side, and not just the matmuls.
"""

import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from zeropoint.base.threads import thread_count, using_threads
from zeropoint.models.attention import ForwardContext
from zeropoint.models.cache import State
from zeropoint.models.decoder import Decoder

_LEAST_TOKENS = 64  # for each thread; with fewer, reading the weights once each costs too much


def prefill(
    decoder: Decoder,
    ids: np.ndarray,
    start: np.ndarray,
    count: np.ndarray,
    caches: list[State],
    last: np.ndarray | None = None,
) -> np.ndarray:
    """The hidden states of `count` ids for each row, padded or packed, which the caches take in."""
    time, layers = ids.shape[1], list(zip(decoder.layers, caches, strict=True))
    offsets = 0 if len(ids) == len(count) else count.cumsum() - count

    def read(chunk: slice, in_turn: Iterable[Any]) -> np.ndarray:
        before, after = (np.clip(at - offsets, 0, count) for at in (chunk.start, chunk.stop))
        context = ForwardContext.of(start + before, after - before, ids[:, chunk].shape)
        return decoder.hidden_states(ids[:, chunk], replace(context, last=last), in_turn).data

    if not suits_pipeline(time, len(layers)):
        return read(slice(0, time), layers)
    # A token's matmuls cost about as much as attending to 3 * width earlier tokens.
    positions = ForwardContext.of(start, count, ids.shape).positions.max(axis=0)
    return pipelined(read, layers, 3 * decoder.embed_tokens.weight.shape[1] + positions)


def suits_pipeline(time: int, layers: int) -> bool:
    """Whether a pipeline is quicker than sharing each matmul among the threads."""
    return 1 < thread_count() <= min(time // _LEAST_TOKENS, layers // 2)


def pipelined(
    read: Callable[[slice, Iterator[Any]], np.ndarray], layers: Sequence[Any], costs: np.ndarray
) -> np.ndarray:
    """Join the results of `read(chunk, layers)`, on chunks whose tokens' `costs` are equal."""
    threads, spent = thread_count(), costs.cumsum()
    cuts = [0, *spent.searchsorted(spent[-1] * np.arange(1, threads) / threads), len(costs)]
    allowed = [threading.Semaphore(0) for _ in cuts]  # the layers that each chunk may enter
    allowed[0].release(len(layers))

    def in_turn(index: int) -> Iterator[Any]:
        for layer in layers:
            allowed[index].acquire()
            yield layer
            allowed[index + 1].release()

    def run(index: int) -> np.ndarray:
        try:
            return read(slice(cuts[index], cuts[index + 1]), in_turn(index))
        finally:  # After an error, the later threads must not wait for ever.
            allowed[index + 1].release(len(layers))

    with using_threads(1), ThreadPoolExecutor(threads, "zeropoint") as pool:
        tasks = [pool.submit(contextvars.copy_context().run, run, i) for i in range(threads)]
        return np.concatenate([task.result() for task in tasks], axis=1)
