import pickle

import numpy as np
import pytest

from zeropoint import ZeroPointError, nn
from zeropoint.nn import initializers

SHAPE, FAN_IN, FAN_OUT = (3, 3, 40, 120), 360, 1080
VARIANCES = {
    "lecun": 1 / FAN_IN,
    "glorot": 2 / (FAN_IN + FAN_OUT),
    "xavier": 2 / (FAN_IN + FAN_OUT),
    "he": 2 / FAN_IN,
    "kaiming": 2 / FAN_IN,
}


def draw(initializer, shape=SHAPE):
    values = initializers.get(initializer)(shape, np.random.default_rng(0))
    assert (values.shape, values.dtype) == (shape, np.float32)
    return values


@pytest.mark.parametrize(
    ("initializer", "stddev", "bound"),
    [
        ("normal", 0.02, np.inf),
        ("truncated_normal", 0.0176, 0.04),
        (initializers.uniform(-3, 3), 3**0.5, 3),
        *((f"{name}_normal", v**0.5, 2.28 * v**0.5) for name, v in VARIANCES.items()),
        *((f"{name}_uniform", v**0.5, 1.74 * v**0.5) for name, v in VARIANCES.items()),
    ],
)
def test_spread(initializer, stddev, bound):
    values = draw(initializer)
    assert values.std() == pytest.approx(stddev, rel=0.02)
    assert abs(values.mean()) < 0.02 * stddev and np.abs(values).max() <= bound


@pytest.mark.parametrize(
    ("initializer", "expected"),
    [("zeros", 0), ("ones", 1), (initializers.constant(2.5), 2.5), ("identity", np.eye(2, 3))],
)
def test_fixed_values(initializer, expected):
    assert (draw(initializer, (2, 3)) == expected).all()


@pytest.mark.parametrize("shape", [(6, 3), (3, 6), (2, 2, 2, 3)])
def test_orthogonal(shape):
    matrix = draw(initializers.orthogonal(2), shape).reshape(-1, shape[-1])
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-5)


@pytest.mark.parametrize("name", ["identity", "orthogonal"])
def test_a_vector_is_no_matrix(name):
    with pytest.raises(ZeroPointError, match="needs a matrix"):
        draw(name, (3,))


@pytest.mark.parametrize("initializer", [*initializers.BY_NAME, initializers.uniform(1, maxval=2)])
def test_a_pickled_initializer_draws_the_same_values(initializer):
    twin = pickle.loads(pickle.dumps(initializers.get(initializer)))
    np.testing.assert_array_equal(draw(twin, (3, 4)), draw(initializer, (3, 4)))


def test_dense_scales_by_its_inputs():
    layer = nn.Dense(20, kernel_initializer="he_uniform")
    with nn.seeded(0):
        layer(np.zeros((1, 800)))
    assert layer.weight.data.std() == pytest.approx(0.05, rel=0.02)
