"""The slot layer, the window and the token shift, through a whole model."""

import numpy as np
import pytest

from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.kernels.dispatch import using_backend
from zeropoint.kernels.numpy import slots
from zeropoint.models.architectures import llama

SLOTS, BLOCK = 8, 4
LENGTH = 45  # above SLOTS + 2 * BLOCK, and no multiple of BLOCK
BASE = llama.EXAMPLE | {"model_type": "zeropoint", "num_slots": SLOTS, "block_size": BLOCK}
AS_LLAMA = {"rotary_fraction": 1, "slot_positions": True, "token_shift": False}
BUDGETS = {"slot_budgets": [[3, 18], [13, 13]], "num_slots": 12}
VARIANTS = {
    "from scratch": {},
    "converted": AS_LLAMA | {"num_sinks": 2, "slot_horizon": 24},
    "fixed gate": {"slot_gate": False},
    "budgets": AS_LLAMA | BUDGETS | {"num_sinks": 1, "slot_horizon": 24},
    "budgets from scratch": BUDGETS,
    "window with budgets": BUDGETS | {"mixer": "window", "num_sinks": 1, "slot_horizon": 24},
    "slots no multiple of the block": {"num_slots": 7, "block_size": 5, "num_sinks": 1},
    "fewer slots than a block": {"num_slots": 2, "block_size": 6},
    "window": {"mixer": "window", "num_sinks": 2, "slot_horizon": 24},
    "full": {"mixer": "full"},
}
every_variant = pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)


@pytest.fixture(autouse=True)
def small_heads_count_as_large(monkeypatch):
    """So that the budgets above get both kinds of write."""
    monkeypatch.setattr(slots, "ALL_PAIRS_UP_TO", 10)


def make(variant, neutral=False):
    """A model whose every weight matters."""
    model = ZeroPoint.from_config(BASE | variant | {"initializer_range": 0.2})
    rng = np.random.default_rng(1)
    for name, parameter in model.named_parameters():
        if ".mixer." in name and parameter.requires_grad and not neutral:
            parameter.data += rng.normal(0, 0.2, parameter.shape).astype(np.float32)
    return model


def tokens(rows=1, length=LENGTH, vocabulary=96):
    return np.random.default_rng(2).integers(vocabulary, size=(rows, length))


def in_pieces(model, ids, size):
    cache = model.new_cache(len(ids))
    starts = range(0, ids.shape[1], size)
    return np.concatenate([model(ids[:, i : i + size], cache=cache).data for i in starts], axis=1)


@every_variant
def test_a_later_token_leaves_earlier_logits_alone(variant, backend):
    model, ids = make(variant), tokens()
    logits = model(ids).data
    for position in range(1, LENGTH):
        changed = ids.copy()
        changed[0, position] = (ids[0, position] + 1) % 96
        other = model(changed).data
        np.testing.assert_array_equal(other[:, :position], logits[:, :position])
        assert not np.allclose(other[:, position], logits[:, position])


@every_variant
@pytest.mark.parametrize("size", [1, 7, LENGTH])
@pytest.mark.parametrize("vocabulary", [96, 3], ids=["varied", "repetitive"])
def test_chunked_equals_stepwise(variant, size, vocabulary, backend):
    model, ids = make(variant), tokens(3, vocabulary=vocabulary)
    np.testing.assert_allclose(in_pieces(model, ids, size), model(ids).data, atol=5e-4)


@every_variant
def test_padding_never_writes(variant, backend):
    model, ids = make(variant), tokens(3)
    mask = np.random.default_rng(3).random(ids.shape) < [[1.0], [0.8], [0.6]]
    cache = model.new_cache(3)
    stepwise = [model(ids[:, [i]], mask[:, [i]], cache).data for i in range(LENGTH)]
    for padded in model(ids, mask).data, np.concatenate(stepwise, axis=1):
        for row, real in enumerate(mask):
            alone = model(ids[row, real][None]).data[0]
            np.testing.assert_allclose(padded[row, real], alone, atol=5e-4)


@every_variant
def test_gradients_match_finite_differences(variant):
    """The steps are too small to change the routing: if one did, the difference would be huge."""
    model, ids, rng = make(variant), tokens(2), np.random.default_rng(4)
    for parameter in model.parameters():
        parameter.data = parameter.data.astype(np.float64)
    model.loss(ids).backward()
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        direction, original, losses = rng.normal(size=parameter.shape), parameter.data, []
        for step in 1e-7, -1e-7:
            parameter.data = original + step * direction
            losses.append(model.loss(ids).item())
        parameter.data = original
        expected = (losses[0] - losses[1]) / 2e-7
        assert (parameter.grad * direction).sum() == pytest.approx(expected, 1e-5, 2e-8), name


@every_variant
def test_backends_give_the_same_gradients(variant, machine_code):
    gradients = []
    for name in "numpy", "numba":
        with using_backend(name):
            model = make(variant)
            loss = model.loss(tokens(2))
            machine_code.clear()
            loss.backward()
            file = "attention" if variant.get("mixer") == "full" else "slots"
            assert file in machine_code if name == "numba" else not machine_code
            gradients.append([p.grad for p in model.parameters() if p.requires_grad])
    for expected, found in zip(*gradients, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("mixer", ["slots", "window"])
def test_it_is_llama_until_the_first_merge(mixer, backend):
    model, ids = make(AS_LLAMA | {"mixer": mixer, "num_sinks": 1}, neutral=True), tokens()
    original = ZeroPoint.from_config(llama.EXAMPLE | {"model_type": "llama"})
    original.load_state_dict({k: v for k, v in model.state_dict().items() if ".mixer." not in k})
    error = np.abs(model(ids).data - original(ids).data).max(axis=(0, 2))
    assert error[: SLOTS + 2 * BLOCK].max() < 1e-4 < 1e-2 < error[SLOTS + 2 * BLOCK]


def test_the_window_sees_its_sinks_and_the_latest_tokens_only():
    model = make(AS_LLAMA | {"mixer": "window", "num_sinks": 2, "num_hidden_layers": 1})
    ids = np.repeat(tokens(length=44), 45, axis=0)
    ids[np.arange(44), np.arange(44)] = (ids[0] + 1) % 96
    last = model(ids).data[:, -1]
    seen = np.flatnonzero(np.abs(last - last[-1]).max(axis=1) > 1e-4)  # rounding alone gives 1e-6
    assert seen.tolist() == [0, 1, *range(44 - (SLOTS + 2 * BLOCK - 2), 44)]


def test_sinks_stop_ageing_at_the_horizon():
    window = AS_LLAMA | {"mixer": "window", "num_sinks": 2, "num_hidden_layers": 1}
    ids = tokens(length=200)
    shorter = np.delete(ids, np.s_[10:130], axis=1)
    for horizon, same in (24, True), (2048, False):
        model = make(window | {"slot_horizon": horizon})
        assert np.allclose(model(ids).data[0, -1], model(shorter).data[0, -1], atol=1e-4) == same


def test_a_stream_has_no_limit_and_a_fixed_state(backend):
    model = make(VARIANTS["converted"] | {"max_position_embeddings": 32, "slot_decay": 2})
    cache = model.new_cache()
    size = cache.nbytes
    assert np.isfinite(model(tokens(length=2000), cache=cache).data).all()
    assert cache.nbytes == size


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_slots_are_chosen_at_load_time(dtype, tmp_path):
    model, ids = make({}), tokens()
    model.save_pretrained(tmp_path / "model")
    same, more = (
        ZeroPoint.from_pretrained(tmp_path / "model", dtype=dtype, num_slots=count)
        for count in (None, 40)
    )
    assert more.new_cache().nbytes > 2 * same.new_cache().nbytes
    error = np.abs(same(ids).data - more(ids).data).max(axis=(0, 2))
    assert error[: SLOTS + 2 * BLOCK].max() < 1e-4 < 1e-2 < error.max()


@pytest.mark.parametrize(
    "key, value",
    [
        ("num_slots", 0),
        ("num_slots", 10**9),
        ("num_sinks", SLOTS),
        ("block_size", 0),
        ("mixer", "mamba"),
        ("rotary_fraction", 0),
        ("rotary_fraction", 1),
        ("rotary_fraction", 1.5),
        ("slot_decay", -1),
        ("slot_horizon", 0),
        ("attention_dropout", 0.1),
    ],
)
def test_unusable_settings_are_refused_by_name(key, value):
    with pytest.raises(ZeroPointError, match=key):
        ZeroPoint.from_config(BASE | {key: value})


@pytest.mark.parametrize("change", [{}, {"copy_init": False}])
def test_a_new_model_leans_to_what_followed_the_same_token_before(change):
    config = BASE | change | {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 1}
    config |= {"initializer_range": 0.1, "tie_word_embeddings": True}
    rng = np.random.default_rng(0)
    ids = np.array([rng.permutation(96)[:8] for _ in range(400)])
    ids[:, -1] = ids[:, 3]
    logits = ZeroPoint.from_config(config)(ids).data[:, -1]
    follower, bystander = np.take_along_axis(logits, ids[:, [4, 2]], axis=1).T
    gain = follower - bystander
    assert (gain.mean() > 4 * gain.std() / np.sqrt(len(gain))) == (not change)
