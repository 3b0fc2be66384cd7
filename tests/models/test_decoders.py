"""What must hold for every architecture. A new file in architectures/ joins by itself."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.tiny import PAIRS, random_ids, tiny_model
from zeropoint import ZeroPoint, ZeroPointError, nn, optim
from zeropoint.models.architectures import model_types
from zeropoint.nn import lora


@pytest.fixture(params=model_types())
def model(request):
    return tiny_model(request.param)


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_later_tokens_leave_earlier_logits_alone(model, backend):
    ids = random_ids(1, 131)
    changed = np.concatenate([ids[:, :100], ids[:, 100:] + 1], axis=1)
    before, after = model(ids).data, model(changed).data
    np.testing.assert_array_equal(before[:, :100], after[:, :100])
    assert abs(before[:, 100] - after[:, 100]).max() > 0.01


def test_a_cache_changes_no_logit(model, backend):
    ids, cache = random_ids(2, 90), model.new_cache(2)
    pieces = [model(part, cache=cache).data for part in np.split(ids, [70, 71, 72, 77], axis=1)]
    close(np.concatenate(pieces, axis=1), model(ids).data)
    assert cache.nbytes > 0 and cache.lengths.tolist() == [90, 90]


@pytest.mark.parametrize("cached", [False, True])
def test_padding_anywhere_changes_nothing(model, backend, cached):
    ids = random_ids(4, 6)
    mask = np.array([[0, 0, 0, 0, 0, 1], [1, 1, 1, 1, 1, 1], [1, 0, 1, 1, 0, 0], [0] * 6], bool)
    logits = model(np.where(mask, ids, -100), mask, model.new_cache(4) if cached else None).data
    assert np.isfinite(logits).all()
    for row in range(3):
        close(logits[row, mask[row]], model([ids[row, mask[row]]]).data[0])


def test_loss_of_a_padded_batch_is_weighted_by_tokens(model):
    ids, mask = random_ids(2, 5), np.array([[0, 0, 1, 0, 1], [1, 1, 1, 1, 1]])
    loss = model.loss(ids, attention_mask=mask)
    loss.backward()
    apart = model.loss(ids[:1, [2, 4]]).item() + 4 * model.loss(ids[1:]).item()
    assert loss.item() == pytest.approx(apart / 5, rel=1e-5)
    assert all(np.isfinite(p.grad).all() for p in model.parameters() if p.grad is not None)


def test_a_batch_and_threads_give_each_prompt_its_own_text(model, backend):
    prompts, options = ["Hi", "A prompt of some length", "x" * 60], {"max_new_tokens": 12}
    alone = [model.generate(prompt, **options) for prompt in prompts]
    assert len(set(alone)) == 3 and model.generate(prompts, **options) == alone
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **options), prompts)) == alone


def test_a_chat_cache_changes_no_reply(model):
    cache, messages = model.new_cache(), []
    for turn, words in enumerate(["Hello there", "And then?", "Go on"]):
        messages = [*messages[: 2 if turn == 1 else 0], {"role": "user", "content": words}]
        reply = model.chat(messages, cache=cache, max_new_tokens=8)
        assert reply == model.chat(messages, max_new_tokens=8)
        messages.append({"role": "assistant", "content": reply})


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
def test_narrow_weights_compute_what_their_values_would(model, dtype, backend, tmp_path):
    model.save_pretrained(tmp_path)
    narrow, ids = ZeroPoint.from_pretrained(tmp_path, dtype=dtype), random_ids(1, 60)
    assert narrow.lm_head.weight.dtype.name == dtype.replace("int4", "int8")
    assert dtype in {parameter.dtype.name for parameter in narrow.parameters()}
    model.load_state_dict(narrow.state_dict())
    for length in (1, 5, 60):
        found, expected = narrow(ids[:, :length]).data, model(ids[:, :length]).data
        allowed = 1e-5 if dtype == "bfloat16" else 0.05  # Integer products round their inputs too.
        assert np.linalg.norm(found - expected) < allowed * np.linalg.norm(expected)


def test_a_training_step_stays_in_float32(model, backend, tmp_path):
    model.save_pretrained(tmp_path, dtype="bfloat16")
    model = ZeroPoint.from_pretrained(tmp_path, dtype="bfloat16").train()
    optimizer, ids = optim.AdamW(model.parameters()), random_ids(2, 90)
    loss = model.loss(ids)
    loss.backward()
    optimizer.step()
    arrays = [loss.data, model(ids).data, *list(optimizer.state_dict().values())[2:]]
    arrays += [x for p in model.parameters() if p.requires_grad for x in (p.data, p.grad)]
    assert {array.dtype for array in arrays} == {np.dtype(np.float32)}


def test_lora_trains_every_adapter_and_nothing_else(model):
    before, ids = model.state_dict(), random_ids(1, 9)
    model.finetune(PAIRS, lora=2, steps=2)
    adapters, after = lora.adapters(model), model.state_dict()
    assert len(adapters) >= 8 and all(adapter.lora_B.data.any() for adapter in adapters.values())
    np.testing.assert_equal({name: after[name] for name in before}, before)
    adapted = model(ids).data
    model.merge_adapter()
    close(model(ids).data, adapted)


def test_recomputing_layers_gives_the_gradient_of_the_same_loss(model):
    """With GPT-2's dropout on, this holds only if the second run drops what the first did."""

    def loss():
        with nn.seeded(0):
            return model.loss(random_ids(2, 20))

    model.train().model.recompute = True
    runs, forward = [], (mlp := model.model.layers[0].mlp).forward
    mlp.forward = lambda x: runs.append(1) or forward(x)
    loss().backward()
    assert len(runs) == 2
    trained = model.model.layers[0].mlp.parameters()
    slope, ends = np.sqrt(sum((p.grad**2).sum() for p in trained)), []
    for move in (1e-3, -2e-3):
        for parameter in trained:
            parameter.data = parameter.data + np.float32(move / slope) * parameter.grad
        ends.append(loss().item())
    assert (ends[0] - ends[1]) / 2e-3 == pytest.approx(slope, rel=0.01)


def test_score_is_the_log_probability_of_each_later_token(model):
    ids = model.tokenizer.encode("Some words.")
    scores = model.score("Some words.")
    assert scores.shape == (len(ids) - 1,) and model.score("").shape == model.score("a").shape == (
        0,
    )
    assert -scores.mean() == pytest.approx(model.loss([ids]).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m: m([1, 2]), r"shape \(batch, time\)"),
        (lambda m: m([[1.0]]), "integers"),
        (lambda m: m([[1, 2], [3]]), "differ in length"),
        (lambda m: m([[96]]), "0 to 95"),
        (lambda m: m([[1, 2]], [[1]]), "attention_mask"),
        (lambda m: m([[1]], cache=m.new_cache(2)), "batch of 2"),
        (lambda m: m([[1]], cache=tiny_model().new_cache()), "this model's"),
        (lambda m: m(random_ids(1, 257)), "context of 256"),
        (lambda m: m.loss([[1, 2]], [[1]]), "labels"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ZeroPointError, match=message):
        mistake(tiny_model("gpt2"))
