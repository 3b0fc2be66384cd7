"""Every layer against finite differences, through a save, and against PyTorch."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest

from zeropoint import Model, Tensor, ZeroPointError, check_gradients, nn
from zeropoint.nn.layer import Layer

IMAGE, SEQUENCE, ROWS = (2, 5, 4, 2), (2, 3, 4), (3, 4)
PADDING = np.array([[1, 1, 0], [1, 1, 1]], bool)


class Case(NamedTuple):
    make: object
    shapes: list
    peer: object = None  # (torch, weights by name, *inputs) to the result
    call: object = None  # (layer, *inputs) to the result


def channels_first(function):
    return lambda t, w, x: function(t.nn.functional, w, x.movedim(-1, 1)).movedim(1, -1)


def conv(pad=(0, 0, 0, 0), **options):
    return channels_first(
        lambda f, w, x: f.conv2d(
            f.pad(x, pad), w["weight"].permute(3, 2, 0, 1), w.get("bias"), **options
        )
    )


def plain(name, *args, **options):
    return lambda t, w, x: getattr(t.nn.functional, name)(x, *args, **options)


def dense(t, w, x, prefix=""):
    return t.nn.functional.linear(x, w[f"{prefix}weight"], w.get(f"{prefix}bias"))


def gru(t, w, x, state=None):
    names = {"ih": "projection.", "hh": ""}
    weights = {f"{k}_{n}_l0": w[p + k] for n, p in names.items() for k in ("weight", "bias")}
    arguments = (x, None if state is None else state[None])
    return t.func.functional_call(t.nn.GRU(4, 3, batch_first=True), weights, arguments)[0]


def lstm(t, w, x, *state, **options):
    weights = {}
    for prefix, end in ("", ""), ("forward_layer.", ""), ("backward_layer.", "_reverse"):
        if f"{prefix}weight" in w:
            bias = w[f"{prefix}projection.bias"]
            weights[f"weight_ih_l0{end}"] = w[f"{prefix}projection.weight"]
            weights[f"weight_hh_l0{end}"] = w[f"{prefix}weight"]
            weights[f"bias_ih_l0{end}"], weights[f"bias_hh_l0{end}"] = bias, 0 * bias
    arguments = (x, tuple(part[None] for part in state) or None)
    peer = t.nn.LSTM(4, 3, batch_first=True, **options)
    return t.func.functional_call(peer, weights, arguments)[0]


def padded_lstm(t, w, x):
    rnn = t.nn.utils.rnn
    packed = rnn.pack_padded_sequence(x, PADDING.sum(axis=1), True, enforce_sorted=False)
    return rnn.pad_packed_sequence(lstm(t, w, packed, bidirectional=True), True)[0]


def attention(mask=None, **options):
    def peer(t, w, x, memory=None):
        memory = x if memory is None else memory
        q, k, v = (
            dense(t, w, source, f"{name}.").unflatten(-1, (2, 3)).transpose(1, 2)
            for name, source in (("query", x), ("key", memory), ("value", memory))
        )
        allowed = None if mask is None else t.tensor(mask)[:, None, None]
        mixed = t.nn.functional.scaled_dot_product_attention(q, k, v, allowed, **options)
        return dense(t, w, mixed.transpose(1, 2).flatten(2), "output.")

    return peer


def as_list(layer, *inputs):
    return layer(list(inputs))


def halve(x):
    return x / 2


CASES = {
    "dense": Case(lambda: nn.Dense(3), [SEQUENCE], dense),
    "dense tanh": Case(lambda: nn.Dense(3, "tanh", False), [ROWS], lambda *a: dense(*a).tanh()),
    "flatten": Case(nn.Flatten, [IMAGE], lambda t, w, x: x.flatten(1)),
    "dropout": Case(lambda: nn.Dropout(0.4), [ROWS]),
    "embedding": Case(
        lambda: nn.Embedding(6, 3),
        [],
        lambda t, w: t.nn.functional.embedding(t.tensor([[5, 5, 0]]), w["weight"]),
        lambda layer: layer(np.array([[5, 5, 0]])),
    ),
    "positions": Case(lambda: nn.PositionEmbedding(5), [SEQUENCE]),
    "conv": Case(lambda: nn.Conv2D(3, (3, 2)), [IMAGE], conv()),
    "conv 1x1": Case(lambda: nn.Conv2D(3, 1, use_bias=False), [IMAGE], conv()),
    "conv same": Case(lambda: nn.Conv2D(3, 3, padding="same"), [IMAGE], conv(padding=1)),
    "conv strided": Case(lambda: nn.Conv2D(3, 2, (2, 1)), [IMAGE], conv(stride=(2, 1))),
    "conv uneven": Case(lambda: nn.Conv2D(3, 3, 2, "same"), [IMAGE], conv((0, 1, 1, 1), stride=2)),
    "max pool": Case(nn.MaxPool2D, [IMAGE], channels_first(lambda f, w, x: f.max_pool2d(x, 2))),
    "max pool overlapping": Case(
        lambda: nn.MaxPool2D(3, 1, "same"),
        [IMAGE],
        channels_first(lambda f, w, x: f.max_pool2d(x, 3, 1, 1)),
    ),
    "average pool": Case(
        nn.AveragePooling2D, [IMAGE], channels_first(lambda f, w, x: f.avg_pool2d(x, 2))
    ),
    "average pool same": Case(
        lambda: nn.AveragePooling2D(3, 1, "same"),
        [IMAGE],
        channels_first(lambda f, w, x: f.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
    ),
    "upsampling": Case(
        lambda: nn.UpSampling2D((2, 3)),
        [IMAGE],
        channels_first(lambda f, w, x: f.interpolate(x, scale_factor=(2, 3))),
    ),
    "gru": Case(lambda: nn.GRU(3), [SEQUENCE], lambda *a: gru(*a)[:, -1]),
    "gru sequences": Case(lambda: nn.GRU(3, return_sequences=True), [SEQUENCE, (2, 3)], gru),
    "gru dropout": Case(lambda: nn.GRU(3, dropout=0.3, recurrent_dropout=0.5), [SEQUENCE]),
    "lstm": Case(lambda: nn.LSTM(3), [SEQUENCE], lambda *a: lstm(*a)[:, -1]),
    "lstm sequences": Case(
        lambda: nn.LSTM(3, return_sequences=True),
        [SEQUENCE, (2, 3), (2, 3)],
        lstm,
        lambda layer, x, *state: layer(x, initial_state=list(state)),
    ),
    "lstm both ways padded": Case(
        lambda: nn.Bidirectional(nn.LSTM(3, return_sequences=True)),
        [SEQUENCE],
        padded_lstm,
        lambda layer, x: layer(x, mask=PADDING),
    ),
    "lstm cell state padded": Case(
        lambda: nn.LSTM(3, return_state=True, recurrent_dropout=0.3),
        [SEQUENCE, (2, 3), (2, 3)],
        call=lambda layer, x, *state: layer(x, state, PADDING)[2],
    ),
    "lstm both ways": Case(lambda: nn.Bidirectional(nn.LSTM(3), "sum"), [SEQUENCE]),
    "conv1d": Case(
        lambda: nn.Conv1D(3, 2),
        [SEQUENCE],
        channels_first(lambda f, w, x: f.conv1d(x, w["weight"].permute(2, 1, 0), w["bias"])),
    ),
    "conv transposed": Case(
        lambda: nn.Conv2DTranspose(3, 3, 2),
        [IMAGE],
        channels_first(
            lambda f, w, x: f.conv_transpose2d(x, w["weight"].permute(3, 2, 0, 1), w["bias"], 2)
        ),
    ),
    "max pool 1d": Case(nn.MaxPooling1D, [SEQUENCE]),
    "average pool 1d": Case(lambda: nn.AveragePooling1D(2, 1, "same"), [SEQUENCE]),
    "global max 1d": Case(nn.GlobalMaxPooling1D, [SEQUENCE], lambda t, w, x: x.amax(1)),
    "global mean 1d": Case(nn.GlobalAveragePooling1D, [SEQUENCE], lambda t, w, x: x.mean(1)),
    "global max": Case(nn.GlobalMaxPooling2D, [IMAGE], lambda t, w, x: x.amax((1, 2))),
    "global mean": Case(nn.GlobalAveragePooling2D, [IMAGE], lambda t, w, x: x.mean((1, 2))),
    "reshape": Case(lambda: nn.Reshape((-1, 2)), [SEQUENCE], lambda t, w, x: x.reshape(2, 6, 2)),
    "rescaling": Case(lambda: nn.Rescaling(0.5, -1), [ROWS], lambda t, w, x: x / 2 - 1),
    "attention": Case(lambda: nn.MultiHeadAttention(2, 3), [SEQUENCE], attention()),
    "attention across": Case(
        lambda: nn.MultiHeadAttention(2, 3), [SEQUENCE, (2, 5, 2)], attention()
    ),
    "attention causal": Case(
        lambda: nn.MultiHeadAttention(2, 3, use_causal_mask=True),
        [SEQUENCE],
        attention(is_causal=True),
    ),
    "attention padded": Case(
        lambda: nn.MultiHeadAttention(2, 3),
        [SEQUENCE],
        attention(PADDING),
        lambda layer, x: layer(x, attention_mask=PADDING),
    ),
    "attention dropout": Case(lambda: nn.MultiHeadAttention(2, 3, dropout=0.3), [SEQUENCE]),
    "feed forward": Case(
        lambda: nn.FeedForward(5),
        [SEQUENCE],
        lambda t, w, x: dense(t, w, t.nn.functional.gelu(dense(t, w, x, "hidden.")), "output."),
    ),
    "scale offset": Case(nn.ScaleOffset, [ROWS], lambda t, w, x: x * w["weight"] + w["bias"]),
    "lambda": Case(lambda: nn.Lambda(halve), [ROWS], lambda t, w, x: x / 2),
    "add": Case(nn.Add, [ROWS] * 3, lambda t, w, a, b, c: a + b + c, as_list),
    "multiply": Case(nn.Multiply, [ROWS] * 2, lambda t, w, a, b: a * b, as_list),
    "concatenate": Case(nn.Concatenate, [ROWS, (3, 2)], lambda t, w, *x: t.cat(x, -1), as_list),
    "dot": Case(
        lambda: nn.Dot((1, 2)),
        [SEQUENCE, (2, 5, 3)],
        lambda t, w, a, b: t.einsum("bki,bjk->bij", a, b),
        as_list,
    ),
    "cosine": Case(
        lambda: nn.Dot(normalize=True),
        [ROWS] * 2,
        lambda t, w, a, b: t.cosine_similarity(a, b)[:, None],
        as_list,
    ),
    "layer norm": Case(
        nn.LayerNormalization,
        [SEQUENCE],
        lambda t, w, x: t.nn.functional.layer_norm(x, (4,), w["weight"], w["bias"], 1e-3),
    ),
    "layer norm bare": Case(
        lambda: nn.LayerNormalization(scale=False, center=False),
        [ROWS],
        plain("layer_norm", (4,), eps=1e-3),
    ),
    "batch norm": Case(
        nn.BatchNormalization,
        [IMAGE],
        channels_first(
            lambda f, w, x: f.batch_norm(x, None, None, w["weight"], w["bias"], True, eps=1e-3)
        ),
    ),
    "instance norm": Case(
        nn.InstanceNormalization,
        [IMAGE],
        channels_first(lambda f, w, x: f.instance_norm(x, **w, eps=1e-3)),
    ),
    "group norm": Case(
        lambda: nn.GroupNormalization(2),
        [(2, 3, 2, 4)],
        channels_first(lambda f, w, x: f.group_norm(x, 2, **w, eps=1e-3)),
    ),
    "local response": Case(
        lambda: nn.LocalResponseNormalization(1, 2.0, 0.1),
        [SEQUENCE],
        channels_first(lambda f, w, x: f.local_response_norm(x, 3, 0.3, 0.75, 2.0)),
    ),
    "softmax": Case(lambda: nn.Softmax(1), [SEQUENCE], plain("softmax", 1)),
    "relu": Case(nn.ReLU, [ROWS], plain("relu")),
    "sigmoid": Case(nn.Sigmoid, [ROWS], plain("sigmoid")),
    "tanh": Case(nn.Tanh, [ROWS], plain("tanh")),
    "elu": Case(lambda: nn.ELU(0.7), [ROWS], plain("elu", 0.7)),
    "leaky relu": Case(lambda: nn.LeakyReLU(0.1), [ROWS], plain("leaky_relu", 0.1)),
    "gelu": Case(lambda: nn.GELU(True), [ROWS], plain("gelu", approximate="tanh")),
    "swish": Case(nn.Swish, [ROWS], plain("silu")),
    **{
        f"{name} by name": Case(lambda name=name: nn.Activation(name), [ROWS], peer)
        for name, peer in {
            "linear": lambda t, w, x: x * 1,
            "softmax": plain("softmax", -1),
            "leaky_relu": plain("leaky_relu", 0.2),
            "swish": plain("silu"),
            **{name: plain(name) for name in ("relu", "sigmoid", "tanh", "elu", "gelu")},
        }.items()
    },
}


def prepared(name, dtype):
    """The layer with random weights, its inputs, and a function that calls it."""
    case, rng = CASES[name], np.random.default_rng(0)
    layer = case.make()
    inputs = [rng.standard_normal(shape).astype(dtype) for shape in case.shapes]

    def call(*values):
        with nn.seeded(0):  # the same dropout every time
            return case.call(layer, *values) if case.call else layer(*values)

    call(*map(Tensor, inputs))
    for parameter in layer.parameters():
        values = rng.standard_normal(parameter.shape) if parameter.requires_grad else parameter.data
        parameter.data = values.astype(dtype)
    return layer, inputs, call


def trained(layer):
    return {name: p for name, p in layer.named_parameters() if p.requires_grad}


def test_the_table_has_every_layer():
    kinds = [getattr(nn, name) for name in nn.__all__]
    layers = {kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Layer)}
    tested_in_keras = {nn.TextVectorization}  # It has no gradient.
    assert layers - tested_in_keras == {type(case.make()) for case in CASES.values()}


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    layer, inputs, call = prepared(name, np.float64)
    weights, modules = trained(layer), dict(layer.named_modules())

    def function(*tensors):
        for path, tensor in zip(weights, tensors[len(inputs) :], strict=True):
            owner, _, attribute = path.rpartition(".")
            setattr(modules[owner], attribute, tensor)
        return call(*tensors[: len(inputs)])

    check_gradients(function, *inputs, *(p.data for p in weights.values()), tolerance=1e-5)


def result_and_gradients(name, dtype):
    layer, inputs, call = prepared(name, dtype)
    leaves = [Tensor(x, requires_grad=True) for x in inputs]
    result = call(*leaves)
    upstream = np.random.default_rng(1).standard_normal(result.shape)
    result.backward(upstream)
    return [result.data, *(x.grad for x in [*leaves, *trained(layer).values()])], upstream


@pytest.mark.parametrize("name", CASES)
def test_float32_stays_float32_and_agrees(name):
    single, double = (result_and_gradients(name, dtype)[0] for dtype in (np.float32, np.float64))
    for found, expected in zip(single, double, strict=True):
        assert found.dtype == np.float32
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.peers
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.peer])
def test_agrees_with_pytorch(name):
    import torch

    found, upstream = result_and_gradients(name, np.float64)
    layer, inputs, _ = prepared(name, np.float64)
    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    weights = {key: torch.tensor(p.data, requires_grad=True) for key, p in trained(layer).items()}
    result = CASES[name].peer(torch, weights, *leaves)
    result.backward(torch.tensor(upstream))
    expected = [result.detach(), *(x.grad for x in [*leaves, *weights.values()])]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-9, strict=True)


@pytest.mark.parametrize("name", [n for n in CASES if n != "embedding" and "padded" not in n])
def test_survives_a_save_and_a_pickle_in_a_graph(name, tmp_path):
    _, inputs, call = prepared(name, np.float32)
    symbols = [nn.Input(x.shape[1:]) for x in inputs]
    model = Model(symbols, call(*symbols))
    model.save(tmp_path)
    expected = model.predict(inputs)
    np.testing.assert_array_equal(Model.load(tmp_path, [halve]).predict(inputs), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(inputs), expected)
    assert call(*symbols).shape == (None, *expected.shape[1:])


def test_batch_norm_follows_the_data_only_while_it_trains():
    layer, x = nn.BatchNormalization(momentum=0.75), np.array([[1], [3], [8]], np.float32)
    layer(x)
    assert (layer.moving_mean.item(), layer.moving_variance.item()) == (1, 0.75 + 13 / 4)
    expected = (x - 1) / np.sqrt(4.001)
    np.testing.assert_allclose(layer.eval()(x), expected, rtol=1e-6)
    layer.weight.requires_grad = False
    np.testing.assert_allclose(layer.train()(x), expected, rtol=1e-6)
    assert layer.moving_mean.item() == 1


def test_a_query_that_may_look_nowhere_gives_no_nan():
    layer, x = nn.MultiHeadAttention(2, 3), Tensor(np.ones(SEQUENCE), requires_grad=True)
    result = layer(x, attention_mask=[[0, 0, 1], [0, 0, 0]], use_causal_mask=True)
    result.sum().backward()
    assert np.isfinite(x.grad).all() and result.data[0, 2].any() and not result.data[1].any()


def test_a_tie_in_max_pooling_gives_the_gradient_once():
    x = Tensor(np.ones((1, 2, 2, 1), np.float32), requires_grad=True)
    nn.MaxPool2D()(x).sum().backward()
    assert x.grad.ravel().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("layer", "fitting", "wrong", "message"),
    [
        (nn.Dense(2, name="top"), (3, 4), (3, 5), r"'top' \(Dense\).*\(None, 4\).*\(3, 5\)"),
        (nn.Conv2D(2, 3), None, (3, 8, 8), r"Conv2D.*\(batch, height, width, channels\).*8, 8\)"),
        (nn.Conv2D(2, 3), (1, 4, 4, 1), (1, 4, 4, 3), r"None, 1\).*\(1, 4, 4, 3\)"),
        (nn.Conv2D(2, 3), None, (1, 2, 2, 1), r"\(3, 3\) doesn't fit.*\(1, 2, 2, 1\)"),
        (nn.GRU(2), None, (3, 4), r"GRU.*\(batch, time, features\).*\(3, 4\)"),
        (nn.PositionEmbedding(2), None, SEQUENCE, r"\(None, 2, 4\).*\(2, 3, 4\)"),
        (nn.GroupNormalization(3), None, SEQUENCE, r"multiple of 3.*\(2, 3, 4\)"),
        (nn.InstanceNormalization(), None, ROWS, r"positions.*\(3, 4\)"),
        (nn.LayerNormalization(), (3, 1), ROWS, r"\(None, 1\).*\(3, 4\)"),
        (nn.Add(), None, ROWS, "one list"),
    ],
)
def test_a_shape_mistake_names_the_layer_and_the_shapes(layer, fitting, wrong, message):
    if fitting:
        layer(np.zeros(fitting))
    with pytest.raises(ZeroPointError, match=message):
        layer(np.zeros(wrong))


@pytest.mark.parametrize("layer", [nn.Add(), nn.Multiply(), nn.Dot(), nn.Concatenate(0)])
def test_merging_never_broadcasts(layer):
    with pytest.raises(ZeroPointError, match=r"\(None, 4\) and \(None, 1\)"):
        layer([np.zeros((3, 4)), np.zeros((3, 1))])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Dense(0), "units"),
        (lambda: nn.Dense(2, "rleu"), "No activation is named 'rleu'. Use linear"),
        (lambda: nn.Dense(2, kernel_initializer="he"), "he_normal"),
        (lambda: nn.Conv2D(2, (3, 3, 3)), "kernel_size"),
        (lambda: nn.MaxPool2D(padding="full"), "padding"),
        (lambda: nn.Dropout(1), "rate"),
        (lambda: nn.Dropout("0.5"), "rate must be a number"),
        (lambda: nn.Lambda(3), "must be a function"),
        (lambda: nn.LayerNormalization(epsilon=0), "epsilon must be a number above 0"),
        (lambda: nn.BatchNormalization(momentum=1.5), "momentum must be a number from 0 to 1"),
        (lambda: nn.losses.Huber(delta=None), "delta must be a number above 0"),
        (lambda: nn.Input((3, -1)), "shape"),
    ],
)
def test_a_bad_setting_is_refused_at_once(make, message):
    with pytest.raises(ZeroPointError, match=message):
        make()
