"""With its weights on the stand-in for a device, a model gives what it gives on the host."""

import operator

import numpy as np
import pytest

from tests.device import DeviceArray, moved
from tests.functional.test_operations import OPERATIONS
from tests.models.bert import samples
from tests.nn import test_layers
from tests.optim import test_every_optimizer
from tests.tiny import PAIRS, PREFERENCES, random_ids, tiny_model
from zeropoint import Model, Sequential, Tensor, ZeroPoint, ZeroPointError, nn, optim
from zeropoint import functional as F
from zeropoint.kernels import dispatch
from zeropoint.kernels.arrays import asarray, beside, on_device, to_host
from zeropoint.kernels.formats import INT8, quantize
from zeropoint.kernels.numpy import slots
from zeropoint.kernels.numpy.activations import swiglu
from zeropoint.models.architectures import model_types
from zeropoint.models.encoders.embedder import Embedder

HOST = np.ones((2, 2), np.float32)
MASK = np.arange(40) >= np.array([[0], [3]])
DECODERS = {name: (name, {}) for name in model_types()} | {
    "slots with positions": ("zeropoint", {"slot_positions": True, "slot_horizon": 9}),
    "a window with sinks": ("zeropoint", {"mixer": "window"}),
}


@pytest.fixture(autouse=True)
def reference_kernels():
    with dispatch.using_backend("numpy"):
        yield


def same(found, expected):
    """`found` is on the device, and has the dtype and the values of `expected`."""
    assert isinstance(found, DeviceArray) and found.dtype == expected.dtype
    close(found.get(), expected)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=2e-4)


def same_weights(model, host):
    for mine, theirs in zip(model.parameters(), host.parameters(), strict=True):
        same(mine.data, theirs.data)


def same_gradients(found, expected):
    for mine, theirs in zip(found, expected, strict=True):
        assert (mine.grad is None) == (theirs.grad is None)
        if theirs.grad is not None:
            same(mine.grad, theirs.grad)


def backward(result):
    result.backward(np.random.default_rng(1).standard_normal(result.shape))


# The stand-in, and the helpers


@pytest.mark.parametrize(
    "misuse",
    [
        np.asarray,
        lambda x: np.array([x, x]),
        lambda x: x + HOST,
        lambda x: HOST @ x,
        lambda x: x * np.array(2.0),
        lambda x: x * [1, 2],
        lambda x: np.exp(x, out=HOST.copy()),
        lambda x: np.concatenate([x, HOST]),
        lambda x: np.where(HOST > 0, x, 0),
        lambda x: operator.setitem(x, 0, HOST[0]),
        lambda x: operator.setitem(HOST.copy(), 0, x[0]),
        lambda x: HOST[x > 0],
        lambda x: np.vecdot(x, x),
        lambda x: np.ones(2, like=x),
        lambda x: np.asarray(Tensor(x)),
        lambda x: Tensor(x) + Tensor(HOST),
        lambda x: Tensor(HOST) * x,
        lambda x: F.linear(HOST, Tensor(x)),
    ],
)
def test_the_stand_in_refuses_to_mix_or_convert(misuse):
    with pytest.raises(TypeError):
        misuse(DeviceArray(HOST.copy()))


def test_the_stand_in_takes_scalars_and_indices_from_the_host():
    x = DeviceArray(HOST)
    same((2 * x + np.float32(1))[[0], np.array([1])].sum(), np.float32(3))
    same(np.zeros(3, like=x), np.zeros(3))


def test_copies_are_made_only_between_places():
    x = beside(HOST, DeviceArray(0))
    assert on_device(x) and beside(x, x) is asarray(x) is Tensor(x).data is x
    assert not on_device(HOST) and beside(HOST, HOST) is to_host(HOST) is HOST
    assert type(to_host(x)) is np.ndarray and repr(Tensor(x)) == repr(Tensor(HOST))


def test_only_the_host_gets_compiled_kernels(monkeypatch):
    expected = swiglu(HOST)
    monkeypatch.setattr(dispatch, "_chosen", "numba")
    monkeypatch.setattr(dispatch, "compiled_version", lambda kernel: lambda x: "compiled")
    assert swiglu(HOST) == "compiled"
    same(swiglu(DeviceArray(HOST)), expected)


@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: model(x.get()),
        lambda model, x: model.summary(),
        lambda model, x: nn.Dense(2)(model(x)),
        lambda model, x: nn.metrics.get("mae")(model(x), HOST),
        lambda model, x: F.gelu(x.astype(np.float64), "none"),
    ],
)
def test_what_needs_the_host_raises(use):
    model, x = moved(Sequential([nn.Input((2,)), nn.Dense(2)])), DeviceArray(HOST)
    assert on_device(model(x).data)
    with pytest.raises(TypeError):
        use(model, x)


def test_rounding_needs_the_host():
    with pytest.raises(TypeError):
        quantize(DeviceArray(HOST), INT8)


def test_a_graph_is_not_cut_unseen():
    with pytest.raises(ZeroPointError, match="no gradient"):
        np.tril(Tensor(DeviceArray(HOST), requires_grad=True))


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
def test_narrow_weights_raise(base, dtype):
    with pytest.raises(TypeError):
        moved(ZeroPoint.from_pretrained(base, dtype=dtype))(random_ids(1, 4))


# Operations, layers, losses and optimizers

FUNCTIONS = OPERATIONS | {
    "constants": (lambda x: (2 - x) ** 2 * [1, 2] / np.full(2, 3.0), (3, 2)),
    "reductions": (lambda x: x.max(0) + x.std() + x.min(), (3, 2)),
    "indices": (lambda x: x[[0, 0, 2], 1:] + x[1, 0], (3, 2)),
    "a tied table": (lambda w: F.linear(F.embedding([1, 1], w), w) * w.sum(), (3, 2)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_operation(name):
    function, *shapes = FUNCTIONS[name]
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    ours, theirs = ([Tensor(place(x), True) for x in arrays] for place in (DeviceArray, np.array))
    backward(found := function(*ours))
    backward(expected := function(*theirs))
    same(found.data, expected.data)
    same_gradients(ours, theirs)


@pytest.mark.parametrize("name", test_layers.CASES)
def test_a_layer(name):
    layer, arrays, call = test_layers.prepared(name, np.float32)
    host, _, call_host = test_layers.prepared(name, np.float32)
    ours, theirs = ([Tensor(place(x), True) for x in arrays] for place in (DeviceArray, np.array))
    moved(layer)
    backward(found := call(*ours))
    backward(expected := call_host(*theirs))
    same(found.data, expected.data)
    same_gradients([*ours, *layer.parameters()], [*theirs, *host.parameters()])


@pytest.mark.parametrize("name", nn.losses.BY_NAME)
def test_a_loss(name):
    loss, pred = nn.losses.get(name), np.float32([[0.2, 0.8], [0.7, 0.3]])
    target = np.array([1, 0]) if loss._sparse else np.eye(2)
    ours, theirs = Tensor(DeviceArray(pred), True), Tensor(pred, True)
    for x in ours, theirs:
        loss(x, target).backward()
    same_gradients([ours], [theirs])


@pytest.mark.parametrize("name", test_every_optimizer.CASES)
def test_an_optimizer_and_its_state(name):
    kind, settings, *_ = test_every_optimizer.CASES[name]

    def trained(place):
        rng = np.random.default_rng(0)
        params = [Tensor(place(rng.normal(size=shape)), True) for shape in [(4, 3), (3,), ()]]
        parts = {"regularizer": optim.L2(0.1), "averager": optim.ModelAverager(decay=0.5)}
        updater = optim.Updater(kind(params, lr=0.1, **settings), clip_norm=3, **parts)
        for _ in range(3):
            for parameter in params:
                backward(parameter * parameter)
            updater.update()
            updater.load_state_dict(updater.state_dict())
        with updater.averager.applied():
            return [parameter.data for parameter in params]

    for found, expected in zip(trained(DeviceArray), trained(np.array), strict=True):
        same(found, expected)


# Models


@pytest.fixture(params=DECODERS)
def decoders(request):
    """A model on the device, and its twin on the host."""
    model_type, config = DECODERS[request.param]
    return moved(tiny_model(model_type, **config)), tiny_model(model_type, **config)


def test_a_decoder_trains(decoders):
    (model, host), ids = decoders, random_ids(2, 40)
    same(model(ids, MASK).data, host(ids, MASK).data)
    optimizers = [optim.SGD(x.parameters(), 0.01, momentum=0.9) for x in decoders]
    for _ in range(2):
        for x in decoders:
            x.loss(ids, attention_mask=MASK).backward()
        same_gradients(model.parameters(), host.parameters())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    same_weights(model, host)


def test_a_decoder_generates(decoders):
    model, host = decoders
    prompts, options = ["Hi", "A prompt that is longer than a window"], {"max_new_tokens": 6}
    assert model.generate(prompts, **options) == host.generate(prompts, **options)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("model_type", ["llama", "zeropoint"])
def test_a_cache_goes_through_a_file(model_type, dtype, tmp_path):
    def logits(model):
        ids, cache = random_ids(2, 20), model.new_cache(2, dtype=dtype)
        model(ids[:, :19], cache=cache)
        cache.copy().save(tmp_path / "cache")
        return model(ids[:, 19:], cache=model.load_cache(tmp_path / "cache")).data

    found, expected = logits(moved(tiny_model(model_type))), logits(tiny_model(model_type))
    np.testing.assert_allclose(found.get(), expected, atol=1e-2)


def test_the_write_of_linear_cost(monkeypatch):
    monkeypatch.setattr(slots, "ALL_PAIRS_UP_TO", 2)
    layout = slots.Layout(6, 3, 1, 8, np.ones(2), budgets=(6, 6))
    rng, metric = np.random.default_rng(0), np.ones((2, 8), np.float32)
    arrays = [1 + rng.random((1, 2, 9, 4), np.float32) for _ in range(3)]
    (found, _), (expected, _) = (
        slots.write(slots.Entries(*(place(x.copy()) for x in arrays)), place(metric), layout)
        for place in (DeviceArray, np.array)
    )
    for pair in zip(found, expected, strict=True):
        same(*pair)


FAMILIES = [f"{family}/labels" for family in ("distilbert", "modernbert", "mpnet", "roberta")]


@pytest.mark.parametrize("kind", ["words", "labels", "tagger", *FAMILIES])
def test_an_encoder(kind):
    model, host, results = moved(samples.load(kind)), samples.load(kind), []
    close(model.embed(samples.TEXTS), host.embed(samples.TEXTS))
    for x in model, host:
        with nn.seeded(0):
            results.append(x.train()(random_ids(2, 9) % 40, MASK[:, :9]))
        backward(results[-1])
    same(results[0].data, results[1].data)
    same_gradients(model.parameters(), host.parameters())


def test_pooling():
    pool, mask = Embedder(8, ("max", "mean")), MASK[:, :5]
    states = np.random.default_rng(0).standard_normal((7, 4), np.float32)
    same(pool(Tensor(DeviceArray(states)), mask, 0).data, pool(Tensor(states), mask, 0).data)


# Training runs

RUNS = {
    "all weights": (tiny_model, PAIRS, {"recompute": True}),
    "lora": (tiny_model, PAIRS, {"lora": 2}),
    "preferences": (tiny_model, PREFERENCES, {}),
    "labels": (lambda: samples.load("plain"), samples.ROWS, {"label_column": "topic"}),
    "embeddings": (lambda: samples.load("plain"), samples.PAIRS, {}),
}


@pytest.mark.parametrize("name", RUNS)
def test_finetune(name, tmp_path):
    make, rows, options = RUNS[name]
    (first := make()).save_pretrained(base := tmp_path / "base")
    model, host = (type(first).from_pretrained(base, dtype="float32") for _ in range(2))
    moved(model)
    for x, folder in (model, "device"), (host, "host"):
        x.finetune(rows, out=tmp_path / folder, steps=2, lr=1e-5, **options)
    same_weights(model, host)


def images():
    layers = [nn.Rescaling(1 / 9), nn.Conv2D(3, 2), nn.BatchNormalization(), nn.Flatten()]
    return [nn.Input((3, 3, 1)), *layers, nn.Dropout(0.2)], random_ids(12, 3, 3, 1) % 9


def sequences():
    layers = [nn.Embedding(5, 4, mask_zero=True), nn.MultiHeadAttention(2, 2), nn.LSTM(3)]
    return [nn.Input((6,)), *layers], random_ids(12, 6) % 5


@pytest.mark.parametrize("start", [images, sequences])
def test_fit(start, tmp_path):
    def fitted(place):
        (layers, x), y = start(), np.arange(12) % 3
        model = place(Sequential([*layers, nn.Dense(3, "softmax", kernel_regularizer="l2")]))
        model.compile("sparse_categorical_crossentropy", "sgd", ["accuracy"])
        options = {"validation_split": 0.25, "class_weight": {0: 2}, "verbose": False}
        model.fit(x, y, epochs=2, batch_size=4, **options)
        return model, x, y

    (model, x, y), (host, _, _) = fitted(moved), fitted(lambda model: model)
    same_weights(model, host)
    assert model.evaluate(x, y) == pytest.approx(host.evaluate(x, y), rel=1e-4)
    model.set_weights(model.get_weights())
    model.save(tmp_path / "model")
    for other in model, Model.load(tmp_path / "model"):
        close(other.predict(x), host.predict(x))
    same_weights(model, host)
