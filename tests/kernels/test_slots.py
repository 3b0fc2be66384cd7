"""What a write keeps, checked against the tokens themselves."""

import dataclasses

import numpy as np
import pytest

from zeropoint.kernels.numpy.slots import AGE, COUNT, MASS, SPREAD, Entries, Layout, write


def tokens(keys, masses=1.0):
    """One head's entries, whose values are their keys doubled."""
    keys = np.array(keys, np.float32)[None, None]
    stats = np.zeros((*keys.shape[:3], 4), np.float32)
    stats[..., MASS], stats[..., COUNT] = masses, 1
    return Entries(keys, 2 * keys, stats)


def layout(slots, block, sinks=0):
    return Layout(slots, block, sinks, horizon=10**9, frequencies=np.ones(1))


@pytest.mark.parametrize(
    "places, masses, sinks, expected",
    [
        ([0, 5, 9, 5], 1, 0, [0, 1, 2, 1]),  # A repeat joins the first of its kind.
        ([0, 1, 10, 13], [50, 50, 1, 1], 0, [0, 1, 2, 2]),  # Heavy tokens stay apart.
        ([0, 1, 10, 20], [1, 9, 9, 9], 0, [0, 0, 1, 2]),  # An old, light one gives way.
        ([0, 0, 10, 13], 1, 1, [0, 1, 2, 2]),  # Nothing joins a sink.
    ],
)
def test_routing(places, masses, sinks, expected, backend):
    pool = tokens([[place, 0] for place in places], masses)
    destination = write(pool, np.ones((1, 4), np.float32), layout(3, 1, sinks))[1]
    assert destination.ravel().tolist() == expected


def test_after_many_writes_a_slot_summarises_its_tokens(backend):
    rng = np.random.default_rng(0)
    keys, masses = rng.normal(size=(60, 8)), rng.uniform(0.2, 5, 60)
    metric, entries = rng.uniform(0.5, 2, (1, 16)).astype(np.float32), tokens(keys, masses)
    slots, homes = entries.part(0, 0), np.zeros(0, int)
    for first in range(0, 60, 4):
        homes = np.append(homes, slots.size + np.arange(4))
        pool = slots.followed_by(entries.part(first, first + 4))
        slots, destination = write(pool, metric, layout(7, 4))
        homes = destination[0, 0, homes]
    ages = 60 - np.arange(60) // 4 * 4
    for slot, (key, value, stats) in enumerate(zip(*(a[0, 0] for a in slots), strict=True)):
        mine = homes == slot
        shares = masses[mine] / masses[mine].sum()
        np.testing.assert_allclose([key, value / 2], [shares @ keys[mine]] * 2, atol=1e-5)
        spread = shares @ (((keys[mine] - key) * metric[0, :8]) ** 2).sum(axis=1)
        expected = masses[mine].sum(), mine.sum(), spread, shares @ ages[mine]
        np.testing.assert_allclose(stats[[MASS, COUNT, SPREAD, AGE]], expected, 1e-4, 1e-5)


@pytest.mark.parametrize("size", [20, 520])
def test_a_diverged_run_gives_nan_and_no_crash(size, backend):
    pool = tokens(np.full((size + 10, 2), np.nan), np.nan)
    settings = dataclasses.replace(layout(size, 10), budgets=(size,))
    slots, destination = write(pool, np.ones((1, 4), np.float32), settings)
    assert np.isnan(slots.keys).all()
    assert set(destination.ravel()) == set(range(size))


def test_a_large_head_drops_its_lightest_into_their_nearest_and_moves_no_other(backend):
    rng, slots, block = np.random.default_rng(0), 600, 40
    keys, masses = rng.normal(size=(slots + block, 8)), rng.permutation(slots + block) + 1.0
    masses, metric = 1.02**masses, rng.uniform(0.5, 2, (1, 16)).astype(np.float32)
    masses[0] = 1  # a sink, which is the lightest of all
    large = dataclasses.replace(layout(slots, block, sinks=1), budgets=(slots,))
    result, destination = write(tokens(keys, masses), metric, large)
    homes, order = destination[0, 0], np.argsort(masses)
    dropped, survivors = order[1 : block + 1], order[block + 1 :]
    assert sorted(homes[survivors]) == list(range(1, slots))
    assert (homes[survivors] == survivors)[survivors < slots].all()
    points = np.hstack([keys, 2 * keys]) * metric
    distances = ((points[dropped, None] - points[survivors]) ** 2).sum(axis=-1)
    assert homes[dropped].tolist() == homes[survivors[distances.argmin(axis=1)]].tolist()
    shares = (homes == np.arange(slots)[:, None]) * masses
    means = shares @ keys / shares.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(result.keys[0, 0], means, atol=1e-5)
    np.testing.assert_allclose(result.stats[0, 0, :, MASS], shares.sum(axis=1), 1e-5)


@pytest.mark.parametrize("size", [20, 520])
def test_a_write_in_float16_only_rounds_its_result(size, backend):
    rng = np.random.default_rng(0)
    pool = tokens(rng.normal(size=(size + 10, 8)).astype("f2"), rng.uniform(0.2, 5, size + 10))
    halves = Entries(pool.keys.astype("f2"), pool.values.astype("f2"), pool.stats.copy())
    settings = np.ones((1, 16), np.float32), dataclasses.replace(layout(size, 10), budgets=(size,))
    (exact, destination), (rounded, the_same) = write(pool, *settings), write(halves, *settings)
    np.testing.assert_array_equal(destination, the_same)
    for found, expected in zip(rounded, exact, strict=True):
        np.testing.assert_array_equal(found, expected.astype(found.dtype))
