"""A number of slots for each head: the maths, the state, the config and the checkpoint."""

import dataclasses
import json

import numpy as np
import pytest

from tests.models.slots.test_layer import AS_LLAMA, BASE, BLOCK, in_pieces, make, tokens
from tests.tiny import replay_of
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.kernels.numpy import slot_attention as kernels
from zeropoint.kernels.numpy.slots import ALL_PAIRS_UP_TO, Layout
from zeropoint.models.slots import rescale_budgets

UNEVEN = {"slot_budgets": [[12, 100], [18, 30]], "num_slots": 40, "num_sinks": 1}


@pytest.mark.parametrize("merges", [True, False])
def test_uneven_heads_equal_the_same_heads_one_by_one(merges, backend):
    rng, budgets = np.random.default_rng(0), (5, 5, 17, 2)
    qkv, gradient = (rng.standard_normal((2, 45, heads, 8), np.float32) for heads in (16, 8))
    gates, metric = rng.standard_normal((2, 45, 4), np.float32), rng.random((4, 16), np.float32)
    terms = kernels.Terms(*rng.standard_normal((3, 4), np.float32) / 4)
    even = Layout(7, 4, 1, 24, np.ones(4), decay=0.3, merges=merges)

    def both_passes(gradient, *inputs):
        result = kernels.slot_attention(*inputs, trace := []).reshape(gradient.shape)
        return result, *kernels.slot_attention_backward(gradient, *inputs, trace)

    uneven = dataclasses.replace(even, budgets=budgets)
    result, grad_qkv, *others = both_passes(gradient, qkv, gates, terms, metric, uneven)
    for head, slots in enumerate(budgets):
        own, queries = slice(head, head + 1), [2 * head, 2 * head + 1]
        packed, layout = [*queries, 8 + head, 12 + head], dataclasses.replace(even, num_slots=slots)
        inputs = qkv[:, :, packed], gates[..., own], terms.heads(own), metric[own], layout
        found = result[:, :, queries], grad_qkv[:, :, packed], *(x[..., own] for x in others)
        for mine, expected in zip(
            found, both_passes(gradient[:, :, queries], *inputs), strict=True
        ):
            np.testing.assert_allclose(mine, expected, atol=2e-5)


@pytest.mark.parametrize("mixer", ["slots", "window"])
def test_a_large_head_is_read_alike_whole_in_chunks_and_replayed(mixer, backend):
    large = {"slot_budgets": [[ALL_PAIRS_UP_TO + 8, 20], [20, 40]], "num_slots": 150}
    model = make(AS_LLAMA | large | {"mixer": mixer, "block_size": 16, "slot_horizon": 300})
    ids, cache = tokens(length=650), model.new_cache()
    whole = model(ids).data
    np.testing.assert_allclose(in_pieces(model, ids, 100), whole, atol=5e-4)
    model(ids[:, :600], cache=cache)
    for i in range(600, 650):
        np.testing.assert_allclose(model(ids[:, [i]], cache=cache).data, whole[:, [i]], atol=5e-4)
    assert replay_of(cache).is_compiled == (backend == "numba")


def test_only_a_model_with_budgets_gets_the_linear_write():
    ids = tokens(length=ALL_PAIRS_UP_TO + 80)
    for slots in ALL_PAIRS_UP_TO, ALL_PAIRS_UP_TO + 1:
        plain = {"num_slots": slots, "block_size": 16}
        with_key = plain | {"slot_budgets": [[slots] * 2] * 2}
        is_same = np.array_equal(make(plain)(ids).data, make(with_key)(ids).data)
        assert is_same == (slots == ALL_PAIRS_UP_TO)


@pytest.mark.parametrize("mixer", ["slots", "window"])
def test_the_state_takes_only_the_sum(mixer):
    uneven = AS_LLAMA | UNEVEN | {"mixer": mixer}
    sizes = [make(x).new_cache(3).nbytes for x in (uneven, uneven | {"slot_budgets": None})]
    assert sizes == [3 * 4 * (40 + 2 * BLOCK) * (2 * 16 + 4) * 4] * 2


@pytest.mark.parametrize(
    "budgets, mean, floor, expected",
    [
        ([[10, 30], [20, 20]], 40, 1, [[20, 60], [40, 40]]),
        ([[10, 30], [20, 20]], 20, 10, [[10, 30], [20, 20]]),
        ([[8, 8], [40, 104]], 20, 13, [[13, 13], [15, 39]]),
        ([[0, 0.5, 1]], 5, 2, [[2, 4, 9]]),
        ([[1, 1000]], 4, 9, [[4, 4]]),
    ],
)
def test_rescaling_keeps_the_proportions_above_the_floor(budgets, mean, floor, expected):
    assert rescale_budgets(budgets, mean, floor) == expected


def test_rescaling_gives_exactly_the_mean():
    rng = np.random.default_rng(0)
    for mean in rng.integers(9, 5000, 100).tolist():
        result = np.array(rescale_budgets(rng.lognormal(4, 2, (30, 3)).round(), mean, mean // 8))
        assert result.sum() == 90 * mean
        assert result.min() >= mean // 8


@pytest.mark.parametrize(
    "num_slots, expected",
    [
        (None, UNEVEN["slot_budgets"]),
        (40, UNEVEN["slot_budgets"]),
        (80, [[24, 200], [36, 60]]),
        (16, [[10, 34], [10, 10]]),
        (2, [[2, 2], [2, 2]]),
    ],
)
def test_num_slots_rescales_at_load_time(num_slots, expected, tmp_path):
    make(UNEVEN).save_pretrained(tmp_path)
    model = ZeroPoint.from_pretrained(tmp_path, num_slots=num_slots)
    assert model.config["slot_budgets"] == expected
    built = make(UNEVEN | {"slot_budgets": expected, "num_slots": num_slots or 40})
    np.testing.assert_allclose(model(tokens()).data, built(tokens()).data, atol=1e-5)


def test_an_adapter_brings_back_its_budgets(tmp_path):
    make(UNEVEN).save_pretrained(tmp_path / "base")
    model = ZeroPoint.from_pretrained(tmp_path / "base", num_slots=16)
    model.add_adapter(2)
    model.save_pretrained(tmp_path / "adapter")
    again = ZeroPoint.from_pretrained(tmp_path / "adapter")
    assert again.config["slot_budgets"] == model.config["slot_budgets"] != UNEVEN["slot_budgets"]


@pytest.mark.parametrize("config, number", [(UNEVEN, 2), ({}, 1), ({"slot_budgets": None}, 1)])
def test_only_budgets_need_format_2(config, number, tmp_path):
    make(config | {"zeropoint_format": 2}).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["zeropoint_format"] == number


@pytest.mark.parametrize(
    "budgets, message",
    [
        *((x, "a list for each layer") for x in (40, "ab", [], [40, 40], [[40, 40]], [[40], [40]])),
        ([[40, 40], [40]], "a list for each layer"),
        *(([[40, 40], [40, x]], "whole number") for x in (40.0, "40", True, None, 0, 10**30, [40])),
        ([[1, 79], [40, 40]], "above num_sinks, which is 1"),
        ([[40, 40], [40, 440]], "num_slots = 40.*mean of slot_budgets, which is 140"),
    ],
)
def test_unusable_budgets_are_refused_by_name(budgets, message):
    with pytest.raises(ZeroPointError, match=message) as error:
        ZeroPoint.from_config(BASE | UNEVEN | {"slot_budgets": budgets})
    assert "slot_budgets" in str(error.value)
