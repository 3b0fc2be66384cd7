from functools import partial

import numpy as np
import pytest

from zeropoint import Tensor, ZeroPointError, check_gradients
from zeropoint import functional as F
from zeropoint.functional import losses
from zeropoint.functional.fixed_state import causal_conv, gated_delta_rule
from zeropoint.functional.gates import gated, soft_cap
from zeropoint.functional.matmul import add_low_rank
from zeropoint.functional.norms import offset_rms_norm
from zeropoint.kernels.numpy.gates import ACTIVATIONS

ANGLES = np.random.default_rng(1).uniform(0, 6, (2, 3, 2))
TARGETS = np.array([[1, -100, 4], [0, 0, 2]])


def rng():
    return np.random.default_rng(0)


OPERATIONS = {
    "relu": (F.relu, (3, 4)),
    "tanh": (F.tanh, (3, 4)),
    "sigmoid": (F.sigmoid, (3, 4)),
    "gelu": (F.gelu, (3, 4)),
    "exact gelu": (lambda x: F.gelu(x, "none"), (3, 4)),
    "swiglu": (F.swiglu, (2, 3, 4)),
    "softmax": (lambda x: F.softmax(x, 0), (3, 4)),
    "log_softmax": (F.log_softmax, (3, 4)),
    "dropout": (lambda x: F.dropout(x, 0.4, rng=rng()), (3, 4)),
    "concatenate": (lambda a, b: F.concatenate([a, b, a], -1), (2, 3), (2, 1)),
    "linear": (F.linear, (2, 3, 4), (5, 4), (5,), (2, 3, 5)),
    "add_low_rank": (
        lambda y, *xab: add_low_rank(y * 1, 1, *xab, 0.5),
        (2, 6),
        (2, 3),
        (2, 3),
        (4, 2),
    ),
    "embedding": (lambda w: F.embedding([[5, 5], [0, 5]], w), (6, 3)),
    "rms_norm": (F.rms_norm, (2, 3, 4), (4,)),
    "layer_norm": (F.layer_norm, (2, 3, 4), (4,), (4,)),
    "offset_rms_norm": (lambda x, w: offset_rms_norm(x, w, 1e-6, 1.0), (2, 3, 4), (4,)),
    **{f"{x} gate": (partial(gated, activation=x), (3, 4), (3, 4)) for x in ACTIVATIONS},
    "soft_cap": (lambda x: soft_cap(x, 0.7), (3, 4)),
    "causal_conv": (lambda *x: causal_conv(*x, None, np.array([2, 2])), (2, 2, 3), (3, 1, 4), (3,)),
    "gated_delta_rule": (
        lambda qkv, gates, rate, bias: gated_delta_rule(
            qkv, gates, F.tanh(rate) - 3, bias, (2, 2, 1), None, None
        ),
        *((1, 35, 6), (1, 35, 4), (2,), (2,)),
    ),
    "rope": (lambda x: F.rope(x, np.cos(ANGLES), np.sin(ANGLES), 2), (2, 3, 3, 6)),
    "attention": (F.causal_attention, (2, 3, 6, 2)),
    "grouped attention over blocks": (lambda x: F.causal_attention(x, 1), (1, 67, 4, 2)),
    "attention with dropout": (lambda x: F.causal_attention(x, 2, 0.3, rng()), (1, 5, 8, 2)),
    "mse_loss": (F.mse_loss, (3, 4), (3, 4)),
    "cross_entropy": (lambda x: F.cross_entropy(x, TARGETS), (2, 3, 5)),
    "linear_cross_entropy": (lambda x, w: F.linear_cross_entropy(x, w, TARGETS), (2, 3, 4), (5, 4)),
    "linear_log_probs": (lambda x, w: losses.linear_log_probs(x, w, TARGETS), (2, 3, 4), (5, 4)),
    "capped log_probs": (
        lambda x, w: losses.linear_log_probs(x, w, TARGETS, 0.7),
        (2, 3, 4),
        (5, 4),
    ),
    "capped loss": (lambda x, w: F.linear_cross_entropy(x, w, TARGETS, 0.7), (2, 3, 4), (5, 4)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_gradient_matches_finite_differences(name):
    function, *shapes = OPERATIONS[name]
    check_gradients(function, *map(rng().standard_normal, shapes))


@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - {"rope"}))
def test_float32_stays_float32_and_finite_on_extreme_input(name, backend):
    function, *shapes = OPERATIONS[name]
    inputs = [Tensor(1e4 * rng().standard_normal(s, np.float32), True) for s in shapes]
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        result = function(*inputs)
        result.sum().backward()
    for array in (result.data, *(x.grad for x in inputs)):
        assert array.dtype == np.float32 and np.isfinite(array).all()


def test_the_two_forms_of_gelu(backend):
    assert F.gelu([1.0], "none").item() == pytest.approx(0.841345, abs=1e-6)
    assert F.gelu([1.0]).item() == pytest.approx(0.841192, abs=1e-6)


def test_fused_loss_in_chunks_equals_the_plain_one(monkeypatch):
    monkeypatch.setattr(losses, "LOGITS_AT_ONCE", 10)
    sizes, original = [], losses.cross_entropy_in_place
    x, w = (Tensor(rng().standard_normal(shape), True) for shape in ((2, 3, 4), (5, 4)))
    plain = F.cross_entropy(F.linear(x, w), TARGETS)
    monkeypatch.setattr(
        losses, "cross_entropy_in_place", lambda a, b: sizes.append(a.size) or original(a, b)
    )
    fused = F.linear_cross_entropy(x, w, TARGETS)
    (fused - plain).backward()
    assert fused.item() == pytest.approx(plain.item()) and max(sizes) <= 10
    assert abs(x.grad).max() < 1e-12 and abs(w.grad).max() < 1e-12


def test_dropout_keeps_the_mean_and_is_off_outside_training():
    x = Tensor(np.ones(100_000, np.float32))
    dropped = F.dropout(x, 0.25, rng=rng()).data
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert F.dropout(x, 0.25, training=False) is x


ONES = Tensor(np.ones((2, 3), np.float32))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: F.linear(ONES, ONES.T), r"x \(2, 3\), weight \(3, 2\)"),
        (lambda: F.linear(ONES, ONES, None, ONES), "residual"),
        (lambda: F.rms_norm(ONES, ONES[:, 0]), "norm"),
        (lambda: F.embedding([2], ONES), "0 to 1; one is 2"),
        (lambda: F.embedding([-1], ONES), "one is -1"),
        (lambda: F.cross_entropy(ONES, [0.0, 1.0]), "integers"),
        (lambda: F.cross_entropy(ONES, [[0], [1]]), "shapes"),
        (lambda: F.cross_entropy(ONES, [-100, -100]), "every target"),
        (lambda: F.mse_loss(ONES, ONES[0]), "shapes"),
        (lambda: F.dropout(ONES, 1), "rate"),
        (lambda: F.causal_attention(ONES), "kv_heads"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ZeroPointError, match=message):
        mistake()
