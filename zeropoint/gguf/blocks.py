"""GGUF's quantized types, as the codes and scales of a `QuantizedMatrix`. Nothing is rounded.

A row is stored as blocks of 32 or 256 weights. Each decoder takes the blocks as rows of bytes, and
gives the codes, the scales and any offsets, with weight = scale * code + offset.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from zeropoint.kernels.formats import BLOCK, QuantizedMatrix, row_tiles

Parts = tuple[np.ndarray, ...]

# The values that the 4-bit codes of IQ4_NL and IQ4_XS stand for.
_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8
)


def _fields(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Numbers of `bits` each. The low bits of `run` bytes come first, then their next bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    numbers = packed.reshape(len(packed), -1, 1, run) >> shifts & (2**bits - 1)
    return numbers.reshape(len(packed), -1).view(np.int8)


def _half(blocks: np.ndarray, at: int) -> np.ndarray:
    return blocks[:, at : at + 2].view("<f2")


def _single(blocks: np.ndarray, at: int) -> np.ndarray:
    """A float16 of each block as float32, in which its product with a small integer is exact."""
    return _half(blocks, at).astype(np.float32)


def _centred(codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray) -> Parts:
    """Codes from 0 to 15 as ours, from -8 to 7."""
    return codes - 8, scales, offsets + 8 * scales


def _q8_0(blocks: np.ndarray) -> Parts:
    return blocks[:, 2:].view(np.int8), _half(blocks, 0)


def _q4_0(blocks: np.ndarray) -> Parts:
    return _fields(blocks[:, 2:], 4, 16) - 8, _half(blocks, 0)


def _q4_1(blocks: np.ndarray) -> Parts:
    return _centred(_fields(blocks[:, 4:], 4, 16), _single(blocks, 0), _single(blocks, 2))


def _five_bits(packed: np.ndarray) -> np.ndarray:
    return _fields(packed[:, :4], 1, 1) * 16 + _fields(packed[:, 4:], 4, 16)


def _q5_0(blocks: np.ndarray) -> Parts:
    return _five_bits(blocks[:, 2:]) - 16, _half(blocks, 0)


def _q5_1(blocks: np.ndarray) -> Parts:
    return _five_bits(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)


def _q2_k(blocks: np.ndarray) -> Parts:
    scales, minimums = np.hsplit(_fields(blocks[:, :16], 4, 16), 2)
    codes = _fields(blocks[:, 16:80], 2, 32)
    return codes, _single(blocks, 80) * scales, -_single(blocks, 82) * minimums


def _q3_k(blocks: np.ndarray) -> Parts:
    codes = _fields(blocks[:, :32], 1, 32) * 4 + _fields(blocks[:, 32:96], 2, 32) - 4
    scales = _fields(blocks[:, 96:104], 4, 8) + _fields(blocks[:, 104:108], 2, 4) * 16 - 32
    return codes, _single(blocks, 108) * scales


def _k_scales(blocks: np.ndarray) -> Parts:
    """Q4_K and Q5_K begin with two factors, then eight scales and eight minimums of six bits."""
    early = blocks[:, 4:12]
    late = (early >> 6).view(np.int8) * 16 + _fields(blocks[:, 12:16], 4, 4)
    scales, minimums = (np.hstack([early[:, x] & 63, late[:, x]]) for x in np.s_[:4, 4:])
    return _single(blocks, 0) * scales, -_single(blocks, 2) * minimums


def _q4_k(blocks: np.ndarray) -> Parts:
    return _centred(_fields(blocks[:, 16:], 4, 32), *_k_scales(blocks))


def _q5_k(blocks: np.ndarray) -> Parts:
    codes = _fields(blocks[:, 16:48], 1, 32) * 16 + _fields(blocks[:, 48:], 4, 32)
    return codes, *_k_scales(blocks)


def _q6_k(blocks: np.ndarray) -> Parts:
    codes = _fields(blocks[:, :128], 4, 64) + _fields(blocks[:, 128:192], 2, 32) * 16 - 32
    return codes, _single(blocks, 208) * blocks[:, 192:208].view(np.int8)


def _iq4_nl(blocks: np.ndarray) -> Parts:
    return _LEVELS[_fields(blocks[:, 2:], 4, 16)], _half(blocks, 0)


def _iq4_xs(blocks: np.ndarray) -> Parts:
    scales = _fields(blocks[:, 2:4], 2, 1) * 16 + _fields(blocks[:, 4:8], 4, 1) - 32
    return _LEVELS[_fields(blocks[:, 8:], 4, 16)], _single(blocks, 0) * scales


class BlockType(NamedTuple):
    decode: Callable[[np.ndarray], Parts]
    bits: int  # in which its codes are held


BLOCK_TYPES = {
    "Q8_0": BlockType(_q8_0, 8),
    "Q4_0": BlockType(_q4_0, 4),
    "Q4_1": BlockType(_q4_1, 4),
    "Q5_0": BlockType(_q5_0, 8),
    "Q5_1": BlockType(_q5_1, 8),
    "Q2_K": BlockType(_q2_k, 4),
    "Q3_K": BlockType(_q3_k, 4),
    "Q4_K": BlockType(_q4_k, 4),
    "Q5_K": BlockType(_q5_k, 8),
    "Q6_K": BlockType(_q6_k, 8),
    "IQ4_NL": BlockType(_iq4_nl, 8),
    "IQ4_XS": BlockType(_iq4_xs, 8),
}


def decode(rows: np.ndarray, kind: str, block_bytes: int) -> QuantizedMatrix:
    """The matrix that is stored as these `rows` of bytes."""
    decoder, bits = BLOCK_TYPES[kind]
    tiles = [decoder(rows[tile].reshape(-1, block_bytes)) for tile in row_tiles(rows, 1 << 17)]
    parts = [np.concatenate(part).reshape(len(rows), -1) for part in zip(*tiles, strict=True)]
    codes, scales, offsets, *_ = *parts, None
    return QuantizedMatrix.pack(codes, scales, offsets, bits)


def own_type(matrix: QuantizedMatrix) -> str | None:
    """Q4_0 or Q8_0, if that has the grid of `matrix`.

    A scale for a whole row counts, though it is then rounded to float16: every code is kept.
    """
    is_per_block = matrix.block == BLOCK and matrix.scales.dtype == np.float16
    fits = matrix.shape[1] % BLOCK == 0 and (is_per_block or matrix.block == matrix.shape[1])
    return f"Q{matrix.bits}_0" if fits and matrix.offsets is None else None


def encode(matrix: QuantizedMatrix, kind: str) -> np.ndarray:
    """The rows of bytes of a matrix that has an `own_type`, as Q8_0 or, for 4 bits, as Q4_0."""
    codes, scales, _ = matrix.unpack()
    codes = codes.reshape(len(codes), -1, BLOCK)
    scales = np.broadcast_to(scales, codes.shape[:2]).astype("<f2", order="C")
    if kind == "Q4_0":
        codes = (codes[..., :16] + 8) | (codes[..., 16:] + 8) << 4
    blocks = [scales[..., None].view(np.uint8), codes.view(np.uint8)]
    return np.concatenate(blocks, axis=2).reshape(len(codes), -1)
