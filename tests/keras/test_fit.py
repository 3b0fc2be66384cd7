import functools
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import numpy as np
import pytest

from tests.keras.samples import (
    LOSS,
    WAYS,
    X,
    Y,
    assert_same_weights,
    compiled,
    layers,
    sequential,
    two_towers,
)
from zeropoint import Callback, Dataloader, EarlyStopping, Sequential, ZeroPointError, nn, optim
from zeropoint.base.threads import using_threads


@pytest.mark.parametrize("make", WAYS)
def test_each_way_learns(make):
    model = compiled(make, optim.Adam(lr=0.05))
    history = model.fit(X, Y, epochs=20, batch_size=16, validation_data=(X, Y), verbose=False)
    assert list(history.history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert history.epoch == list(range(1, 21)) and history.history["val_accuracy"][-1] > 0.9
    accuracy = np.mean(model.predict(X, batch_size=7).argmax(axis=1) == Y)
    expected = {"loss": history.history["val_loss"][-1], "accuracy": accuracy}
    assert model.evaluate(X, Y, batch_size=7) == pytest.approx(expected, rel=1e-5)


def test_a_step_is_the_gradient_of_the_mean_loss():
    model = Sequential([nn.Dense(1, kernel_initializer="zeros", use_bias=False)])
    model.compile("l2_error", optim.SGD(lr=1))
    loss = model.fit(X, Y, batch_size=50, verbose=False).history["loss"]
    assert loss == pytest.approx([np.mean(Y**2) / 2])
    np.testing.assert_allclose(model.layers[0].weight.data[0], Y @ X / 50, rtol=1e-5)


def test_the_bar_and_a_line_for_each_epoch(capsys, caplog):
    compiled().fit(X, Y, epochs=2)
    assert "step 4/4" in capsys.readouterr().err and "epoch 2/2: loss" in caplog.text


def test_a_loss_for_each_output():
    model, x, y = two_towers(), {"left": X, "right": -X}, {"size": X[:, 0], "kind": Y}
    model.compile(
        {"kind": LOSS, "size": "mse"},
        optim.Adam(lr=0.05),
        {"kind": ["accuracy"], "size": "mae"},
        {"size": 3},
    )
    model.fit(x, y, epochs=20, verbose=False)
    found, (_, size) = model.evaluate([X, -X], [Y, X[:, 0]]), model.predict(x)
    assert found["loss"] == pytest.approx(found["kind_loss"] + 3 * found["size_loss"])
    assert found["size_mae"] == pytest.approx(np.abs(size[:, 0] - X[:, 0]).mean(), rel=1e-4)
    assert found["kind_accuracy"] > 0.85 and found["size_loss"] < 0.1
    with pytest.raises(ZeroPointError, match="are kind, size, and y has kind"):
        model.fit(x, {"kind": Y})
    model.compile({"knid": LOSS})
    with pytest.raises(ZeroPointError, match="are kind, size, but loss names knid"):
        model.fit(x, y)


@pytest.mark.parametrize(
    ("loss", "last", "y"),
    [
        ("binary_crossentropy", lambda: nn.Dense(1, "sigmoid"), X[:, 0] > 0),
        (nn.losses.BinaryCrossentropy(from_logits=True), lambda: nn.Dense(1), X[:, 0] > 0),
        ("hinge", lambda: nn.Dense(1), np.sign(X[:, 0])),
        ("categorical_crossentropy", lambda: nn.Dense(3, "softmax"), np.eye(3)[Y]),
        (LOSS, lambda: nn.Dense(3), Y[:, None].astype(float)),
    ],
)
def test_accuracy_follows_the_loss(loss, last, y):
    model = Sequential([last()])
    model.compile(loss, optim.Adam(lr=0.2), "accuracy")
    assert model.fit(X, y, epochs=15, verbose=False).history["accuracy"][-1] > 0.9


def test_a_users_loss_and_metric():
    def largest_error(pred, target):
        return np.abs(pred - target).max()

    model = Sequential([nn.Dense(1, kernel_initializer="zeros")])
    model.compile(lambda pred, target: abs(pred - target).mean(), metrics=[largest_error])
    assert model.evaluate(X, Y, 50) == pytest.approx({"loss": Y.mean(), "largest_error": 2})


def test_left_out_labels_weigh_nothing_at_any_batch_size():
    model, ids = Sequential([nn.Embedding(3, 3, "orthogonal")]), Y.reshape(10, 5)
    labels = np.where(np.arange(5) > np.arange(10)[:, None] // 2, -100, ids[::-1])
    model.compile(LOSS, metrics=["accuracy"])
    assert model.evaluate(ids, labels, 3) == pytest.approx(model.evaluate(ids, labels, 10))


@pytest.mark.parametrize(
    ("middle", "micro_batches"),
    [(nn.ReLU, 2), (nn.BatchNormalization, 1), (lambda: nn.Lambda(lambda x: x - x.mean(0)), 1)],
)
def test_threads_share_a_batch_only_if_that_changes_nothing(middle, micro_batches, monkeypatch):
    class Count(Callback):
        def on_step(self, loop, row):
            counts.append(len(loop.outputs))

    monkeypatch.setattr("zeropoint.keras.compile.SMALLEST_MICRO_BATCH", 1)
    results, counts = [], []
    for threads in (1, 2):
        model = compiled(lambda: Sequential([nn.Dense(5), middle(), nn.Dense(3)]), "sgd")
        with using_threads(threads):
            model.fit(X, Y, batch_size=25, callbacks=[Count()], verbose=False)
        results.append(model.predict(X))
    assert counts == [1, 1, micro_batches, micro_batches]
    np.testing.assert_allclose(*results, atol=1e-6)


def test_streams_and_loaders_train_as_arrays_do():
    def batches():
        return ((X[i : i + 10], Y[i : i + 10]) for i in range(0, 50, 10))

    expected = compiled()
    expected.fit(X, Y, epochs=2, batch_size=10, shuffle=False, verbose=False)
    examples = Dataloader(zip(X, Y, strict=True), batch_size=10, shuffle=False)
    for data in (batches, batches(), examples, Dataloader(X, Y, 10, shuffle=False)):
        model = compiled()
        model.fit(data, epochs=2, validation_data=batches(), verbose=False)
        assert_same_weights(model, expected)
    np.testing.assert_allclose(model.predict(Dataloader(X, Y)), model.predict(X))


def test_early_stopping_goes_back_to_the_best_epoch():
    model, stopper = compiled(optimizer=optim.Adam(lr=0.05)), EarlyStopping("val_loss", 2)
    stopper.restore_best_weights, wrong = True, (Y + 1) % 3
    history = model.fit(X, Y, 30, None, (X, wrong), [stopper], verbose=False).history["val_loss"]
    assert len(history) == np.argmin(history) + 3 < 30
    assert model.evaluate(X, wrong)["loss"] == min(history)


def test_frozen_weights_stay_and_forgotten_ones_are_mentioned(caplog):
    model = Sequential([nn.Input(4), nn.Dense(4), nn.Dense(4), nn.Dense(3)])
    model.layers[0].weight.requires_grad, before = False, model.state_dict()
    model.compile(LOSS, optim.SGD(model.parameters()[:4]))
    model.fit(X, Y, verbose=False)
    same = [name for name, x in model.state_dict().items() if np.array_equal(x, before[name])]
    assert same == ["layers.0.weight", "layers.2.weight", "layers.2.bias"]
    assert "not given layers.2.weight" in caplog.text


def last_is(array, value):
    result = np.array(array, float)
    result[-1] = value
    return result


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": last_is(Y, 3)}, "from 0 to 2.*row 49 has 3"),
        ({"y": last_is(Y, -1)}, "row 49 has -1"),
        ({"y": np.eye(3)[Y]}, r"shape \(50,\).*\(50, 3\).*one-hot"),
        ({"y": last_is(Y, np.nan)}, "y has NaN in row 49"),
        ({"x": last_is(X, np.nan)}, "x has NaN in row 49"),
        ({"x": last_is(X, 1e300)}, "too large.*row 49"),
        ({"y": Y[1:]}, "x has 50 rows and y has 49"),
        ({"y": None}, "no labels"),
        ({"y": ["cat"] * 50}, "must hold numbers"),
        ({"x": [[1, 2]] * 49 + [[1]]}, "pad_sequences"),
        ({"x": X[:0], "y": Y[:0]}, "a row for each example"),
        ({"x": iter([]), "y": None}, "no examples"),
        ({"validation_data": (X, Y + 1)}, "validation data.*from 0 to 2"),
        ({"validation_data": (X[:, :2], Y)}, r"validation data.*\(None, 4\)"),
        ({"validation_split": 1.5}, "between 0 and 1"),
        ({"callbacks": [EarlyStopping()]}, "watches val_loss.*gives loss, accuracy"),
        ({"callbacks": [print]}, "not a callback"),
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 0}, "batch_size"),
    ],
)
def test_bad_data_is_refused_before_any_step(arguments, message):
    model = compiled(WAYS[1])
    with pytest.raises(ZeroPointError, match=message):
        model.fit(**{"x": X, "y": Y, "batch_size": 5} | arguments)
    assert_same_weights(model, WAYS[1]())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: model.fit(X, Y), "Call compile first"),
        (lambda model: model.evaluate(X, Y), "Call compile first"),
        (lambda model: model.compile("mse_"), "No loss is named 'mse_'"),
        (lambda model: model.compile("mse", "adma"), "No optimizer is named 'adma'"),
        (lambda model: model.compile("mse", metrics=["ac"]), "No metric is named 'ac'"),
        (lambda model: model.compile("mse", compiled(WAYS[1]).updater), "another model"),
        (lambda model: (model.compile("mse"), model.fit(X, Y)), r"\(50, 3\).*got \(50,\)"),
    ],
)
def test_compile_mistakes(mistake, message):
    with pytest.raises(ZeroPointError, match=message):
        mistake(WAYS[1]())


def test_a_run_that_diverges_says_so():
    model = Sequential([nn.Dense(8), nn.Dense(1)])
    model.compile("mse", optim.SGD(lr=1e6))
    with pytest.raises(ZeroPointError, match="lower learning rate"):
        model.fit(X, Y, epochs=9, verbose=False)


def changed_layers(model, before):
    now = model.state_dict()
    return {int(name.split(".")[1]) for name in now if not np.array_equal(now[name], before[name])}


def test_a_layer_that_is_not_trainable_stays_as_it_is():
    model = compiled()
    model.predict(X)
    model.layers[0].trainable = model.layers[1].trainable = False  # Dense and BatchNormalization
    before = model.state_dict()
    model.fit(X, Y, verbose=False)
    assert changed_layers(model, before) == {4}


def test_a_callback_can_unfreeze_a_layer():
    class Thaw(Callback):
        def on_epoch(self, loop):
            seen.append(changed_layers(model, before))
            model.layers[0].trainable = True

    model = compiled(lambda: Sequential([nn.Input(4), nn.Dense(4), nn.Dense(3)]))
    model.layers[0].trainable, before, seen = False, model.state_dict(), []
    model.fit(X, Y, 2, callbacks=[Thaw()], verbose=False)
    assert seen == [{1}, {0, 1}]


@pytest.mark.parametrize("other", ["predict", "evaluate", "summary"])
def test_inference_on_one_thread_is_not_disturbed_by_another(other):
    """One call starts first and ends first, while a `predict` is held in the middle."""
    entered, resumed = ({name: threading.Event() for name in ("first", "later")} for _ in range(2))

    def hold(x):
        if (name := threading.current_thread().name[:5]) in entered:
            entered[name].set()
            assert resumed[name].wait(60)
        return x

    model = compiled(lambda: Sequential([nn.Lambda(hold), *layers()]))
    model.fit(X, Y, verbose=False)
    arguments = {"predict": (X,), "evaluate": (X, Y), "summary": ()}[other]
    call, weights = functools.partial(getattr(model, other), *arguments), model.state_dict()
    expected, calls = [call(), model.predict(X)], {"first": call, "later": lambda: model.predict(X)}
    with ExitStack() as stack:
        futures = []
        for name, function in calls.items():
            futures.append(stack.enter_context(ThreadPoolExecutor(1, name)).submit(function))
            assert entered[name].wait(60)
        for name, future in zip(calls, futures, strict=True):
            resumed[name].set()
            wait([future])
    np.testing.assert_equal([future.result() for future in futures], expected)
    np.testing.assert_equal(model.state_dict(), weights)


def test_four_threads_predict_alike_from_the_first_call_on():
    x, model = np.tile(X, (20, 1)), sequential()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.predict, [x] * 40))
    np.testing.assert_equal(results, [(alone := sequential()).predict(x)] * 40)
    assert_same_weights(model, alone)
