"""From a request for chat or completions to the replies that the engine is to write."""

from typing import Any

from zeropoint.api.language_model import ZeroPoint
from zeropoint.base.errors import listing
from zeropoint.inference.constraints import grammar_of
from zeropoint.inference.prompts import Prompt
from zeropoint.inference.replies import Reply
from zeropoint.inference.sampling import CONSTRAINTS
from zeropoint.server.errors import Refusal
from zeropoint.server.fields import Fields
from zeropoint.server.tools import Tools
from zeropoint.text.messages import REASONING_KEYS, normalize_messages, normalize_tools

MAX_MESSAGES = 2048
MAX_CHOICES = 32
MAX_ALTERNATIVES = 20
MAX_STOPS, MAX_STOP_LENGTH = 16, 256

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_FIELDS = ("content", "name", "refusal", *REASONING_KEYS, "tool_calls", "tool_call_id")
_ECHOES = ("annotations", "parsed")  # of an earlier reply, which a client sends back as it came
_FILTERS = ("top_p", "top_k", "min_p")
# Keywords of `generate` that are no part of OpenAI's API, and that `generate` checks.
_OUR_OWN = ("top_k", "min_p", "repetition_penalty", "min_new_tokens", "speculate")


def choice_count(fields: Fields) -> int:
    return fields.integer("n", 1, most=MAX_CHOICES)


def chat_replies(model: ZeroPoint, fields: Fields) -> list[Reply]:
    """A reply for each of the `n` choices."""
    fields.only(store=False)
    fields.choice("service_tier", ("auto", "default"), "auto")
    if fields.get("modalities", ["text"]) != ["text"]:
        fields.refuse("modalities", "these models write only text")
    if fields.has("max_tokens") and fields.has("max_completion_tokens"):
        fields.refuse("max_tokens", "max_completion_tokens is given too")
    limit = "max_tokens" if fields.has("max_tokens") else "max_completion_tokens"
    keywords = _keywords(fields, fields.integer(limit) if fields.has(limit) else None)
    alternatives = fields.integer("top_logprobs", 0, least=0, most=MAX_ALTERNATIVES)
    if alternatives and not fields.flag("logprobs"):
        fields.refuse("top_logprobs", "logprobs is not true")
    logprobs = alternatives if fields.flag("logprobs") else None
    messages, tools, variables = _messages(fields), Tools.read(fields), _template_variables(fields)
    fields.check_all_read()
    _check_template(model, messages, tools.schemas, variables)
    prompt = model._prompter(tools.schemas, variables).chat(messages)
    ends, constraint = prompt.ends_of_turn or (), None
    if tools.schemas:
        answer = grammar_of(*(keywords.pop(key) for key in CONSTRAINTS))
        for key in "stop", "min_new_tokens":
            if keywords.get(key) and (answer or tools.is_required):
                fields.refuse(key, "it could break the form that the reply must have")
        if grammar := tools.grammar(answer):
            constraint = grammar.compile(model._require_tokenizer(), [*model._end_tokens(), *ends])
    replier = model._replier(keywords, logprobs, ends, constraint)
    prompt = prompt._replace(tools=prompt.tools or ())  # With no tools, nothing is a call.
    return [replier.reply(prompt, index) for index in range(choice_count(fields))]


def prompts_of(fields: Fields) -> list[Any]:
    """`prompt` as a list of texts, or of lists of ids."""
    given = fields.get("prompt", None)
    prompts = [given] if isinstance(given, str) or _is_ids(given) else given
    is_list = isinstance(prompts, list) and prompts
    if not is_list or not all(isinstance(x, str) or _is_ids(x) for x in prompts):
        fields.refuse("prompt", "it must be a string, a list of token ids, or a list of those")
    return prompts


def text_replies(model: ZeroPoint, fields: Fields) -> list[Reply]:
    """A reply for each of the `n` choices of each prompt."""
    count = choice_count(fields)
    fields.only(best_of=count, echo=False, suffix="")
    keywords = _keywords(fields, fields.integer("max_tokens", 16, least=0))
    alternatives = None
    if fields.has("logprobs"):
        alternatives = fields.integer("logprobs", least=0, most=MAX_ALTERNATIVES)
    given, prompter = prompts_of(fields), model._prompter()
    fields.check_all_read()
    replier, replies = model._replier(keywords, alternatives), []
    for prompt in (prompter.text(x) if isinstance(x, str) else Prompt(x) for x in given):
        replies += [replier.reply(prompt, index) for index in range(count)]
    return replies


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _keywords(fields: Fields, max_new_tokens: int | None) -> Any:
    """The keywords of `generate` that the request amounts to."""
    keywords: dict[str, Any] = {key: fields.get(key, None) for key in (*_OUR_OWN, *CONSTRAINTS)}
    keywords |= {
        "max_new_tokens": max_new_tokens,
        "temperature": fields.between("temperature", 0, 2),
        "top_p": fields.between("top_p", 0, 1),
        "presence_penalty": fields.between("presence_penalty", -2, 2),
        "frequency_penalty": fields.between("frequency_penalty", -2, 2),
        "logit_bias": _logit_bias(fields.section("logit_bias")),
    }
    if fields.has("seed"):
        keywords["seed"] = fields.integer("seed", least=-(2**63), most=2**64 - 1) % 2**64
    if fields.get("stop", []) != []:
        keywords["stop"] = fields.texts("stop", MAX_STOPS)
        if max(map(len, keywords["stop"])) > MAX_STOP_LENGTH:
            fields.refuse("stop", f"a stop string has at most {MAX_STOP_LENGTH} characters")
    if (schema := _response_schema(fields.section("response_format"))) is not None:
        if any(map(fields.has, CONSTRAINTS)):
            fields.refuse("response_format", f"one of {listing(CONSTRAINTS)} is given too")
        keywords["json_schema"] = schema
    if keywords["temperature"] == 0 or keywords["top_p"] == 0:  # No filter drops the likeliest.
        return keywords | dict.fromkeys(_FILTERS) | {"temperature": 0}
    if any(map(fields.has, _FILTERS)) or choice_count(fields) > 1:  # These presume sampling.
        keywords["do_sample"] = True
    return keywords


def _logit_bias(biases: Fields) -> dict[int, float | None] | None:
    for key in biases.values:
        if not (key.isascii() and key.isdecimal() and len(key) < 10):
            biases.refuse(key[:80], "each key must be a token's id")
    return {int(key): biases.between(key, -100, 100) for key in biases.values} or None


def _response_schema(form: Fields) -> Any:
    """The JSON schema that `response_format` asks for, if any. It is enforced, strict or not."""
    kind = form.choice("type", ("text", "json_object", "json_schema"), "text")
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    details = form.section("json_schema")
    for key in "name", "description":
        details.get(key, None)
    details.flag("strict")
    if not isinstance(schema := details.get("schema", None), dict):
        details.refuse("schema", "it must be a JSON schema")
    return schema


def _template_variables(fields: Fields) -> dict[str, Any] | None:
    variables = fields.get("chat_template_kwargs", None)
    if not isinstance(variables, dict | None):
        fields.refuse("chat_template_kwargs", "it must be an object")
    return variables


def _messages(fields: Fields) -> list[dict[str, Any]]:
    messages = []
    for message in fields.sections("messages", MAX_MESSAGES):
        message.choice("role", _ROLES, None)
        if isinstance(message.get("content", None), list):
            for part in message.sections("content", MAX_MESSAGES):
                if part.get("type", None) not in ("text", "refusal"):
                    part.refuse("type", "these models read only text")
        message.check_all_read((*_MESSAGE_FIELDS, *_ECHOES))
        messages.append({key: x for key, x in message.values.items() if key not in _ECHOES})
    if not messages:
        fields.refuse("messages", "a chat needs at least one")
    return messages


def _check_template(model: ZeroPoint, given: Any, tools: Any, variables: Any) -> None:
    """Refuse a chat of which some part wouldn't reach the model. A client sees no notices."""
    doubts: list[str] = []
    messages = normalize_messages(given, doubts)
    if doubts:
        raise Refusal(f"The chat has {listing(dict.fromkeys(doubts))}.", param="messages")
    chat = model._require_tokenizer().chat_format(messages, normalize_tools(tools), variables)
    if lost := chat.left_out(messages) + chat.unread(messages):
        raise Refusal(f"This model's chat template would leave out {listing(lost)}.")
    if tools and not chat.has_json_calls:
        raise Refusal(
            "This model's tool calls aren't JSON, so they can't be parsed.", param="tools"
        )
