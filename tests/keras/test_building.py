import numpy as np
import pytest

from tests.keras.samples import WAYS, Classifier, X, assert_same_weights, two_towers
from zeropoint import Model, Sequential, ZeroPointError, nn
from zeropoint.keras.summary import trace


def built(make):
    model = make()
    model.predict(X)
    return model


def with_embedding():
    ids = nn.Input((None,))
    return Model(ids, nn.GRU(3)(nn.PositionEmbedding(9)(nn.Embedding(7, 4)(ids))))


@pytest.mark.parametrize("make", WAYS)
def test_first_weights_repeat_unless_a_seed_says_otherwise(make):
    assert_same_weights(built(make), built(make))
    with nn.seeded(1):
        other = make()
    with nn.seeded(1):
        again = make()
    assert not np.array_equal(other.predict(X), built(make).predict(X))
    np.testing.assert_array_equal(other.predict(X), again.predict(X))


def test_each_layer_gets_its_own_numbers():
    model = Sequential([nn.Input(4), nn.Dense(4), nn.Dense(4)])
    assert not np.array_equal(*(layer.weight.data for layer in model.layers))
    assert_same_weights(with_embedding(), with_embedding())


def test_an_open_size_stays_open(capsys):
    model = with_embedding()
    assert [model.predict(np.ones((2, n), int)).shape for n in (1, 9)] == [(2, 3)] * 2
    assert "(None, None, 4)" in model.summary() and "gru" in capsys.readouterr().out
    with pytest.raises(ZeroPointError, match=r"'embedding' \(Embedding\).*from 0 to 6; one is 7"):
        model.predict([[1, 7]])


def test_a_shared_layer_is_counted_once_and_learns_from_both_uses():
    model = two_towers()
    rows = model.summary().splitlines()
    assert [row.split()[-1] for row in rows if row.startswith("shared")] == ["30", "shared"]
    assert rows[-1] == "Parameters: 82 (82 trainable)"
    shared, gradients = model.layers[0], []
    for left, right in [(X, 0 * X), (0 * X, X), (X, X)]:
        shared.weight.grad = None
        model({"right": right, "left": left})[1].sum().backward()
        gradients.append(shared.weight.grad)
    assert gradients[0].any() and gradients[1].any()
    np.testing.assert_allclose(gradients[0] + gradients[1], gradients[2], atol=1e-4)


class Halves(nn.Module):
    def forward(self, x):
        return {"low": x[:, :2], "high": x[:, 2:]}


def test_models_nest_and_any_module_can_give_several_results(tmp_path):
    x = nn.Input(4)
    halves, inner = Halves()(x), Sequential([nn.Dense(4)])
    kind, _ = two_towers()([inner(halves["low"]), inner(halves["high"])])
    model = Model({"x": x}, {"kind": kind})
    model.save(tmp_path)
    loaded = Model.load(tmp_path, [Halves])
    assert len(loaded.parameters()) == 8
    np.testing.assert_equal(loaded.predict({"x": X}), model.predict(X))


def test_a_model_takes_plain_lists():
    assert Sequential([nn.ReLU()])([[-1, 2], [3, -4]]).data.tolist() == [[0, 2], [3, 0]]


def test_a_deep_graph_needs_no_recursion(tmp_path):
    y = x = nn.Input(2)
    layer = nn.ReLU()
    for _ in range(1100):
        y = layer(y)
    Model(x, y).save(tmp_path)
    assert Model.load(tmp_path).predict([[-1, 2]]).tolist() == [[0, 2]]


class Residual(Model):
    def __init__(self):
        self.first, self.second, self.last = nn.Dense(4), nn.Dense(4), nn.Dense(1)

    def forward(self, x):
        hidden = self.first(x * 2)
        return self.last(hidden + self.second(hidden))


def test_a_subclass_is_traced_through_its_arithmetic():
    model = built(Residual)
    steps = trace(model, model._known_inputs())
    assert [step.sources for step in steps] == [[], [0], [1], [1, 2]]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert "matrix   Parameter" in built(Classifier).summary()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: built(WAYS[0]).predict(X[:, :3]), r"'dense' \(Dense\).*\(None, 4\).*\(32, 3\)"),
        (lambda: built(WAYS[1]).predict(X[:, :3]), r"'features'.*\(None, 4\).*\(32, 3\)"),
        (lambda: built(Residual).predict(X[:, :3]), r"'first' \(Dense\).*\(None, 4\).*\(32, 3\)"),
        (lambda: Sequential([nn.Input((2, 2, 1)), nn.Conv2D(1, 3)]), r"'conv2d'.*\(3, 3\)"),
        (lambda: nn.Add()([nn.Input(2), nn.Input(3)]), r"Add.*\(None, 2\) and \(None, 3\)"),
        (lambda: nn.Input(2) + 1, "nn.Lambda"),
        (lambda: Model(nn.Input(2), nn.Dense(1)(nn.Input(2, "other"))), "other.*not among"),
        (lambda: Model(nn.Input(2), nn.Dense(1)), "outputs must be"),
        (lambda: two_towers().predict({"left": X, "rihgt": X}), "are left, right.*rihgt"),
        (lambda: two_towers().predict(X), "are left, right"),
        (lambda: Sequential([nn.Flatten]), "Call a class"),
        (lambda: Sequential(nn.Dense(2)), "one list"),
        (lambda: Sequential([nn.Dense(2)]).summary(), "not known yet"),
        (lambda: built(Classifier).predict(X[:, :3]), r"Classifier.forward.*\(32, 3\)"),
        (lambda: WAYS[0]().predict(X[:, 0]), r"\(batch, \.\.\., features\), and got \(32,\)"),
        (lambda: Model().predict(X), "forward"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ZeroPointError, match=message):
        mistake()


@pytest.mark.parametrize(("ending", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml")])
def test_pictures(tmp_path, ending, start):
    pytest.importorskip("matplotlib")
    model = Sequential([nn.Dense(1, "sigmoid", name="$\\broken^$")])
    model.compile("binary_crossentropy", metrics=["accuracy"])
    with pytest.raises(ZeroPointError, match="call fit first"):
        model.plot_losses(tmp_path / "early.png")
    model.fit(X, X[:, 0] > 0, epochs=2, validation_split=0.2, verbose=False)
    for plot in (model.plot_model, model.plot_losses, model.plot_accuracy):
        plot(path := tmp_path / f"{plot.__name__}.{ending}")
        assert path.read_bytes().startswith(start)


def test_two_embeddings_of_one_shape_start_apart_and_a_given_table_stays():
    def tables():
        ids, layers = nn.Input((3,)), [nn.Embedding(7, 4) for _ in range(3)]
        layers[2].weight.data[0] = 5
        Model(ids, nn.Add()([layer(ids) for layer in layers]))
        return [layer.weight.data for layer in layers]

    first = tables()
    assert not np.array_equal(first[0], first[1]) and (first[2][0] == 5).all()
    np.testing.assert_equal(tables(), first)
