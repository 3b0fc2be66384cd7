"""A decoding step is recorded once and replayed, and never gives what an eager step wouldn't."""

import numpy as np
import pytest

from tests.tiny import PAIRS, random_ids, tiny_model
from zeropoint import Tensor, ZeroPoint, ZeroPointError, audit, nn
from zeropoint import functional as F
from zeropoint.autograd.tensor import constant
from zeropoint.base.threads import using_threads
from zeropoint.inference.steps import Predictor
from zeropoint.kernels.replay import NotRecordable, Replay
from zeropoint.models.architectures import model_types
from zeropoint.nn import lora

WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
MODELS = {
    **{name: (name, {}) for name in model_types()},
    "sliding window": ("qwen3", WINDOWED),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "slots without a gate": ("zeropoint", {"slot_gate": False, "token_shift": False}),
    "window with sinks": ("zeropoint", {"mixer": "window"}),
}


@pytest.fixture(params=MODELS)
def model(request):
    model_type, config = MODELS[request.param]
    model, rng = tiny_model(model_type, **config), np.random.default_rng(0)
    for parameter in model.parameters():  # Biases, gates and terms start where they do nothing.
        if parameter.requires_grad and not parameter.data.any():
            parameter.data[...] = rng.normal(0, 0.1, parameter.shape)
    return model


@pytest.fixture
def replays(monkeypatch):
    """The recording that served each replayed step."""
    served, call = [], Replay.__call__
    monkeypatch.setattr(
        Replay, "__call__", lambda self, *x: (served.append(self), call(self, *x))[1]
    )
    return served


def step(model, cache, ids, mask=None):
    """One step on `cache`, whose logits must be those of an eager step on a copy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Predictor, "_replayed", lambda *_: None)
        eager = model(ids, mask, cache.copy()).data
    logits = model(ids, mask, cache).data
    np.testing.assert_allclose(logits, eager, atol=1e-5)
    return logits


def add_adapter(model, rank=8):
    model.add_adapter(rank, dropout=0.5)
    for adapter in lora.adapters(model).values():
        adapter.lora_B.data[...] = np.random.default_rng(0).normal(0, 0.1, adapter.lora_B.shape)


@pytest.mark.parametrize("rank", [None, 8, 3])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_through_growth_and_slot_writes(model, backend, replays, rank, threads):
    if rank:
        add_adapter(model, rank)
    ids, cache = random_ids(3, 30), model.new_cache(3)
    mask = np.ones(ids.shape, bool)
    mask[1, 4:7] = mask[2, 18:] = False
    with using_threads(threads):
        steps = [step(model, cache, ids[:, [t]], mask[:, [t]]) for t in range(30)]
    np.testing.assert_allclose(np.hstack(steps)[mask], model(ids, mask).data[mask], atol=2e-4)
    assert len(replays) >= (20 if model.config["model_type"] == "zeropoint" else 30)
    assert 1 < len(set(replays)) < 12  # The cache grew, and not in every step.
    assert {replay.is_compiled for replay in replays} == {backend == "numba"}


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_generation_records_once_with_quantized_weights(model, backend, replays, dtype, tmp_path):
    model.save_pretrained(tmp_path)
    model = ZeroPoint.from_pretrained(tmp_path, dtype=dtype)
    model.generate("Hello", max_new_tokens=9, min_new_tokens=9)
    assert len(set(replays)) == 1 and replays[0].is_compiled == (backend == "numba")
    model(random_ids(1, 4), cache=(cache := model.new_cache()))
    step(model, cache, [[5]])


def scale_in_place(model):
    for parameter in model.parameters():
        parameter.data *= np.float32(1.1) if parameter.requires_grad else 1


def without_a_trace(model):
    for parameter in model.parameters():
        np.multiply(parameter.data, 0.9, out=parameter.data)


def reverse_layers(model):
    if model.config["model_type"] in ("gemma4_text", "lfm2", "qwen3_5_text"):
        return scale_in_place(model)  # Their layers' caches differ in kind or shape.
    model.model.layers.reverse()


CHANGES = [
    scale_in_place,
    without_a_trace,
    lambda model: model.load_state_dict({k: 0.9 * x for k, x in model.state_dict().items()}),
    lambda model: setattr(model.model.norm, "eps", 0.5),
    reverse_layers,
    add_adapter,
    without_a_trace,
    lambda model: model.finetune(PAIRS, steps=1, lr=0.1),
    lambda model: model.merge_adapter() or without_a_trace(model),
]


def test_a_change_to_the_model_shows_in_the_next_step(model, backend, replays):
    cache = model.new_cache()
    cache.reserve(100)
    model(random_ids(1, 1), cache=cache)
    for change in CHANGES:
        step(model, cache, [[5]])  # Now there is a recording, and no slot write is due.
        before, count = model([[6]], cache=cache.copy()).data, len(replays)
        change(model)
        assert abs(step(model, cache, [[6]]) - before).max() > 1e-3
        for token in range(4):
            step(model, cache, [[token]])
        assert len(replays) >= count + 2  # One step is eager, and those of slot writes.


def replace_a_weight(model):
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = nn.Parameter(-np.asarray(layer.weight))


def test_a_new_parameter_in_a_fused_projection_counts(backend):
    model, ids = tiny_model(), random_ids(1, 5)
    before = model(ids).data
    replace_a_weight(model)
    other = tiny_model()
    other.load_state_dict(model.state_dict())
    assert abs(model(ids).data - before).max() > 0.1
    np.testing.assert_array_equal(model(ids).data, other(ids).data)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_large_batch_keeps_its_adapter(backend, replays, threads):
    model = tiny_model()
    add_adapter(model, 16)
    cache = model.new_cache(49)
    cache.reserve(3)
    with using_threads(threads):
        for ids in random_ids(3, 49, 1):
            step(model, cache, ids)
    assert len(replays) == 3


def test_a_model_that_keeps_changing_is_not_recorded_each_time(replays):
    model = tiny_model()
    for _ in model.stream("Hello", max_new_tokens=9, min_new_tokens=9):
        model.eval()
    assert len(replays) <= 1


def test_training_mode_and_bad_ids_do_not_reach_a_replay(backend, replays):
    model, ids = tiny_model("gpt2"), random_ids(1, 3)
    add_adapter(model)
    expected, cache = model(ids).data, model.new_cache()
    for layer in model.model.layers:
        layer.train()
    found = np.hstack([model(ids[:, [t]], cache=cache).data for t in range(3)])
    np.testing.assert_allclose(found, expected, atol=2e-4)
    assert len(replays) == 3 and layer.training
    with pytest.raises(ZeroPointError, match="0 to 95"):
        model([[96]], cache=cache)


class Norm(nn.Module):
    """Stands in for the last norm, with work that no kernel sees."""

    def __init__(self, function):
        self.function, self.weight = function, self.add_weight("weight", (32,), "ones")

    def forward(self, x):
        return self.function(x, self.weight)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: x * weight,
        lambda x, weight: Tensor(np.tanh(x.data)) * weight,
        lambda x, weight: F.rms_norm(x, weight + 1),
        lambda x, weight: F.rms_norm(x, weight) if x.data.max() > 0 else x,
        lambda x, weight: F.rms_norm(x + weight, weight),
    ],
)
def test_work_that_bypasses_the_kernels_runs_eagerly(backend, replays, function):
    model = tiny_model()
    model.model.norm = norm = Norm(function)
    cache = model.new_cache()
    cache.reserve(10)
    for token in range(1, 5):
        step(model, cache, [[token]])
        norm.weight.data[...] *= 2
    assert not replays


def test_a_users_state_is_never_recorded(replays):
    class Steps:
        rewinds, nbytes, count = False, 0, 0

        def reserve(self, length):
            pass

    class Counting(audit.Mixer):
        def new_state(self, batch_size):
            return Steps()

        def forward(self, qkv, x, span, state):
            state.count += 1
            return qkv[:, :, :4].reshape(*x.shape[:2], -1)

    model = tiny_model("zeropoint")
    for layer in model.model.layers:
        layer.self_attn.mixer.inner = Counting()
    cache = model.new_cache()
    for token in range(5):
        model([[token]], cache=cache)
    assert [layer.inner.count for layer in cache.copy().layers] == [5, 5] and not replays


def test_shapes_that_the_compiled_kernels_lack_are_replayed_step_by_step(backend, replays):
    model = tiny_model(hidden_size=20, head_dim=6)
    cache = model.new_cache()
    for token in range(1, 4):
        step(model, cache, [[token]])
    assert [replay.is_compiled for replay in replays] == [False] * 3


def test_a_residual_is_fused_only_if_nothing_else_reads_the_product(backend):
    weight, x = Tensor(np.eye(32, dtype=np.float32) * 2), np.ones((1, 32), np.float32)

    def network(x, again):
        x = constant(x)
        product = F.linear(x, weight)
        return (x + product + product if again else x + product).data

    for again, steps, expected in (False, 1, 3), (True, 3, 5):
        replay = Replay(lambda x, again=again: network(x, again), x)
        assert len(replay.steps) == steps and (replay(2 * x) == 2 * expected).all()
    with pytest.raises(NotRecordable):
        Replay(lambda _: np.ones(1), x)
