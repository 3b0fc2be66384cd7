"""Operations on packed texts: (tokens, ...), text after text, with no padding.

`mask` is (batch, time), and true where a token lies.
"""

import numpy as np

from zeropoint.autograd import Tensor, record
from zeropoint.functional.random import generator
from zeropoint.kernels.arrays import beside
from zeropoint.kernels.numpy import bidirectional as kernels


def bidirectional_attention(
    qkv: Tensor,
    mask: np.ndarray,
    bias: Tensor | None = None,
    window: int | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """softmax(q k^T / sqrt(head_dim) + bias) v, where a token sees its own text on both sides.

    qkv is (tokens, 3 * heads, head_dim), and the result (tokens, heads * head_dim). `bias` is
    (heads, 2 * time - 1), by the key's offset from the query. A query sees `window` places far.
    """
    seed, reach = int(generator().integers(2**63)) if dropout else 0, mask.shape[1]
    table = None if bias is None else bias.data
    arguments = qkv.data, mask, table, reach if window is None else window, dropout, seed

    def backward(gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return kernels.bidirectional_attention_backward(gradient, *arguments)

    return record(kernels.bidirectional_attention(*arguments), (qkv, bias), backward)


def unpack(x: Tensor, mask: np.ndarray) -> Tensor:
    """(tokens, ...) to (batch, time, ...), with zeros for padding."""
    return record(kernels.with_padding(x.data, mask), (x,), lambda gradient: (gradient[mask],))


def row_starts(mask: np.ndarray) -> np.ndarray:
    """Where each text begins among the packed tokens."""
    lengths = mask.sum(axis=1)
    return lengths.cumsum() - lengths


def row_sums(x: Tensor, mask: np.ndarray, weights: np.ndarray) -> Tensor:
    """Each text's sum of its tokens' states times their `weights`, which are (batch, time)."""
    rows, shares = np.nonzero(mask)[0], beside(weights[mask].astype(x.dtype), x.data)
    matrix = np.zeros((len(mask), len(rows)), x.dtype, like=x.data)
    matrix[rows, np.arange(len(rows))] = shares
    return record(matrix @ x.data, (x,), lambda gradient: (gradient[rows] * shares[:, None],))
