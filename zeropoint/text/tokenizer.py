"""Text to token ids and back, over the `tokenizers` library, in transformers' file layout."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from zeropoint.base.errors import ZeroPointError, listing
from zeropoint.base.notices import notice, size_text
from zeropoint.hub.layout import TEMPLATE_FOLDER
from zeropoint.text.messages import Message, normalize_messages, normalize_tools
from zeropoint.text.streaming import IncrementalDecoder, encode_in_pieces

if TYPE_CHECKING:
    from zeropoint.text.chat_format import ChatFormat

MAX_PROMPT_BYTES = 10_000_000
_CHARACTERS_AT_ONCE = 100_000

ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_OTHER_SPECIAL_TOKENS = ("additional_special_tokens", "extra_special_tokens")
_KEPT_SETTINGS = (
    *("model_max_length", "padding_side", "truncation_side"),
    *("model_input_names", "split_special_tokens"),
)
_TOKEN_FIELDS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    """A `tokenizers.Tokenizer` with its special tokens and chat template.

    `settings` has the keys of `tokenizer_config.json`, such as `{"eos_token": "</s>"}`.
    `chat_template` is the default template, and `named_templates` has any others.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        settings: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        named_templates: Mapping[str, str] | None = None,
    ) -> None:
        settings = settings or {}
        self.backend = backend
        self.chat_template, self.named_templates = chat_template, dict(named_templates or {})
        self.special_tokens = {
            role: token_text(token) for role, token in _tokens_by_role(settings).items()
        }
        self._kept_settings = {key: settings[key] for key in _KEPT_SETTINGS if key in settings}
        # Both can be stored in tokenizer.json, and would then apply to every call without a word.
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
        _add_named_tokens(backend, settings)
        self._noticed: set[str] = set()
        unknown = getattr(backend.model, "unk_token", None)
        self._unreported_unknown_id = backend.token_to_id(unknown) if unknown else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The library leaves this out of its own copies.
        self.backend.encode_special_tokens = bool(self._kept_settings.get("split_special_tokens"))

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the files from which transformers gets the same ids and the same chat prompt."""
        settings = {
            # This class keeps tokenizer.json as written; the others rebuild parts of it.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            **self.special_tokens,
            **self._kept_settings,
        }
        files = {
            "tokenizer.json": self.backend.to_str(),
            "tokenizer_config.json": json.dumps(settings, indent=2, ensure_ascii=False) + "\n",
            "chat_template.jinja": self.chat_template,
            **dict.fromkeys(
                f"{TEMPLATE_FOLDER}/{old.name}"
                for old in Path(folder, TEMPLATE_FOLDER).glob("*.jinja")
            ),
            **{f"{TEMPLATE_FOLDER}/{name}.jinja": x for name, x in self.named_templates.items()},
        }
        for name, text in files.items():
            # Unlinking removes a stale template, and never writes through a link into a cache.
            (path := Path(folder, name)).unlink(missing_ok=True)
            if text is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(text.encode())

    def size_within(self, rows: int) -> int:
        """How many of a model's `rows` are not spare. It is quick where the last one is a token."""
        return (
            rows if self.backend.id_to_token(rows - 1) is not None else min(rows, self.vocab_size)
        )

    @cached_property
    def vocab_size(self) -> int:
        """The largest id plus one."""
        count = self.backend.get_vocab_size()
        # Copying the vocabulary is slow, and only needed when its ids have gaps.
        if None not in map(self.backend.id_to_token, range(count)):
            return count
        return max(self.backend.get_vocab().values()) + 1

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """The ids that decoding leaves out."""
        added = self.backend.get_added_tokens_decoder()
        return frozenset(token_id for token_id, token in added.items() if token.special)

    @property
    def bos_token_id(self) -> int | None:
        """The token that begins a text, if one is named."""
        return self._id_of("bos_token")

    @property
    def eos_token_id(self) -> int | None:
        """The token that ends a text, if one is named."""
        return self._id_of("eos_token")

    @property
    def mask_token_id(self) -> int:
        """The token that stands for a hidden word."""
        if (token_id := self._id_of("mask_token")) is None:
            raise ZeroPointError(
                "This model's tokenizer names no mask_token, so no word can be masked. Add it to "
                "tokenizer_config.json, or use embed or a classifier."
            )
        return token_id

    @cached_property
    def markers(self) -> tuple[list[int], list[int]]:
        """The ids, such as BOS, that `encode` puts before a text, and those after it."""
        probe = self.backend.encode("a")
        inside = [index for index, part in enumerate(probe.sequence_ids) if part is not None]
        return (probe.ids[: inside[0]], probe.ids[inside[-1] + 1 :]) if inside else (probe.ids, [])

    def without_bos(self, text: str) -> str:
        """`text` without the marker that `encode` would put before it a second time."""
        marker = self.decode(self.markers[0], skip_special_tokens=False)
        return text.removeprefix(marker) if isinstance(text, str) else text

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, with the markers (such as BOS) that this tokenizer puts around it."""
        return [token_id for ids in self._pieces(text, add_special_tokens) for token_id in ids]

    def encode_prompt(
        self, text: str, context: int | None = None, *, add_special_tokens: bool = True
    ) -> list[int]:
        """Like `encode`, with one BOS. What is far too long is refused before it is all encoded."""
        if isinstance(text, str) and len(text.encode(errors="replace")) > MAX_PROMPT_BYTES:
            raise ZeroPointError(
                f"The prompt is past the limit of {size_text(MAX_PROMPT_BYTES)}. Shorten it."
            )
        ids: list[int] = []
        text = self.without_bos(text) if add_special_tokens else text
        for piece in self._pieces(text, add_special_tokens):
            if context is not None and len(ids) > context:
                raise ZeroPointError(
                    f"The prompt has {len(text):,} characters, and its tokens would pass the "
                    f"model's context of {context}. Shorten the prompt."
                )
            ids += piece
        return ids

    def encode_after(self, before: str, text: str, context: int | None = None) -> list[int]:
        """The ids of `text` when it follows `before`, whose own ids must not change.

        If a token would span the two, a line break stands in for `before`: encoded alone, the text
        would gain a leading space from some tokenizers.
        """
        encode = partial(self.encode_prompt, context=context, add_special_tokens=False)
        for lead in (before, "\n"):
            own, both = encode(lead), encode(lead + text)
            if both[: len(own)] == own:
                return both[len(own) :]
        return encode(text)

    def encoding(self, text: str, *, add_special_tokens: bool = True) -> tokenizers.Encoding:
        """Like `encode`, but all at once, and also says which characters each token covers."""
        if not isinstance(text, str):
            raise ZeroPointError(f"The text to encode must be a str, not {type(text).__name__}.")
        try:
            encoding = self.backend.encode(text, add_special_tokens=add_special_tokens)
        except BaseException as error:
            reraise_unless_fault(error)
            raise ZeroPointError(_why_unencodable(text, error)) from error
        self._report_unknown(text, encoding)
        return encoding

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of `ids`, with its spaces exactly as the tokens have them."""
        try:
            return self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens)
        except (OverflowError, TypeError) as error:
            raise ZeroPointError(
                f"The ids to decode must be one flat sequence of integers, none negative ({error})."
            ) from error

    def decoder(self, prompt_ids: Iterable[int] = ()) -> IncrementalDecoder:
        """A decoder for the tokens that follow `prompt_ids`, one at a time."""
        return IncrementalDecoder(self.decode, self.special_ids, prompt_ids)

    def template_name(self, tools: Any = None) -> str:
        """Which template serves a chat with these tools, as in transformers."""
        return "tool_use" if tools and "tool_use" in self.named_templates else "default"

    def set_templates(self, templates: Mapping[str, str]) -> None:
        """Replace the templates of these names."""
        self.named_templates = {**self.named_templates, **templates}
        self.chat_template = self.named_templates.pop("default", self.chat_template)

    def has_chat_template(self, tools: Any = None) -> bool:
        return self.chat_template is not None or self.template_name(tools) != "default"

    def chat_format(
        self,
        messages: Sequence[Message],
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> ChatFormat:
        """The template for these messages and tools, which are in the normal form."""
        template = self.named_templates.get(self.template_name(tools), self.chat_template)
        if template is None:
            raise ZeroPointError(
                "This model has no chat template, so it was probably not trained to chat. "
                "Use generate, or pick an instruction-tuned model."
            )
        if taken := {"messages", "tools", "add_generation_prompt"} & set(variables or ()):
            raise ZeroPointError(f"chat_template_kwargs can't set {min(taken)!r}. Remove it.")
        # Imported here because Jinja is slow to import, and plain generation doesn't need it.
        from zeropoint.text.chat_format import ChatFormat

        chat = ChatFormat(template, self.special_tokens, tools, variables)
        if tools or any("tool_calls" in m or m["role"] == "tool" for m in messages):
            return chat.with_convention()
        return chat

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        tools: Any = None,
        **variables: Any,
    ) -> str:
        """The prompt that the chat template makes of messages in any layout."""
        normal = normalize_messages(messages)
        chat = self.chat_format(normal, normalize_tools(tools), variables)
        return chat.render(normal, add_generation_prompt)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **keywords: Any) -> list[int]:
        """The ids of `render_chat`. The template writes every marker, so none is added."""
        return self.encode(self.render_chat(messages, **keywords), add_special_tokens=False)

    def chat_prompts(
        self,
        conversations: Iterable[Any],
        tools: Any,
        variables: Mapping[str, Any] | None,
        context: int | None,
    ) -> tuple[list[list[int]], list[int]]:
        """The ids to generate each reply from, and the tokens with which the template ends one.

        A notice names whatever doesn't reach a prompt.
        """
        tools, prompts, ends, lost = normalize_tools(tools), [], set(), []
        doubts: list[str] = []
        for messages in (normalize_messages(given, doubts) for given in conversations):
            chat = self.chat_format(messages, tools, variables)
            text = chat.render(messages)
            prompts.append(self.encode_prompt(text, context, add_special_tokens=False))
            ends.add(self.end_of_turn(chat.closing(messages))[0])
            lost += chat.left_out(messages) + chat.unread(messages)
            if chat.has_convention:
                self._notice_once(
                    "The chat template lacks tools, so they are written in a plain convention. "
                    "A model follows it well only after it is fine-tuned on rows with tools."
                )
            if tools and not chat.has_json_calls:
                self._notice_once("This model's tool calls aren't JSON, so they stay in the text.")
        for doubt in doubts:
            self._notice_once(f"This chat has {doubt}.")
        if lost:
            self._notice_once(f"The chat template leaves out {listing(dict.fromkeys(lost))}.")
        return prompts, [end for end in ends if end is not None]

    def end_of_turn(self, closing: str) -> tuple[int | None, str]:
        """The first special token in the text that closes an answer, and the text up to its end."""
        encoding = self.backend.encode(closing, add_special_tokens=False)
        for token_id, (_, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in self.special_ids:
                return token_id, closing[:end]
        return None, closing

    def _pieces(self, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
        """The ids of `text`, in one list or, if it is long, in several."""
        if not isinstance(text, str) or len(text) <= _CHARACTERS_AT_ONCE:
            yield self.encoding(text, add_special_tokens=add_special_tokens).ids
            return
        before, after = self.markers if add_special_tokens else ([], [])
        starts = range(0, len(text), _CHARACTERS_AT_ONCE)
        pieces = self.encode_chunks(text[at : at + _CHARACTERS_AT_ONCE] for at in starts)
        yield before
        yield from (encoding.ids[kept] for _, encoding, kept in pieces)
        yield after

    def encode_chunks(
        self, chunks: Iterable[str]
    ) -> Iterator[tuple[str, tokenizers.Encoding, slice]]:
        """`encode_in_pieces` with this tokenizer, and without markers."""
        return encode_in_pieces(partial(self.encoding, add_special_tokens=False), chunks)

    def _notice_once(self, message: str) -> None:
        if message not in self._noticed:
            self._noticed.add(message)
            notice(message)

    def _id_of(self, role: str) -> int | None:
        token = self.special_tokens.get(role)
        return None if token is None else self.backend.token_to_id(token)

    def _report_unknown(self, text: str, encoding: tokenizers.Encoding) -> None:
        """Say, the first time only, that part of a text became the unknown token."""
        unknown_id = self._unreported_unknown_id
        if unknown_id is None or unknown_id not in encoding.ids:
            return
        token = self.backend.id_to_token(unknown_id)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id == unknown_id and text[start:end].strip() != token:
                self._unreported_unknown_id = None
                notice(
                    f"The tokenizer has no token for {text[start:end][:40]!r}. "
                    f"That, and anything else it lacks, is read as {token!r}."
                )
                return


def reraise_unless_fault(error: BaseException) -> None:
    """The library raises a plain Exception, or a BaseException for a panic in its Rust."""
    if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
        raise error


def token_text(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _tokens_by_role(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The usual special tokens, and those of a model's own, such as `image_token`."""
    extra = settings.get("extra_special_tokens")
    own = {
        key: token
        for key, token in settings.items()
        if key.endswith("_token") and isinstance(token, str | Mapping)
    }
    tokens = {role: settings.get(role) for role in ROLES} | own
    tokens |= extra if isinstance(extra, Mapping) else {}
    return {role: token for role, token in tokens.items() if token}


def _add_named_tokens(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Add the tokens that the settings name and tokenizer.json lacks, in transformers' order.

    Where the two differ on a token of `added_tokens_decoder`, as in `rstrip`, the settings win.
    """
    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    numbered = settings.get("added_tokens_decoder") or {}
    tokens = [_added_token(numbered[token_id]) for token_id in sorted(numbered, key=int)]
    changed = [token for token in tokens if repr(token) != repr(present.get(token.content))]
    named = list(_tokens_by_role(settings).values())
    for key in _OTHER_SPECIAL_TOKENS:
        others = settings.get(key) or []
        named += others.values() if isinstance(others, Mapping) else others
    known = {*present, *(token.content for token in changed)}
    missing = {token_text(token): token for token in named if token_text(token) not in known}
    if changed or missing:
        backend.add_tokens([*changed, *map(_added_token, missing.values())])


def _added_token(token: str | Mapping[str, Any]) -> tokenizers.AddedToken:
    given = {} if isinstance(token, str) else token
    fields: dict[str, Any] = {key: given[key] for key in _TOKEN_FIELDS if key in given}
    return tokenizers.AddedToken(token_text(token), **{"special": True, **fields})


def _why_unencodable(text: str, error: BaseException) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as surrogate:
        return (
            f"The text is not valid Unicode: character {surrogate.start + 1} is "
            f"{text[surrogate.start]!a}, half of a pair or a byte that was not decoded. "
            "Check the encoding of the terminal or file that it came from."
        )
    return f"The tokenizer can't encode {text[:40]!r}: {error}"
