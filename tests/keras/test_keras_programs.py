"""What Keras programs rely on, beyond the numbers in test_against_keras.py."""

import csv
import gzip
import json
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from zeropoint.keras.layers import Dense

from tests.keras.programs import IDS, IS_RARE, ROWS, TAGS, TEXTS, WEIGHTS, tagger
from tests.keras.samples import LOSS, X, Y, assert_same_weights, compiled, two_towers
from zeropoint import (
    Callback,
    Checkpoint,
    Dataloader,
    Model,
    Sequential,
    ZeroPointError,
    keras,
    nn,
    optim,
)
from zeropoint.base.threads import using_threads

SCRIPTS = Path(__file__).parents[2] / "scripts"
LABELS = np.array([1, 0, 0, 1, 1])


@pytest.mark.parametrize(
    ("name", "ending"),
    [("text", "Test accuracy: 1.0"), ("autoencoder", "(30, 64)"), ("transfer", "unchanged: True")],
)
def test_the_example_runs(name, ending, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(SCRIPTS)
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "category"), ("my card", "card"), ("a fee", "fee")])
    for split in "train", "t10k":
        pixels, classes = np.random.default_rng(0).bytes(16 + 30 * 784), bytes(range(10)) * 3
        Path(f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels))
        Path(f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + classes))
    monkeypatch.setattr("sys.argv", ["", "rows.csv", "rows.csv"] if name == "text" else ["", "."])
    runpy.run_path(SCRIPTS / f"keras_{name}.py")
    assert ending in capsys.readouterr().out


def text_model(texts=TEXTS):
    words = nn.TextVectorization(output_sequence_length=6)
    words.adapt(texts)
    layers = [
        words,
        nn.Embedding(20, 4, mask_zero=True),
        nn.Bidirectional(nn.LSTM(3, dropout=0.2, recurrent_dropout=0.2)),
        nn.Dense(1, "sigmoid", kernel_regularizer=optim.L2(0.01)),
    ]
    model = Sequential(layers)
    model.compile("adam", "binary_crossentropy", ["acc", "precision", nn.metrics.AUC(name="area")])
    return model


class StopAt(Callback):
    def on_step(self, loop, row):
        loop.stop = row["step"] == 5


def test_a_run_resumes_inside_an_epoch_with_the_same_bits(tmp_path):
    def fit(model, *callbacks, texts=TEXTS, weights={1: 2.0}):  # noqa: B006
        options = {"class_weight": weights, "resume": True, "verbose": False}
        return model.fit(texts, LABELS, 3, 2, callbacks=callbacks, **options).history

    expected = fit(whole := text_model())
    fit(text_model(), StopAt(), Checkpoint(tmp_path))
    for message, model, options in [
        ("class_weight is not the same", text_model(), {"weights": None}),
        ("data is not the same", text_model(), {"texts": [*TEXTS[:4], "other"]}),
        ("layers.0 is TextVectorization.*checksum", text_model(TEXTS[:2]), {}),
    ]:
        with pytest.raises(ZeroPointError, match=message):
            fit(model, Checkpoint(tmp_path), **options)
    resumed = text_model()
    assert fit(resumed, Checkpoint(tmp_path)) == expected
    assert_same_weights(resumed, whole)
    for copy in Model.load(tmp_path), pickle.loads(pickle.dumps(whole)):
        np.testing.assert_array_equal(copy.predict(TEXTS), whole.predict(TEXTS))


class Counter(keras.Model):
    def __init__(self):
        super().__init__()
        self.words, self.drop = nn.TextVectorization(output_mode="tf_idf"), nn.Dropout(0.5)

    def call(self, inputs, training=False):
        self.modes = [*getattr(self, "modes", []), training]
        return self.drop(self.words(inputs), training=training)


def test_a_subclass_with_call_gets_the_mode_and_keeps_its_vocabulary(tmp_path):
    model = Counter()
    model.words.adapt(iter([TEXTS[:2], TEXTS[2:]]))
    expected = model.predict(TEXTS)
    assert not np.array_equal(model(TEXTS, training=True), expected) and model.modes == [
        False,
        True,
    ]
    model.save(tmp_path)
    np.testing.assert_array_equal(Counter.load(tmp_path).predict(TEXTS), expected)


def in_graph(layer, **options):
    return Model(x := nn.Input((3, 4)), layer(x, **options))


@pytest.mark.parametrize(
    ("make", "metrics", "number"),
    [
        (lambda: keras.Sequential([Dense(2, input_dim=3, trainable=False)]), ["accuracy"], 1),
        (lambda: in_graph(nn.GRU(2, activation="tanh")), [nn.metrics.BinaryAccuracy(0.2)], 1),
        (lambda: in_graph(nn.LeakyReLU(alpha=0.1)), [], 1),
        (lambda: in_graph(nn.LSTM(2)), [], 2),
        (lambda: in_graph(nn.GRU(2, dropout=0.1)), [], 2),
        (lambda: in_graph(Dense(2, kernel_regularizer="l2")), [], 2),
        (lambda: in_graph(Dense(2), training=False), [], 2),
        (lambda: in_graph(Dense(2)), ["AUC"], 2),
        (lambda: in_graph(Dense(2)), [nn.metrics.Accuracy(name="hits")], 2),
        (lambda: in_graph(Dense(2)), [lambda pred, target: abs(pred - target).mean()], 1),
        (lambda: in_graph(Dense(2)), [lambda y_true, y_pred: abs(y_pred - y_true)], 2),
        (lambda: in_graph(nn.BatchNormalization(trainable=False)), [], 1),
        (lambda: in_graph(nn.BatchNormalization(scale=False, trainable=False)), [], 2),
    ],
)
def test_only_what_format_1_lacks_gets_format_2(make, metrics, number, tmp_path):
    model = make()
    model.compile(optim.RMSprop(learning_rate=0.1), "mse", metrics=metrics)
    model.save(tmp_path)
    text = (tmp_path / "config.json").read_text()
    assert json.loads(text)["zeropoint_format"] == number
    assert not any(word in text for word in ("input_dim", "trainable", "activation", "alpha"))
    assert type(Model.load(tmp_path)) in (Model, Sequential)


def test_a_loss_in_the_order_of_keras_gets_format_2(tmp_path):
    model = in_graph(Dense(2))
    model.compile(lambda y_true, y_pred: abs(y_pred - y_true))
    model.save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["zeropoint_format"] == 2


@pytest.mark.parametrize(("class_weight", "number"), [(None, 1), ({0: 3.0}, 2)])
def test_an_unfinished_fit_with_class_weights_gets_format_2(class_weight, number, tmp_path):
    model, savers = Sequential([Dense(2, "softmax")]), [Checkpoint(tmp_path)]
    model.compile(LOSS)
    model.fit(np.eye(2), np.arange(2), callbacks=savers, class_weight=class_weight, verbose=False)
    states = (tmp_path / folder / "trainer_state.json" for folder in ("checkpoints/step-1", ""))
    assert [json.loads(path.read_text())["zeropoint_format"] for path in states] == [number, 1]


def test_padding_changes_nothing_however_a_batch_is_cut(monkeypatch):
    monkeypatch.setattr("zeropoint.keras.compile.SMALLEST_MICRO_BATCH", 1)
    results = []
    for threads, columns, rows in (1, 0, 0), (2, 3, 5):
        ids, tags = (np.pad(x, ((0, rows), (0, columns))) for x in (IDS, TAGS))
        model = Sequential(tagger(keras)[0].layers)
        model.compile("sgd", LOSS, ["accuracy"])
        with using_threads(threads):
            model.fit(ids, tags, shuffle=False, verbose=False)
        results.append(model.evaluate(ids, tags, batch_size=2))
    assert results[0] == pytest.approx(results[1], rel=1e-5)


def test_batch_statistics_leave_out_padding():
    x, norms = (
        nn.Embedding(6, 3, "orthogonal", mask_zero=True)(IDS),
        [nn.BatchNormalization() for _ in "ab"],
    )
    np.testing.assert_allclose(norms[0](x)[IDS != 0], norms[1](x[IDS != 0]), atol=1e-5)
    assert_same_weights(*norms)


def test_masks_are_joined_along_time_and_a_lost_one_is_mentioned_once(caplog):
    x, pool = nn.Embedding(6, 3, mask_zero=True)(IDS), nn.GlobalAveragePooling1D()
    np.testing.assert_allclose(pool(nn.concatenate([x, x], axis=1)), pool(x), atol=1e-7)
    np.testing.assert_array_equal(pool(x * 1, mask=IDS), pool(x))
    assert not caplog.text
    (conv := nn.Conv1D(2, 2, name="c"))(x), conv(x)
    assert caplog.text.count("Layer 'c' (Conv1D) drops its input's mask") == 1


def test_weights_for_one_of_two_outputs():
    model, x, y = two_towers(), [X, -X], {"kind": Y, "size": X[:, 0]}
    model.compile({"kind": LOSS, "size": "mse"})
    plain = model.evaluate(x, y)
    found = model.evaluate(x, y, sample_weight={"size": np.full(50, 3)})
    assert found["loss"] == pytest.approx(plain["kind_loss"] + 3 * plain["size_loss"])


@pytest.mark.parametrize(("labels", "epochs"), [(IS_RARE, 3), (1 - IS_RARE, 2)])
def test_early_stopping_knows_that_an_area_should_rise(labels, epochs):
    model = keras.Sequential([Dense(1, "sigmoid", kernel_initializer="ones")])
    model.compile(optim.SGD(0.5), "binary_crossentropy", metrics=[nn.metrics.AUC(name="area")])
    stop = keras.callbacks.EarlyStopping("val_area", verbose=0)
    data = ROWS, labels, WEIGHTS
    history = model.fit(ROWS, IS_RARE, 32, 4, validation_data=data, callbacks=[stop]).history
    assert (np.diff(history["val_area"]) > 0).tolist() == [True] * (epochs - 2) + [False]


def test_keras_spellings_give_the_same_optimizer():
    expected = optim.Adam(lr=0.1, betas=(0.5, 0.999), eps=1e-7).get_config()
    assert optim.Adam(0.1, beta_1=0.5, epsilon=1e-7, amsgrad=False).get_config() == expected
    assert optim.SGD(learning_rate=0.3, momentum=0.9).get_config()["lr"] == 0.3


def test_layers_and_weights_by_name():
    table = np.arange(12).reshape(6, 2)
    words = nn.Embedding(6, 2, weights=[table], trainable=False, input_length=5, name="words")
    model = Sequential([words, nn.Flatten(), Dense(3)])
    assert model.get_layer("words") is words and model.get_layer(index=-1).count_params() == 33
    np.testing.assert_array_equal(Model(model.input, words.output).predict(IDS), table[IDS])
    assert model.output.shape == (None, 3) and not words.weight.requires_grad
    with pytest.raises(ZeroPointError, match=r"Weight 1 of Sequential has shape \(10, 3\), not"):
        model.set_weights([table * 0, np.ones((3, 10)), np.ones(3)])
    np.testing.assert_array_equal(model.get_weights()[0], table)


def test_to_categorical():
    assert keras.utils.to_categorical([[2.0], [0]]).tolist() == [[0, 0, 1], [1, 0, 0]]


def fit(**options):
    return compiled().fit(X, Y, **options)


def scored(metric, y=IS_RARE, outputs=1, loss="mse"):
    (model := Sequential([Dense(outputs)])).compile(loss, metrics=[metric])
    return model.evaluate(ROWS, y)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.LSTM(2, activation="relu"), "It has only activation='tanh'"),
        (lambda: nn.LSTM(2, activation=None), "doesn't support activation=None"),
        (lambda: nn.LSTM(2, "relu"), "by keyword"),
        (lambda: nn.LSTM(2, stateful=True), "LSTM doesn't support stateful=True. Use return_state"),
        (lambda: nn.LSTM(2)(np.ones((1, 2, 3)), np.ones((1, 2))), r"\[\(1, 2\), \(1, 2\)\]"),
        (lambda: nn.GRU(2)(np.ones((1, 2, 3)), mask=[1, 0]), r"mask must have shape \(1, 2\)"),
        (lambda: nn.Bidirectional(Dense(2)), "a GRU or an LSTM"),
        (lambda: nn.Bidirectional(nn.GRU(2), backward_layer=nn.GRU(2)), "go_backwards"),
        (lambda: nn.Conv1D(2, 3, dilation_rate=2), "dilation_rate=2"),
        (lambda: nn.Conv1D(2, 3)(np.ones((1, 2, 1))), "at least 3 steps"),
        (lambda: nn.Conv2D(2, 3, data_format="channels_first"), "Channels come last"),
        (lambda: nn.BatchNormalization(axis=1), "BatchNormalization doesn't support axis=1"),
        (lambda: nn.Flatten(units=3), "It takes name"),
        (lambda: nn.Reshape((5,))(np.ones((1, 6))), r"\(6,\) the shape \(5,\)"),
        (lambda: Dense(2, kernel_regularizer=0.1), "No regularizer"),
        (lambda: Dense(2).set_weights([X, Y]), "0 weights, and got 2. A layer makes"),
        (lambda: nn.BatchNormalization()(nn.Input(3), training=True), "running statistics"),
        (lambda: nn.Input(3, batch_size=8), "batch_size=8"),
        (lambda: nn.TextVectorization()(["a"]), "adapt"),
        (lambda: nn.TextVectorization().adapt(["?"]), "no token"),
        (lambda: nn.TextVectorization(vocabulary=["a", "a"]), "repeats or misplaces 'a'"),
        (lambda: nn.TextVectorization(vocabulary="words.txt"), "a list of strings"),
        (lambda: text_model().predict(["a", None]), "only strings, and row 1 has None"),
        (lambda: compiled().predict(TEXTS), "must hold numbers.*TextVectorization"),
        (lambda: optim.Adam(clipnorm=1.0), "Updater"),
        (lambda: optim.SGD(nesterov=True), "nesterov=True"),
        (lambda: optim.SGD(lr=1, learning_rate=2), "one setting"),
        (lambda: optim.RMSprop(0.1, 0.9, 0.5), "by keyword"),
        (lambda: nn.losses.CategoricalCrossentropy(label_smoothing=0.1), "label_smoothing"),
        (lambda: nn.metrics.Precision(top_k=2), "top_k=2"),
        (lambda: scored("auc"), "from_logits=True"),
        (lambda: scored("recall"), "thresholds=0"),
        (lambda: scored("recall", ROWS[:, 0]), "labels of 0 or 1"),
        (lambda: scored("precision", IS_RARE[:, 0], 3, LOSS), "one-hot"),
        (lambda: compiled().compile("adam"), "a loss"),
        (lambda: compiled().compile("mse", weighted_metrics=["mae"]), "only to the loss"),
        (lambda: compiled().get_layer("top"), "no layers named 'top'. It has dense, "),
        (lambda: compiled().evaluate(X, Y, steps=2), "steps=2"),
        (lambda: fit(initial_epoch=3), "further epochs"),
        (lambda: fit(class_weight=[1, 2, 3]), "a dict"),
        (lambda: fit(class_weight={3: 2}), "names class 3, and the model's are 0 to 2"),
        (lambda: fit(class_weight={0: 2}, sample_weight=Y), "no sample_weight"),
        (lambda: fit(sample_weight=Y[1:]), "there are 50 examples"),
        (lambda: fit(sample_weight=X[:, 0] * 0 - 1), "row 0 has -1"),
        (lambda: fit(sample_weight=X**2), r"shape \(2, 4\) don't fit"),
        (lambda: compiled().fit(Dataloader(X, Y), sample_weight=Y), "as arrays"),
        (lambda: keras.utils.to_categorical([3], 3), "from 0 to 2"),
    ],
)
def test_what_is_not_honoured_is_refused(mistake, message):
    with pytest.raises(ZeroPointError, match=message):
        mistake()
