"""Quantized matrices, and their products in each set of instructions."""

import ctypes
import itertools

import numpy as np
import pytest
from llvmlite import binding, ir

from zeropoint import ZeroPointError
from zeropoint.base.threads import using_threads
from zeropoint.kernels.dispatch import using_backend
from zeropoint.kernels.formats import DTYPES, QuantizedMatrix, quantize, stack_rows
from zeropoint.kernels.numba import dot_products
from zeropoint.kernels.numpy import matmul

rng = np.random.default_rng(0)
# bits, block, offsets: int8, Q4_0, Q8_0, Q4_K and Q6_K
FORMATS = [(8, None, False), (4, 32, False), (8, 32, False), (4, 32, True), (8, 16, False)]


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def random_matrix(rows, width, bits, block, has_offsets):
    """A matrix with every code that there is, and the values that it stands for."""
    codes = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (rows, width), np.int8)
    codes = codes if block else np.maximum(codes, -127)
    blocks = -(-width // (block or width))
    scales, offsets = (normal(2, rows, blocks) / 2**bits).astype("f2" if block else "f4")
    scales, offsets = scales if block else abs(scales), offsets if has_offsets else None
    spread = [
        x.astype("f4").repeat(block or width, 1)[:, :width]
        for x in (scales, offsets)
        if x is not None
    ]
    return QuantizedMatrix.pack(codes, scales, offsets, bits), codes * spread[0] + sum(spread[1:])


@pytest.mark.parametrize("form", FORMATS)
def test_a_matrix_keeps_its_values_through_slices_stacks_and_arrays(form):
    matrix, values = random_matrix(37, 80, *form)
    np.testing.assert_array_equal(matrix, values)
    for cut in 16, 5:
        np.testing.assert_array_equal(stack_rows([matrix[:cut], matrix[cut:]]), values)
    assert np.shares_memory(matrix[16:].codes, matrix.codes)
    np.testing.assert_array_equal(QuantizedMatrix.from_arrays(matrix.arrays(), (37, 80)), values)
    with pytest.raises(ZeroPointError, match="not a quantized matrix of shape"):
        QuantizedMatrix.from_arrays(matrix.arrays(), (49, 80))


@pytest.mark.parametrize(
    ("dtype", "sensitive", "steps"),
    [("int8", False, 253), ("int4", True, 240), ("int4", False, 7.9)],
)
def test_rounding_is_within_a_step_and_keeps_zero_rows(dtype, sensitive, steps):
    matrix = normal(4, 40) * np.float32([[0], [1], [10], [1e4]])
    error = abs(np.asarray(quantize(matrix, DTYPES[dtype], sensitive)) - matrix).max(axis=1)
    assert (error <= abs(matrix).max(axis=1) / steps).all()


@pytest.mark.parametrize("form", [FORMATS[0], FORMATS[3], FORMATS[4]])
def test_products_are_near_the_exact_ones_and_the_same_on_both_backends(form):
    for (rows, width, outputs), threads in itertools.product([(259, 80, 37), (1, 64, 150)], (1, 3)):
        matrix, values = random_matrix(outputs, width, *form)
        x, gradient, ids = normal(rows, width), normal(rows, outputs), np.array([[outputs - 1, 0]])
        results = []
        for backend in "numpy", "numba":
            with using_backend(backend), using_threads(threads):
                results.append([
                    matmul.linear(x, matrix, gradient[0], gradient),
                    matmul.linear_input_gradient(gradient, matrix),
                    matmul.embedding(ids, matrix),
                ])  # fmt: skip
        exact = x @ values.T + gradient[0] + gradient, gradient @ values, values[ids]
        for expected, plain, compiled in zip(exact, *results, strict=True):
            np.testing.assert_allclose(compiled, plain, 1e-4, 1e-4)
            assert np.linalg.norm(plain - expected) < 0.02 * np.linalg.norm(expected)


def test_a_row_gets_the_same_result_alone_and_among_others():
    matrix, x = quantize(normal(48, 96), DTYPES["int8"]), normal(7, 96)
    with using_backend("numba"):
        alone = [matmul.linear(row, matrix, None, None) for row in x]
        np.testing.assert_array_equal(matmul.linear(x, matrix, None, None), alone)


def test_nan_in_an_input_is_not_rounded_away(backend):
    x = normal(2, 64)
    x[1, 40] = np.nan
    result = matmul.linear(x, quantize(normal(16, 64), DTYPES["int8"]), None, None)
    assert np.isnan(result).tolist() == [[False] * 16, [True] * 16]


def dot_product_module(instructions, bits):
    """dot(sums, weights, inputs): eight lines of each, and the start, which is in `sums`."""
    module = ir.Module()
    pointer = ir.IntType(8).as_pointer()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer] * 3), "dot")
    b = ir.IRBuilder(function.append_basic_block())
    dot = instructions(b, bits)
    out = b.bitcast(function.args[0], dot.ints.as_pointer())
    sums = dot.first(start := b.load(out, align=1))
    for line in range(8):
        weights, inputs = (
            b.load(b.gep(b.bitcast(x, dot.bytes.as_pointer()), [ir.IntType(32)(line)]), align=1)
            for x in function.args[1:]
        )
        sums = dot.add(sums, dot.prepare(weights), inputs)
    b.store(dot.last(sums, start), out, align=1)
    b.ret_void()
    return binding.parse_assembly(str(module))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("Portable", None),
        ("Avx2", "avx2"),
        ("Avx512", "avx512bw"),
        ("Vnni256", "avx512vnni"),
        ("Vnni512", "avx512vnni"),
        ("ArmDot", "dotprod"),
    ],
)
def test_each_set_of_instructions_sums_exactly_even_at_the_extremes(name, feature, bits):
    binding.initialize_native_target(), binding.initialize_native_asmprinter()
    features, instructions = binding.get_host_cpu_features(), getattr(dot_products, name)
    if feature and not features.get(feature):
        pytest.skip(f"This CPU lacks {feature}.")
    machine = binding.Target.from_default_triple().create_target_machine(
        features=features.flatten()
    )
    engine = binding.create_mcjit_compiler(dot_product_module(instructions, bits), machine)
    engine.finalize_object()
    dot = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(engine.get_function_address("dot"))
    top, shape = 2 ** (bits - 1), (8, instructions.lanes, 4)
    weights, inputs = (
        rng.integers(-top, top, shape, np.int8),
        rng.integers(-127, 128, shape, np.int8),
    )
    weights[:, :4], inputs[:, :3] = np.c_[[-top, -top, top - 1, top - 1]], np.c_[[127, -127, 127]]
    sums = -top * inputs.sum(axis=(0, 2), dtype=np.int32)
    stored = weights + np.int8(8 * (bits == 4))
    dot(sums.ctypes.data, stored.ctypes.data, inputs.ctypes.data)
    np.testing.assert_array_equal(sums, (weights.astype(int) * inputs).sum(axis=(0, 2)))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("triple", "cpu", "features", "instruction"),
    [
        ("aarch64-linux-gnu", "generic", "+dotprod", "sdot"),
        ("x86_64-linux-gnu", "alderlake", "+avx2,+avxvnni", "vpdpbusd"),
        ("x86_64-linux-gnu", "skylake-avx512", "+avx2,+avx512bw", "vpmaddubsw"),
    ],
)
def test_other_cpus_get_their_own_dot_products(triple, cpu, features, instruction, bits):
    binding.initialize_all_targets(), binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(cpu, features)
    except RuntimeError:
        pytest.skip(f"This LLVM was built without {triple}.")
    module = dot_product_module(dot_products.best_for(features), bits)
    module.triple = triple
    assert instruction in machine.emit_assembly(module)
