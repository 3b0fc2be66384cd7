"""The memory that a run will need, worked out before the model is changed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zeropoint.base.machine import require_memory
from zeropoint.base.threads import thread_count
from zeropoint.distributed.group import ProcessGroup
from zeropoint.nn import Module, Parameter
from zeropoint.optim import Optimizer
from zeropoint.training.batches import micro_batch_tokens

_PROCESS_BYTES = 250_000_000  # Python, the libraries and a tokenizer


@dataclass(frozen=True)
class Footprint:
    """What a task will train, and what a step of it holds."""

    trained: Sequence[Parameter]  # of those that the model has now
    new_weights: int  # of an adapter that it is yet to get
    token_bytes: int  # the memory that a token takes while its gradient is computed
    thread_bytes: int  # and what each thread needs besides


piece_length = micro_batch_tokens


def check_memory(
    model: Module,
    footprint: Footprint,
    optimizer: Optimizer,
    lengths: np.ndarray,
    ranks: ProcessGroup,
) -> int:
    """The bytes that a rank needs for a step on rows of these `lengths`. Refuse what can't fit."""
    held = sum(p.data.nbytes for p in model.parameters())
    frozen = held - sum(p.data.nbytes for p in footprint.trained)
    trained = footprint.new_weights + sum(p.size for p in footprint.trained)
    probe = np.zeros((64, 64), np.float32)
    state = sum(array.size for array in optimizer.new_state(probe).values()) / probe.size
    copies = 2 + state / ranks.size  # weights, gradients and optimizer state
    lasting = frozen + int(4 * trained * copies)

    threads = min(thread_count(), len(lengths))
    piece = max(piece_length(footprint.token_bytes), int(lengths.max()))
    tokens = min(threads * piece, int(lengths.sum()))
    passing = tokens * footprint.token_bytes + threads * footprint.thread_bytes

    require_memory(
        (lasting - held + passing // 2) * ranks.on_host,
        "This run" + f", with {ranks.on_host} rank(s) on this machine," * (ranks.size > 1),
        "Try --lora 8, --recompute, a shorter --seq-len or a smaller model.",
    )
    return lasting + passing + _PROCESS_BYTES
