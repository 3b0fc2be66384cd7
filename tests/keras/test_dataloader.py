import itertools

import numpy as np
import pytest

from zeropoint import Dataloader, ZeroPointError, pad_sequences

NUMBERS = np.arange(100)
SOURCES = {
    "arrays": lambda: ({"a": NUMBERS}, -NUMBERS),
    "iterator": lambda: ((({"a": n}, -n) for n in NUMBERS),),
    "pairs": lambda: ([({"a": n}, -n) for n in NUMBERS],),
    "function": lambda: (lambda: (({"a": n}, -n) for n in NUMBERS),),
}


def seen(loader):
    batches = list(loader)
    assert all((x["a"] == -y).all() for x, y in batches)
    return np.concatenate([x["a"] for x, _ in batches]).tolist()


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_each_epoch_has_every_example_once_in_a_new_order(source):
    loader = Dataloader(*source(), batch_size=40)
    first, second = seen(loader), seen(loader)
    assert first != second and sorted(first) == sorted(second) == list(NUMBERS)
    assert [len(y) for _, y in loader] == [40, 40, 20]
    assert seen(Dataloader(*source())) == first != seen(Dataloader(*source(), seed=1))
    assert seen(Dataloader(*source(), shuffle=False)) == list(NUMBERS)


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_validation_is_apart_and_from_all_over(source):
    training, validation = Dataloader(*source()).split(0.2)
    held_out = seen(validation)
    assert sorted(seen(training) + held_out) == list(NUMBERS) and seen(validation) == held_out
    assert 19 <= len(held_out) <= 21 and held_out[0] < 25 and held_out[-1] > 75


def test_an_endless_iterator_is_read_only_as_needed():
    assert next(iter(Dataloader(itertools.count(), batch_size=3, shuffle=False))).tolist() == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([([1.0], 0), ([2.0], 0), ([np.nan], 0)], "x in batch 2 has NaN in row 0"),
        ([([1], 0), ([1, 2], 0)], "pad_sequences"),
        ([(1, 2, 3)], "pairs"),
    ],
)
def test_a_bad_item_of_a_stream(items, message):
    with pytest.raises(ZeroPointError, match=message):
        list(Dataloader(iter(items), batch_size=2, shuffle=False))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 2, 3], [0, 0, 4], [0, 0, 0]]),
        ({"padding": "post", "value": -100}, [[1, 2, 3], [4, -100, -100], [-100] * 3]),
        ({"maxlen": 2}, [[2, 3], [0, 4], [0, 0]]),
        ({"maxlen": 2, "truncating": "post"}, [[1, 2], [0, 4], [0, 0]]),
    ],
)
def test_pad_sequences(options, expected):
    found = pad_sequences([[1, 2, 3], [4], []], **options)
    assert found.tolist() == expected and found.dtype.kind == "i"


def test_padding_keeps_fractions_and_features():
    assert pad_sequences([[[0.5, 1]], np.ones((2, 2))])[0].tolist() == [[0, 0], [0.5, 1]]
    for wrong in ([1, 2], [[[1, 2]], [[1]]], [[[1, 2], [1]]], ["text"]):
        with pytest.raises(ZeroPointError):
            pad_sequences(wrong)
