import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.frozen.uses import fit_graph
from tests.keras.samples import LOSS, WAYS, Classifier, X, Y, assert_same_weights, compiled
from zeropoint import (
    Callback,
    Checkpoint,
    Dataloader,
    EarlyStopping,
    Model,
    Sequential,
    ZeroPointError,
    nn,
    optim,
)

QUIET = {"batch_size": 16, "verbose": False}


def updater():
    return optim.Updater(
        optim.AdamW(),
        schedule=optim.WarmupCosine(0.05, 16, warmup=3),
        regularizer=optim.L2(1e-3),
        averager=optim.ModelAverager(window=3),
        clip_norm=1,
    )


def assert_same_run(first, second):
    assert_same_weights(first, second)
    assert first.history.history == second.history.history
    np.testing.assert_equal(first.updater.state_dict(), second.updater.state_dict())


@pytest.mark.parametrize("make", WAYS)
def test_two_fits_around_a_save_equal_one(make, tmp_path):
    straight, first = compiled(make, updater()), compiled(make, updater())
    straight.fit(X, Y, 4, seed=5, **QUIET)
    first.fit(X, Y, 2, seed=5, **QUIET)
    first.save(tmp_path)
    second = Classifier.load(tmp_path)
    assert second.fit(X, Y, 2, **QUIET).epoch == [3, 4]
    assert_same_run(second, straight)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "rmsprop", "adamax", "sm3", "ftrl", "muon"])
def test_every_optimizer_by_name_resumes_from_disk(name, tmp_path):
    model = compiled(optimizer=name)
    model.fit(X, Y, **QUIET)
    model.save(tmp_path)
    loaded = Model.load(tmp_path)
    for each in (model, loaded):
        each.fit(X, Y, **QUIET)
    assert_same_run(loaded, model)


class Fault(Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step(self, loop, row):
        if row["step"] == self.step:
            self.act()


def run(folder, *more, stream=False, **options):
    """A fit that stops early after 4 epochs of 4 steps."""
    model, stopper = compiled(optimizer=updater()), EarlyStopping("val_loss", 3, 9, "auto", True)
    data = Dataloader(zip(X, Y, strict=True), batch_size=16) if stream else Dataloader(X, Y, 16)
    callbacks = [Checkpoint(folder, every=3), stopper, *more]
    model.fit(data, None, 9, None, (X, Y), callbacks, verbose=False, **options)
    return model


@pytest.mark.parametrize(
    ("step", "act", "error", "stream"),
    [
        (7, lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, False),
        (11, lambda: 1 / 0, ZeroDivisionError, True),
        (13, lambda: 1 / 0, ZeroDivisionError, False),
    ],
)
def test_a_broken_run_resumes_exactly(step, act, error, stream, tmp_path):
    straight = run(tmp_path / "straight", stream=stream)
    with pytest.raises(error):
        run(tmp_path / "run", Fault(step, act), stream=stream)
    for _ in range(2):  # The second time there is nothing left to do.
        assert_same_run(run(tmp_path / "run", resume=True, stream=stream), straight)
    assert straight.history.epoch == [1, 2, 3, 4]
    assert_same_weights(Model.load(tmp_path / "run"), straight)
    assert len(list((tmp_path / "run" / "checkpoints").iterdir())) == 2


def test_a_new_process_goes_on_exactly(tmp_path):
    model = compiled(WAYS[1])
    model.fit(X, Y, **QUIET)
    model.save(tmp_path)
    code = (
        "import sys; from tests.keras.samples import *; model = Model.load(sys.argv[1]); "
        "model.fit(X, Y, batch_size=16); model.save(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, capture_output=True)
    model.fit(X, Y, **QUIET)
    assert_same_run(Model.load(tmp_path), model)


def test_a_folder_is_never_taken_over_by_accident(tmp_path):
    def fit(model=None, y=Y, overwrite=False, **options):
        callbacks = [Checkpoint(tmp_path, overwrite=overwrite)]
        return (model or compiled()).fit(X, y, callbacks=callbacks, **QUIET | options)

    fit(epochs=3)
    for options, message in [
        ({}, "already holds"),
        ({"resume": True, "batch_size": 8}, "batch size"),
        ({"resume": True, "seed": 1}, "seed"),
        ({"resume": True, "y": Y[::-1]}, "data"),
        ({"resume": True, "model": compiled(optimizer="sgd")}, "optimizer"),
        ({"resume": True, "model": compiled(Classifier)}, "doesn't fit"),
    ]:
        with pytest.raises(ZeroPointError, match=message):
            fit(**options)
    assert fit(resume=True, epochs=4).epoch == [1, 2, 3, 4]
    fit(overwrite=True)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-4"]


class Wrapped(Model):
    """Its activation is an argument of no constructor that config.json records."""

    activation = "relu"

    def __init__(self):
        self.hidden, self.head = nn.Dense(8, self.activation), nn.Dense(3)

    def forward(self, x):
        return self.head(self.hidden(x))


def resume(model, folder, epochs=1):
    model.compile(LOSS)
    return model.fit(X, Y, epochs, callbacks=[Checkpoint(folder)], resume=True, **QUIET)


@pytest.mark.parametrize(
    "make", [Wrapped, lambda: Sequential([nn.Dense(8, Wrapped.activation), nn.Dense(3)])]
)
def test_resuming_with_another_activation_says_which_layer(make, tmp_path, monkeypatch):
    resume(make(), tmp_path)
    monkeypatch.setattr(Wrapped, "activation", "tanh")
    (model := make()).predict(X)
    before = model.state_dict()
    with pytest.raises(ZeroPointError, match=r"(hidden|layers.0) is .*tanh.* and was .*relu"):
        resume(model, tmp_path, 2)
    np.testing.assert_equal(model.state_dict(), before)


def test_the_same_layers_written_another_way_resume(tmp_path, caplog):
    resume(Sequential([nn.Dense(8, "relu"), nn.Dense(3)]), tmp_path)
    hidden = nn.Dense(units=np.int64(8), activation="relu", use_bias=True, name="hidden")
    assert resume(Sequential([nn.Input(4), hidden, nn.Dense(3)]), tmp_path, 2).epoch == [1, 2]
    assert "other outputs" not in caplog.text


def test_resuming_with_a_changed_forward_is_mentioned(tmp_path, monkeypatch, caplog):
    resume(Wrapped(), tmp_path)
    monkeypatch.setattr(Wrapped, "forward", lambda self, x: self.head(2 * self.hidden(x)))
    resume(Wrapped(), tmp_path, 2)
    assert "gives other outputs" in caplog.text


def test_a_fit_of_the_first_release_refuses_other_layers(tmp_path):
    stored = Path(__file__).parents[1] / "frozen/format1/graph-run"
    model = Model.load(shutil.copytree(stored, tmp_path / "run") / "checkpoints/step-4")
    for config in tmp_path.glob("run/**/config.json"):
        config.write_text(config.read_text().replace('"tanh"', '"relu"'))
    with pytest.raises(ZeroPointError, match=r"'tanh'.* and was .*'relu'"):
        fit_graph(model, tmp_path / "run")


def test_trainable_survives_loading_and_resuming(tmp_path, caplog):
    model = WAYS[1]()
    model.trainable, model.layers[-1].trainable = False, True
    before = model.state_dict()
    resume(model, tmp_path)
    with pytest.raises(ZeroPointError, match=r"it had layers.0.bias, layers.0.weight, .* frozen"):
        resume(WAYS[1](), tmp_path, 2)
    loaded = Model.load(tmp_path)
    assert [layer.trainable for layer in loaded.layers] == [False] * 4 + [True]

    def changed():
        return {name for name, x in loaded.state_dict().items() if (x != before[name]).any()}

    loaded.fit(X, Y, 2, callbacks=[Checkpoint(tmp_path)], resume=True, **QUIET)
    assert changed() == {"layers.4.weight", "layers.4.bias"} and "Frozen" not in caplog.text
    loaded.layers[-1].bias.requires_grad = False
    loaded.fit(X, Y, 3, callbacks=[Checkpoint(tmp_path)], resume=True, **QUIET)
    assert "but not both: layers.4.bias" in caplog.text
    loaded.trainable = loaded.layers[-1].bias.requires_grad = True
    loaded.fit(X, Y, **QUIET)
    assert changed() == set(before)


def test_custom_code_is_asked_for_by_name(tmp_path, caplog):
    class Dense(nn.Module):  # not to be taken for ours
        def forward(self, x):
            return x + 1

    double, half = (lambda x: x * 2), (lambda x: x / 2)
    model = Sequential(
        [nn.Input(4), Classifier(width=5), Dense(), nn.Lambda(double), nn.Lambda(half)]
    )
    model.compile(lambda pred, target: pred.mean())
    model.save(tmp_path)
    with pytest.raises(ZeroPointError, match=r"Classifier, Dense, <lambda>, <lambda>2.*custom_obj"):
        Model.load(tmp_path)
    custom = {"Classifier": Classifier, "Dense": Dense, "<lambda>": double, "<lambda>2": half}
    loaded = Model.load(tmp_path, custom)
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    assert "needs compile" in caplog.text


def test_settings_that_are_objects_survive(tmp_path):
    dense = nn.Dense(3, bias_initializer=nn.initializers.constant(2))
    model = Sequential([nn.Input(4), dense])
    model.compile(nn.losses.Huber(0.1), metrics=[nn.metrics.TopKCategoricalAccuracy(2)])
    dense.bias.requires_grad = False
    model.save(tmp_path, with_optimizer=False)
    loaded = Model.load(tmp_path)
    assert loaded.evaluate(X, X[:, :3]) == model.evaluate(X, X[:, :3])
    assert [weight.requires_grad for weight in loaded.parameters()] == [True, False]
    assert {p.name for p in tmp_path.iterdir()} == {"README.md", "config.json", "model.safetensors"}


def test_what_can_not_be_saved_shows_before_training(tmp_path):
    model = compiled(optimizer=optim.Updater(optim.SGD(), schedule=lambda step: 0.1))
    with pytest.raises(ZeroPointError, match="plain function"):
        model.fit(X, Y, callbacks=[Checkpoint(tmp_path)])
    assert model.updater.optimizer.t == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.update(model_type="llama"), "ZeroPoint.from_pretrained"),
        (lambda config: config.update(zeropoint_format=99), "Upgrade"),
        (lambda config: config["model"]["entries"].pop(), "can't be rebuilt"),
        (lambda config: config["model"].update(result=None), "can't be rebuilt"),
        (lambda config: config["model"].update(result=[1, 2]), "can't be rebuilt"),
        (lambda config: config["model"]["entries"][1].update(call={"code": "relu"}), "not a layer"),
        (lambda config: config.update(frozen=3), "frozen = 3"),
        (lambda config: config["model"]["entries"][1].update(call={"code": "eval"}), "rebuilt"),
        (lambda config: config["model"]["entries"][1].update(args=[9]), "wrong shape"),
    ],
)
def test_a_damaged_config(change, message, tmp_path):
    WAYS[1]().save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    change(config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ZeroPointError, match=message):
        Model.load(tmp_path)


def test_a_pushed_model_goes_on_training(hub):
    hub.log_in("me")
    model = WAYS[0]()
    model.compile(LOSS, updater())
    model.fit(X, Y, **QUIET)
    model.push_to_hub("me/classifier")
    assert b'Model.load("me/classifier")' in hub.files("me/classifier")["README.md"]
    loaded = Model.load("me/classifier")
    for each in (model, loaded):
        each.fit(X, Y, **QUIET)
    assert_same_run(loaded, model)
