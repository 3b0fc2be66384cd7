"""The official client drives each route, and gets what the models give in Python."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from zeropoint.inference.constraints import grammar_of
from zeropoint.server.fields import Fields
from zeropoint.server.tools import Tools

CHAT = "me/chat"
HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi there"}]


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Zürich"]
    days: int = pydantic.Field(ge=1, le=7)


class Clock(pydantic.BaseModel):
    is_local: bool


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Clock)]


@pytest.fixture
def chat(client):
    def create(**fields):
        usual = {"model": CHAT, "messages": HELLO, "max_tokens": 12}
        return client.chat.completions.create(**usual | fields)

    return create


def test_models_are_listed_under_their_names(client):
    assert [model.id for model in client.models.list()] == [CHAT, "embedder", "reranker"]
    assert client.models.retrieve(CHAT).id == CHAT
    with pytest.raises(openai.NotFoundError, match="This server has me/chat"):
        client.models.retrieve("other")


def test_a_chat_is_the_models_own(chat, models):
    expected = models[CHAT].complete(HELLO, max_new_tokens=12, logprobs=2)
    answer = chat(logprobs=True, top_logprobs=2, user="someone")
    [choice] = answer.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert (answer.model, choice.message.role) == (CHAT, "assistant")
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(expected.logprobs, abs=1e-4)
    assert b"".join(bytes(x.bytes) for x in entries).decode(errors="replace") == expected.text
    assert all(entry.top_logprobs[0].token == entry.token for entry in entries)
    assert {len(entry.top_logprobs) for entry in entries} == {2}
    read, usage = len(models[CHAT].tokenizer.encode_chat(HELLO)), answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        read,
        12,
        read + 12,
    )
    assert chat().usage.prompt_tokens_details.cached_tokens == read - 1


def test_a_stream_joins_to_the_whole_answer(client, chat):
    fields = {"n": 3, "seed": -5, "temperature": 1.0, "logprobs": True}
    whole = chat(**fields)
    chunks = list(chat(**fields, stream=True, stream_options={"include_usage": True}))
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert len({chunk.id for chunk in chunks}) == 1 and chunks[-1].choices == []
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert len(parts) > 1 and parts[0].delta.role == "assistant"
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [x.finish_reason for x in parts if x.finish_reason] == [choice.finish_reason]
        tokens = [entry.token for part in parts for entry in part.logprobs.content]
        assert tokens == [entry.token for entry in choice.logprobs.content]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.7, "top_p": 0.8, "seed": 3},
        {"presence_penalty": -2, "frequency_penalty": -1.5},
        {"logit_bias": {70: 100}},
    ],
)
def test_options_reach_the_sampler(chat, models, fields):
    expected = models[CHAT].chat(HELLO, max_new_tokens=12, **fields)
    assert chat(**fields).choices[0].message.content == expected
    assert expected != chat().choices[0].message.content


def test_completions_of_texts_and_of_ids(client, models):
    model, prompts = models[CHAT], ["The cat", "Answer:"]
    expected = model.generate(prompts, max_new_tokens=16)
    for given in prompts, [model.tokenizer.encode(prompt) for prompt in prompts]:
        answer = client.completions.create(model=CHAT, prompt=given)
        assert [choice.text for choice in answer.choices] == expected
    chunks = list(
        client.completions.create(model=CHAT, prompt=prompts, n=2, temperature=0, stream=True)
    )
    parts = [part for chunk in chunks for part in chunk.choices]
    texts = ["".join(part.text for part in parts if part.index == index) for index in range(4)]
    assert texts == [expected[0], expected[0], expected[1], expected[1]]


def test_the_logprobs_of_a_completion_line_up_with_its_text(client):
    [choice] = client.completions.create(
        model=CHAT, prompt="The", logprobs=3, extra_body={"regex": "[a-z ]{12}"}
    ).choices
    scores = choice.logprobs
    assert "".join(scores.tokens) == choice.text and len(scores.token_logprobs) == len(
        scores.tokens
    )
    assert all(map(choice.text.startswith, scores.tokens, scores.text_offset))
    assert {len(top) for top in scores.top_logprobs} == {3}


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text(client, models, stream):
    text = models[CHAT].generate("The cat", max_new_tokens=40)
    stop = re.findall("[a-z]{2}", text)[-1]
    answer = client.completions.create(
        model=CHAT, prompt="The cat", max_tokens=40, stop=stop, stream=stream
    )
    parts = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join(part.text for part in parts) == text.partition(stop)[0]
    assert parts[-1].finish_reason == "stop"


def test_parse_gives_an_object(client):
    request = {"model": CHAT, "messages": HELLO, "response_format": Weather}
    parsed = client.chat.completions.parse(**request).choices[0].message.parsed
    with client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert isinstance(parsed, Weather)
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**request, max_tokens=3)


def test_other_constraints(chat):
    assert chat(response_format={"type": "json_object"}).choices[0].message.content[0] == "{"
    answer = chat(n=8, temperature=2, seed=0, extra_body={"choices": ["yes", "no"]})
    assert {choice.message.content for choice in answer.choices} == {"yes", "no"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_round_of_tool_use(client, models, stream):
    def ask(messages, **fields):
        request = {"model": CHAT, "messages": messages, "tools": TOOLS, **fields}
        if not stream:
            return client.chat.completions.parse(**request).choices[0]
        with client.chat.completions.stream(**request) as events:
            return events.get_final_completion().choices[0]

    first = ask(HELLO, tool_choice={"type": "function", "function": {"name": "Weather"}})
    [call] = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and not first.message.content
    assert isinstance(call.function.parsed_arguments, Weather)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Snow"}
    second = ask([*HELLO, first.message, result], tool_choice="none", response_format=Clock)
    turn = {"role": "assistant", "tool_calls": [call.model_dump(include={"id", "function"})]}
    turn["tool_calls"][0]["function"].pop("parsed_arguments")
    expected = models[CHAT].chat([*HELLO, turn, result], json_schema=Clock)
    assert (second.message.content, second.finish_reason) == (expected, "stop")


def test_a_required_call_is_of_one_of_the_tools(chat):
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    names = set()
    for choice in chat(**fields, n=8, seed=0, temperature=2, max_tokens=200).choices:
        [call] = choice.message.tool_calls
        {"Weather": Weather, "Clock": Clock}[call.function.name].model_validate_json(
            call.function.arguments
        )
        names.add(call.function.name)
    assert names == {"Weather", "Clock"}


CALL = '{"name": "Clock", "arguments": {"is_local": true}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"


@pytest.mark.parametrize(
    ("fields", "text", "is_allowed"),
    [
        ({}, "Just words, <b> and {}.", True),
        ({}, f"<think>Hm.</think>Let me look. {TAGGED}\n{TAGGED}", True),
        ({}, CALL.replace("arguments", "parameters"), True),
        ({}, f"[{CALL}, {CALL}]", True),
        ({}, TAGGED.replace("true", "1"), False),
        ({}, f"Words {TAGGED}".replace("Clock", "Other"), False),
        ({}, f"<think></think> {CALL}".replace("true", "1"), False),
        ({"parallel_tool_calls": False}, f"Words {TAGGED}", True),
        ({"parallel_tool_calls": False}, TAGGED * 2, False),
        ({"tool_choice": "required"}, TAGGED * 2, True),
        ({"tool_choice": "required"}, "Words", False),
        ({"choices": ["yes"]}, "yes", True),
        ({"choices": ["yes"]}, TAGGED, True),
        ({"choices": ["yes"]}, "no", False),
    ],
)
def test_the_grammar_of_strict_tools(models, fields, text, is_allowed):
    tokenizer, answer = models[CHAT].tokenizer, grammar_of(choices=fields.get("choices"))
    grammar = Tools.read(Fields({"tools": TOOLS} | fields)).grammar(answer)
    matcher = grammar.compile(tokenizer, [0])._matcher
    ids = tokenizer.encode(text)
    assert (matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()) == is_allowed


def test_concurrent_clients_get_their_own_answers(chat, models):
    chats = [[{"role": "user", "content": "cat " * number}] for number in range(1, 13)]
    expected = [models[CHAT].chat(x, max_new_tokens=12, temperature=1, seed=1) for x in chats]
    with ThreadPoolExecutor(12) as pool:
        answers = pool.map(lambda messages: chat(messages=messages, temperature=1, seed=1), chats)
    assert [answer.choices[0].message.content for answer in answers] == expected


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])
def test_embeddings(client, models, form):
    model, texts = models["embedder"], [f"the cat {'sat ' * (n % 5)}" for n in range(70)]
    answer = client.embeddings.create(model="embedder", input=texts, **form)
    assert [item.index for item in answer.data] == list(range(70))
    np.testing.assert_allclose([x.embedding for x in answer.data], model.embed(texts), atol=1e-5)
    assert answer.usage.total_tokens == sum(len(model.tokenizer.encode(text)) for text in texts)


def test_a_long_text_is_cut_only_on_request(client, models):
    request = {"model": "embedder", "input": "the cat " * 600}
    with pytest.raises(openai.BadRequestError, match="item 0 is past this model's length"):
        client.embeddings.create(**request)
    [item] = client.embeddings.create(**request, extra_body={"truncate": True}).data
    np.testing.assert_allclose(
        item.embedding, models["embedder"].embed(request["input"])[0], atol=1e-5
    )


def test_rerank(client, models):
    documents = ["the cat sat", "a dog", "the mat is red", "cat"]
    body = {"query": "cat", "documents": documents, "top_n": 3, "return_documents": True}
    results = client.post("/rerank", body={"model": "reranker"} | body, cast_to=object)["results"]
    indices, scores = zip(*models["reranker"].rerank("cat", documents, 3), strict=True)
    assert [result["document"]["text"] for result in results] == [documents[n] for n in indices]
    assert [result["index"] for result in results] == list(indices)
    assert [result["relevance_score"] for result in results] == pytest.approx(scores, abs=1e-5)


def schema_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def function(**fields):
    return [{"type": "function", "function": {"name": "f"} | fields}]


UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
REFUSED = {
    "chat/completions": [
        ({"model": None}, "model is missing"),
        ({"model": "embedder"}, "needs a language model"),
        ({"messages": []}, "needs at least one"),
        ({"messages": ["Hi"]}, "messages[0] must be a JSON object"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": "Hi", "weight": 0}]}, "messages[0].weight"),
        ({"messages": [{"role": "user", "content": "Hi", "name": "x"}]}, "the field 'name'"),
        ({"chat_template_kwargs": {"mood": 1}}, "the variable 'mood'"),
        ({"reasoning_effort": "high"}, "can't honour reasoning_effort"),
        ({"prediction": {"type": "content", "content": "x"}}, "can't honour prediction"),
        ({"stream_options": {"other": True}}, "can't honour stream_options.other"),
        ({"modalities": ["audio"]}, "only text"),
        ({"store": True}, "store is true"),
        ({"temperature": "hot"}, "from 0 to 2"),
        ({"top_k": -3}, "top_k"),
        ({"n": 33}, "from 1 to 32"),
        ({"max_tokens": 100_000}, "context of 100000"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "is given too"),
        ({"top_logprobs": 2}, "logprobs is not true"),
        ({"logit_bias": {"cat": 1}}, "a token's id"),
        ({"logit_bias": {"99999": 1}}, "99999"),
        ({"stop": ["x"] * 17}, "1 to 16"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": schema_of(UNIQUE)}, "uniqueItems"),
        ({"response_format": schema_of({"const": "x" * 200_000})}, "limit of 200 kB"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "is given too"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": function() * 2}, "a name of its own"),
        ({"tools": function(parameters=UNIQUE, strict=True)}, "uniqueItems"),
        ({"tools": function(parameters=UNIQUE), "tool_choice": "required"}, "uniqueItems"),
        ({"tool_choice": "required"}, "no such function"),
    ],
    "completions": [
        ({"prompt": [[1], 2]}, "a list of token ids"),
        ({"prompt": [99_999]}, "99999"),
        ({"prompt": [-1]}, "-1"),
        ({"prompt": ["a"] * 65}, "64 places"),
        ({"echo": True}, "echo"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
    ],
    "embeddings": [
        ({"model": CHAT}, "needs an encoder"),
        ({"input": [[1, 2]]}, "a string or a list"),
        ({"input": ["a"] * 2049}, "1 to 2,048"),
        ({"dimensions": 3}, "dimensions"),
        ({"normalize": True}, "can't honour normalize"),
    ],
    "rerank": [({"model": "embedder"}, "no classifier"), ({"rank_fields": []}, "rank_fields")],
}
GOOD = {
    "chat/completions": {"model": CHAT, "messages": HELLO},
    "completions": {"model": CHAT, "prompt": "The"},
    "embeddings": {"model": "embedder", "input": "cat"},
    "rerank": {"model": "reranker", "query": "cat", "documents": ["cat"]},
}


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [pytest.param(route, *row, id=row[1]) for route, rows in REFUSED.items() for row in rows],
)
def test_what_cant_be_honoured_is_a_400(client, route, fields, cause):
    with pytest.raises(openai.BadRequestError) as caught:
        client.post(f"/{route}", body=GOOD[route] | fields, cast_to=object)
    assert cause in caught.value.body["message"]
    assert caught.value.type == "invalid_request_error"


def test_a_tool_that_is_neither_strict_nor_required_may_have_any_schema(chat):
    answer = chat(tools=function(parameters=UNIQUE), max_tokens=3, parallel_tool_calls=False)
    assert answer.usage.completion_tokens
