import json

import numpy as np
import pytest

from zeropoint import Tensor, ZeroPointError, optim


def weight(*values):
    return Tensor(np.array(values, np.float32), requires_grad=True)


def push(updater, *gradients, lr=None):
    for gradient in gradients:
        (parameter,) = updater.optimizer.params
        parameter.grad = np.full(parameter.shape, gradient, np.float32)
        updater.update(lr)


@pytest.mark.parametrize(
    ("regularizer", "expected"), [(optim.L1(0.5), [1.5, -3.5, 0]), (optim.L2(0.25), [1, -2, 0])]
)
def test_a_penalty_adds_its_gradient(regularizer, expected):
    w = weight(2, -4, 0)
    push(optim.Updater(optim.SGD([w], lr=1), regularizer=regularizer), 0)
    assert w.data.tolist() == expected and w.grad is None


def test_clipping_includes_the_penalty_and_a_given_rate_beats_the_schedule():
    w = weight(3, 4)
    updater = optim.Updater(
        optim.SGD([w]), schedule=lambda step: 100, regularizer=optim.L2(1), clip_norm=1
    )
    push(updater, 0, lr=5)
    assert (updater.grad_norm, updater.lr) == (10, 5)
    np.testing.assert_allclose(w.data, 0, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "averages"),
    [
        ({"window": 2}, [1, 2, 5, 11]),
        ({"window": 9}, [1, 2, 11 / 3, 6.5]),
        ({"decay": 0.75}, [1, 1.5, 2.875, 5.90625]),
    ],
)
def test_averages_hold_only_inside_the_block(settings, averages):
    w, averager = weight(0), optim.ModelAverager(**settings)
    updater = optim.Updater(optim.SGD([w], lr=1), averager=averager)
    with averager.applied():
        assert w.item() == 0
    for latest, average in zip([1, 3, 7, 15], averages, strict=True):
        push(updater, w.item() - latest)
        with pytest.raises(ZeroPointError, match="inside"), averager.applied():
            assert w.item() == pytest.approx(average)
            push(updater, 1)
        assert w.item() == latest


@pytest.mark.parametrize("settings", [{"window": 3}, {"decay": 0.9}])
def test_all_parts_resume_exactly(settings):
    first = optim.Updater(
        optim.AdamW([weight(1, -2)]),
        schedule=optim.WarmupCosine(0.1, 8, warmup=2),
        regularizer=optim.L1(0.1),
        averager=optim.ModelAverager(**settings),
        clip_norm=2,
    )
    push(first, 1, -3, 2, 5)
    config = json.loads(json.dumps(first.get_config()))
    second = optim.Updater.from_config(config, [weight(*first.optimizer.params[0].data)])
    second.load_state_dict(first.state_dict())
    results = []
    for updater in (first, second):
        push(updater, -1, 4)
        with updater.averager.applied():
            average = updater.optimizer.params[0].data.tolist()
        results.append((average, updater.optimizer.params[0].data.tolist(), updater.get_config()))
    assert results[0] == results[1]


def test_a_state_that_does_not_fit_changes_nothing():
    first, second = (
        optim.Updater(optim.AdamW([weight(1)]), averager=optim.ModelAverager(window=window))
        for window in (2, 3)
    )
    push(first, 1)
    with pytest.raises(ZeroPointError, match=r"average\.0"):
        second.load_state_dict(first.state_dict())
    assert second.optimizer.t == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (optim.ModelAverager, "either window= or decay="),
        (lambda: optim.ModelAverager(window=2, decay=0.5), "either window= or decay="),
        (lambda: optim.ModelAverager(window=0), "window must be"),
        (lambda: optim.ModelAverager(decay=1), "decay must be"),
        (lambda: optim.L2(-1), "rate must be"),
        (lambda: optim.Updater(optim.SGD), "optimizer must be"),
        (lambda: optim.Updater(optim.SGD(), regularizer=0.1), "regularizer must be"),
        (lambda: optim.Updater(optim.SGD(), schedule=0.1), "schedule must be"),
        (lambda: optim.Updater(optim.SGD(), averager=0.9), "averager must be"),
        (lambda: optim.clip_grad_norm([], 0), "norm to clip to must be"),
    ],
)
def test_bad_settings_are_refused_by_name(make, message):
    with pytest.raises(ZeroPointError, match=message):
        make()
