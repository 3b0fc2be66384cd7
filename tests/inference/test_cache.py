"""A cache that is copied, interrupted or reused is right or refused. Inference shares no state."""

import copy
import gc
import multiprocessing
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.tiny import PAIRS, random_ids, tiny_model
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.models.architectures import model_types

HELLO = [{"role": "user", "content": "Hello there"}]
EIGHT = {"max_new_tokens": 8, "min_new_tokens": 8}


@pytest.fixture(params=model_types())
def model(request):
    return tiny_model(request.param)


def close(found, expected):
    np.testing.assert_allclose(found.data, expected.data, atol=2e-4)


def interrupt(layer, monkeypatch, calls=0):
    """Press Ctrl+C in the layer's MLP, and so between two layers' caches."""
    forward, left = layer.mlp.down_proj.forward, iter(range(calls))

    def interrupted(*arguments):
        if isinstance(arguments[0].data, np.ndarray) and next(left, None) is None:
            raise KeyboardInterrupt
        np.asarray(arguments[0].data)  # This also keeps the step from being recorded.
        return forward(*arguments)

    monkeypatch.setattr(layer.mlp.down_proj, "forward", interrupted)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_cache_goes_on_by_itself(model, backend, clone):
    ids, cache = random_ids(1, 22), model.new_cache()
    model(ids[:, :19], cache=cache)
    model(ids[:, 19:20], cache=cache)
    other = clone(cache)
    model([[7]], cache=cache)
    model([[8]], cache=cache)
    close(model(ids[:, 20:21], cache=other), model(ids)[:, 20:21])


def test_rows_are_copied_between_caches(model):
    ids, first, second = random_ids(3, 41), model.new_cache(2), model.new_cache()
    model(ids[:2, :10], cache=first)
    model(ids[2:, :40], cache=second)
    cache = model.new_cache(2)
    cache.take(0, second, 0)
    cache.take(1, first, 1)
    assert [list(row) for row in cache.tokens] == [ids[2, :40].tolist(), ids[1, :10].tolist()]
    assert sum(x.nbytes for y in cache.layers for x in y.state_dict().values()) == cache.nbytes
    logits = model([ids[2, 40:], ids[1, 10:11]], cache=cache)
    close(logits[:1], model(ids[2:])[:, -1:])
    close(logits[1:], model(ids[1:2, :11])[:, -1:])
    close(model(ids[:2, 10:11], cache=first), model(ids[:2, :11])[:, -1:])


@pytest.mark.parametrize("calls", [0, 1, 3])
def test_a_chat_after_ctrl_c_gives_the_uncached_reply(model, monkeypatch, calls):
    cache = model.new_cache()
    model.chat(HELLO, cache=cache, max_new_tokens=1)
    messages = [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]
    stream, said = model.chat(messages, cache=cache, stream=True, **EIGHT), ""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(model.model.layers[0], patch, calls)
        for piece in stream:
            said += piece
    messages += [{"role": "assistant", "content": said}, *HELLO]
    assert model.chat(messages, cache=cache, **EIGHT) == model.chat(messages, **EIGHT)
    with pytest.raises(ZeroPointError, match="can't go on"):
        next(stream)


def test_a_forward_pass_after_ctrl_c_is_right_or_refused(model, monkeypatch):
    ids, cache = random_ids(1, 20), model.new_cache()
    model(ids[:, :10], cache=cache)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(model.model.layers[0], patch)
        model(ids[:, 10:], cache=cache)
    if not all(layer.rewinds for layer in cache.layers):
        with pytest.raises(ZeroPointError, match="interrupted"):
            model(ids[:, 10:], cache=cache)
    else:
        close(model(ids[:, 10:], cache=cache), model(ids)[:, 10:])


def test_a_paused_stream_whose_cache_served_another_chat_is_refused(model):
    cache = model.new_cache()
    paused, waiting = (model.chat(HELLO, cache=cache, stream=True, **EIGHT) for _ in range(2))
    next(paused)
    model.chat([{"role": "user", "content": "Something else"}], cache=cache, **EIGHT)
    with pytest.raises(ZeroPointError, match="served another call"):
        next(paused)
    assert "".join(waiting) == model.chat(HELLO, **EIGHT)  # It had not begun.


def test_a_chat_cache_is_reused_only_while_the_weights_stay(model):
    cache, longer = model.new_cache(), [*HELLO, {"role": "assistant", "content": ""}, *HELLO]
    for settings in {}, {"lora": 2}, {"lora": 2}:
        model.chat(HELLO, cache=cache, max_new_tokens=1)
        reply = model.chat(longer, cache=cache, stream=True, max_new_tokens=1)
        assert reply.prompt_tokens == len(".user: Hello there.assistant: ")
        model.chat(HELLO, cache=cache, max_new_tokens=1)
        model.finetune(PAIRS, steps=2, lr=0.05, **settings)
        assert model.chat(longer, cache=cache, **EIGHT) == model.chat(longer, **EIGHT)


def test_training_one_row_of_the_embedding_is_noticed():
    model = tiny_model()
    cache = model.new_cache()
    before = model.chat(HELLO, cache=cache, **EIGHT)
    model.model.embed_tokens.weight.data[model.tokenizer.encode("e")] += 1
    assert model.chat(HELLO, cache=cache, **EIGHT) == model.chat(HELLO, **EIGHT) != before


def test_threads_on_one_cache_get_the_right_reply_or_an_error(backend):
    model = tiny_model()
    cache = model.new_cache()

    def ask(number, cache=cache):
        try:
            return model.chat([{"role": "user", "content": "x" * number}], cache=cache, **EIGHT)
        except ZeroPointError:
            return None

    with ThreadPoolExecutor(4) as threads:
        for number, reply in enumerate(threads.map(ask, range(1, 60)), start=1):
            assert reply in (None, ask(number, None))
        with cache.locked():
            assert threads.submit(ask, 1).result() is None
    assert ask(1) == ask(1, None) is not None


def test_dropped_streams_are_freed_without_a_collection(backend):
    model = tiny_model()

    def begin():
        stream = model.stream("Hello", max_new_tokens=1000, min_new_tokens=9)
        next(stream), next(stream), next(stream)
        return stream

    begin()  # Kernels are compiled on first use.
    gc.disable()
    tracemalloc.start()
    try:
        streams = [begin() for _ in range(10)]
        held = tracemalloc.get_traced_memory()[0]
        streams.clear()
        assert held > 5e6 and tracemalloc.get_traced_memory()[0] < held / 20
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_model_is_pickled(model, backend, tmp_path):
    model.save_pretrained(tmp_path)
    model = ZeroPoint.from_pretrained(tmp_path, dtype="int8")
    expected = model.generate("Hello", **EIGHT)
    assert pickle.loads(pickle.dumps(model)).generate("Hello", **EIGHT) == expected


def say_hello(model):
    return model.generate("Hello", **EIGHT)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_children_share_the_pool(backend):
    model = tiny_model(hidden_size=256, intermediate_size=512)  # wide enough for several threads
    expected = say_hello(model)
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(say_hello, [model] * 16)) == {expected}
    with multiprocessing.get_context("fork").Pool(1) as processes:
        assert processes.apply(say_hello, [model]) == expected
