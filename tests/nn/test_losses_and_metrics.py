import numpy as np
import pytest

from zeropoint import Tensor, ZeroPointError, check_gradients, nn
from zeropoint import functional as F
from zeropoint.nn import losses, metrics

RNG = np.random.default_rng(0)
SCORES = RNG.standard_normal((5, 3)) * 2
REAL, CLASSES = RNG.standard_normal((5, 3)), np.array([0, 2, -100, 1, 2])
SHARES, SIGNS = RNG.dirichlet(np.ones(3), 5), np.sign(REAL)


def same(x):
    return x


def forgetful(activation):
    """Probabilities that don't know their logits."""
    return lambda x: activation(x) * 1


def binary(f, x, y):
    return f.binary_cross_entropy_with_logits(x, y)


def categorical(f, x, y):
    return f.cross_entropy(x, y)


def divergence(f, x, y):
    return f.kl_div(x.log_softmax(-1), y, reduction="batchmean")


# The loss, what turns scores into its predictions, targets, and PyTorch's loss on the scores.
CASES = {
    "mse": ("mse", same, REAL, lambda f, x, y: f.mse_loss(x, y)),
    "mae": ("mae", same, REAL, lambda f, x, y: f.l1_loss(x, y)),
    "msle": ("msle", same, SHARES, lambda f, x, y: f.mse_loss(x.relu().log1p(), y.log1p())),
    "l2": ("l2_error", same, REAL, lambda f, x, y: f.mse_loss(x, y) / 2),
    "huber": (losses.Huber(1.5), same, REAL, lambda f, x, y: f.huber_loss(x, y, delta=1.5)),
    "hinge": ("hinge", same, SIGNS, lambda f, x, y: f.margin_ranking_loss(x, 0 * y, y, 1)),
    "binary": ("binary_crossentropy", F.sigmoid, SHARES, binary),
    "binary plain": ("binary_crossentropy", forgetful(F.sigmoid), SHARES, binary),
    "binary logits": (losses.BinaryCrossentropy(from_logits=True), same, SHARES, binary),
    **{
        f"{name} {form}": (name, activation, target, peer)
        for name, target, peer in [
            ("categorical_crossentropy", SHARES, categorical),
            ("sparse_categorical_crossentropy", CLASSES, categorical),
            ("kl_divergence", SHARES, divergence),
        ]
        for form, activation in [
            ("logits", same),
            ("softmax", F.softmax),
            ("plain", forgetful(F.softmax)),
        ]
    },
}


def test_the_table_has_every_loss():
    assert {type(losses.get(case[0])) for case in CASES.values()} == set(losses.BY_NAME.values())


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    loss, activation, target, _ = CASES[name]
    check_gradients(lambda x: losses.get(loss)(activation(x), target), SCORES)
    assert losses.get(loss)(activation(Tensor(np.float32(SCORES))), target).dtype == np.float32


@pytest.mark.parametrize("name", CASES)
def test_a_weight_multiplies_its_examples_loss(name):
    loss, activation, target, _ = CASES[name]
    loss, pred, weights = losses.get(loss), activation(Tensor(SCORES)), np.array([0, 3, 0, 0, 0])
    rows = np.count_nonzero(CLASSES != -100) if target is CLASSES else 5
    expected = 3 * loss(activation(Tensor(SCORES[1:2])), target[1:2]).item() / rows
    assert loss._weighted(pred, target, weights).item() == pytest.approx(expected)


@pytest.mark.peers
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_pytorch(name):
    import torch

    loss, activation, target, peer = CASES[name]
    ours, theirs = Tensor(SCORES, requires_grad=True), torch.tensor(SCORES, requires_grad=True)
    found = losses.get(loss)(activation(ours), target)
    expected = peer(torch.nn.functional, theirs, torch.tensor(target))
    found.backward()
    expected.backward()
    assert found.item() == pytest.approx(expected.item(), rel=1e-9)
    np.testing.assert_allclose(ours.grad, theirs.grad, atol=1e-9)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("cut", [np.s_[:1], np.s_[..., None], np.s_[..., 0]])
def test_nothing_broadcasts(name, cut):
    loss, activation, target, _ = CASES[name]
    with pytest.raises(ZeroPointError, match="needs labels of shape"):
        losses.get(loss)(activation(Tensor(SCORES)), target[cut])


@pytest.mark.parametrize(
    ("loss", "layer", "target", "value", "gradient"),
    [
        ("sparse_categorical_crossentropy", nn.Softmax(), [1], 2000, [1, -1]),
        ("categorical_crossentropy", nn.Activation("softmax"), [[0, 1]], 2000, [1, -1]),
        ("kl_divergence", nn.Softmax(), [[0, 1]], 2000, [1, -1]),
        ("binary_crossentropy", nn.Sigmoid(), [[0, 1]], 1000, [0.5, -0.5]),
    ],
)
def test_a_sure_mistake_keeps_its_loss_and_gradient(loss, layer, target, value, gradient):
    logits = Tensor([[1000, -1000]], requires_grad=True)
    result = losses.get(loss)(nn.Flatten()(layer(logits)), target)
    result.backward()
    assert result.item() == value
    np.testing.assert_allclose(logits.grad[0], gradient, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "pred", "target", "message"),
    [
        ("sparse_categorical_crossentropy", [[1, 2]] * 2, [0, 2], "from 0 to 1.*row 1 has 2"),
        ("sparse_categorical_crossentropy", [[1, 2]], [0.5], "whole numbers"),
        ("sparse_categorical_crossentropy", [[1, 2]], [[0, 1]], "one-hot"),
        ("sparse_categorical_crossentropy", [[1]], [0], "binary_crossentropy"),
        ("categorical_crossentropy", [[1, 2]], [1], "sparse"),
        ("categorical_crossentropy", [[1, 2]], [[1, 1]], "add up to 1"),
        ("binary_crossentropy", [0.5], [2], "from 0 to 1"),
        ("binary_crossentropy", [1.5], [1], "from_logits=True"),
        (losses.KLDivergence(from_logits=False), [[-1, 2]], [[0, 1]], "negative probability"),
        ("binary_crossentropy", F.softmax([[0.5]]), [[1]], "Use a sigmoid"),
        ("hinge", [0.5], [3], "-1"),
        ("msle", [0.5], [-3], "at least 0"),
        (lambda pred, target: pred - target, [1, 2], [1, 2], "one number"),
    ],
)
def test_what_makes_no_sense_is_refused(loss, pred, target, message):
    with pytest.raises(ZeroPointError, match=message):
        losses.get(loss)(pred, target)


RANKED = [[0.1, 0.7, 0.2], [0.5, 0.3, 0.2], [0.2, 0.3, 0.5], [0.6, 0.1, 0.3]]
LABELS = [1, 1, 0, 2]


@pytest.mark.parametrize(
    ("metric", "pred", "target", "expected"),
    [
        ("accuracy", [1, 2, 3, 4], [1, 2, 0, 4], 0.75),
        ("binary_accuracy", [0.9, 0.4, 0.6, 0.1], [1, 1, 0, 0], 0.5),
        (metrics.BinaryAccuracy(0.3), [0.9, 0.4, 0.6, 0.1], [1, 1, 0, 0], 0.75),
        ("categorical_accuracy", RANKED, np.eye(3)[LABELS], 0.25),
        ("sparse_categorical_accuracy", RANKED, LABELS, 0.25),
        ("sparse_categorical_accuracy", RANKED, [1, -100, -100, 2], 0.5),
        ("top_k_categorical_accuracy", RANKED, np.eye(3)[LABELS], 1),
        (metrics.TopKCategoricalAccuracy(2), RANKED, np.eye(3)[LABELS], 0.75),
        (metrics.SparseTopKCategoricalAccuracy(2), RANKED, LABELS, 0.75),
        (metrics.SparseTopKCategoricalAccuracy(1), np.zeros((4, 3)), LABELS, 0.25),
        ("cosine_similarity", [[3, 4], [0, 0]], [[4, 3], [1, 0]], 0.48),
        ("precision", [0.9, 0.4, 0.6, 0.7], [1, 1, 0, 0], 1 / 3),
        (metrics.Recall(class_id=1), RANKED, np.eye(3)[LABELS], 0.5),
        (metrics.AUC(from_logits=True), [2, -1, 0, -3], [1, 1, 0, 0], 0.75),
        ("mae", [1, 2], [2, 5], 2),
    ],
)
def test_metrics(metric, pred, target, expected):
    assert metrics.get(metric)(pred, target) == pytest.approx(expected)
    with pytest.raises(ZeroPointError, match="shape"):
        metrics.get(metric)(pred, target[:1])
