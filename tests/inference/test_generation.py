import copy
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tiny import TEMPLATE, change_json, tiny_model
from zeropoint import ZeroPoint, ZeroPointError
from zeropoint.inference import engine
from zeropoint.inference.replies import StopFilter
from zeropoint.inference.sampling import Options, Sampler
from zeropoint.inference.steps import Predictor
from zeropoint.text.new_tokenizer import train_tokenizer

BYTES = train_tokenizer(["plain words"], "bpe", 260)


class Scripted(ZeroPoint):
    @property
    def _predictor(self):
        return ScriptedPredictor(self.model, self.lm_head, self)


@dataclass(frozen=True)
class ScriptedPredictor(Predictor):
    model: Scripted

    def read(self, feeds, cache):
        with cache.advancing({0: feeds[0].tokens}):
            logits = np.zeros((1, 400), np.float32)
            logits[0, self.model.tokenizer.encode("z")] = 1
            logits[0, next(self.model.script)] = 2
            return {0: logits}


def scripted(tokens, tokenizer=None, **config):
    """A model that prefers each of `tokens` in turn, and after that token, "z"."""
    model = tiny_model(**({"vocab_size": 400} if tokenizer else {}), **config)
    model.__class__, model.script = Scripted, iter(tokens)
    model.tokenizer = tokenizer or model.tokenizer
    return model


def test_streamed_characters_are_whole():
    ids = BYTES.encode(" a 🦙 é")
    pieces = list(scripted(ids, BYTES).stream("x", max_new_tokens=len(ids)))
    assert "".join(pieces) == " a 🦙 é" and "🦙" in pieces and len(ids) > 7


@pytest.mark.parametrize(("text", "expected"), [("aENDb", "a"), ("aEN", "aEN"), ("EEND", "E")])
def test_stop_strings(text, expected):
    model = scripted(tiny_model().tokenizer.encode(text))
    assert model.generate("x", stop="END", max_new_tokens=len(text)) == expected


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_a_stop_does_not_depend_on_how_the_text_is_cut(pieces, stops):
    text = expected = "".join(pieces)
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
    stop = StopFilter(stops)
    assert "".join(stop.push(p) for p in pieces if not stop.stopped) + stop.flush() == expected


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.text("a é🦙", min_size=1, max_size=8), st.text("a é🦙", min_size=1, max_size=2))
def test_a_stop_is_found_across_the_bytes_of_characters(text, stop):
    ids = BYTES.encode(text)
    generation = scripted(ids, BYTES).stream("x", stop=stop, max_new_tokens=len(ids))
    assert "".join(generation) == text.partition(stop)[0]
    assert generation.ended_by == ["stop string" if stop in text else "length"]


@pytest.mark.parametrize("end", [2, 7, 0, 9])
def test_every_end_token_stops_unless_it_comes_too_soon(end):
    def generate(**options):
        model = scripted([40, end, 40, end], eos_token_id=9)
        model.generation_config = {"eos_token_id": [2, 7]}
        return model.generate("x", **options)

    letter = tiny_model().tokenizer.decode([40])
    assert generate() == letter
    assert generate(min_new_tokens=2) == f"{letter}z{letter}"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("<|im_start|>", "a"), ("<|im_start|>u", "a"), ("<|im_start|>s", "aub"), (">", "aub")],
)
def test_a_stop_string_sees_a_special_token_that_it_spells_out(stop, expected):
    tokenizer = train_tokenizer(["aubzx>"], "char")
    tokenizer.backend.add_special_tokens(["<|im_start|>"])
    ids = tokenizer.encode("a<|im_start|>ub")
    assert scripted(ids, tokenizer).generate("x", stop=stop, max_new_tokens=4) == expected


A, B, Z = tiny_model().tokenizer.encode("abz")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, "abab"),
        ({"bad_words_ids": [[B]]}, "azaz"),
        ({"bad_words_ids": [[B, A]]}, "abzb"),
        ({"suppress_tokens": [A]}, "zbzb"),
        ({"begin_suppress_tokens": [A]}, "zbab"),
        ({"sequence_bias": [[[A, Z], 1.5]]}, "azaz"),
        ({"sequence_bias": [[[A, Z], 0.5]]}, "abab"),
    ],
)
def test_the_generation_config_steers_tokens(config, expected):
    model = scripted([A, B, A, B])
    model.generation_config = config
    assert model.generate("x", max_new_tokens=4) == expected


@pytest.mark.parametrize(
    ("config", "is_named"),
    [
        ({"num_beams": 4}, True),
        ({"forced_eos_token_id": 2}, True),
        ({"epsilon_cutoff": 0.001}, True),
        ({"a_key_of_next_year": "on"}, True),
        ({"max_length": 20}, True),
        ({"max_length": 2048, "num_beams": 1, "min_length": 0, "pad_token_id": 3}, False),
        ({"bad_words_ids": [[3]], "typical_p": 1.0, "transformers_version": "5"}, False),
    ],
)
def test_keys_of_the_generation_config_that_are_ignored_are_named(base, caplog, config, is_named):
    (base / "generation_config.json").write_text("{}")
    change_json(base / "generation_config.json", **config)
    ZeroPoint.from_pretrained(base)
    assert (next(iter(config)) in caplog.text, bool(caplog.text)) == (is_named, is_named)


def test_an_id_past_the_tokenizer_is_never_chosen():
    assert scripted([90]).generate("x", max_new_tokens=1) == "z"


def shares(probabilities, earlier=(), **keywords):
    sampler = Sampler(Options.settle({"temperature": 1, "seed": 0} | keywords, {}))
    logits = np.log(np.float32(probabilities))
    draws = [sampler.choose(logits, list(earlier)) for _ in range(2000)]
    return np.bincount(draws, minlength=len(logits)) / len(draws)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"top_k": 3}, [0.5, 0.3, 0.2]),
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_k": 1, "top_p": 0.8}, [1, 0, 0]),
        ({"top_p": 0.6}, [0.625, 0.375, 0]),
        ({"top_p": 0}, [1, 0, 0]),
        ({"min_p": 0.5}, [0.625, 0.375, 0]),
        ({"min_p": 1}, [1, 0, 0]),
        ({"temperature": 0, "do_sample": True}, [1, 0, 0]),
        ({"temperature": 1e-320}, [1, 0, 0]),
        ({"temperature": 0.5}, [0.658, 0.237, 0.105]),
        ({"repetition_penalty": 2, "earlier": [0, 0]}, [0.333, 0.4, 0.267]),
    ],
)
def test_sampling(keywords, expected):
    found = shares([0.5, 0.3, 0.2], **keywords)
    np.testing.assert_allclose(found, expected, atol=0.03)
    assert (found == 0).tolist() == [share == 0 for share in expected]


def test_a_large_vocabulary_always_gives_a_valid_id():
    logits = np.random.default_rng(0).standard_normal(150_000, np.float32)
    sampler = Sampler(Options(do_sample=True, top_p=0.999999, seed=0))
    for draw in 0.0, 1 - 2**-53:  # the ends of the range
        sampler._rng = SimpleNamespace(random=lambda draw=draw: draw)
        assert 0 <= sampler.choose(logits, []) < len(logits)


def test_the_caller_overrides_the_generation_config():
    config = {"do_sample": True, "temperature": 0.7, "top_k": 5, "max_new_tokens": 9}
    options = Options.settle({"top_k": None, "do_sample": False}, config)
    assert (options.do_sample, options.top_k, options.usual_new_tokens) == (False, 5, 9)
    assert not Options.settle({}, {"temperature": 0.7}).do_sample
    assert Options.settle({"temperature": 0.7}, {"do_sample": False}).do_sample


def test_a_seed_repeats_and_rows_differ():
    model, options = tiny_model(), {"temperature": 2, "max_new_tokens": 9, "seed": 1}
    first, second = model.generate(["a", "a"], **options)
    assert model.generate("a", **options) == first != second


def test_a_long_prompt_is_read_in_chunks(monkeypatch):
    model, prompts = tiny_model(), ["Hi", "A rather longer prompt", "Middling"]
    whole = model.generate(prompts, max_new_tokens=5)
    monkeypatch.setattr(engine, "PREFILL_CHUNK", 8)
    sizes, read = [], Predictor.read

    def noting(self, feeds, cache):
        sizes.append([len(feeds[row].tokens) for row in sorted(feeds)])
        return read(self, feeds, cache)

    monkeypatch.setattr(Predictor, "read", noting)
    assert model.generate(prompts, max_new_tokens=5) == whole
    assert sizes[:3] == [[2, 1, 6], [1, 1, 2], [1, 2, 1]]


def test_a_chat_reads_only_what_is_new():
    model = tiny_model()
    cache, messages = model.new_cache(), [{"role": "user", "content": "A long first message"}]
    reply = model.chat(messages, cache=cache, max_new_tokens=4)
    messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "More"}]
    reused, fresh = (model.chat(messages, stream=True, cache=c) for c in (cache, None))
    assert fresh.prompt_tokens - reused.prompt_tokens >= len("user: A long first message")


def test_the_context_bounds_generation():
    model = scripted([40] * 9, max_position_embeddings=8)
    reply = model.stream("abcdef")
    assert len("".join(reply)) == 2 and reply.ended_by == ["context"]
    assert model.generate("a", max_new_tokens=0) == ""
    with pytest.raises(ZeroPointError, match="at most 2 new"):
        model.stream("abcdef", max_new_tokens=5)
    with pytest.raises(ZeroPointError, match=r"has 9 tokens.*context of 8"):
        model.generate("abcdefghi")


@pytest.mark.parametrize(
    ("prompt", "keywords", "message"),
    [
        ("", {}, "empty"),
        (3, {}, "must be a str"),
        ("a", {"num_beams": 2}, "no option num_beams"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_p": float("nan")}, "top_p"),
        ("a", {"top_k": 1.5}, "top_k"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"min_new_tokens": 3, "max_new_tokens": 2}, "min_new_tokens"),
    ],
)
def test_mistakes(prompt, keywords, message):
    with pytest.raises(ZeroPointError, match=message):
        tiny_model().generate(prompt, **keywords)


CALL = '<tool_call>{"name": "time", "arguments": {"city": "Oslo"}}</tool_call>'


@pytest.mark.parametrize(
    ("written", "parts"),
    [
        ("Plain.", ("Plain.", None, [], "stop")),
        (
            f"<think>Hm</think> So: {CALL}",
            ("So:", "Hm", [("time", {"city": "Oslo"})], "tool_calls"),
        ),
        ("<think>" + "Hm" * 99, ("", "Hm" * 46 + "H", [], "length")),
    ],
)
def test_a_completion_has_its_parts_apart(written, parts):
    model = scripted([*BYTES.encode(written), BYTES.eos_token_id], copy.copy(BYTES))
    model.tokenizer.chat_template = TEMPLATE
    messages = [{"role": "user", "content": "?"}]
    found = model.complete(messages, tools=[{"name": "time"}], max_new_tokens=100)
    assert (found.text, found.reasoning, found.tool_calls, found.finish_reason) == parts
    assert found.logprobs is found.top_logprobs is None


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"presence_penalty": 0.6}, "aaaa"),
        ({"presence_penalty": 1.5}, "azaa"),
        ({"frequency_penalty": 0.6}, "aaza"),
        ({"logit_bias": {BYTES.encode("a")[0]: -100}}, "zzzz"),
        ({"logit_bias": {str(BYTES.encode("q")[0]): 3}}, "qqqq"),
    ],
)
def test_penalties_count_only_what_was_written(keywords, expected):
    model = scripted(BYTES.encode("a") * 4, BYTES)
    assert model.generate("a a a", max_new_tokens=4, **keywords) == expected
