"""Training mode belongs to the caller, and `trainable` freezes. Events fix the threads' order."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.tiny import PAIRS, tiny_model
from zeropoint import Callback, Model, Sequential, Tensor, nn, optim

X = np.random.default_rng(0).normal(3, 2, (16, 4)).astype(np.float32)
Y = X[:, :1] * 2
PATIENCE = 60  # seconds, after which a deadlock fails the test


def network(*first):
    layers = [nn.Dense(8), nn.BatchNormalization(), nn.Dropout(0.5), nn.Dense(1)]
    return Sequential([*first, *layers])


def changed_by_fit(model):
    before = model.state_dict()
    model.fit(X, Y, verbose=False)
    return {name for name, now in model.state_dict().items() if (now != before[name]).any()}


class Gate(nn.Module):
    """Holds each thread that has a `pause` until it is let through."""

    def __init__(self):
        self._local = threading.local()

    def forward(self, x):
        if pause := vars(self._local).pop("pause", None):
            pause()
        return x

    def start(self, pool, function):
        """Run `function` as far as this gate. Return a call that finishes it."""
        arrived, released = threading.Event(), threading.Event()

        def run():
            self._local.pause = lambda: (arrived.set(), released.wait(PATIENCE))
            return function()

        task = pool.submit(run)
        assert arrived.wait(PATIENCE)
        return lambda: (released.set(), task.result())[1]


def test_predict_from_four_threads_gives_equal_results_and_changes_nothing():
    model = network(nn.Input((4,)), gate := Gate())
    expected, before = model.predict(X), model.state_dict()
    with ThreadPoolExecutor(4) as pool:
        calls = [gate.start(pool, lambda: model.predict(X)) for _ in range(4)]
        mode_meanwhile = model.training
        results = [finish() for finish in calls]  # The first to start is the first to end.
    np.testing.assert_equal(results, [expected] * 4)
    np.testing.assert_equal(model.state_dict(), before)
    assert mode_meanwhile and model.training


def test_predict_and_fit_in_two_threads_do_not_disturb_each_other():
    alone, model = network(nn.Input((4,)), Gate()), network(nn.Input((4,)), gate := Gate())
    calls = []

    class StartPredicting(Callback):
        def on_step(self, loop, row):
            calls.append(gate.start(pool, lambda: model.predict(X)))

    with ThreadPoolExecutor(2) as pool:
        for each, callbacks in ((alone, []), (model, [StartPredicting()])):
            each.compile("mse")
            each.fit(X, Y, batch_size=8, callbacks=callbacks, verbose=False)
        results = [finish() for finish in calls]
    np.testing.assert_equal(model.state_dict(), alone.state_dict())
    np.testing.assert_equal(results, [alone.predict(X)] * 2)


def test_of_two_threads_that_make_the_first_call_only_one_builds():
    both_saw_it_unbuilt, looked, builds = threading.Barrier(2), set(), []

    class Counted(nn.Dense):
        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            if name == "built" and threading.get_ident() not in looked:
                looked.add(threading.get_ident())
                both_saw_it_unbuilt.wait(PATIENCE)
            return value

        def build(self, input_shape):
            builds.append(super().build(input_shape))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(Counted(3), [X, X])
    assert len(builds) == 1 and (first.data == second.data).all()


def test_a_callback_sees_and_sets_the_mode_until_fit_ends():
    model, other, seen = network(nn.Input((4,))).eval(), nn.Dropout(0.5).eval(), []
    norm = model.layers[1]

    class StopStatistics(Callback):
        def on_step(self, loop, row):
            seen.append(
                (model.training, norm.training, other.training, norm.moving_mean.data.sum())
            )
            norm.training = False
            model.predict(X)

    model.compile("mse")
    model.fit(X, Y, batch_size=8, callbacks=[StopStatistics()], verbose=False)
    mean = seen[0][-1]
    assert mean != 0 and seen == [(True, True, False, mean), (True, False, False, mean)]
    assert not any(part.training for _, part in model.named_modules())


class Lazy(Model):
    def build(self, input_shape):
        self.inner = network()

    def forward(self, x):
        return self.inner(x)


def test_layers_that_build_makes_take_the_mode_of_their_maker():
    model = Lazy()
    np.testing.assert_equal(model.predict(X), model.predict(X))
    assert not model.inner.layers[1].moving_mean.data.any()
    assert all(part.training for _, part in model.named_modules())
    (model := Lazy().eval())(X)
    assert not any(part.training for _, part in model.named_modules())


@pytest.mark.parametrize("when", ["unbuilt", "built", "compiled", "trained"])
def test_a_layer_that_is_not_trainable_is_frozen_until_it_is_again(when):
    model = Sequential([base := Lazy(), nn.Dense(1)])
    steps = {
        "unbuilt": lambda: None,
        "built": lambda: model.predict(X),
        "compiled": lambda: model.compile("mse", optim.AdamW(weight_decay=0.1)),
        "trained": lambda: model.fit(X, Y, verbose=False),
    }
    for name, step in steps.items():
        step()
        if name == when:
            base.trainable = False
    assert changed_by_fit(model) == {"layers.1.weight", "layers.1.bias"}
    assert not any(part.trainable for _, part in base.named_modules())
    base.trainable = True
    assert changed_by_fit(model) == set(model.state_dict())
    frozen = [name for name, weight in base.named_parameters() if not weight.requires_grad]
    assert frozen == ["inner.layers.1.moving_mean", "inner.layers.1.moving_variance"]


def test_a_frozen_norm_without_a_scale_keeps_its_statistics():
    model = Sequential([nn.Input((4,)), nn.BatchNormalization(scale=False), nn.Dense(1)])
    model.layers[0].trainable = False
    model.compile("mse")
    assert changed_by_fit(model) == {"layers.1.weight", "layers.1.bias"}


@pytest.mark.parametrize("first", [[], [nn.Input((4,))]], ids=["unbuilt", "built"])
def test_one_layer_of_a_frozen_model_can_be_trainable_also_in_a_copy(first):
    original = network(*first)
    original.trainable = False
    model = copy.deepcopy(original)
    model.layers[-1].trainable = True
    model.compile("mse")
    model.predict(X)
    assert changed_by_fit(model) == {"layers.3.weight", "layers.3.bias"}
    assert not any(weight.requires_grad for weight in original.parameters())


def test_a_constructor_may_freeze_its_module_first():
    class Frozen(nn.Module):
        def __init__(self):
            self.trainable = False
            self.add_weight("scale", (4,), "ones")
            self.inner = network()

        def forward(self, x):
            return self.inner(x * self.scale)

    model = Sequential([nn.Input((4,)), Frozen(), nn.Dense(1)])
    model.compile("mse")
    assert changed_by_fit(model) == {"layers.1.weight", "layers.1.bias"}


def test_an_adapter_that_is_added_to_a_frozen_model_is_trained():
    model = tiny_model()
    model.trainable = False
    model.finetune(PAIRS, lora=2, steps=1)
    adapters = [x for name, x in model.state_dict().items() if "lora_B" in name]
    assert adapters and all(x.any() for x in adapters)


def test_freezing_drops_a_gradient_that_is_waiting():
    layer = nn.Dense(1)
    layer(Tensor(X)).sum().backward()
    before, layer.trainable = layer.state_dict(), False
    optim.SGD(layer.parameters()).step()
    np.testing.assert_equal(layer.state_dict(), before)


def test_a_subclass_may_name_a_layer_trainable():
    model = nn.Module()
    model.trainable = layer = nn.Embedding(3, 2)
    assert model.trainable is layer and list(model.state_dict()) == ["trainable.weight"]
