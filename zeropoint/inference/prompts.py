"""From what a caller gives, text or messages with options, to requests for the engine."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from zeropoint.base import checks
from zeropoint.base.errors import ZeroPointError
from zeropoint.inference.replies import Reply
from zeropoint.inference.requests import Constraint, Continuation, new_token_limit
from zeropoint.inference.sampling import Options
from zeropoint.inference.steps import Predictor
from zeropoint.models.cache import common_prefix
from zeropoint.text.messages import END_THINK, THINK, normalize_messages, normalize_tools
from zeropoint.text.tokenizer import Tokenizer

Tools = Sequence[Mapping[str, Any]]


class Prompt(NamedTuple):
    """Ids to go on from. A chat's also has the tokens that end a turn, and perhaps tools."""

    ids: Sequence[int]
    ends_of_turn: Sequence[int] | None = None
    tools: Tools | None = None


@dataclass(frozen=True)
class Prompter:
    """Makes prompts that fit `context`. Chats get the `tools` and the template's `variables`."""

    tokenizer: Tokenizer
    context: int | None
    tools: Tools | None = None
    variables: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        checks.instance("chat_template_kwargs", self.variables, Mapping | None, "a dict")

    def either(self, given: Any) -> Prompt:
        return self.chat(given) if isinstance(given, list | tuple) else self.text(given)

    def text(self, text: str) -> Prompt:
        if isinstance(text, Mapping):
            raise ZeroPointError("A prompt must be a str. For a list of messages, use chat.")
        if self.tools or self.variables:
            raise ZeroPointError("tools and chat_template_kwargs are for messages, not for a str.")
        ids, start = self.tokenizer.encode_prompt(text, self.context), self.tokenizer.bos_token_id
        return Prompt(array("i", ids or ([] if start is None else [start])))

    def chat(self, messages: Any) -> Prompt:
        tools = normalize_tools(self.tools)
        [ids], ends = self.tokenizer.chat_prompts([messages], tools, self.variables, self.context)
        return Prompt(array("i", ids), ends, tools)

    def opening(self, given: Any) -> Sequence[int]:
        """The ids that a later prompt will begin with, whatever a user says next."""
        is_chat = isinstance(given, list | tuple)
        if not is_chat or normalize_messages(given)[-1]["role"] in ("user", "tool"):
            return self.either(given).ids
        first, second = (self.chat([*given, {"role": "user", "content": x}]).ids for x in "A1")
        return first[: common_prefix(first, second)]

    def after(self, prompt: Prompt, text: str) -> list[int]:
        """The ids of `text` where it follows `prompt`."""
        checks.instance("The text", text, str, "a str")
        before = self.tokenizer.decode(prompt.ids[-64:], skip_special_tokens=False)
        return self.tokenizer.encode_after(before, text, self.context)


@dataclass(frozen=True)
class Replier:
    """Makes the replies of one call, which share all but their prompts and random numbers.

    With a number of `alternatives`, they have log-probabilities.
    """

    model: Predictor
    tokenizer: Tokenizer
    options: Options
    end_tokens: Sequence[int]
    alternatives: int | None = None
    constraint: Constraint | None = None

    def check(self, prompt: Prompt) -> None:
        """A prompt must be of the model's ids, and leave room for its reply."""
        new_token_limit(len(prompt.ids), self.model.decoder.context, self.options)
        self.model.checked(prompt.ids)

    def reply(self, prompt: Prompt, index: int = 0) -> Reply:
        self.check(prompt)
        tokenizer, options, ids = self.tokenizer, self.options, prompt.ids
        is_chat = prompt.ends_of_turn is not None
        if is_chat and self.constraint is not None:  # It leaves no room to reason.
            ending = tokenizer.decode(ids[-16:], skip_special_tokens=False)
            if ending.rstrip().endswith(THINK):
                ids = [*ids, *tokenizer.encode_after(ending, f"\n{END_THINK}\n\n")]
        request = Continuation(
            self.model,
            ids,
            options,
            {*self.end_tokens, *(prompt.ends_of_turn or ())},
            tokenizer.size_within(len(self.model.head.weight)),
            index,
            self.alternatives,
            None if self.constraint is None else self.constraint.copy(),
        )
        has_parts = is_chat and options.constraint is None
        return Reply(request, tokenizer, options.stop, has_parts, prompt.tools)
