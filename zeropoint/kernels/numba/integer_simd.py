"""The inner loops of the integer matmul, written out as LLVM IR for each weight format.

Arrays are laid out as in `QuantizedMatrix`, and their types say the format: codes are int8 or, for
4 bits, uint8. Scales are (panels, 16) for whole rows, (panels, blocks, 16) for blocks of 32, and
(panels, blocks, 2, 16) for blocks of 16. Nothing here checks bounds.
"""

import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from zeropoint.kernels.formats import BLOCK, PANEL
from zeropoint.kernels.numba.dot_products import I8, I32, DotProducts, constant, pick
from zeropoint.kernels.numba.simd import call, emit_prefetch
from zeropoint.kernels.numpy.matmul import LEAST_PEAK

LINE = 4 * PANEL  # bytes
_SCALE, _STARTS, WORDS = 8, 9, 12  # places in a block of rounded inputs, and its size
_F32, _WORD = ir.FloatType(), ir.IntType(64)


class _Array:
    """Vector loads and stores at `start + offset` elements, of which the second is a constant."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self.builder, self.kind, self.data = builder, kind, array.data
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.element = ir.HalfType() if kind.dtype == types.int16 else array.data.type.pointee

    def address(self, start: Any, offset: int, kind: Any) -> Any:
        at = self.builder.gep(self.builder.gep(self.data, [start]), [_WORD(offset)])
        return self.builder.bitcast(at, kind.as_pointer())

    def load(self, start: Any, offset: int, count: int) -> Any:
        kind = ir.VectorType(self.element, count)
        vector = self.builder.load(self.address(start, offset, kind), align=1)
        is_half = self.kind.dtype == types.int16
        return self.builder.fpext(vector, ir.VectorType(_F32, count)) if is_half else vector

    def load_some(self, start: Any, room: Any, count: int, fill: float) -> Any:
        """`count` floats, of which only the first `room` are read."""
        kind = ir.VectorType(_F32, count)
        operands = [
            self.address(start, 0, kind),
            I32(1),
            self._mask(room, count),
            constant(kind, fill),
        ]
        return call(self.builder, f"llvm.masked.load.v{count}f32.p0", kind, operands)

    def store_some(self, start: Any, room: Any, value: Any) -> None:
        count = value.type.count
        operands = [value, self.address(start, 0, value.type), I32(1), self._mask(room, count)]
        call(self.builder, f"llvm.masked.store.v{count}f32.p0", ir.VoidType(), operands)

    def _mask(self, room: Any, count: int) -> Any:
        b, lanes = self.builder, ir.Constant(ir.VectorType(I32, count), list(range(count)))
        return b.icmp_signed("<", lanes, _repeated(b, b.trunc(room, I32), count))

    def store(self, start: Any, offset: int, value: Any) -> None:
        self.builder.store(value, self.address(start, offset, value.type), align=1)


def _unboxed(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """An intrinsic's arguments, with arrays as `_Array` and tuples as lists."""

    def unbox(kind: Any, value: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            return list(map(unbox, kind, cgutils.unpack_tuple(builder, value)))
        return _Array(context, builder, kind, value) if isinstance(kind, types.Array) else value

    return list(map(unbox, signature.args, arguments))


def _repeated(builder: Any, number: Any, count: int) -> Any:
    alone = builder.insert_element(ir.Constant(ir.VectorType(number.type, 1), None), number, I32(0))
    return pick(builder, alone, [0] * count)


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, [a, b, c])


def _nearest(builder: Any, floats: Any) -> Any:
    """Rounded to 32-bit integers, which adding 1.5 * 2^23 leaves in a float's low bits."""
    ints = ir.VectorType(I32, floats.type.count)
    whole = call(builder, f"llvm.rint.v{ints.count}f32", floats.type, [floats])
    shifted = builder.bitcast(builder.fadd(whole, constant(floats.type, 1.5 * 2**23)), ints)
    return builder.sub(shifted, constant(ints, 0x4B400000))


def _bits(codes: _Array) -> int:
    return 8 if codes.kind.dtype == types.int8 else 4


def _codes(codes: _Array, block: Any, quad: int, lane: int, lanes: int) -> Any:
    """Inputs 4 * quad and on of the block that starts at byte `block`, for some rows of a panel."""
    if _bits(codes) == 8:
        return codes.load(block, quad * LINE + 4 * lane, 4 * lanes)
    b, packed = codes.builder, codes.load(block, quad // 2 * LINE + 4 * lane, 4 * lanes)
    return (
        b.lshr(packed, constant(packed.type, 4))
        if quad % 2
        else b.and_(packed, constant(packed.type, 15))
    )


@intrinsic
def round_row(typing: Any, inputs: Any, row: Any, x: Any, at: Any, factors: Any, codes: Any) -> Any:
    """Round row `at` of `x`, times the `factors` if there are any, into `inputs[row]`.

    Each block gets `WORDS` words: 32 codes, their scale, and three starts. Those are the sums of
    all its codes, of the first 16 and of the last 16, times -8 for 4-bit `codes` and -128 for 8.
    """

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        inputs, row, x, at, factors, codes = _unboxed(context, b, signature, arguments)
        blocks, width, ints = inputs.shape[1], x.shape[1], ir.VectorType(I32, BLOCK)
        with cgutils.for_range(b, blocks) as loop:
            k = b.mul(loop.index, _WORD(BLOCK))
            values = x.load_some(b.add(b.mul(at, width), k), b.sub(width, k), BLOCK, 0.0)
            values = b.fmul(values, factors.load_some(k, b.sub(factors.shape[0], k), BLOCK, 1.0))
            # Among bit patterns NaN is the largest, so it reaches the scale and then the result.
            magnitudes = b.and_(b.bitcast(values, ints), constant(ints, 0x7FFFFFFF))
            top = call(b, f"llvm.vector.reduce.umax.v{BLOCK}i32", I32, [magnitudes])
            top = call(b, "llvm.umax.i32", I32, [top, b.bitcast(_F32(LEAST_PEAK), I32)])
            peak = b.bitcast(top, _F32)
            rounded = _nearest(b, b.fmul(values, _repeated(b, b.fdiv(_F32(127), peak), BLOCK)))
            block = b.mul(b.add(b.mul(row, blocks), loop.index), _WORD(WORDS))
            inputs.store(block, 0, b.trunc(rounded, ir.VectorType(I8, BLOCK)))
            inputs.store(block, _SCALE, b.fmul(peak, _F32(1 / 127)))
            halves = [
                call(b, "llvm.vector.reduce.add.v16i32", I32, [pick(b, rounded, range(i, i + 16))])
                for i in (0, 16)
            ]
            for word, total in enumerate([b.add(*halves), *halves], _STARTS):
                inputs.store(block, word, b.mul(total, I32(-(2 ** (_bits(codes) - 1)))))

    return types.void(inputs, types.intp, x, types.intp, factors, codes), generate


@intrinsic
def multiply_tile(
    typing: Any, results: Any, inputs: Any, rows: Any, weights: Any, panels: Any, ahead: Any
) -> Any:
    """The products of some `rows` of the rounded `inputs` with some `panels` of the `weights`.

    `weights` are codes, scales and offsets. `results` are the output, its bias and residual, and
    the output's row and panel at which those of the tile count as 0. For each line that is read,
    memory is asked for the bytes at `ahead[0]` past the panel's start, which then move on by
    `ahead[1]`.
    """

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        results, *operands = _unboxed(context, b, signature, arguments)
        tile = _Tile(b, *operands)
        tile.multiply()
        tile.write(*results)

    return types.void(results, inputs, rows, weights, panels, ahead), generate


class _Tile:
    """The code of `multiply_tile`. A column is the part of a panel that fills one register."""

    def __init__(
        self, b: Any, inputs: _Array, rows: Any, weights: Any, panels: Any, ahead: Any
    ) -> None:
        self.b, self.inputs, self.rows, self.panels, self.ahead = b, inputs, rows, panels, ahead
        self.codes, self.scales, self.offsets = weights
        self.bits, self.blocks = _bits(self.codes), inputs.shape[1]
        self.dot = DotProducts(b, self.bits)
        self.lanes, self.floats = self.dot.lanes, ir.VectorType(_F32, self.dot.lanes)
        self.is_per_row, self.parts = self.scales.kind.ndim == 2, 1 + (self.scales.kind.ndim == 4)
        self.columns = list(itertools.product(range(len(panels)), range(0, PANEL, self.lanes)))
        cells = itertools.product(range(len(rows)), self.columns)
        self.totals = {cell: cgutils.alloca_once(b, self.floats) for cell in cells}

    def multiply(self) -> None:
        b = self.b
        for total in self.totals.values():
            b.store(constant(self.floats, 0.0), total)
        with cgutils.for_range(b, self.blocks) as loop:
            self._prefetch(loop.index)
            for part in range(self.parts):
                self._add_products(loop.index, part)
        if self.is_per_row:
            for (_, column), total in self.totals.items():
                b.store(b.fmul(b.load(total), self._term(self.scales, column, None, 0)), total)
            return
        has_offsets = b.icmp_signed(">", self.offsets.shape[0], _WORD(0))
        with cgutils.for_range(b, b.select(has_offsets, self.blocks, _WORD(0))) as loop:
            for part in range(self.parts):
                self._add_offsets(loop.index, part)

    def write(self, out: _Array, bias: _Array, residual: _Array, top: Any, left: Any) -> None:
        b, width = self.b, out.shape[1]
        places = {}
        for index, (panel, lane) in self.totals:
            column = b.add(b.mul(b.add(left, self.panels[panel]), _WORD(PANEL)), _WORD(lane))
            at = b.add(b.mul(b.add(top, self.rows[index]), width), column)
            places[self.totals[index, (panel, lane)]] = column, at, b.sub(width, column)
        for terms, place in (bias, 0), (residual, 1):
            with b.if_then(b.icmp_signed(">", terms.shape[0], _WORD(0))):
                for total, where in places.items():
                    term = terms.load_some(where[place], where[2], self.lanes, 0.0)
                    b.store(b.fadd(b.load(total), term), total)
        # Some CPUs are slow to store with a mask.
        is_whole = b.icmp_signed("==", b.urem(width, _WORD(BLOCK)), _WORD(0))
        with b.if_else(is_whole) as (whole, ragged):
            with whole:
                for total, (_, at, _) in places.items():
                    out.store(at, 0, b.load(total))
            with ragged:
                for total, (_, at, room) in places.items():
                    out.store_some(at, room, b.load(total))

    def _add_products(self, block: Any, part: int) -> None:
        """totals += input scale * weight scale * the integer dot product, for one block."""
        b, dot, lanes, quads = self.b, self.dot, self.lanes, BLOCK // 4 // self.parts
        starts = [self._start(row, block, part) for row in self.rows]
        sums = {cell: dot.first(starts[cell[0]]) for cell in self.totals}
        for quad in range(part * quads, (part + 1) * quads):
            weights = {}
            for panel, lane in self.columns:
                at = self._at(self.panels[panel], block, self.bits * LINE)
                weights[panel, lane] = dot.prepare(_codes(self.codes, at, quad, lane, lanes))
            for index, row in enumerate(self.rows):
                four = self._input(row, block, quad)
                for column, line in weights.items():
                    cell = index, column
                    sums[cell] = dot.add(sums[cell], line, b.bitcast(four, dot.bytes))
        for (index, column), total in self.totals.items():
            products = b.sitofp(dot.last(sums[index, column], starts[index]), self.floats)
            scale = self._input(self.rows[index], block, _SCALE, _F32)
            if not self.is_per_row:
                products = b.fmul(products, self._term(self.scales, column, block, part))
            b.store(_multiply_add(b, products, scale, b.load(total)), total)

    def _add_offsets(self, block: Any, part: int) -> None:
        """totals += offset * the sum of the block's inputs."""
        b, per_start = self.b, constant(self.floats, -(0.5 ** (self.bits - 1)))
        for (index, column), total in self.totals.items():
            row = self.rows[index]
            codes = b.fmul(b.sitofp(self._start(row, block, part), self.floats), per_start)
            inputs = b.fmul(codes, self._input(row, block, _SCALE, _F32))
            offset = self._term(self.offsets, column, block, part)
            b.store(_multiply_add(b, inputs, offset, b.load(total)), total)

    def _prefetch(self, block: Any) -> None:
        b, (distance, pace) = self.b, self.ahead
        # One row reads a weight once. Saying so is faster on Zen 3, and slower on Zen 5.
        is_reused = len(self.rows) > 1 or self.lanes == 16
        for panel, line in itertools.product(self.panels, range(self.bits)):
            lines = b.add(b.mul(block, _WORD(self.bits)), _WORD(line))
            start = b.add(self._at(panel, _WORD(0), self.bits * LINE), distance)
            address = self.codes.address(b.add(start, b.mul(lines, pace)), 0, I8)
            emit_prefetch(b, address, is_reused)

    def _at(self, row: Any, block: Any, size: int) -> Any:
        """Where a block starts, in an array with `size` elements for each."""
        return self.b.mul(self.b.add(self.b.mul(row, self.blocks), block), _WORD(size))

    def _start(self, row: Any, block: Any, part: int) -> Any:
        return self._input(row, block, _STARTS + part + self.parts - 1)

    def _input(self, row: Any, block: Any, word: int, kind: Any = I32) -> Any:
        """One word of a block of the inputs, in every lane."""
        address = self.inputs.address(self._at(row, block, WORDS), word, kind)
        return _repeated(self.b, self.b.load(address), self.lanes)

    def _term(self, terms: _Array, column: tuple[int, int], block: Any, part: int) -> Any:
        """A column's scales or offsets."""
        panel, lane = self.panels[column[0]], column[1]
        if self.is_per_row:
            return terms.load(self.b.mul(panel, _WORD(PANEL)), lane, self.lanes)
        at = self._at(panel, block, self.parts * PANEL)
        return terms.load(at, part * PANEL + lane, self.lanes)


@intrinsic
def transpose_block(
    typing: Any, out: Any, weights: Any, inverses: Any, source: Any, block: Any
) -> Any:
    """One block of 32 inputs of the panel `source`, as four lines in each of `out`'s two panels.

    Values are multiplied by their rows' `inverses` and rounded to int8. The codes of a matrix
    with one scale a row are that already.
    """

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        out, weights, inverses, source, block = _unboxed(context, b, signature, arguments)
        (codes, scales, offsets), bits = weights, _bits(weights[0])
        blocks = b.udiv(codes.shape[1], _WORD(bits))
        number, floats = b.add(b.mul(source, blocks), block), ir.VectorType(_F32, LINE)
        at, parts = b.mul(number, _WORD(bits * LINE)), 1 + (scales.kind.ndim == 4)
        has_offsets = b.icmp_signed(">", offsets.shape[0], _WORD(0))

        def spread(terms: _Array, start: Any, offset: int) -> Any:
            return pick(b, terms.load(start, offset, PANEL), [i // 4 for i in range(LINE)])

        def line(quad: int) -> Any:
            found = _codes(codes, at, quad, 0, PANEL)
            if scales.kind.ndim == 2:
                return found
            found = b.sub(found, constant(found.type, 8)) if bits == 4 else found
            where = b.mul(number, _WORD(parts * PANEL)), quad * parts // 8 * PANEL
            offset = cgutils.alloca_once(b, floats)
            b.store(constant(floats, 0.0), offset)
            with b.if_then(has_offsets):
                b.store(spread(offsets, *where), offset)
            values = _multiply_add(
                b, b.sitofp(found, floats), spread(scales, *where), b.load(offset)
            )
            scaled = b.fmul(values, spread(inverses, b.mul(source, _WORD(PANEL)), 0))
            return b.trunc(_nearest(b, scaled), found.type)

        for half in range(2):
            lines = [line(4 * half + quad) for quad in range(4)]
            for group in range(4):  # of four rows, whose 4 x 4 squares are each turned over
                order = [i // 16 * LINE + 16 * group + i % 4 * 4 + i % 16 // 4 for i in range(32)]
                left, right = pick(b, lines[0], order, lines[1]), pick(b, lines[2], order, lines[3])
                start = b.mul(
                    b.add(b.mul(out.shape[1], _WORD(half)), b.mul(source, _WORD(4))), _WORD(LINE)
                )
                out.store(start, group * LINE, pick(b, left, range(LINE), right))

    return types.void(out, weights, inverses, types.intp, types.intp), generate


@intrinsic(prefer_literal=True)
def spaced(typing: Any, start: Any, step: Any, stop: Any, count: Any) -> Any:
    """A tuple of `count` numbers from `start` on. Past `stop`, the last is just done again."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    result = types.UniTuple(types.intp, count.literal_value)

    def generate(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        start, step, stop, _ = arguments
        numbers = (b.add(start, b.mul(step, _WORD(index))) for index in range(len(result)))
        last = b.sub(stop, _WORD(1))
        return context.make_tuple(
            b, result, [call(b, "llvm.smin.i64", _WORD, [number, last]) for number in numbers]
        )

    return result(types.intp, types.intp, types.intp, count), generate
