"""Each compiled kernel gives what its NumPy version gives, in its result and in its arguments."""

import copy
import importlib
import inspect
import itertools
import pkgutil

import numpy as np
import pytest

import zeropoint.kernels.numpy
from zeropoint.base.threads import using_threads
from zeropoint.kernels.dispatch import KERNELS, compiled_version, using_backend
from zeropoint.kernels.formats import DTYPES, quantize
from zeropoint.kernels.numpy.attention import NO_WINDOW
from zeropoint.kernels.numpy.gates import ACTIVATIONS
from zeropoint.kernels.numpy.images import max_pool, patches
from zeropoint.kernels.numpy.slot_attention import Memory, Terms
from zeropoint.kernels.numpy.slots import Entries, Layout

for module in pkgutil.iter_modules(zeropoint.kernels.numpy.__path__):
    importlib.import_module(f"zeropoint.kernels.numpy.{module.name}")

rng = np.random.default_rng(0)
BOTH = (False, True)
WHOLE = [(1, 16, 2), (32, 32, 2), (75, 48, 1), (9, 6, 2)]  # time, head_dim, kv_heads


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def linear_cases():
    sizes = [
        (61, 1088, 192),
        (1, 64, 37),
        (1, 32, 1),
        (2, 32, 5),
        (7, 96, 50),
        (60, 32, 9),
        (3, 20, 8),
    ]
    for (rows, width, outputs), dtype in itertools.product(sizes, DTYPES.values()):
        weight = quantize(normal(outputs, width) / 9, dtype)
        yield normal(1, rows, width), weight, None, None
        yield normal(width, rows).T, weight, normal(outputs), normal(rows, outputs)


def attention_cases():
    for time, head_dim, start, count in [
        (1, 16, [5, 0], [1, 1]),
        (1, 64, [70, 9], [1, 0]),
        (6, 32, [0, 3], [6, 2]),
        (9, 8, [70, 60], [1, 9]),
        (70, 16, [2, 0], [70, 11]),
        (3, 6, [1, 2], [3, 3]),
    ]:
        keys, values = normal(2, 2, 2, 80, head_dim)
        for window, dtype in (NO_WINDOW, "f4"), (4, "f4"), (NO_WINDOW, "f2"):
            where = keys.astype(dtype), values.astype(dtype), np.array(start), np.array(count)
            yield normal(2, time, 10, head_dim), *where, 0.2, window
            yield normal(1, sum(count) + 2, 10, head_dim), *where, 0.2, window  # packed


def bidirectional_cases():
    for lengths, head_dim in ([1], 16), ([17, 3, 16], 32), ([150, 40], 16), ([5, 2], 6):
        mask = np.arange(time := max(lengths)) < np.array(lengths)[:, None]
        mask[-1] = rng.permutation(mask[-1])  # Padding may lie anywhere.
        for bias, window in itertools.product((None, normal(2, 2 * time - 1)), (time, 0, 5)):
            yield 2 * normal(sum(lengths), 6, head_dim), mask, bias, window, 0.0, 0


def slot_entries(size, head_dim):
    return Entries(*normal(2, 2, 3, size, head_dim), 1 + normal(2, 3, size, 4) ** 2)


def lightest(size, count):
    return np.sort(np.argsort(normal(2, 3, size))[..., :count])


def every_kind_of_half(head_dim):
    halves = rng.integers(1 << 16, size=(2, 3, 7, head_dim), dtype=np.uint16).view(np.float16)
    halves[np.isnan(halves)] = np.nan  # A signalling NaN would warn.
    return halves


def merge_cases(backward):
    pool, metric = slot_entries(11, 6), normal(3, 12)
    destination = rng.permuted(np.tile(np.arange(11) % 7, (2, 3, 1)), axis=-1)
    if backward:
        return [(*slot_entries(7, 6), *pool, *slot_entries(7, 6), destination, metric)]
    return [(*pool, destination, metric, 7)]


def slot_attention_cases():
    for time, head_dim, start, count in [
        (1, 16, [0, 8], [1, 1]),
        (1, 8, [40, 44], [1, 0]),
        (1, 16, [5, 41], [1, 1]),
        (1, 16, [301, 800], [1, 1]),
        (1, 6, [43, 16], [1, 1]),
        (9, 16, [3, 738], [9, 5]),
    ]:
        for budgets in (), (3, 600, 130):
            layout = Layout(10, 4, 1, 12, np.ones(2), decay=0.3, budgets=budgets)
            inputs = normal(2, time, 12, head_dim), normal(2, time, 3), Terms(*normal(3, 3) / 4)
            size = sum(layout.slots_by_head(3)) + 3 * 8
            memory = Memory(*normal(2, 2, size, head_dim), 1 + normal(2, size, 4) ** 2)
            where = memory, np.array(start), np.array(count)
            yield *inputs, normal(3, 2 * head_dim) / 4, layout, *where
            if time == 1:  # No write is due, as its last digits might round either way.
                halves = Memory(*(array.astype("f2") for array in memory[:2]), memory.stats)
                yield *inputs, normal(3, 2 * head_dim) / 4, layout, halves, where[1] | 1, where[2]


def window_cases(arguments):
    """`arguments` makes them from an image with ties, its patches, its maxima and the settings."""
    for channels, *sliding in [(1, (3, 2), (1, 1)), (19, (2, 2), (2, 2)), (8, (3, 3), (2, 1))]:
        x = normal(2, 7, 6, channels).round()
        rows, largest = (kernel.__wrapped__(x, *sliding) for kernel in (patches, max_pool))
        yield *arguments(x, rows, largest), *sliding


# For each kernel, some tuples of arguments.
def unrolled(terms, states):
    """Eight sequences of 19 units, of which one is empty."""
    sizes, weight, gates = (
        np.array([7, 7, 2, 1]),
        normal(terms * 19, 19),
        normal(17, terms * 19 + 19),
    )
    return sizes, weight / 4, normal(8, 19), normal(25, states * 19), np.tanh(gates)


CASES = {
    "linear": linear_cases(),
    "add_linear": [
        (normal(2, time, 70), 3, normal(2, time, rank), normal(outputs, rank), 0.5)
        for time, rank, outputs in ((1, 8, 61), (3, 11, 7), (30, 4, 64), (30, 4, 7))
    ],
    "embedding": [
        (np.array([[4], [0]]), quantize(normal(5, 16), dtype)) for dtype in DTYPES.values()
    ],
    "add": [tuple(normal(2, 3, 1, 7))],
    "multiply": [tuple(normal(2, 3, 1, 7)), (normal(3, 7), normal(1))],
    "gated": [(5 * normal(3, 37), normal(37, 3).T, name) for name in ACTIVATIONS],
    "gated_backward": [(normal(3, 37), *3 * normal(2, 3, 37), name) for name in ACTIVATIONS],
    "soft_cap": [(40 * normal(3, 37), 30.0)],
    "by_length": [(*normal(2, 2, 1, 5), np.array([[7], [8]]), 8)],
    "causal_conv": [
        (normal(2, time, 37), normal(37, 1, taps), bias, normal(2, taps - 1, 37), np.array(count))
        for time, taps, count in ((1, 4, [1, 0]), (9, 3, [2, 9]), (2, 4, [2, 1]), (3, 1, [3, 3]))
        for bias in (None, normal(37))
    ],
    "delta_rule": [
        (
            normal(2, time, 24 + 4 * d),
            2 * normal(2, time, 8),
            *2 * normal(2, 4),
            normal(2, 4, 6, d),
            np.array(count),
        )
        for time, d, count in ((1, 32, [1, 0]), (75, 64, [75, 33]), (3, 5, [3, 2]))
    ],
    "slide": [
        (
            np.array([30, 9, 8]),
            np.array([1, 2, 0]),
            *normal(2, 3, 2, 8, 4).astype(dtype),
            np.array([22, 3, 0]),
            5,
        )
        for dtype in ("f4", "f2")
    ],
    "narrow": [(normal(2, 3, 5, 4), axis, 1, 3) for axis in (1, 2, 3)],
    "concatenate": [(normal(2, 3, 4), normal(2, 1, 4), 1), (normal(2, 3), normal(2, 5), 1)],
    "sinusoid": [(np.array([[0], [70_000]]), rng.random(5), b, np.dtype("f4"), 1.2) for b in BOTH],
    "cached_token_shift": [(normal(2, 1, 7, 5), normal(4), normal(2, 4, 5), np.array([0, 1]))],
    "linear_input_gradient": [
        (normal(rows, outputs), quantize(normal(outputs, width) / 9, dtype))
        for rows, outputs, width in ((61, 1088, 192), (1, 16, 16), (3, 9, 32))
        for dtype in DTYPES.values()
    ],
    "dequantize_into": [
        (normal(5, width), quantize(normal(5, width), DTYPES[dtype]))
        for width, dtype in itertools.product((16, 13), ("bfloat16", "int8"))
    ],
    "normalize": [
        (normal(2, 3, 37), normal(37), normal(37) if c else None, 1e-5, c, 1.0 - c) for c in BOTH
    ],
    "normalize_backward": [(*normal(2, 2, 3, 37), normal(37), 1e-5, centre) for centre in BOTH],
    "swiglu": [(20 * normal(2, 3, 74),)],
    "swiglu_backward": [(normal(2, 3, 37), 5 * normal(2, 3, 74))],
    "gelu": [(4 * normal(7, 9).T, exact) for exact in BOTH],
    "gelu_backward": [(normal(7, 9), 4 * normal(7, 9), exact) for exact in BOTH],
    "rope": [(normal(2, 3, 5, 20), *normal(2, 2, 3, pairs), 4) for pairs in (10, 3)],
    "attention": [(normal(2, time, 8, d), kv, 0.2, NO_WINDOW, 0.0, 0) for time, d, kv in WHOLE],
    "attention_backward": [
        (normal(2, time, (8 - 2 * kv) * d), normal(2, time, 8, d), kv, 0.2, NO_WINDOW, 0.0, 0)
        for time, d, kv in WHOLE
    ],
    "bidirectional_attention": bidirectional_cases(),
    "cached_attention": attention_cases(),
    "cached_slot_attention": slot_attention_cases(),
    "route": [(*slot_entries(n, 6), normal(3, 12), m) for n, m in [(2, 1), (24, 19), (77, 30)]],
    "nearest_survivors": [
        (*normal(2, 2, 3, n, d), normal(3, 2 * d), 1 + normal(n) ** 2, lightest(n, count))
        for n, d, count in [(2, 6, 1), (77, 16, 16), (130, 5, 41)]
    ],
    "widen_into": [(normal(2, 3, 4, d), every_kind_of_half(d)[:, :, :4]) for d in (16, 5)],
    "merge": merge_cases(backward=False),
    "merge_backward": merge_cases(backward=True),
    "causal_softmax_in_place": [(9 * normal(2, 3, 12, keys), 3) for keys in (4, 41)],
    "softmax_backward_in_place": [tuple(normal(2, 2, 3, 19))],
    "cross_entropy_in_place": [(30 * normal(5, 101) + at, np.arange(5)) for at in (0, -500)],
    "adam_update": [(*normal(3, 5, 7), normal(5, 7) ** 2, 0.9, 0.99, 1e-8, 0.01, 0.999)],
    "patches": window_cases(lambda x, rows, largest: [x]),
    "add_patches": window_cases(lambda x, rows, largest: [x, rows]),
    "max_pool": window_cases(lambda x, rows, largest: [np.where(x > 1, np.nan, x)]),
    "max_pool_backward": window_cases(
        lambda x, rows, largest: [normal(*largest.shape), x, largest]
    ),
    "unroll": [
        (5 * normal(17, 57), normal(57), normal(17, 19), *unrolled(3, 1)),
        (5 * normal(17, 76), None, normal(17, 19), *unrolled(4, 2)),
    ],
    "unroll_backward": [
        (normal(25, 19), normal(2, 17, 57), *unrolled(3, 1)),
        (normal(25, 38), normal(1, 17, 76), *unrolled(4, 2)),
    ],
    "sum_of_squares": [(1e30 * normal(5, 7).T,)],
}


def arrays_in(value):
    if isinstance(value, tuple | list):
        return [array for item in value for array in arrays_in(item)]
    return [] if isinstance(value, Layout | np.dtype | str | None) else [np.asarray(value)]


@pytest.mark.parametrize("name", KERNELS)
def test_compiled_kernel_matches(name, machine_code, monkeypatch):
    reference, compiled = inspect.unwrap(KERNELS[name]), compiled_version(KERNELS[name])
    file, fallbacks, ran_alone = inspect.getmodule(compiled), [], 0
    if in_numpy := getattr(file, "in_numpy", None):
        monkeypatch.setattr(file, "in_numpy", lambda *x: (fallbacks.append(x), in_numpy(*x))[1])
    for arguments, threads in itertools.product(list(CASES[name]), (1, 3)):
        outcomes = []
        for backend, kernel in ("numpy", reference), ("numba", compiled):
            own = copy.deepcopy(arguments)
            machine_code.clear(), fallbacks.clear()
            with using_backend(backend), using_threads(threads):
                outcomes.append(arrays_in([kernel(*own), own]))
            if backend == "numpy":
                assert not machine_code
            else:
                assert machine_code or fallbacks
                ran_alone += not fallbacks
        for expected, found in zip(*outcomes, strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(found.astype("d"), expected.astype("d"), 2e-5, 2e-5)
    assert ran_alone, "Every case fell back on NumPy."


def test_the_backend_decides_which_version_runs(machine_code, backend):
    KERNELS["swiglu"](normal(1, 4))
    assert machine_code == ["activations"] * (backend == "numba")
    machine_code.clear()
    KERNELS["swiglu"](np.ones((1, 4), np.float64))
    assert not machine_code


def test_nan_is_not_hidden(backend):
    logits = normal(1, 40)
    logits[0, 17] = np.nan
    assert np.isnan(KERNELS["cross_entropy_in_place"](logits, np.array([3]))).all()
