"""The hand-written vectors lower to each CPU's own instructions. Nothing is run on the other."""

import re

import numpy as np
import pytest

numba = pytest.importorskip("numba")


@pytest.fixture(scope="module")
def program():
    from zeropoint.kernels.numba import simd

    # Without Numba's reference counting, whose code is particular to the host.
    @numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
    def everything(floats, halves, ieee_halves):
        simd.prefetch(floats, 64)
        a, b, c = simd.load(floats, 0), simd.load(halves, 0), simd.load(floats, 8)
        d = simd.multiply_add(a, b, c) * simd.splat(2) + simd.load_splat(floats, 9)
        simd.store(floats, 0, simd.transposed((a, b, c, d, a, b, c, d))[3])
        simd.store(ieee_halves, 0, simd.load(ieee_halves, 8) * d)
        return simd.total(d)

    signature = tuple(numba.typeof(np.zeros(1, dtype)) for dtype in ("f4", "u2", "i2"))
    everything.compile(signature)
    return re.sub(r"^target .*", "", everything.inspect_llvm(signature), flags=re.MULTILINE)


@pytest.mark.parametrize(
    ("triple", "cpu", "instruction"),
    [("aarch64-linux-gnu", "generic", "fmla"), ("x86_64-linux-gnu", "haswell", "vfmadd")],
)
def test_vectors_compile_for(program, triple, cpu, instruction):
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        target = binding.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip(f"this LLVM was built without {triple}")
    assert not re.search(r"llvm\.(x86|aarch64)\.", program)
    module = binding.parse_assembly(program)
    module.triple = triple
    assembly = target.create_target_machine(cpu).emit_assembly(module)
    assert instruction in assembly
    assert not re.search("hfsf|sfhf|gnu_[hf]2[fh]", assembly), "float16 needs a library call"
