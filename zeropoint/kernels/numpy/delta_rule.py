"""The gated delta rule (Yang et al., 2024). Each head keeps a matrix S that maps keys to values:

    S = decay * S;    S += outer(k, beta * (v - k @ S));    output = q @ S

`qkv` is (batch, time, channels): the key heads' queries, their keys, and then the value heads'
values. Neighbouring value heads share a key head. q and k are scaled to length 1, and q again by
1 / sqrt(key_dim). `gates` is (batch, time, 2 * heads): a number b for each head, and then a.

    beta = sigmoid(b);    decay = exp(-exp(log_rate) * softplus(a + bias))

Several tokens go in chunks. What the tokens of a chunk write is the solution of one triangular
system, so all the work is in matmuls, and only S is passed along in turn.
"""

from typing import NamedTuple

import numpy as np

from zeropoint.kernels.arrays import beside, vecdot
from zeropoint.kernels.dispatch import dispatched
from zeropoint.kernels.numpy.activations import sigmoid
from zeropoint.kernels.replay import recordable

EPS = 1e-6  # added to a squared length
_CHUNK = 32
_LEAST_LOG = -40  # A smaller decay counts as zero: CPUs are slow with subnormal numbers.


class _Tokens(NamedTuple):
    """Each is (batch, heads, time, size), where the size of the last two is 1."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    beta: np.ndarray
    log_decay: np.ndarray


def output_shape(qkv: np.ndarray, state: np.ndarray) -> tuple[int, ...]:
    return *qkv.shape[:2], state.shape[1], state.shape[3]


@recordable(lambda qkv, gates, log_rate, bias, state, count: output_shape(qkv, state))
@dispatched
def delta_rule(
    qkv: np.ndarray,
    gates: np.ndarray,
    log_rate: np.ndarray,
    bias: np.ndarray,
    state: np.ndarray,
    count: np.ndarray,
) -> np.ndarray:
    """The outputs, (batch, time, heads, value_dim), which are zero for padding.

    `state` is S, (batch, heads, key_dim, value_dim). It takes in each row's first `count` tokens.
    """
    tokens = _tokens(qkv, gates, log_rate, bias, state.shape)
    is_real = (np.arange(qkv.shape[1]) < count[:, None])[:, None, :, None]
    if not is_real.all():
        tokens = _Tokens(*(np.where(beside(is_real, x), x, 0) for x in tokens))
    if qkv.shape[1] == 1:
        q, k, v, beta, log_decay = tokens
        state *= np.exp(log_decay)
        state += k.mT * (beta * (v - k @ state))
        return (q @ state).swapaxes(1, 2)
    result = np.empty(output_shape(qkv, state), qkv.dtype, like=qkv)
    for part in _chunks(qkv):
        chunk = _Chunk(tokens, part, state)
        result[:, part] = chunk.outputs().swapaxes(1, 2)
        state[...] = chunk.next_state()
    return result


def delta_rule_backward(
    gradient: np.ndarray,
    qkv: np.ndarray,
    gates: np.ndarray,
    log_rate: np.ndarray,
    bias: np.ndarray,
    key_dim: int,
) -> tuple[np.ndarray, ...]:
    """The gradients of the four arrays, for sequences that start from an S of zeros."""
    batch, time, heads, value_dim = gradient.shape
    state = np.zeros((batch, heads, key_dim, value_dim), qkv.dtype, like=qkv)
    tokens, chunks, grad_state = _tokens(qkv, gates, log_rate, bias, state.shape), [], state
    for part in _chunks(qkv):
        chunks.append((part, chunk := _Chunk(tokens, part, state)))
        state = chunk.next_state()
    grads = _Tokens(*(np.empty(x.shape, x.dtype, like=x) for x in tokens))
    for part, chunk in reversed(chunks):
        shares, grad_state = chunk.backward(gradient[:, part].swapaxes(1, 2), grad_state)
        for grad, share in zip(grads, shares, strict=True):
            grad[:, :, part] = share

    grad_q, grad_k, grad_v, grad_beta, grad_log = (x.swapaxes(1, 2) for x in grads)
    unit, length = _unit_queries_and_keys(qkv, state.shape)
    grad_unit = np.concatenate([grad_q * key_dim**-0.5, grad_k], axis=2)
    grad_unit = grad_unit.reshape(*unit.shape[:3], -1, key_dim).sum(axis=3)
    grad_qk = (grad_unit - unit * vecdot(grad_unit, unit)[..., None]) / length
    beta, log_decay = (x.swapaxes(1, 2) for x in tokens[3:])
    grad_b = (grad_beta * beta * (1 - beta))[..., 0]
    grad_a = -grad_log[..., 0] * np.exp(log_rate) * sigmoid(gates[..., heads:] + bias)
    return (
        np.concatenate([x.reshape(batch, time, -1) for x in (grad_qk, grad_v)], axis=2),
        np.concatenate([grad_b, grad_a], axis=2),
        (grad_log * log_decay).sum(axis=(0, 1, 3)),
        grad_a.sum(axis=(0, 1)),
    )


def _chunks(qkv: np.ndarray) -> list[slice]:
    return [slice(first, first + _CHUNK) for first in range(0, qkv.shape[1], _CHUNK)]


def _unit_queries_and_keys(
    qkv: np.ndarray, state_shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Both as (batch, time, 2 * key heads, key_dim), and the lengths that they had."""
    _, heads, key_dim, value_dim = state_shape
    both = qkv[..., : -heads * value_dim].reshape(*qkv.shape[:2], -1, key_dim)
    length = np.sqrt(vecdot(both, both) + EPS)[..., None]
    return both / length, length


def _tokens(
    qkv: np.ndarray,
    gates: np.ndarray,
    log_rate: np.ndarray,
    bias: np.ndarray,
    state_shape: tuple[int, ...],
) -> _Tokens:
    _, heads, key_dim, value_dim = state_shape
    unit, _ = _unit_queries_and_keys(qkv, state_shape)
    both = unit.repeat(2 * heads // unit.shape[2], axis=2)
    q, k = both[:, :, :heads] * key_dim**-0.5, both[:, :, heads:]
    v = qkv[..., -heads * value_dim :].reshape(*qkv.shape[:2], heads, value_dim)
    beta = sigmoid(gates[..., :heads])
    log_decay = -np.exp(log_rate) * np.logaddexp(gates[..., heads:] + bias, 0)
    return _Tokens(*(x.swapaxes(1, 2) for x in (q, k, v, beta[..., None], log_decay[..., None])))


class _Chunk:
    """The tokens of `part`, which find S as `state`. Token i adds outer(k[i], writes[i]) to it."""

    def __init__(self, tokens: _Tokens, part: slice, state: np.ndarray) -> None:
        q, k, v, beta, log_decay = (x[:, :, part] for x in tokens)
        self.q, self.k, self.beta, self.state = q, k, beta, state
        # The decay from the chunk's start to token i, from token j to token i, and on to the end.
        total = log_decay.cumsum(axis=2, dtype=np.float64)
        self.from_start, self.to_end = (
            _decay(x, q.dtype) for x in (total, total[:, :, -1:] - total)
        )
        self.between = np.tril(_decay(np.minimum(total - total.mT, 0), q.dtype))
        # writes[i] = beta[i] * (errors[i] - the sum over j < i of overlaps[i, j] * writes[j])
        self.errors = v - self.from_start * (k @ state)
        self.overlaps = np.tril(k @ k.mT * self.between, -1)
        self.inverse = _inverse_of_one_plus(beta * self.overlaps)
        self.writes = self.inverse @ (beta * self.errors)
        self.scores = q @ k.mT * self.between

    def outputs(self) -> np.ndarray:
        return self.from_start * (self.q @ self.state) + self.scores @ self.writes

    def next_state(self) -> np.ndarray:
        return self.from_start[:, :, -1:] * self.state + (self.k * self.to_end).mT @ self.writes

    def backward(self, gradient: np.ndarray, grad_next: np.ndarray) -> tuple[_Tokens, np.ndarray]:
        """From the gradients of the outputs and the next S, those of the tokens and of this S."""
        q, k, beta, state, writes = self.q, self.k, self.beta, self.state, self.writes
        from_start, to_end, between = self.from_start, self.to_end, self.between
        solved = self.inverse.mT @ (self.scores.mT @ gradient + (k * to_end) @ grad_next)
        grad_v, grad_scores = beta * solved, gradient @ writes.mT
        grad_system = -np.tril(solved @ writes.mT, -1)
        grad_beta = vecdot(solved, self.errors) + vecdot(grad_system, self.overlaps)

        # q and k meet the first S, k meets the next one, and both meet the chunk's other keys.
        q_first, k_first = from_start * (gradient @ state.mT), -from_start * (grad_v @ state.mT)
        k_next = to_end * (writes @ grad_next.mT)
        with_q, with_k = grad_scores * between, grad_system * beta * between
        grad_q = q_first + with_q @ k
        grad_k = k_first + k_next + with_q.mT @ q + (with_k + with_k.mT) @ k
        carried = from_start[:, :, -1:] * grad_next
        grad_state = carried + q.mT @ (from_start * gradient) - k.mT @ (from_start * grad_v)

        # A token's decay acts on each term that spans it.
        pairs = grad_scores * self.scores + grad_system * beta * self.overlaps
        ending = pairs.sum(axis=-1) - pairs.sum(axis=-2)
        ending += vecdot(q_first, q) + vecdot(k_first, k) - (starting := vecdot(k_next, k))
        ending[..., -1] += starting.sum(axis=-1) + vecdot(carried, state).sum(axis=-1)
        grad_log = ending[..., ::-1].cumsum(axis=-1)[..., ::-1]
        return _Tokens(
            grad_q, grad_k, grad_v, grad_beta[..., None], grad_log[..., None]
        ), grad_state


def _decay(log: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.exp(np.maximum(log, _LEAST_LOG), dtype=dtype) * (log > _LEAST_LOG)


def _inverse_of_one_plus(lower: np.ndarray) -> np.ndarray:
    """(I + lower)^-1 for strictly lower triangles. Each round doubles the solved blocks."""
    size = lower.shape[-1]
    places = np.arange(size, like=lower)
    parted = places[:, None] ^ places  # Its top bit is the round that joins two.
    inverse = (parted == 0).astype(lower.dtype) - lower * (parted == 1)
    for bit in range(1, (size - 1).bit_length()):
        inverse -= inverse @ (lower * (parted >> bit == 1)) @ inverse
    return inverse
