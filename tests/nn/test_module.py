import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from zeropoint import Tensor, ZeroPointError, nn, no_grad
from zeropoint.nn.linear import FusedLinear, Linear
from zeropoint.nn.module import watching


class Pair(nn.Module):
    def __init__(self):
        self.layers = [Linear(3, 2), Linear(3, 4)]
        self.tied = {"again": self.layers[0].weight}
        self._both = FusedLinear(*self.layers)

    def build(self, input_shape):
        self.add_weight("scale", input_shape[-1:], "ones")

    def forward(self, x):
        return self._both(x * self.scale)


X = Tensor(np.ones((1, 3), np.float32))


def test_parameters_are_found_once_and_built_on_first_use():
    model = Pair()
    model(X)
    names = ["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias", "scale"]
    assert list(model.state_dict()) == names
    assert not any(module.training for _, module in model.eval().named_modules())


def test_only_the_thread_that_watches_calls_sees_the_hook():
    layer = nn.ReLU()
    with watching(lambda *call: call), ThreadPoolExecutor(1) as pool:
        module, (args, kwargs), result = layer(X)
        elsewhere = pool.submit(layer, X).result()
    assert module is layer and args[0] is X and kwargs == {}
    np.testing.assert_equal([result.data, elsewhere.data, layer(X).data], [X.data] * 3)


def test_a_state_that_does_not_fit_changes_nothing():
    model = Pair()
    before = model.state_dict()
    state = {name: values + 1 for name, values in before.items()} | {"layers.1.bias": np.zeros(5)}
    with pytest.raises(ZeroPointError, match=r"layers.1.bias is \(5,\), not \(4,\)"):
        model.load_state_dict(state)
    np.testing.assert_equal(model.state_dict(), before)


@no_grad()
def test_joined_layers_see_every_kind_of_change():
    model = Pair()
    model(X)
    twin = copy.deepcopy(model)
    twin.layers[0].weight.data += 1
    model.layers[1].weight.data *= 2
    model(X)
    model.layers[0].weight.data = np.ones((2, 3), np.float32)
    for each in (model, twin):
        apart = np.concatenate([layer(X).data for layer in each.layers], axis=1)
        np.testing.assert_allclose(each(X).data, apart, atol=1e-6)
