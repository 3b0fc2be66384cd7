"""Planting codes and facts, choosing quotes, and scoring one reading."""

import re
from pathlib import Path

import numpy as np
import pytest

from zeropoint import ZeroPoint, ZeroPointError, conversion
from zeropoint.audit import haystacks
from zeropoint.audit.haystacks import CUE, Question, examine, plant
from zeropoint.audit.training import token_losses
from zeropoint.audit.wordings import WORDINGS

TEST = WORDINGS["test"]


@pytest.fixture(scope="module")
def model(slot_model):
    return ZeroPoint.from_pretrained(slot_model)


@pytest.fixture(scope="module")
def text(model, documents):
    return model.tokenizer.encode(". ".join(" ".join(documents).split()))[:1200]


@pytest.fixture(scope="module")
def haystack(model, text):
    return plant(text, model.tokenizer, TEST, codes=2, facts=3, quotes=2, nearest=100)


def test_each_answer_is_where_it_is_said_to_be(model, text, haystack):
    decode, ids = model.tokenizer.decode, haystack.ids
    kinds = sorted(question.kind for question in haystack.questions)
    assert kinds == ["codes"] * 2 + ["facts"] * 3 + ["quotes"] * 2
    for kind, prompt, answer, distance in haystack.questions:
        assert distance >= 100 and len(ids + prompt + answer) <= len(text)
        before = ids[:-distance]
        if kind == "quotes":
            assert before[-CUE - len(answer) :] == prompt[-CUE:] + answer
        elif kind == "facts":
            statement = decode(prompt + answer).removeprefix(TEST.fact_prompt)
            assert decode(before).endswith(f". The{statement}.")
            assert decode(answer).strip() in TEST.nouns.split()
        else:
            assert re.fullmatch(r"\d{5}", decode(answer)) and decode(answer) in decode(before[-60:])
        assert decode(answer) not in decode(ids[-distance:]) + decode(prompt)


def test_facts_are_spread_evenly(model, documents):
    text = model.tokenizer.encode(" ".join(documents))
    questions = plant(text, model.tokenizer, TEST, facts=48).questions
    quarters = np.histogram([q.distance for q in questions], 4, (0, len(text)))[0]
    assert 11 <= quarters.min() <= quarters.max() <= 13
    assert len({tuple(q.answer) for q in questions}) == 48


def test_the_loss_is_on_the_documents_own_tokens_in_the_second_half(model, text, haystack):
    ids, scored = np.array(haystack.ids), haystack.scored
    assert not scored[:601].any() and 300 < scored.sum() < len(ids) - 601
    assert model.tokenizer.decode(ids[scored].tolist()) in model.tokenizer.decode(text)
    expected = token_losses(model, ids[None])[0, scored[1:]].mean()
    assert examine(model, haystack)["loss"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("mixer", ["slots", "full"])
def test_a_score_is_that_of_greedy_decoding_after_the_text_alone(model, haystack, mixer):
    model, ids = conversion.with_settings(model, mixer=mixer), haystack.ids[:200]
    prompt, greedy = haystack.questions[0].prompt, []
    for _ in range(4):
        greedy.append(int(model([ids + prompt + greedy]).data[0, -1].argmax()))
    wrong = [*greedy[:3], (greedy[3] + 1) % 260]
    asked = [Question(kind, prompt, x) for kind in haystacks.KINDS for x in (wrong, greedy)]
    found = examine(model, haystacks.Haystack(ids, np.arange(200) > 100, asked))
    assert [found[kind] for kind in haystacks.KINDS] == [[0, 1], [0, 1], [0.75, 1]]


def test_a_text_that_is_too_short_is_refused(model, text):
    with pytest.raises(ZeroPointError, match="no room for 8 planted sentences"):
        plant(text[:400], model.tokenizer, TEST, facts=8)


def test_the_test_wordings_are_used_for_nothing_else():
    def phrases(wordings):
        sentences = [re.split("{0?}", sentence)[0] for sentence, _ in wordings.codes]
        return {*sentences, *wordings.predicates, wordings.fact_prompt, wordings.quote_prompt}

    validation = WORDINGS["validation"]
    assert not phrases(TEST) & phrases(validation)
    words = [set((each.subjects + each.nouns).split()) for each in (TEST, validation)]
    assert len(words[0] | words[1]) == 4 * 48
    fitting = "".join(path.read_text() for path in Path(conversion.__file__).parent.glob("*.py"))
    assert [phrase for phrase in phrases(TEST) if phrase.strip() in fitting] == []
