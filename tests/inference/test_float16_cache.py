"""Every kind of cache can hold its keys and values as float16."""

import numpy as np
import pytest

from tests.tiny import random_ids, replay_of, run_command, tiny_model
from zeropoint import ZeroPointError
from zeropoint.kernels.numpy import slots
from zeropoint.models.attention import SoftmaxAttention

HELLO = [{"role": "user", "content": "Hello there"}]
BUDGETS = {"slot_budgets": [[4, 20], [6, 10]], "num_slots": 10}
POSITIONS = {"rotary_fraction": 1, "slot_positions": True, "slot_horizon": 16}
MODELS = {
    "KV": ("llama", {}),
    "KV after a token shift": ("zeropoint", {"mixer": "full"}),
    "slots": ("zeropoint", {}),
    "budgets": ("zeropoint", BUDGETS | POSITIONS),
    "window": ("zeropoint", BUDGETS | POSITIONS | {"mixer": "window"}),
}


@pytest.fixture(params=MODELS)
def model(request, monkeypatch):
    monkeypatch.setattr(slots, "ALL_PAIRS_UP_TO", 8)
    model_type, config = MODELS[request.param]
    return tiny_model(model_type, **config)


@pytest.mark.parametrize("size", [1, 40])
def test_logits_are_close_and_keys_and_values_take_half(model, size, backend):
    ids, logits, arrays = random_ids(2, 40), [], []
    for dtype in "float32", "float16":
        cache = model.new_cache(2, dtype)
        pieces = [model(ids[:, i : i + size], cache=cache).data for i in range(0, 40, size)]
        logits.append(np.concatenate(pieces, axis=1))
        arrays.append(cache.layers[0].state_dict())
    error = np.abs(logits[0] - logits[1]) / np.abs(logits[0]).max()
    assert 0 < error[:, :9].max() < 3e-3  # Later, rounding may turn a close call between merges.
    assert np.median(error) < 1e-3
    for name, array in arrays[1].items():
        ratio = 2 if name.endswith(("keys", "values")) else 1
        assert ratio * array.nbytes == arrays[0][name].nbytes


def test_a_step_is_still_replayed(model, backend):
    model(random_ids(1, 31), cache=(cache := model.new_cache(dtype="float16")))
    cache.reserve(40)
    model([[1]], cache=cache)
    assert replay_of(cache).is_compiled == (backend == "numba")


@pytest.mark.parametrize("weight", ["k_proj", "v_proj"])
@pytest.mark.parametrize("length", [1, 5, 70])
def test_overflow_is_an_error(model, weight, length, backend):
    """Just one channel of the last layer overflows."""
    ids, caches = random_ids(1, 1 + length), [model.new_cache(1, x) for x in ("float32", "float16")]
    for cache in caches:
        model(ids[:, :1], cache=cache)
    getattr(model.model.layers[-1].self_attn, weight).weight.data[15] *= 1e8
    assert np.isfinite(model(ids[:, 1:], cache=caches[0]).data).all()
    with pytest.raises(ZeroPointError, match=r"65,504.*float32"):
        model(ids[:, 1:], cache=caches[1])


def test_generation_uses_and_keeps_the_dtype(model, monkeypatch):
    dtypes, new_cache, cache = [], model.model.new_cache, model.new_cache(dtype="float16")
    monkeypatch.setattr(
        model.model, "new_cache", lambda *x: (dtypes.append(x[1]), new_cache(*x))[1]
    )
    options = {"max_new_tokens": 3, "cache_dtype": "float16"}
    model.generate(["One", "Two"], **options)
    assert model.chat(HELLO, **options) == model.chat(HELLO, cache=cache, max_new_tokens=3)
    assert dtypes and set(dtypes) == {"float16"}
    with pytest.raises(ZeroPointError, match="cache_dtype is float32, and the cache is float16"):
        model.chat(HELLO, cache=cache, cache_dtype="float32")


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", 16, None])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(ZeroPointError, match="dtype must be 'float32' or 'float16'"):
        tiny_model().new_cache(dtype=dtype)


def test_a_users_own_state_is_refused(monkeypatch):
    monkeypatch.setattr(SoftmaxAttention, "new_state", lambda self, batch_size: {})
    with pytest.raises(ZeroPointError, match="dict can't be held as float16"):
        tiny_model().new_cache(dtype="float16")


@pytest.mark.parametrize("words", [["generate", "Hi"], ["chat"]], ids=["generate", "chat"])
def test_the_flag_reaches_the_cache(words, tmp_path):
    model = tiny_model()
    model.model.layers[0].self_attn.v_proj.weight.data *= 1e8
    model.save_pretrained(tmp_path)
    command = words[0], tmp_path, *words[1:], "--max-new-tokens", 2, "--cache-dtype", "float16"
    assert "65,504" in run_command(*command, input="Hi\n", succeeds=False).stderr
