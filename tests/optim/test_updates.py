import copy
import json
import pickle

import numpy as np
import pytest

from zeropoint import Tensor, ZeroPointError, optim
from zeropoint.nn.linear import Linear


def with_gradient(*values):
    parameter = Tensor(np.zeros(len(values), np.float32), requires_grad=True)
    parameter.grad = np.float32(values)
    return parameter


def test_sgd_follows_its_formula_and_skips_what_has_no_gradient():
    parameter, idle = with_gradient(1.0), Tensor([5.0], requires_grad=True)
    optimizer = optim.SGD([parameter, idle, parameter], lr=0.1, momentum=0.5)
    optimizer.step()
    optimizer.step()
    assert (parameter.item(), idle.item()) == pytest.approx((-0.25, 5))


def test_adam_state_is_flat_and_in_parameter_order():
    optimizer = optim.Adam([with_gradient(1.0), with_gradient(2.0, 4.0)])
    optimizer.step()
    state = optimizer.state_dict()
    optimizer.step()
    assert list(state) == ["t", "lr", "m.0", "v.0", "m.1", "v.1"]
    np.testing.assert_allclose(state["m.1"], [0.2, 0.4], rtol=1e-6)
    assert {array.dtype for array in list(state.values())[2:]} == {np.dtype(np.float32)}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_optimizer_gives_its_state(clone):
    optimizer = optim.Adam([with_gradient(1.0)])
    optimizer.step()
    np.testing.assert_equal(clone(optimizer).state_dict(), optimizer.state_dict())


def test_state_for_another_model_names_the_parameter():
    state = optim.AdamW(Linear(2, 3).parameters()).state_dict()
    with pytest.raises(ZeroPointError, match=r"m.0 \(of weight\) is \(3, 2\), not \(3, 4\)"):
        optim.AdamW(Linear(4, 3).parameters()).load_state_dict(state)


def test_clipping_sums_in_float64(backend):
    parameters = [with_gradient(3e30), with_gradient(4e30), Tensor([1.0])]
    assert optim.clip_grad_norm(parameters, 1.0) == pytest.approx(5e30)
    assert [p.grad.item() for p in parameters[:2]] == pytest.approx([0.6, 0.8])
    assert optim.clip_grad_norm(parameters, 2.0) == pytest.approx(1)
    assert parameters[0].grad.item() == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("kind", "quarter"), [(optim.WarmupCosine, 0.8682), (optim.WarmupLinear, 0.775)]
)
def test_schedules(kind, quarter):
    schedule = kind(1.0, steps=10, warmup=2, final=0.1)
    assert list(map(schedule, (0, 1, 2, 4, 10, 99))) == pytest.approx(
        [0.5, 1, 1, quarter, 0.1, 0.1], abs=1e-4
    )


def test_updater_is_rebuilt_from_json_and_goes_on_with_its_schedule():
    parameter = with_gradient(10.0)
    first = optim.Updater(optim.SGD([parameter]), schedule=optim.WarmupLinear(1, 4), clip_norm=1)
    first.update()
    second = optim.Updater.from_config(json.loads(json.dumps(first.get_config())), [parameter])
    second.load_state_dict(first.state_dict())
    parameter.grad = np.float32([10.0])
    second.update()
    assert parameter.item() == pytest.approx(-1.75) and parameter.grad is None


def test_a_gradient_that_is_not_finite_is_not_applied():
    parameter = with_gradient(np.inf)
    with pytest.raises(ZeroPointError, match="not finite"):
        optim.Updater(optim.AdamW([parameter])).update()
    assert parameter.item() == 0
