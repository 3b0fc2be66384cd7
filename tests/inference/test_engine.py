"""Requests that share an engine get what they would get alone, and cost no more than they must."""

import re
import tracemalloc
from array import array

import numpy as np
import pytest

from tests.tiny import PAIRS, tiny_model
from zeropoint import Tensor, ZeroPoint, ZeroPointError, audit
from zeropoint.inference import engine as engine_file
from zeropoint.inference.generation import in_order
from zeropoint.inference.speculation import Drafter
from zeropoint.inference.steps import Predictor
from zeropoint.kernels.replay import Replay
from zeropoint.models.architectures import model_types

OPENING = "You are a terse and helpful clerk. "
EIGHT = {"max_new_tokens": 8, "min_new_tokens": 8}


class Total:
    rewinds = False

    def __init__(self, batch_size):
        self.sums, self.steps = np.zeros((batch_size, 32), np.float32), 0

    @property
    def nbytes(self):
        return self.sums.nbytes

    def reserve(self, length):
        pass


class RunningSum(audit.Mixer):
    """A user's own mixer, whose state the package knows nothing of."""

    def new_state(self, batch_size):
        return Total(batch_size)

    def forward(self, qkv, x, span, state):
        sums = np.cumsum(x.data, axis=1) + (0 if state is None else state.sums[:, None])
        if state is not None:
            state.sums, state.steps = sums[:, -1].copy(), state.steps + 1
        return Tensor(np.sin(np.tile(sums, 2)))


def model_of(kind):
    if kind != "a user's mixer":
        return tiny_model(kind)
    model = tiny_model()
    model.model.layers[0].self_attn.mixer = RunningSum()
    return model


@pytest.fixture(params=[*model_types(), "a user's mixer"])
def model(request):
    return model_of(request.param)


@pytest.fixture(params=["llama", "zeropoint", "a user's mixer"])
def each_cache(request):
    return model_of(request.param)


@pytest.fixture
def fed(monkeypatch):
    """How many tokens each row was fed, in each step."""
    steps, read = [], Predictor.read

    def noting(self, feeds, cache):
        steps.append([len(feed.tokens) for feed in feeds.values()])
        return read(self, feeds, cache)

    monkeypatch.setattr(Predictor, "read", noting)
    return steps


def mixed_requests():
    """Prompts and options of many kinds, some with a common start."""
    for n in range(7):
        options = {"max_new_tokens": 2 + 5 * n % 9, "temperature": n % 3, "seed": n}
        options |= {"top_p": 0.9} if n == 4 else {"presence_penalty": 1} if n == 3 else {}
        yield OPENING * (n % 2) + "abc def " * (n % 4) + str(n), options


def test_a_request_gets_the_same_alone_and_among_others(model):
    engine, requests = model._engine(batch_size=3), list(mixed_requests())
    replies = [model._reply(prompt, options, logprobs=0) for prompt, options in requests]
    for reply, (prompt, options) in zip(in_order(engine, replies), requests, strict=True):
        together, alone = reply.completion(), model.complete(prompt, logprobs=0, **options)
        assert (together.text, together.token_ids) == (alone.text, alone.token_ids)
        np.testing.assert_allclose(together.logprobs, alone.logprobs, atol=2e-3)


def test_packed_steps_are_replayed_as_rows_come_and_go(backend, monkeypatch):
    model, prompts = tiny_model(), [f"{n} " * (1 + n % 2) for n in range(10, 30)]
    expected = [model.generate(prompt, max_new_tokens=4) for prompt in prompts]
    recorded, record = [], Replay.__init__
    monkeypatch.setattr(Replay, "__init__", lambda *x: (record(*x), recorded.append(x[0]))[0])
    assert model.generate(prompts, max_new_tokens=4, batch_size=3) == expected
    assert 0 < len(recorded) <= 4 and {x.is_compiled for x in recorded} == {backend == "numba"}


@pytest.mark.parametrize("kind", ["llama", "zeropoint"])
def test_a_shared_prefix_is_read_once(kind, fed):
    model, prompts = tiny_model(kind), [f"{OPENING}{letter}?" for letter in "abcdefg"]
    together = model.generate(prompts, max_new_tokens=1, batch_size=3)
    assert sum(map(sum, fed)) == len(OPENING) + 2 * len(prompts)
    assert together == [model.generate(prompt, max_new_tokens=1) for prompt in prompts]


def test_a_failure_or_a_removal_spares_the_others(each_cache):
    class Broken:
        copy = lambda self: self  # noqa: E731
        forced, is_finished = list, bool

        def mask(self):
            raise RuntimeError("broken")

    model, engine = each_cache, each_cache._engine(2)
    bad = model._reply("Bad", EIGHT, constraint=Broken())
    gone, good, never = (model._reply(text, EIGHT) for text in ("Gone", "Good", "Never"))
    for reply in bad, gone, good, never:
        engine.add(reply.request)
    engine.remove(never.request)
    while not gone.read():
        engine.step()
    engine.remove(gone.request)
    while engine.is_busy:
        engine.step()
    assert good.completion().text == model.generate("Good", **EIGHT)
    assert gone.request.ended_by is never.request.ended_by is None
    with pytest.raises(RuntimeError, match="broken"):
        bad.read()


def test_adapters_share_one_base_and_one_engine(base, tmp_path):
    for seed in 1, 2:
        tuned = ZeroPoint.from_pretrained(base)
        tuned.finetune(PAIRS, out=tmp_path / str(seed), lora=2, steps=2, lr=0.1, seed=seed)
    model, folders = ZeroPoint.from_pretrained(base), [base, tmp_path / "1", tmp_path / "2"]
    models = [model, *map(model._adapted, folders[1:])]
    replies = in_order(model._engine(), [x._reply(OPENING, EIGHT) for x in models * 2])
    alone = [ZeroPoint.from_pretrained(x).generate(OPENING, **EIGHT) for x in folders]
    assert [reply.text for reply in replies] == alone * 2 and len(set(alone)) == 3
    weights = [x.model.layers[0].self_attn.q_proj.weight.data for x in models]
    assert weights[0] is weights[1] is weights[2]


def test_fewer_rows_run_when_memory_is_short(monkeypatch, fed):
    model, prompts = tiny_model(), ["a", "b", "c", "d", "e" * 200, "f"]
    expected, probe = model.generate(prompts, **EIGHT), model.new_cache()
    probe.reserve(128)
    monkeypatch.setattr(engine_file, "free_memory", lambda: 3 * 3 * probe.nbytes)
    fed.clear()
    assert model.generate(prompts, **EIGHT) == expected
    assert max(map(len, fed)) == 3 and [200] in fed


def test_memory_does_not_grow_with_the_number_of_prompts():
    model, peaks = tiny_model(num_hidden_layers=1), []
    for count in 64, 64, 640:
        prompts = [f"{n:04}" for n in range(count)]
        tracemalloc.start()
        model.generate(prompts, max_new_tokens=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 576 * 400  # for a prompt's ids and its reply's text


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "seed": 1}])
def test_speculation_changes_no_token(each_cache, options, monkeypatch, fed):
    options = options | {"max_new_tokens": 24, "min_new_tokens": 24, "logprobs": 0}
    plain = each_cache.complete("abc", **options)

    def draft(self, tokens, most):
        """Right for a few tokens, and then wrong."""
        right = plain.token_ids[len(tokens) - 3 :][: len(tokens) % 4 + 1]
        return [*right, 1, 1][: max(most, 0)]

    monkeypatch.setattr(Drafter, "draft", draft)
    fed.clear()
    drafted = each_cache.complete("abc", speculate=True, **options)
    assert drafted.token_ids == plain.token_ids and len(fed) < 18
    np.testing.assert_allclose(drafted.logprobs, plain.logprobs, atol=2e-3)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2, 3], [4, 5, 6]),
        ([9, 1, 2, 3, 7, 0, 0, 1, 2, 3, 8, 0, 9, 1, 2, 3], [7, 0, 0]),  # the longest, not the last
        ([5, 5, 5, 5], [5, 5, 5]),
        ([1, 2, 3, 9, 2, 3], []),
        ([256, 512, 768, 0, 1, 2, 3], []),  # The bytes repeat, and the tokens don't.
    ],
)
def test_a_draft_goes_on_as_the_text_did(tokens, expected):
    assert Drafter().draft(array("i", tokens), 9) == expected


def test_an_edited_last_turn_is_read_from_a_snapshot(each_cache, fed):
    model, cache = each_cache, each_cache.new_cache()
    opening = [{"role": "system", "content": OPENING * 4}]
    for question, most in ("First?", 999), ("Second one?", 100), ("Second two?", 100), ("No", 100):
        messages = [*opening, {"role": "user", "content": question}]
        fed.clear()
        reply = model.chat(messages, cache=cache, **EIGHT)
        assert sum(map(sum, fed)) < most
        assert reply == model.chat(messages, **EIGHT)


def test_a_saved_document_outlasts_a_long_conversation(each_cache, tmp_path, fed):
    model, messages = each_cache, [{"role": "system", "content": OPENING * 4}]
    model.prefill(messages).save(tmp_path / "cache")
    cache = model.load_cache(tmp_path / "cache")
    for _ in range(5):
        messages.append({"role": "user", "content": "More?"})
        messages.append(
            {"role": "assistant", "content": model.chat(messages, cache=cache, **EIGHT)}
        )
    fed.clear()
    model.chat([messages[0], {"role": "user", "content": "Why?"}], cache=cache, **EIGHT)
    assert sum(map(sum, fed)) < 40


def test_a_prefilled_document_is_saved_and_asked_about(model, tmp_path, fed):
    document = [{"role": "system", "content": OPENING * 2}]
    model.prefill(document).save(tmp_path / "cache")
    cache = model.load_cache(tmp_path / "cache")
    for question in "Who?", "And why?":
        messages = [*document, {"role": "user", "content": question}]
        fed.clear()
        reply = model.chat(messages, cache=cache, **EIGHT)
        assert sum(map(sum, fed)) == len(f"{question}.assistant: ") + 7
        assert reply == model.chat(messages, **EIGHT)


def test_a_prefilled_text_serves_generate(each_cache):
    model = each_cache
    cache = model.prefill(OPENING)
    stream = model.stream(OPENING + "So", cache=cache.copy(), **EIGHT)
    assert "".join(stream) == model.generate(OPENING + "So", **EIGHT) and stream.prompt_tokens == 2
    assert model.generate(OPENING, cache=cache, **EIGHT) == model.generate(OPENING, **EIGHT)
    with pytest.raises(ZeroPointError, match="for one prompt"):
        model.generate([OPENING], cache=cache)


def test_a_prefill_with_nothing_new_reads_nothing(each_cache, fed):
    model = each_cache
    cache = model.prefill(OPENING)
    fed.clear()
    assert model.prefill(OPENING, cache).lengths[0] == len(OPENING)
    assert model.prefill("").lengths[0] == 0 and not fed
    assert model.generate(OPENING, cache=cache, **EIGHT) == model.generate(OPENING, **EIGHT)


def log_probabilities(model, ids):
    """From the pass that training uses, with no cache."""
    logits = model([ids]).data[0, :, : model.tokenizer.vocab_size].astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


@pytest.mark.parametrize("options", [{"temperature": 2, "top_k": 5}, {"regex": "[a-c]yes[x-z]no"}])
def test_log_probabilities_are_the_models_own(each_cache, options):
    model, prompts = each_cache, ["Go on", [{"role": "user", "content": "Hi"}]]
    texts = "Go on", "user: Hi<|endoftext|>assistant: "
    completions = model.complete(prompts, logprobs=3, max_new_tokens=9, seed=0, **options)
    for text, found in zip(texts, completions, strict=True):
        ids = model.tokenizer.encode(text) + found.token_ids
        scores = log_probabilities(model, ids[:-1])[found.prompt_tokens - 1 :]
        chosen = scores[np.arange(len(scores)), found.token_ids]
        np.testing.assert_allclose(found.logprobs, chosen, atol=2e-3)
        assert [list(top) for top in found.top_logprobs] == (-scores).argsort()[:, :3].tolist()


def test_texts_are_scored_after_prompts(each_cache, fed):
    model, texts = each_cache, ["yes", "", "not at all"]
    for text, found in zip(texts, model.score(texts, prompt=OPENING), strict=True):
        np.testing.assert_allclose(
            found, model.score(OPENING + text)[len(OPENING) - 1 :], atol=2e-3
        )
    fed.clear()
    chats = [[{"role": "user", "content": words}] for words in (OPENING + "A", OPENING + "B")]
    first, second = model.score("yes", chats)
    assert sum(map(sum, fed)) < 2 * len(OPENING) + 16 or not model.new_cache().has_rows
    assert not np.allclose(first, second)
    np.testing.assert_allclose(second, model.score("yes", chats[1]), atol=2e-3)
    with pytest.raises(ZeroPointError, match="3 texts, and 2 prompts"):
        model.score(texts, chats)


@pytest.mark.parametrize("speculate", [False, True])
def test_forced_tokens_are_fed_together(each_cache, speculate, fed, caplog):
    options = {"regex": "([ab] and then ){4}[ab]", "speculate": speculate}
    text = each_cache.generate("a and then b and then ", **options)
    assert re.fullmatch(options["regex"], text) and len(fed) <= 5 + 4 * speculate
    assert each_cache.generate(["a and then b and then ", "b"], **options)[0] == text
    assert each_cache.complete("a", max_new_tokens=5, **options).finish_reason == "length"
    assert "cut short" in caplog.text
