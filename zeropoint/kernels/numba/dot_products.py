"""Integer dot products in each CPU's own instructions, as LLVM IR.

Every set of instructions does the same thing. A 32-bit lane holds four weights of one row, and
gets the sum of their products with four inputs, which are the same in every lane. The sums are
exact, so the choice of instructions never changes a result.
"""

from typing import Any

from llvmlite import ir

from zeropoint.kernels.numba.jit import FEATURES
from zeropoint.kernels.numba.simd import call

I8, I16, I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)


def constant(like: Any, value: float) -> Any:
    return ir.Constant(like, [value] * like.count)


def pick(builder: Any, vector: Any, lanes: Any, second: Any = None) -> Any:
    """A vector of the given lanes. Those of `second` are numbered after the first's."""
    lanes = list(lanes)
    numbers = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
    return builder.shuffle_vector(vector, second or vector, numbers)


class Portable:
    """Plain multiplications, for any CPU. The others override what they do differently.

    4-bit weights come as bytes from 0 to 15, and 8-bit ones signed. `start` is the sum of the
    inputs times -8 or -128, which cancels the excess of weights that are read as unsigned.
    """

    lanes = 4  # 32-bit lanes in a register
    tile = 2, 1  # the input rows and weight panels whose sums fit the registers

    def __init__(self, builder: Any, bits: int) -> None:
        self.builder, self.bits = builder, bits
        self.bytes, self.shorts, self.ints = (
            ir.VectorType(kind, self.lanes * 32 // kind.width) for kind in (I8, I16, I32)
        )

    def first(self, start: Any) -> Any:
        """The sums before any product."""
        return start if self.bits == 4 else constant(self.ints, 0)

    def prepare(self, weights: Any) -> Any:
        """What is done to weights once, for all the input rows."""
        return weights

    def add(self, sums: Any, weights: Any, inputs: Any) -> Any:
        b, count = self.builder, self.bytes.count
        wide = ir.VectorType(I32, count)
        products = b.mul(b.sext(weights, wide), b.sext(inputs, wide))
        for _ in range(2):
            even, odd = (pick(b, products, range(i, products.type.count, 2)) for i in (0, 1))
            products = b.add(even, odd)
        return b.add(sums, products)

    def last(self, sums: Any, start: Any) -> Any:
        """The sums as 32-bit integers, after at most 32 inputs."""
        return sums


class ArmDot(Portable):
    tile = 2, 1

    def add(self, sums: Any, weights: Any, inputs: Any) -> Any:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return call(self.builder, name, self.ints, [sums, weights, inputs])


class Avx2(Portable):
    """pmaddubsw multiplies unsigned by signed bytes, and adds pairs of them in 16 bits.

    With 4-bit weights a whole block fits there. With 8 only one pair does, and only if the
    weights' signs move over to the inputs.
    """

    lanes, tile = 8, (4, 1)
    _PAIRS, _WIDEN = "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"

    def first(self, start: Any) -> Any:
        return constant(self.shorts if self.bits == 4 else self.ints, 0)

    def add(self, sums: Any, weights: Any, inputs: Any) -> Any:
        b = self.builder
        if self.bits == 8:
            inputs, name = self._signed_like(inputs, weights), f"llvm.abs.v{self.bytes.count}i8"
            weights = call(b, name, self.bytes, [weights, ir.IntType(1)(0)])
        pairs = call(b, self._PAIRS, self.shorts, [weights, inputs])
        if self.bits == 8:
            return b.add(sums, self._widened(pairs))
        # It never saturates. But LLVM would reorder plain additions, and run out of registers.
        return call(b, f"llvm.sadd.sat.v{self.shorts.count}i16", self.shorts, [sums, pairs])

    def last(self, sums: Any, start: Any) -> Any:
        return sums if self.bits == 8 else self.builder.add(self._widened(sums), start)

    def _signed_like(self, inputs: Any, weights: Any) -> Any:
        return call(self.builder, "llvm.x86.avx2.psign.b", self.bytes, [inputs, weights])

    def _widened(self, pairs: Any) -> Any:
        return call(self.builder, self._WIDEN, self.ints, [pairs, constant(self.shorts, 1)])


class Avx512(Avx2):
    """The same in registers of twice the width, for which a mask takes the place of psign."""

    lanes, tile = 16, (4, 2)
    _PAIRS, _WIDEN = "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"

    def _signed_like(self, inputs: Any, weights: Any) -> Any:
        b = self.builder
        return b.select(b.icmp_signed("<", weights, constant(self.bytes, 0)), b.neg(inputs), inputs)


class Vnni256(Portable):
    """vpdpbusd does it all in one instruction, for unsigned weights."""

    lanes, tile = 8, (4, 1)

    def first(self, start: Any) -> Any:
        return start

    def prepare(self, weights: Any) -> Any:
        return weights if self.bits == 4 else self.builder.xor(weights, constant(self.bytes, -128))

    def add(self, sums: Any, weights: Any, inputs: Any) -> Any:
        # LLVM upgrades this signature, which is the only one that its older versions know.
        words = [self.builder.bitcast(operand, self.ints) for operand in (weights, inputs)]
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return call(self.builder, name, self.ints, [sums, *words])


class Vnni512(Vnni256):
    lanes, tile = 16, (4, 2)


def best_for(features: str) -> type[Portable]:
    """The fastest instructions among LLVM's features of a CPU, such as "+avx2,-avx512f"."""
    choices = {
        "+avx512vnni": Vnni512,
        "+avxvnni": Vnni256,
        "+avx512bw": Avx512,
        "+avx2": Avx2,
        "+dotprod": ArmDot,
    }
    present = features.split(",")
    return next((choice for name, choice in choices.items() if name in present), Portable)


DotProducts = best_for(FEATURES)
